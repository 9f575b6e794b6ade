import hashlib
import json
import re
import shutil

import httpx
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from ckptforge import Recipe
from ckptforge.recipe.steps.catalog import STEP_BY_OP
from ckptforge.schemas.jobs import Job
from ckptforge.schemas.manifest import Manifest, Plan
from tests.support.checks import EXAMPLE
from tests.support.ledgers import run_next_job
from tests.support.servers import free_port
from tests.support.service import fetch

REQUEST = {"recipe": {"source": str(EXAMPLE)}}


def run(api, output=None, source=EXAMPLE, **fields):
    job = api.post("/v1/jobs", json={"recipe": {"source": str(source), "output": output}, **fields}).json()
    service = api.app.state.service
    run_next_job(service.ledger, service.settings)
    return api.get(f"/v1/jobs/{job['id']}").json()


def assert_problem(reply, status, code, mention=""):
    assert (reply.status_code, reply.json()["code"]) == (status, code), reply.text
    assert reply.headers["content-type"] == "application/problem+json"
    assert mention in reply.json()["detail"]


def test_a_job_gets_its_defaults_and_its_id(api, tmp_path):
    reply = api.post("/v1/jobs", json=REQUEST)
    job = reply.json()
    assert (reply.status_code, job["status"], job["attempt"]) == (202, "queued", 0)
    assert job["recipe"]["output"]["uri"] == f"{tmp_path}/outputs/{job['id']}"
    assert api.get(reply.headers["location"]).json() == job


def test_a_body_may_be_yaml_or_lack_its_content_type(api):
    assert api.post("/v1/jobs", content=json.dumps(REQUEST)).status_code == 202
    assert api.post("/v1/jobs", content=f"recipe:\n  source: {EXAMPLE}\n".encode("utf-16")).status_code == 202
    checked = api.post("/v1/recipes/check", content="{source: a, output: {dtype: BF16}}").json()
    assert (checked["source"], checked["output"]["dtype"]) == ({"uri": "a"}, "bfloat16")


@pytest.mark.parametrize(
    ("body", "mention"),
    [
        ("", "empty"),
        ("{", "Not valid JSON"),
        ('{"source": "a"}', '{"recipe"'),
        ('{"recipe": {"source": "a"}, "dryrun": true}', "dry_run"),
        ('{"recipe": {"source": "a"}, "timeout_seconds": NaN}', "timeout_seconds"),
        ('{"recipe": {"source": "a"}, "metadata": {"a": [1]}}', "metadata"),
        ('{"recipe": {"source": "s3://key:hunter2@bucket/a"}}', "Credentials"),
    ],
)
def test_a_bad_request_is_explained_and_never_repeated(api, body, mention):
    reply = api.post("/v1/jobs", content=body)
    assert_problem(reply, 422, "invalid_recipe", mention)
    assert "hunter2" not in reply.text
    assert api.get("/v1/jobs").json() == {"data": [], "has_more": False}


def test_faults_point_at_their_field(api):
    reply = api.post("/v1/jobs", json={"recipe": {"source": "a", "steps": [{"op": "drop", "match": "("}]}})
    assert [fault["pointer"] for fault in reply.json()["errors"]] == ["/recipe/steps/0/match"]


def test_other_errors_are_problems_too(api):
    assert_problem(api.get("/v1/jobs/nope"), 404, "not_found")
    assert_problem(api.get("/v2"), 404, "not_found")
    assert_problem(api.delete("/v1/jobs"), 405, "method_not_allowed")
    assert_problem(api.get("/v1/jobs?limit=0"), 422, "invalid_request", "limit")
    assert_problem(api.get("/v1/jobs?staus=failed"), 422, "invalid_request", "status")
    assert_problem(api.post("/v1/jobs", content=iter([b" " * 2**20, b" "])), 413, "body_too_large")


def test_a_full_queue_still_answers_a_repeat(open_api):
    api = open_api(max_queued=1)
    first = api.post("/v1/jobs", json=REQUEST, headers={"Idempotency-Key": "a"})
    full = api.post("/v1/jobs", json=REQUEST)
    assert_problem(full, 429, "queue_full")
    assert full.headers["retry-after"]
    again = api.post("/v1/jobs", json=REQUEST, headers={"Idempotency-Key": '"a"'})
    assert (again.status_code, again.json()["id"]) == (200, first.json()["id"])


def test_polls_honour_etags(api):
    job_url = api.post("/v1/jobs", json=REQUEST).headers["location"]
    tags = {url: api.get(url).headers["etag"] for url in (job_url, f"{job_url}/events", "/v1/jobs", "/v1/workers")}
    assert {api.get(url, headers={"If-None-Match": f"W/{tag}"}).status_code for url, tag in tags.items()} == {304}
    api.post(f"{job_url}/cancel")
    assert {api.get(url, headers={"If-None-Match": tag}).status_code for url, tag in tags.items()} == {200}


def test_retry_makes_a_new_job_with_its_own_output(api, tmp_path):
    request = {"recipe": {"source": str(EXAMPLE), "output": f"{tmp_path}/{{job_id}}"}, "metadata": {"run": 7}}
    old = api.post("/v1/jobs", json=request).json()["id"]
    assert_problem(api.post(f"/v1/jobs/{old}/retry"), 409, "not_finished")
    api.post(f"/v1/jobs/{old}/cancel")
    new = api.post(f"/v1/jobs/{old}/retry").json()
    assert (new["retry_of"], new["metadata"]) == (old, {"run": 7})
    assert new["recipe"]["output"]["uri"] == f"{tmp_path}/{new['id']}"
    assert len(api.get("/v1/jobs?metadata.run=7").json()["data"]) == 2


def test_a_result_is_a_manifest_or_a_plan(api, tmp_path):
    planned = Job.model_validate(run(api, dry_run=True))
    assert type(planned.result) is Plan
    assert not (tmp_path / "outputs").exists()
    done = Job.model_validate(run(api))
    assert type(done.result) is Manifest
    assert done.progress.bytes_done == done.progress.bytes_total == planned.result.stats.bytes_written
    assert [job["result"] for job in api.get("/v1/jobs?results=false").json()["data"]] == [None, None]
    page = api.get(f"/v1/jobs/{done.id}/events?after=1&limit=1").json()
    assert ([event["type"] for event in page["data"]], page["has_more"]) == (["started"], True)


@pytest.mark.parametrize("dry_run", [False, True])
def test_broken_unicode_in_a_checkpoint_breaks_neither_its_job_nor_the_list(api, tmp_path, dry_run):
    torch.save({"weight": torch.ones(2), "note\udc80": "text"}, tmp_path / "a.pt")
    job = run(api, source=tmp_path / "a.pt", dry_run=dry_run)
    assert r"note\udc80" in job["result"]["warnings"][0]
    assert api.get("/v1/jobs").json()["data"] == [job]


def test_files_are_served_whole_and_by_range(api):
    job = run(api)
    files = f"/v1/jobs/{job['id']}/files"
    for file in job["result"]["files"]:
        assert hashlib.sha256(api.get(f"{files}/{file['name']}").content).hexdigest() == file["sha256"]
    part = api.get(f"{files}/model.safetensors", headers={"Range": "bytes=8-19"})
    assert (part.status_code, part.content) == (206, b'{"__metadata')
    assert api.get(f"{files}/ckptforge.json").json() == job["result"]
    for name in ("other", "..%2F..%2Fledger.db", "%2Fetc%2Fpasswd"):
        assert_problem(api.get(f"{files}/{name}"), 404, "not_found")


def test_a_replaced_or_removed_output_is_not_served_as_the_old_one(api, tmp_path):
    first, second = (run(api, {"uri": str(tmp_path / "out"), "if_exists": "replace"}) for _ in range(2))
    assert_problem(api.get(f"/v1/jobs/{first['id']}/files/config.json"), 410, "output_gone")
    assert api.get(f"/v1/jobs/{second['id']}/files/config.json").status_code == 200
    (tmp_path / "out/ckptforge.json").write_text("something else")
    assert_problem(api.get(f"/v1/jobs/{second['id']}/files/config.json"), 410, "output_gone")
    shutil.rmtree(tmp_path / "out")
    assert_problem(api.get(f"/v1/jobs/{second['id']}/files/config.json"), 410, "output_gone")


def test_a_file_in_a_bucket_is_a_redirect_under_the_public_name(open_api, bucket, seaweedfs):
    api = open_api(s3_public_url=seaweedfs.url.replace("127.0.0.1", "localhost"))
    job = run(api, f"{bucket.uri}/out")
    reply = api.get(f"/v1/jobs/{job['id']}/files/model.safetensors")
    assert (reply.status_code, httpx.URL(reply.headers["location"]).host) == (307, "localhost")
    assert fetch(reply.headers["location"]).content == bucket.get("out/model.safetensors")


def test_metrics_count_jobs_and_bytes(api):
    job = run(api)
    api.post("/v1/jobs", json={**REQUEST, "device": "cuda"})
    families = text_string_to_metric_families(api.get("/metrics").text)
    found = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert found["ckptforge_jobs_total", "succeeded"] == found["ckptforge_queued_jobs", "cuda"] == 1
    assert found["ckptforge_bytes_total", "written"] == job["result"]["stats"]["bytes_written"]
    assert found["ckptforge_job_seconds_bucket", "+Inf"] == 1


def test_readiness_follows_the_ledger_and_reports_the_broker(open_api):
    api = open_api(broker_url=f"redis://127.0.0.1:{free_port()}/0")
    assert api.get("/readyz").json() == {"status": "ok", "broker": "unreachable", "workers": 0}
    assert api.post("/v1/jobs", json=REQUEST).status_code == 202


def test_openapi_has_every_step_with_a_valid_example(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    assert not re.search('"(gt|ge|lt|le)":', json.dumps(schemas)), "a bound in pydantic's words, not JSON Schema's"
    for op, step in STEP_BY_OP.items():
        schema = schemas[step.__name__]
        assert schema["description"]
        assert Recipe.parse({"source": "a", "steps": schema["examples"]}).steps[0].op == op
