"""Requests as people type them. None may cost a model, or quietly mean something else."""

import time
from datetime import datetime, timedelta
from unicodedata import normalize

import pytest
from typer.testing import CliRunner

from ckptforge import Client
from ckptforge.api.keys_file import KeysFile, add_key, remove_key
from ckptforge.cli.app import make_app
from ckptforge.storage.roots import NamedKey
from tests.support.checks import EXAMPLE, refused, save_model
from tests.support.teams import URL, Team, save_run, weights_at

AS_A_SHELL_SORTS = (1000, 1500, 500)


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


@pytest.fixture
def convert(team):
    def run(step, /, **labels):
        source = save_model(team.folder / f"alice/ckpt-{step}", weights_at(step))
        job = team.submit("alice", source, team.folder / f"shared/{step}", metadata={"run": "exp", **labels}).json()
        team.run_next_job()
        return job["id"]

    return run


def outputs_of(team):
    return sorted(int(path.name) for path in (team.folder / "shared").iterdir())


def test_a_step_counts_however_its_label_spells_it(team, convert):
    for step, label in ((1000, " 1000\r"), (1500, 1500.0), (700, "700.0"), (500, "checkpoint-500")):
        convert(step, step=label)
    team.client("alice").prune("exp", keep_last=2)
    assert outputs_of(team) == [1000, 1500]


@pytest.mark.parametrize(("labels", "cause"), [({}, "submitted after"), ({"step": "1k"}, "'1k'")])
def test_pruning_does_not_go_by_submission_where_that_is_in_doubt(team, convert, labels, cause):
    for step in AS_A_SHELL_SORTS:
        convert(step, **labels)
    with refused("ambiguous_input", cause):
        team.client("alice").prune("exp", keep_last=1)
    assert outputs_of(team) == sorted(AS_A_SHELL_SORTS)


def test_jobs_with_no_step_are_pruned_by_submission(team, convert):
    for step in (900, 1000):
        convert(step)
    team.client("alice").prune("exp", keep_last=1)
    assert outputs_of(team) == [1000]


def test_a_dry_run_asked_for_in_the_wrong_place_does_nothing(team, convert):
    job, _ = (f"/v1/jobs/{convert(step, step=step)}" for step in (1, 2))
    for method, route, body in (
        ("POST", "/v1/outputs/prune?dry_run=true", {"run": "exp", "keep_last": 1}),
        ("POST", "/v1/jobs?dry_run=true", {"recipe": {"source": f"{team.folder}/alice/ckpt-1"}}),
        ("DELETE", f"{job}/output?dry_run=true", None),
        ("DELETE", f"{job}/output", {"dry_run": True}),
        ("POST", f"{job}/retry", {"dry_run": True}),
    ):
        assert team["alice"].request(method, route, json=body).json()["code"] == "invalid_request", route
    assert (outputs_of(team), len(list(team.client("alice").jobs()))) == ([1, 2], 2)


def test_a_dry_run_of_every_checkpoint_plans_the_last(api, tmp_path):
    def preview(run, output):
        recipe = {"source": {"uri": str(run), "checkpoint": "all"}, "output": f"{tmp_path}/{output}"}
        return api.post("/v1/jobs", json={"recipe": recipe, "dry_run": True}).json()

    runs = save_run(tmp_path / "run", AS_A_SHELL_SORTS), EXAMPLE  # the example has DeepSpeed's tags
    assert [preview(run, "{step}")["step"] for run in runs] == [1500, 3]
    assert "{step}" in preview(EXAMPLE, "one-place")["detail"]


def test_a_dry_run_of_every_checkpoint_is_repeated_as_it_was_asked_for(team):
    client, run = team.client("alice"), save_run(team.folder / "alice/run", [1, 2])

    def preview(checkpoint="all"):
        return client.submit({"source": {"uri": run, "checkpoint": checkpoint}}, dry_run=True, idempotency_key="k")

    first = preview()
    save_run(run, [3])
    assert (preview().id, first.step, first.cancel().retry().step) == (first.id, 2, 3)
    with refused("idempotency_key_reused"):
        preview(2)


def test_a_repeated_request_finds_its_job_once_the_run_has_gone(team):
    run = save_run(team.folder / "alice/gone", [1])
    recipe = {"source": {"uri": run, "checkpoint": "latest"}, "output": team.folder / "alice/kept/{step}"}
    first = team.client("alice").submit(recipe, idempotency_key="gone")
    run.rename(run.with_name("elsewhere"))
    assert team.client("alice").submit(recipe, idempotency_key="gone").id == first.id


@pytest.mark.parametrize("value", [None, [1], "x" * 513], ids=["null", "list", "long"])
def test_a_label_of_another_kind_gets_one_complaint_that_shows_it(team, value):
    with refused("invalid_recipe", f"true or false, not {value!r:.40}") as refusal:
        team.client("alice").submit({"source": team.folder / "alice"}, metadata={"a": value})
    assert str(refusal.value).count("metadata") == 1


def test_a_job_is_found_by_dates_and_words_as_they_are_typed(team):
    run = save_run(team.folder / "alice" / normalize("NFD", "modèle"), [1])
    batch = team.client("alice").submit_batch({"source": {"uri": run, "checkpoint": "all"}})
    created = batch.jobs[0].created_at

    def count(query):
        return len(team["alice"].get(f"/v1/jobs/?{query}").raise_for_status().json()["data"])

    words = ("q=modèle", f"q={batch.id}", "owner=alice%20", f"batch={batch.id}%0D", "created_after=")
    assert [count(query) for query in words] == [1] * len(words)
    assert count(f"created_after={created + timedelta(1):%Y%m%d}") == 0
    in_two_hours = f"{created + timedelta(hours=2):%Y-%m-%dT%H:%M}"
    assert [count(f"created_after={in_two_hours}{zone}") for zone in ("+03:00", "%2B0300", "-03:00", "")] == [
        1,
        1,
        0,
        0,
    ]
    assert "2026-03-01" in team["alice"].get("/v1/jobs?created_after=2099").json()["detail"]


def test_the_client_and_the_commands_take_what_was_pasted(team, convert, monkeypatch):
    client, job = team.client("alice"), convert(1)
    monkeypatch.setattr("ckptforge.client.Client", lambda url: client)

    def command(*arguments):
        return CliRunner().invoke(make_app(), arguments).output

    shown = client.job(f"{job}\r").model_dump(mode="json")["created_at"]
    for option in (("--created-after", shown), ("--created-after", "2020-03-01 10:00:00"), ("--metadata", "run = exp")):
        assert job in command("jobs", "list", *option)
    assert "twice" in command("jobs", "list", "--metadata", "run=a", "--metadata", "run=exp")
    assert "30d at most" in command("outputs", "share", job, "--expires-in", "60d")
    assert "a job's id" in command("batches", "show", job)
    assert Client(f"{URL}/#/jobs/{job}", "\ufeffkey\r\n").url == URL


def test_a_datetime_without_a_zone_is_local_time(team, convert, monkeypatch):
    job = convert(1)
    try:
        with monkeypatch.context() as patched:
            patched.setenv("TZ", "JST-9")
            time.tzset()
            an_hour_ago = datetime.now() - timedelta(hours=1)  # noqa: DTZ005
            found = list(team.client("alice").jobs(created_after=an_hour_ago))
    finally:
        time.tzset()
    assert [each.id for each in found] == [job]


def test_mistyped_roots_and_a_keys_file_in_utf_16_are_named(tmp_path):
    path = tmp_path / "keys.yaml"
    for root, cause in (("/runs/a,/runs/b", "comma"), ("s3://a, s3://b", "comma"), ("s3://runs/*", "pattern")):
        with refused("invalid_setting", cause):
            add_key(path, NamedKey("alice", [root]))
    add_key(path, NamedKey("alice", ["s3://runs/alice/ "]))
    path.write_text(path.read_text(), "utf-16")
    assert KeysFile(path).callers()[0].key.read_roots == ["s3://runs/alice"]
    with refused("invalid_setting", "UTF-8"):
        remove_key(path, "alice")


@pytest.mark.parametrize("empty", ["\ufeff", "\ufeff\r\n", "\ufeff[]\r\n", "# Ours\n[]\n", "---\n[]  # Ours\n"])
def test_a_keys_file_that_was_saved_empty_takes_a_key(tmp_path, empty):
    path = tmp_path / "keys.yaml"
    path.write_bytes(empty.encode())
    assert KeysFile(path).callers() == []
    add_key(path, NamedKey("alice"))
    assert [caller.key.name for caller in KeysFile(path).callers()] == ["alice"]
    assert ("# Ours" in path.read_text()) == ("# Ours" in empty)
