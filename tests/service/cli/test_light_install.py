"""`ckptforge-client`, installed as its users install it. pip needs its package index."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv

import grimp
import pytest
from typer.main import get_command

from ckptforge.cli.app import WORKERS_COMMANDS, make_app
from ckptforge_workers.cli.app import app
from tests.service.client.kit import KEY
from tests.support.checks import EXAMPLE
from tests.support.servers import ROOT

WHOLE, CLIENT = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "client"))
ALONE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    repository, folder = tmp_path_factory.mktemp("repository"), tmp_path_factory.mktemp("venv")
    for name in ("client", "service"):
        shutil.copytree(ROOT / name, repository / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", repository)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=tests@localhost", "-c", "commit.gpgsign=false"]
    for words in ("init --quiet", "add .", "commit --quiet --message all"):
        subprocess.run([*git, *words.split()], cwd=repository, check=True)
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--quiet", "--no-compile"]
    url = f"git+{repository.as_uri()}#subdirectory=client"
    subprocess.run([*pip, "--constraint", ROOT / "constraints.txt", url], env=ALONE, check=True)
    return folder


@pytest.fixture
def run(installed, service, tmp_path):
    def call(program, *arguments, status=0):
        environment = ALONE | {"CKPTFORGE_URL": service.url, "CKPTFORGE_API_KEY": KEY}
        command = [installed / "bin" / program, *arguments]
        result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout

    return call


def test_it_submits_waits_downloads_and_verifies(run, installed):
    names = {path.name for path in installed.glob("lib/*/site-packages/*")}
    assert names & {"ckptforge", "ckptforge_workers", "torch", "numpy", "fastapi", "celery"} == {"ckptforge"}
    job = json.loads(run("ckptforge", "submit", EXAMPLE, "--wait", "--json"))
    assert job["status"] == "succeeded"
    imports = "import ckptforge.hooks, ckptforge.storage.hub, ckptforge.storage.s3"
    run("python", "-c", f"{imports}; ckptforge.Client().job({job['id']!r}).wait().download('model')")
    assert "matches its manifest" in run("ckptforge", "verify", "model")
    assert "Nothing unfinished" in run("ckptforge", "discard", "model")


@pytest.mark.parametrize("words", [["convert", "a", "--dtype", "bf16"], ["submit", EXAMPLE, "--stage", "s3://stage"]])
def test_what_it_lacks_is_named(run, words):
    error = json.loads(run("ckptforge", *words, "--json", status=1))["error"]
    assert (error["code"], "pip install ." in error["message"]) == ("unsupported_feature", True)


def test_it_knows_every_command_of_the_whole():
    assert get_command(app).commands.keys() - get_command(make_app()).commands.keys() == set(WORKERS_COMMANDS)
    assert CLIENT["project"]["scripts"] == WHOLE["project"]["scripts"]


def test_it_depends_on_what_its_modules_import():
    graph = grimp.build_graph("ckptforge", include_external_packages=True, cache_dir=None)
    needed = set()
    for part in ("cli", "client", "hooks"):
        needed |= graph.find_upstream_modules(f"ckptforge.{part}", as_package=True)
    outside = {name for name in needed if not name.startswith("ckptforge")} - sys.stdlib_module_names
    come_along = {"botocore", "mypy_boto3_s3", "pydantic_core", "urllib3", "lightning", "transformers"}
    libraries = CLIENT["tool"]["hatch"]["metadata"]["hooks"]["custom"]["libraries"]
    assert outside - come_along == {name.replace("-", "_").replace("pyyaml", "yaml") for name in libraries}


def test_another_releases_client_on_top_stops_conversions(tmp_path):
    for name in ("ckptforge", "ckptforge_client"):
        (tmp_path / f"{name}-0.0.1.dist-info").mkdir()
        (tmp_path / f"{name}-0.0.1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.0.1\n")
    command = [sys.executable, "-c", "from ckptforge.cli.app import main; main()", "convert", "a", "b"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, "has replaced a part of ckptforge 0.0.1" in result.stderr) == (2, True)
