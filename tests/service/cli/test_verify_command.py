import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from ckptforge_workers import convert
from ckptforge_workers.cli.app import app
from tests.support.checks import save_model


def verify(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def faults(location):
    result = verify(location, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["intact"] else 1)
    return {kind: list(report[kind]) for kind in ("missing", "changed", "unlisted") if report[kind]}


@pytest.fixture
def source(tmp_path):
    folder = save_model(tmp_path / "in", {"a": torch.ones(100), "b": torch.ones(100)}, {"model_type": "own"})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("{{ tools }}")
    return folder


@pytest.fixture
def output(source, tmp_path):
    convert({"source": source, "output": tmp_path / "out"})
    return tmp_path / "out"


def test_an_intact_output_is_verified_without_torch(output):
    code = "import sys; sys.modules['torch'] = None; from ckptforge.cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "verify", output], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "matches its manifest (3 files" in result.stdout


def test_every_fault_is_named(output):
    weights = output / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    (output / "config.json").unlink()
    (output / "additional_chat_templates/more.jinja").touch()
    (output / "adapter").mkdir()
    assert faults(output) == {
        "missing": ["config.json"],
        "changed": ["model.safetensors"],
        "unlisted": ["adapter/", "additional_chat_templates/more.jinja"],
    }
    assert "missing   config.json\nchanged   model.safetensors has the right size" in verify(output).stdout


def test_hidden_files_and_an_output_inside_are_no_fault(output):
    (output / ".gitattributes").touch()
    convert({"source": output, "output": output / "again"})
    assert faults(output) == {}


def test_documents_that_are_added_later_are_no_fault(output):
    (output / "images").mkdir()
    for name in ("README.md", "LICENSE", "images/loss.png"):
        (output / name).write_text("for people")
    assert faults(output) == {}
    assert "document  README.md" in verify(output).stdout
    for name in ("README.bin", "vocab.txt", "images/model.safetensors"):
        (output / name).touch()
    assert faults(output) == {"unlisted": ["README.bin", "images/", "vocab.txt"]}


def test_a_single_file(source, tmp_path):
    file = tmp_path / "model.pt"
    convert({"source": source, "output": file})
    assert faults(file) == {}
    file.write_bytes(b"short")
    assert faults(file) == {"changed": ["model.pt"]}
    file.unlink()
    assert faults(file) == {"missing": ["model.pt"]}


def test_in_a_bucket(source, bucket):
    for name in ("out", "one.safetensors"):
        convert({"source": source, "output": f"{bucket.uri}/{name}"})
        assert faults(f"{bucket.uri}/{name}") == {}
    bucket.put("out/config.json", b"{}")
    bucket.put("out/notes.txt", b"x")
    assert faults(f"{bucket.uri}/out") == {"changed": ["config.json"], "unlisted": ["notes.txt"]}


def test_a_manifest_cannot_name_a_file_outside(output):
    manifest = json.loads((output / "ckptforge.json").read_text())
    weights = next(file for file in manifest["files"] if file["name"] == "model.safetensors")
    manifest["files"].append(weights | {"name": "../out/model.safetensors"})
    (output / "ckptforge.json").write_text(json.dumps(manifest))
    assert faults(output) == {"missing": ["../out/model.safetensors"]}


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("nowhere", "source_not_found", "Nothing is at"),
        ("in", "incomplete_checkpoint", "ckptforge did not write it"),
        ("out/model.safetensors", "incomplete_checkpoint", "verify that folder"),
        ("out/config.json", "incomplete_checkpoint", "verify that folder"),
    ],
)
def test_what_is_not_an_output_is_explained(name, code, words, output):
    result = verify(output.parent / name, "--json")
    error = json.loads(result.stdout)["error"]
    assert (result.exit_code, error["code"]) == (1, code)
    assert words in error["message"]
