"""The file is checked by `docker-compose config`. Then its commands and health checks run as plain processes."""

import re
import subprocess

import pytest
from safetensors.torch import load

from ckptforge.settings import Settings
from tests.support.checks import assert_identical
from tests.support.servers import ROOT, wait_until
from tests.support.service import fetch, http_client
from tests.system.deployment.stack import Stack, compose_config, services_of
from tests.system.faults.trial import example_weights


@pytest.fixture(scope="module")
def env_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    subprocess.run([ROOT / "docker/make-env"], cwd=folder, check=True)
    return folder / ".env"


@pytest.fixture(scope="module")
def services(env_file):
    return services_of(env_file, "--profile", "gpu")


def test_the_secrets_are_private_and_never_replaced(env_file):
    secrets = env_file.read_text()
    assert env_file.stat().st_mode & 0o077 == 0
    assert subprocess.run([ROOT / "docker/make-env"], cwd=env_file.parent, capture_output=True).returncode == 1
    assert env_file.read_text() == secrets


@pytest.mark.parametrize(
    "name", ["CKPTFORGE_API_KEYS", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY"]
)
def test_no_secret_has_a_default(env_file, tmp_path, name):
    (tmp_path / ".env").write_text(re.sub(f"{name}=.*\n", "", env_file.read_text()))
    checked = compose_config(tmp_path / ".env")
    assert checked.returncode != 0
    assert f"{name} is missing a value: run docker/make-env" in checked.stderr


def test_only_the_api_and_s3_are_published_and_only_on_loopback(services):
    published = {
        name: [(port["host_ip"], port["published"]) for port in service["ports"]]
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {"api": [("127.0.0.1", "8000")], "s3": [("127.0.0.1", "8333")]}


def test_seaweedfs_has_no_network_and_no_known_way_across_buckets(services):
    assert services["seaweedfs"]["network_mode"] == "none"
    assert "0.0.0.0" not in " ".join(services["seaweedfs"]["command"])
    release = tuple(map(int, services["seaweedfs"]["image"].partition(":")[2].split(".")))
    assert release >= (4, 34)  # CVE-2026-54917 was fixed in 4.30, and CVE-2026-55874 and -58372 in 4.34


def test_every_container_is_pinned_probed_and_not_root(services):
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    for name, service in services.items():
        if "build" in service:
            assert service["build"]["dockerfile"] == "docker/Dockerfile"
        image = service.get("image") or re.search("^FROM (.*)", dockerfile, re.M)[1]
        user = service["user"] if "image" in service else re.search("^USER (.*)", dockerfile, re.M)[1]
        assert re.search(r":\d+\.\d+", image), name
        assert user not in ("0", "root"), name
        assert "healthcheck" in service or name == "bucket"


def test_the_gpu_worker_needs_its_profile(env_file, services):
    assert services.keys() - services_of(env_file).keys() == {"gpu-worker"}
    assert services["gpu-worker"]["environment"] == services["worker"]["environment"]


def test_the_same_commands_and_environment_run_a_job_and_serve_its_files(env_file):
    services = services_of(env_file)
    with Stack(services) as stack, http_client(base_url=stack.on_host("http://api:8000")) as api:
        request = {"recipe": {"source": stack.on_host("/checkpoints/zero3-llama")}}
        assert api.post("/v1/jobs", json=request).status_code == 401
        adding = stack.run("api", "ckptforge", "keys", "add", "alice", stdout=subprocess.PIPE, text=True)
        api.headers["Authorization"] = f"Bearer {adding.communicate()[0].strip()}"
        path = api.post("/v1/jobs", json=request).headers["Location"]
        wait_until(lambda: api.get(path, headers={"Prefer": "wait=60"}).json()["finished_at"], "the job")
        job = api.get(path).json()
        assert job["status"] == "succeeded", stack.log
        assert job["recipe"]["output"]["uri"] == f"s3://models/outputs/alice/{job['id']}"

        link = api.get(f"/v1/jobs/{job['id']}/files/model.safetensors").headers["Location"]
        assert link.startswith(stack.on_host(services["api"]["environment"]["CKPTFORGE_S3_PUBLIC_URL"]))
        assert fetch(link.partition("?")[0]).status_code == 403
        assert_identical(load(fetch(link).content), example_weights())

        elsewhere = api.post("/v1/jobs", json={"recipe": {"source": "s3://private/model"}})
        assert (elsewhere.status_code, "read_roots of the key alice" in elsewhere.text) == (403, True)
        operator = {"Authorization": f"Bearer {services['api']['environment']['CKPTFORGE_API_KEYS']}"}
        assert [listed["owner"] for listed in api.get("/v1/jobs", headers=operator).json()["data"]] == ["alice"]

        assert stack.run("bucket", *services["bucket"]["command"]).wait() == 0  # as on every later `up`


def test_every_setting_is_documented():
    manual = (ROOT / "docs/deployment.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name.upper()}` |" not in manual] == []


@pytest.mark.parametrize("permission", ["kms:Decrypt", "kms:GenerateDataKey", "s3express:CreateSession"])
def test_what_encrypted_and_directory_buckets_need_is_documented(permission):
    assert f"| `{permission}` |" in (ROOT / "docs/deployment.md").read_text()
