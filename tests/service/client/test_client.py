import json
import pickle
import subprocess
import sys
from datetime import UTC, datetime
from uuid import uuid4

import httpx
import pytest
from standardwebhooks import Webhook

from ckptforge import Client, Recipe, verify_webhook
from tests.service.client.kit import KEY, meddled
from tests.support.checks import EXAMPLE, refused
from tests.support.servers import free_port

SECRET = "whsec_" + "c2VjcmV0" * 4


def park(client, **options):
    """A job that stays queued, since no worker has a GPU of its kind."""
    return client.submit({"source": EXAMPLE}, device="cuda", **options)


def test_relative_paths_mean_the_callers_folder(client, service, monkeypatch):
    (service.folder / "elsewhere").mkdir()
    monkeypatch.chdir(service.folder / "elsewhere")
    seen = []
    job = client.submit(Recipe(source=EXAMPLE, output="out")).wait(120, on_progress=seen.append)
    assert (service.folder / "elsewhere/out/model.safetensors").exists()
    assert (seen[0].finished, seen[-1].status) == (False, "succeeded")
    assert job.result.model.tensors == 20
    types = [event.type for event in job.events()]
    assert (types[0], types[-1]) == ("queued", "succeeded")


def test_wait_raises_the_jobs_error_and_retry_makes_a_new_job(client, service):
    job = client.submit({"source": service.folder / "absent"})
    with refused("source_not_found", job.id, "absent"):
        job.wait(120)
    again = job.retry()
    assert (again.retry_of, again.id == job.id) == (job.id, False)


def test_a_wait_that_runs_out_leaves_the_job_and_a_cancel_ends_it(client, slow_replies_count):
    job = park(client)
    with refused("not_finished", "queued", "cuda") as caught:
        job.wait(0.3)
    assert caught.value.retryable
    assert job.cancel().status == job.cancel().status == "canceled"
    with refused("canceled", job.id):
        job.wait()


def test_lists_go_across_pages(client, monkeypatch):
    monkeypatch.setattr("ckptforge.client.client._PAGE", 2)
    labels = {"run": uuid4().hex, "kept": True}
    ids = [park(client, metadata=labels).id for _ in range(5)][::-1]
    assert [job.id for job in client.jobs(metadata=labels)] == ids
    assert [job.cancel().id for job in client.jobs("queued", metadata=labels, limit=3)] == ids[:3]
    assert [job.id for job in client.jobs(["queued", "failed"], metadata=labels)] == ids[3:]


def test_lost_replies_make_one_job(client, service):
    def lose_two(request, reply):
        if len(requests) == 1:
            raise httpx.ReadTimeout("timed out")
        return httpx.Response(502, text="<html>") if len(requests) == 2 else None

    flaky, requests = meddled(service, lose_two)
    labels = {"run": uuid4().hex}
    job = park(flaky, metadata=labels)
    assert len(requests) == 3
    assert [listed.id for listed in client.jobs(metadata=labels)] == [job.id]


def test_a_wait_outlasts_an_outage_that_other_calls_would_not(service):
    def drop_three_polls(request, reply):
        if 2 <= len(requests) <= 4:
            raise httpx.ConnectError("refused")

    flaky, requests = meddled(service, drop_three_polls, retry_seconds=0)
    assert flaky.submit({"source": EXAMPLE}, dry_run=True).wait(120).result.dry_run
    assert len(requests) > 4


def test_a_refusal_is_not_repeated(service):
    once, requests = meddled(service, lambda *_: None)
    with refused("not_found"):
        once.job("job_none")
    assert len(requests) == 1


@pytest.mark.parametrize("kind", ["job", "batch"])
def test_an_id_that_would_name_another_route_is_not_sent(service, kind):
    client, requests = meddled(service, lambda *_: None)
    for typed in ("", " .. ", "../workers"):
        with refused("not_found", f"not a {kind}'s id"):
            getattr(client, kind)(typed)
    assert not requests


def test_an_idempotency_key_gives_the_same_job(client):
    key = uuid4().hex
    assert park(client, idempotency_key=key).id == park(client, idempotency_key=key).id
    with refused("idempotency_key_reused"):
        park(client, idempotency_key=key, dry_run=True)


def test_settings_come_from_the_environment_and_survive_pickling(service, sharded, monkeypatch):
    monkeypatch.setenv("CKPTFORGE_URL", f"{service.url}/")
    with refused("unauthorized", "CKPTFORGE_API_KEY"):
        Client().job(sharded.id)
    monkeypatch.setenv("CKPTFORGE_API_KEY", f"{KEY}\n")
    used = Client()
    used.job(sharded.id)
    assert pickle.loads(pickle.dumps(used)).job(sharded.id).status == "succeeded"
    assert KEY not in repr(used) + repr(sharded)


def test_a_service_that_is_down_or_is_something_else(service):
    url = f"http://127.0.0.1:{free_port()}"
    with refused("unavailable", url) as caught:
        Client(url, retry_seconds=0.3).job("job_1")
    assert caught.value.retryable
    with refused("unexpected_reply"):
        meddled(service, lambda *_: httpx.Response(200, text="<html>"))[0].job("job_1")


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://localhost", "http://", "http://me:hunter2@localhost"])
def test_a_bad_url_is_refused_unquoted(url):
    with refused("invalid_setting") as caught:
        Client(url)
    assert "hunter2" not in caught.value.message


def signed(body):
    now = datetime.now(UTC)
    signature = Webhook(SECRET).sign("msg_1", now, body)
    return {"Webhook-Id": "msg_1", "Webhook-Timestamp": str(int(now.timestamp())), "Webhook-Signature": signature}


def test_a_webhook_is_verified_and_parsed(sharded):
    message = {"type": "job.succeeded", "timestamp": "2030-01-01T00:00:00Z", "data": sharded.model_dump(mode="json")}
    body = json.dumps(message)
    assert verify_webhook(body.encode(), signed(body), SECRET).data.result == sharded.result
    with refused("access_denied"):
        verify_webhook(body.replace("job.succeeded", "job.failed"), signed(body), SECRET)
    with refused("invalid_setting", "CKPTFORGE_WEBHOOK_SECRET"):
        verify_webhook(body, signed(body))


@pytest.mark.parametrize(
    ("statement", "also_unwanted"),
    [
        ("from ckptforge import Client, verify_webhook; import ckptforge.hooks", []),
        ("import ckptforge_workers.cli", ["httpx", "pydantic"]),
    ],
)
def test_imports_stay_light(statement, also_unwanted):
    loaded = subprocess.check_output([sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"], text=True)
    unwanted = {"torch", "fastapi", "celery", "sqlalchemy", "boto3", "transformers", "lightning", *also_unwanted}
    assert not unwanted & set(loaded.split())
