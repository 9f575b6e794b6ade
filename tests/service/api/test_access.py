import logging
import shutil

import pytest

from ckptforge import Recipe
from ckptforge.api import files
from ckptforge.logs import _Formatter
from ckptforge.settings import Settings
from ckptforge_workers.engine import conversion
from ckptforge_workers.engine.conversion import RunOptions
from tests.support.checks import EXAMPLE, refused, run_cli
from tests.support.ledgers import run_next_job

REQUEST = {"recipe": {"source": str(EXAMPLE)}}
OPEN_ROUTES = {"/healthz", "/readyz"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def test_every_route_but_the_probes_needs_a_key(open_api):
    api = open_api(api_keys="one, two")
    paths = api.get("/openapi.json").json()["paths"]
    for path, methods in paths.items():
        for method in methods:
            for headers in ({}, bearer("on"), bearer("one,two"), {"Authorization": "Basic one"}):
                status = api.request(method, path, headers=headers).status_code
                assert status == (200 if path in OPEN_ROUTES else 401), path
    assert api.get("/v1/jobs", headers={**bearer("two"), "Host": "convert.example"}).status_code == 200


def test_idempotency_keys_belong_to_their_caller(open_api):
    api = open_api(api_keys="one,two")
    replies = [
        api.post("/v1/jobs", json=REQUEST, headers={**bearer(key), "Idempotency-Key": "k"}) for key in ("one", "two")
    ]
    assert [reply.status_code for reply in replies] == [202, 202]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 202),
        ({"Host": "[::1]:8000"}, 202),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9999"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example:8000", "Origin": "http://rebound.example:8000"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
    ],
)
def test_without_keys_a_web_page_cannot_submit(api, headers, status):
    assert api.post("/v1/jobs", json=REQUEST, headers=headers).status_code == status


def test_listening_beyond_loopback_needs_a_key():
    done = run_cli("serve", "--host", "0.0.0.0", "--port", "0")
    assert done.returncode == 2
    assert "CKPTFORGE_API_KEYS" in done.stderr


def test_a_signed_link_opens_one_file_for_a_while(open_api, monkeypatch):
    api = open_api(api_keys="one")
    job_url = api.post("/v1/jobs", json=REQUEST, headers=bearer("one")).headers["location"]
    run_next_job(api.app.state.service.ledger, api.app.state.service.settings)
    link = api.get(f"{job_url}/links/config.json", headers=bearer("one")).json()["url"]
    assert api.get(link).json()["model_type"] == "llama"
    assert api.get(link.replace("config.json", "model.safetensors")).status_code == 401
    assert api.get(link.replace("expires=", "expires=9")).status_code == 401
    monkeypatch.setattr(files, "_LINK_SECONDS", -1)
    assert api.get(api.get(f"{job_url}/links/config.json", headers=bearer("one")).json()["url"]).status_code == 401


@pytest.mark.parametrize(
    "recipe",
    [
        {"source": "OUTSIDE"},
        {"source": "INSIDE/../outside"},
        {"source": "INSIDE/link"},
        {"source": "INSIDE-but-longer"},
        {"source": "file://OUTSIDE"},
        {"source": "s3://allowed-not/a"},
        {"source": {"uri": "INSIDE", "base": "OUTSIDE"}},
        {"source": "INSIDE", "steps": [{"op": "merge_lora", "adapter": "OUTSIDE"}]},
        {"source": "INSIDE", "steps": [{"op": "merge_lora", "adapter_config": "OUTSIDE/c.json"}]},
        {"source": "INSIDE", "steps": [{"op": "average", "others": ["INSIDE", "OUTSIDE"]}]},
        {"source": "INSIDE", "steps": [{"op": "graft", "donor": "OUTSIDE", "match": "a"}]},
        {"source": "INSIDE", "output": "OUTSIDE/out"},
        {"source": "INSIDE", "output": "INSIDE/link/out"},
    ],
    ids=str,
)
def test_roots_bind_every_location(open_api, tmp_path, recipe):
    inside, outside = tmp_path / "inside", tmp_path / "outside"
    inside.mkdir()
    outside.mkdir()
    (inside / "link").symlink_to(outside)
    api = open_api(read_roots=f"{inside},s3://allowed", write_roots=str(inside), output_root=str(inside))
    body = str({"recipe": recipe}).replace("INSIDE", str(inside)).replace("OUTSIDE", str(outside))
    reply = api.post("/v1/jobs", content=body)
    assert (reply.status_code, reply.json()["code"]) == (403, "access_denied")
    assert "_ROOTS" in reply.json()["detail"]


def test_roots_bind_files_found_through_a_location(tmp_path):
    source = shutil.copytree(EXAMPLE, tmp_path / "inside/source")
    (tmp_path / "private.json").write_text("{}")
    (source / "tokenizer.json").symlink_to(tmp_path / "private.json")
    storage = Settings.checked({"read_roots": str(tmp_path / "inside")}).storage(None)
    with refused("access_denied", "tokenizer.json"):
        conversion.prepare(Recipe.parse({"source": source}), RunOptions(2**24, "cpu", storage))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MEMORY_BUDGET", "lots"),
        ("LEASE_SECONDS", "0"),
        ("WEBHOOK_SECRET", "hunter2"),
        ("READ_ROOTS", "ftp://hunter2@a"),
    ],
)
def test_a_bad_setting_is_named_but_not_shown(name, value):
    with refused("invalid_setting", f"CKPTFORGE_{name}") as caught:
        Settings.from_environment({f"CKPTFORGE_{name}": value})
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize("as_json", [False, True])
def test_a_log_record_is_one_line_without_secrets(as_json):
    message = "redis://:hunter2@host/0 and https://s3/key?X-Amz-Signature=hunter2&a=1\nforged line"
    line = _Formatter(as_json).format(logging.makeLogRecord({"msg": message, "levelname": "INFO", "job_id": "job_1"}))
    assert "job_1" in line
    assert "hunter2" not in line
    assert "\n" not in line
