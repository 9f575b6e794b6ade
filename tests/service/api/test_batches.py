import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from ckptforge import ConversionError
from ckptforge.ledger.leases import Ending
from ckptforge_workers.cli.app import app
from tests.support.checks import assert_identical, read_model, refused
from tests.support.ledgers import CPU_WORKER
from tests.support.teams import Team, save_run, weights_at

STEPS = [5, 20, 100]


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path, max_queued=5)


@pytest.fixture
def recipe(tmp_path):
    run = save_run(tmp_path / "alice/run", STEPS)
    return {"source": {"uri": str(run), "checkpoint": "all"}, "output": f"{tmp_path}/alice/out/{{step}}"}


def test_a_batch_converts_each_checkpoint_to_its_own_place(team, recipe):
    client = team.client("alice")
    batch = client.submit_batch(recipe, metadata={"run": "exp7"})
    assert [(job.step, job.batch, job.run) for job in batch.jobs] == [(step, batch.id, "exp7") for step in STEPS]
    with refused("not_finished", "3 of the 3"):
        batch.wait(0)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(batch.wait, 60)
        for _ in STEPS:
            team.run_next_job()
        assert waiting.result().counts == {"queued": 0, "running": 0, "succeeded": 3, "failed": 0, "canceled": 0}
    for step in STEPS:
        assert_identical(read_model(team.folder / f"alice/out/{step}"), weights_at(step))
    retried = client.batch(batch.id).jobs[1].retry()
    assert (retried.step, retried.batch, retried.recipe) == (20, None, batch.jobs[1].recipe)
    assert [job.step for job in client.jobs(run="exp7", order="step")] == [5, 20, 20, 100]


def test_cancel_ends_the_rest_and_waiting_names_a_failure(team, recipe):
    batch = team.client("alice").submit_batch(recipe)
    team.run_next_job()
    lease = team.ledger.leases.claim(CPU_WORKER)
    team.ledger.leases.release(lease, Ending(error=ConversionError("corrupt_checkpoint", "It is cut short.")))
    for _ in range(2):
        assert [job.status for job in batch.cancel().jobs] == ["succeeded", "failed", "canceled"]
    with refused("corrupt_checkpoint", "2 of the 3", "Step 20: It is cut short."):
        batch.wait()


def test_a_batch_is_made_once_and_whole_or_not_at_all(team, recipe):
    def submit(_=None, key="k", **fields):
        return team.client("alice").submit_batch(recipe, idempotency_key=key, **fields)

    with ThreadPoolExecutor(3) as threads:
        (batch_id,) = {batch.id for batch in threads.map(submit, range(3))}
    with refused("queue_full"):
        submit(key="another")
    save_run(team.folder / "alice/run", [200, 300, 400])
    assert (submit().id, len(list(team.client("alice").jobs()))) == (batch_id, 3)
    with refused("idempotency_key_reused", batch_id):
        submit(dry_run=True)
    with refused("limit_exceeded", "checkpoints is 6"):
        submit(key="another")


def test_what_cannot_be_a_batch_is_refused_and_queues_nothing(team, recipe):
    source, saved = recipe["source"], {"run": "a", "step": 1, "saved_at": 0}
    for route, changes, fields, mention in [
        ("jobs", {}, {}, "/v1/batches"),
        ("batches", {"source": source["uri"]}, {}, "checkpoint: all"),
        ("batches", {"output": str(team.folder / "alice/out")}, {}, "Put {step} in it"),
        ("batches", {"source": {**source, "uri": f"{source['uri']}/checkpoint-5"}}, {}, "Give the run's folder"),
        ("batches", {"training": saved}, {}, "training"),
        ("batches", {}, {"temporary_copy": source["uri"]}, "temporary_copy"),
    ]:
        reply = team["alice"].post(f"/v1/{route}", json={"recipe": recipe | changes, **fields})
        assert (reply.status_code, mention in reply.json()["detail"]) == (422, True), reply.text
    (team.folder / "alice/out").mkdir()
    (team.folder / "alice/out/100").symlink_to(team.folder / "bob")
    assert team["alice"].post("/v1/batches", json={"recipe": recipe}).status_code == 403
    assert team["ops"].get("/v1/jobs").json()["data"] == []


def test_the_commands(team, recipe, monkeypatch):
    monkeypatch.setattr("ckptforge.client.Client", lambda _: team.client("alice"))
    run = CliRunner().invoke
    batch = run(app, ["submit", recipe["source"]["uri"], recipe["output"], "--checkpoint", "all"]).stdout.strip()
    team.run_next_job()
    assert json.loads(run(app, ["batches", "show", batch, "--json"]).stdout)["counts"]["succeeded"] == 1
    assert run(app, ["batches", "cancel", batch]).stdout.startswith(f"Batch {batch}: 1 succeeded, 2 canceled")
    waited = run(app, ["batches", "show", batch, "--wait"])
    assert (waited.exit_code, [line.split()[0] for line in waited.stdout.splitlines()[2:]]) == (1, ["5", "20", "100"])
    filters = ["--batch", batch, "--owner", "alice", "--status", "canceled", "--created-after", "2020-01-01"]
    listed = run(app, ["jobs", "list", "out", *filters, "--source", recipe["source"]["uri"], "--json"])
    assert [job["step"] for job in json.loads(listed.stdout)["data"]] == [20, 100]
