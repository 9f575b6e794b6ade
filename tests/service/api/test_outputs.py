"""An output after its job, through the routes, the client and the commands."""

import io
import json
import os
import tarfile
import time

import httpx
import pytest
import torch
from typer.testing import CliRunner

from ckptforge.cli.app import make_app
from ckptforge.client import download_shared
from ckptforge.publication.audit import audit
from tests.service.client.kit import KEY
from tests.service.publication.kit import OUT, model
from tests.support.checks import EXAMPLE, contents, refused, save_model
from tests.support.ledgers import run_next_job
from tests.support.service import fetch, http_client
from tests.support.teams import Team, save_run

WITH_KEY = {"Authorization": "Bearer one"}


@pytest.fixture
def api(open_api):
    api = open_api(api_keys="one")
    api.headers.update(WITH_KEY)
    return api


@pytest.fixture
def run(api, tmp_path):
    def converted(output, value=1, training=None, **labels):
        recipe = {"source": str(model(tmp_path / f"in{value}", value)), "training": training}
        recipe["output"] = {"uri": str(output), "if_exists": "replace"}
        job = api.post("/v1/jobs", json={"recipe": recipe, "metadata": labels}).json()
        run_next_job(api.app.state.service.ledger, api.app.state.service.settings)
        return f"/v1/jobs/{job['id']}"

    return converted


def refusal(reply):
    return reply.status_code, reply.json()["code"]


def anonymously(api, url, **headers):
    return api.get(url, headers={"Authorization": "", **headers})


def prune(api, **request):
    result = api.post("/v1/outputs/prune", json={"run": "exp", **request}).json()
    return {kind: [item["uri"].rpartition("/")[2] for item in result[kind]] for kind in ("kept", "deleted", "skipped")}


def test_an_output_is_present_then_replaced_then_gone(api, run, tmp_path):
    first = run(tmp_path / "out")
    assert api.get(f"{first}/output").json()["state"] == "present"
    second = run(tmp_path / "out", 2, {"run": "exp", "step": 5, "saved_at": 1})
    successor = {"job_id": second.rpartition("/")[2], "run": "exp", "step": 5}
    assert api.get(f"{first}/output").json()["replaced_by"] == successor
    assert refusal(api.delete(f"{first}/output")) == (410, "output_gone")
    assert [api.delete(f"{second}/output").json()["state"] for _ in range(2)] == ["gone", "gone"]
    assert [event["type"] for event in api.get(f"{second}/events").json()["data"]][-2:] == [
        "succeeded",
        "output_deleted",
    ]
    assert not (tmp_path / "out").exists()


def test_a_job_that_wrote_nothing_deletes_nothing(api, run, tmp_path):
    run(tmp_path / "out")
    job = api.post("/v1/jobs", json={"recipe": {"source": str(EXAMPLE), "output": str(tmp_path / "out")}})
    assert refusal(api.delete(f"{job.headers['location']}/output")) == (409, "not_finished")
    api.post(f"{job.headers['location']}/cancel")
    assert refusal(api.delete(f"{job.headers['location']}/output")) == (404, "not_found")
    assert audit(str(tmp_path / "out")).intact


def test_an_output_that_now_lies_outside_the_roots_is_out_of_reach(api, open_api, run, tmp_path):
    job = run(tmp_path / "out", run="exp")
    link = api.post(f"{job}/share").json()["url"]
    narrower = open_api(api_keys="one", write_roots=str(tmp_path / "elsewhere"))
    for method, route in (
        ("GET", f"{job}/output"),
        ("DELETE", f"{job}/output"),
        ("POST", f"{job}/share"),
        ("GET", link),
    ):
        assert refusal(narrower.request(method, route, headers=WITH_KEY)) == (403, "access_denied")
    assert audit(str(tmp_path / "out")).intact


def test_pruning_goes_by_step_and_counts_only_whole_outputs(api, run, tmp_path):
    for name, step in (("30", 30), ("100", "100"), ("100.pt", 100), ("200", 200), ("5", 5), ("20", 20), ("end", "end")):
        run(tmp_path / name, run="exp", step=step)
    run(tmp_path / "other", run="other", step=1)
    (tmp_path / "200/merges.txt").unlink()
    (tmp_path / "5/merges.txt").write_text("edited")
    expected = {"kept": ["200", "100.pt", "100", "30"], "deleted": ["20"], "skipped": ["5"]}
    assert prune(api, keep_last=2, dry_run=True) == expected
    assert prune(api, keep_last=2) == expected
    assert prune(api, keep_last=2) == expected | {"deleted": []}
    assert [name for name in ("20", "5", "30", "end", "other") if not (tmp_path / name).exists()] == ["20"]


def test_named_keys_prune_only_their_own_runs_and_batches(tmp_path):
    team, batches = Team(tmp_path), {}
    for name in ("alice", "bob"):
        source = {"uri": str(save_run(tmp_path / name / "run", [5, 20, 100])), "checkpoint": "all"}
        recipe = {"source": source, "output": f"{tmp_path}/shared/{name}/{{step}}"}
        batches[name] = team.client(name).submit_batch(recipe, metadata={"run": "exp"})
    for _ in range(6):
        team.run_next_job()
    with refused("not_found"):
        team.client("bob").prune(batch=batches["alice"].id, keep_last=1)
    with refused("not_found"):
        team.client("bob").prune("exp", owner="alice", keep_last=1)
    with refused("ambiguous_input", "alice", "bob"):
        team.client("ops").prune("exp", keep_last=1)
    team.client("alice").prune("exp", keep_last=2)
    team.client("ops").prune(batch=batches["bob"].id, keep_last=1)
    left = sorted(str(path.relative_to(tmp_path / "shared")) for path in tmp_path.glob("shared/*/*"))
    assert left == ["alice/100", "alice/20", "bob/100"]

    recipe = {"source": tmp_path / "bob/run/checkpoint-5", "output": {"uri": tmp_path / "shared/alice/20"}}
    recipe["output"]["if_exists"] = "replace"
    rival = team.client("bob").submit(recipe)
    team.run_next_job()
    seen = [team.client(name).job(batches["alice"].jobs[1].id).output_status() for name in ("alice", "ops")]
    assert [(status.state, status.replaced_by.job_id) for status in seen] == [
        ("replaced", None),
        ("replaced", rival.id),
    ]


def test_steps_that_only_the_sources_tell_and_an_output_out_of_reach(api, open_api, tmp_path):
    run = save_run(tmp_path / "run", [1, 2, 3])
    for step, folder in ((2, "in"), (3, "outside"), (1, "in")):
        recipe = {"source": f"{run}/checkpoint-{step}", "output": f"{tmp_path}/{folder}/{step}"}
        api.post("/v1/jobs", json={"recipe": recipe, "metadata": {"run": "exp"}})
        run_next_job(api.app.state.service.ledger, api.app.state.service.settings)
    narrower = open_api(write_roots=str(tmp_path / "in"))
    assert prune(narrower, keep_last=1) == {"kept": ["2"], "deleted": ["1"], "skipped": ["3"]}


def test_a_run_that_went_back_keeps_its_latest_save(api, run, tmp_path):
    for step, saved_at in ((10, 3), (20, 2)):
        run(tmp_path / str(step), training={"run": "exp", "step": step, "saved_at": saved_at}, run="exp", step=step)
    expected = {"kept": ["10"], "deleted": ["20"], "skipped": []}
    assert prune(api, keep_last=1, dry_run=True) == expected
    run(tmp_path / "by-hand", run="exp", step=15)
    run(tmp_path / "10.pt", training={"run": "exp", "step": 10, "saved_at": 4}, run="exp", step=10)
    assert prune(api, keep_last=1) == expected | {"kept": ["10.pt", "10"]}


@pytest.mark.parametrize("best", [50_000, "best"], ids=["an output without {step}", "a tag without a number"])
def test_pruning_leaves_a_hooks_best_model_among_its_numbered_saves(api, run, tmp_path, best):
    for name, step, saved_at in (("50000", 50_000, 1), ("best", best, 1), ("060000", 60_000, 2), ("70000", 70_000, 3)):
        run(tmp_path / name, training={"run": "exp", "step": step, "saved_at": saved_at}, run="exp", step=step)
    assert prune(api, keep_last=1) == {"kept": ["70000"], "deleted": ["060000", "50000"], "skipped": []}
    assert audit(str(tmp_path / "best")).intact


def test_a_hooks_saves_that_are_all_named_otherwise_are_pruned_in_their_order(api, run, tmp_path):
    for name, step in (("late", 60_000), ("early", 50_000)):
        run(tmp_path / name, training={"run": "exp", "step": step, "saved_at": step}, run="exp", step=step)
    assert prune(api, keep_last=1) == {"kept": ["late"], "deleted": ["early"], "skipped": []}


def test_a_retry_is_pruned_only_if_its_original_would_be(tmp_path):
    team, run = Team(tmp_path), save_run(tmp_path / "alice/run", [1, 2])
    client, out, labels = team.client("alice"), tmp_path / "alice/out", {"metadata": {"run": "exp"}}
    batch = client.submit_batch({"source": {"uri": run, "checkpoint": "all"}, "output": f"{out}/{{step}}"}, **labels)
    for job in (batch.jobs[0], client.submit({"source": run / "checkpoint-1", "output": out / "release"}, **labels)):
        job.cancel().retry().cancel().retry()
    for _ in range(3):
        team.run_next_job()
    client.prune("exp", keep_last=1)
    assert sorted(path.name for path in out.iterdir()) == ["2", "release"]


def test_an_unnamed_keys_run_can_be_told_from_its_namesake(tmp_path):
    team, run = Team(tmp_path, read_roots=str(tmp_path)), save_run(tmp_path / "shared/run", [1])
    jobs = [team.submit(name, run, metadata={"run": "exp"}).json()["id"] for name in ("alice", "unnamed")]
    for _ in jobs:
        team.run_next_job()
    with refused("ambiguous_input", '""'):
        team.client("unnamed").prune("exp", keep_last=1)
    assert [status.job_id for status in team.client("unnamed").prune("exp", owner="", keep_last=1).kept] == jobs[1:]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"keep_last": 0}, 422),
        ({"keep_last": True}, 422),
        ({"keep_last": 1, "dryrun": True}, 422),
        ({"keep_last": 1, "run": None}, 422),
        ({"keep_last": 1}, 404),
    ],
)
def test_a_mistaken_pruning_is_refused(api, body, status):
    assert api.post("/v1/outputs/prune", json={"run": "exp", **body}).status_code == status


@pytest.mark.parametrize("store", ["disk", "bucket"])
def test_a_link_serves_the_whole_model_and_never_its_successor(api, run, tmp_path, direct, store):
    out = tmp_path / "out" if store == "disk" else OUT
    job = run(out)
    files = contents(out) if store == "disk" else direct.contents("out")
    link = api.post(f"{job}/share").json()["url"]
    archive = anonymously(api, link).content
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert {member.name: tar.extractfile(member).read() for member in tar} == {
            f"out/{name}": data for name, data in files.items()
        }
        assert tar.getnames()[-2:] == ["out/model.safetensors", "out/ckptforge.json"]
    for header, part in (("500-1700", archive[500:1701]), ("1537-", archive[1537:]), ("-9", archive[-9:])):
        assert anonymously(api, link, Range=f"bytes={header}").content == part
    assert anonymously(api, link, Range=f"bytes={len(archive)}-").status_code == 416
    assert anonymously(api, f"{link}/files/merges.txt").content == b"1"
    assert refusal(anonymously(api, f"{link}/files/..%2Fin1%2Fmerges.txt")) == (404, "not_found")
    run(out, 2)
    for route in ("", "/files", "/files/merges.txt", "/files/model.safetensors"):
        assert refusal(anonymously(api, link + route)) == (410, "output_gone")


def test_no_moment_of_a_replace_lets_a_link_serve_the_new_weights(api, run, direct):
    link, old = api.post(f"{run(OUT)}/share").json()["url"], direct.contents("out")["model.safetensors"]
    snapshots, served = [], set()
    direct.after = lambda request: (
        request.operation == "CompleteMultipartUpload" and snapshots.append(direct.snapshot())
    )
    run(OUT, 2)
    for snapshot in snapshots:
        direct.restore(snapshot)
        reply = anonymously(api, f"{link}/files/model.safetensors")
        served.add(reply.content if reply.is_success else reply.status_code)
    assert served == {old, 410}


def test_a_large_file_without_its_stamp_is_served_to_its_owner_but_not_by_a_link(api, run, tmp_path, monkeypatch):
    monkeypatch.setattr("ckptforge.publication.survey._HASHED_AT_A_GLANCE", 0)
    job = run(tmp_path / "out")
    link = api.post(f"{job}/share").json()["url"]
    os.utime(tmp_path / "out/model.safetensors", ns=(0, 0))
    assert [api.get(f"{route}/files/model.safetensors").status_code for route in (job, link)] == [200, 410]


def test_a_link_ends_with_its_time_or_its_key_and_opens_nothing_else(api, open_api, run, tmp_path, monkeypatch):
    job, other = run(tmp_path / "out"), run(tmp_path / "other")
    link = api.post(f"{job}/share", json={"expires_in": 60}).json()["url"]
    job_id, expires, _ = link.rpartition("/")[2].split("-")
    forged = [link.replace(job_id, other.rpartition("/")[2]), link.replace(expires, str(int(expires) + 1)), link[:-1]]
    assert {refusal(api.get(url)) for url in forged} == {(401, "invalid_link")}
    assert refusal(open_api(api_keys="two").get(link)) == (401, "invalid_link")
    assert api.post(f"{job}/share", json={"expires_in": 31 * 86_400}).status_code == 422
    keyless = open_api()
    assert keyless.get(keyless.post(f"{job}/share").json()["url"]).status_code == 200
    monkeypatch.setattr(time, "time", lambda: int(expires))
    assert refusal(api.get(link)) == (410, "link_expired")


def test_a_link_waits_out_a_faulty_keys_file(tmp_path):
    team = Team(tmp_path)
    job = team.client("alice").submit({"source": save_run(tmp_path / "alice/run", [1])})
    team.run_next_job()
    link, keys = job.share().url, team.settings.keys_path.read_text()
    team.settings.keys_path.write_text(f"{keys}- name: [")
    assert refusal(team[None].get(link)) == (503, "unavailable")
    team.settings.keys_path.write_text(keys)
    assert team[None].get(link).status_code == 200


def test_a_download_breaks_off_when_its_model_is_replaced(service, client):
    def publish(value):
        source = save_model(service.folder / f"wide{value}", {"wide": torch.full((2**23,), value, dtype=torch.int32)})
        output = {"uri": service.folder / "shared-wide", "if_exists": "replace"}
        return client.submit({"source": source, "output": output}).wait(120)

    received = bytearray()
    with http_client() as http, http.stream("GET", publish(1).share().url) as reply:
        publish(0x7F7F7F7F)
        with pytest.raises(httpx.RemoteProtocolError):
            any(map(received.extend, reply.iter_bytes()))
    assert (b"\1\0\0\0" * 2 in received, b"\x7f" in received) == (True, False)


def test_the_commands_and_a_colleague_with_no_key(service, client, bucket, tmp_path, monkeypatch):
    def command(*arguments, status=0, key=KEY):
        environment = {"CKPTFORGE_URL": service.url, "CKPTFORGE_API_KEY": key}
        result = CliRunner().invoke(make_app(), ["outputs", *arguments], env=environment)
        assert result.exit_code == status, result.output
        return result.stdout

    recipes = ({"source": EXAMPLE, "output": f"{bucket.uri}/step-{step}"} for step in (1, 2))
    old, new = [client.submit(recipe, metadata={"run": bucket.key}).wait(120) for recipe in recipes]
    link = command("share", new.id, "--expires-in", "2h").strip()
    monkeypatch.chdir(tmp_path)
    command("download", link, key="")
    assert contents(tmp_path / "step-2") == contents(bucket.download("step-2", tmp_path / "direct"))
    assert len(fetch(link).content) % 512 == 0

    assert f"deleted       {old.id}" in command("prune", "--run", bucket.key, "--keep-last", "1")
    assert command("status", old.id, status=1).startswith("gone")
    assert json.loads(command("status", new.id, "--json"))["state"] == "present"
    command("delete", new.id)
    assert bucket.names("step-1") + bucket.names("step-2") == []
    with refused("output_gone"):
        download_shared(link, tmp_path / "late")
