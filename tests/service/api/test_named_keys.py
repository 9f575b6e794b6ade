import hashlib
import json

import pytest
import yaml
from typer.testing import CliRunner

from ckptforge.api.keys_file import KeysFile, add_key
from ckptforge.ledger.leases import Ending
from ckptforge.scheduling.attempts import remove_spent_copy
from ckptforge.settings import Settings
from ckptforge.storage.roots import NamedKey
from ckptforge_workers.cli.app import app
from tests.support.checks import refused, save_model
from tests.support.ledgers import CPU_WORKER
from tests.support.teams import Team, save_run, weights_at

HASH = "ab" * 32


@pytest.fixture
def team(tmp_path):
    for name in ("alice", "bob", "shared"):
        save_model(tmp_path / name / "model", weights_at(1))
    return Team(tmp_path)


def test_another_keys_job_or_batch_is_one_that_does_not_exist_on_every_route(team):
    source = {"uri": str(save_run(team.folder / "alice/run", [1])), "checkpoint": "all"}
    batch = team.submit("alice", source, route="/v1/batches").json()
    real = {"job_id": batch["jobs"][0]["id"], "batch_id": batch["id"]}
    team.run_next_job()
    paths = team[None].get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if "_id}" in path]
    for method, path in [*routes, ("get", "/v1/jobs?after={job_id}")]:
        found, missing = (
            team["bob"].request(method, path.format(name="model.safetensors", **ids))
            for ids in (real, dict.fromkeys(real, "nothing"))
        )
        assert found.status_code == 404, path
        assert found.text.replace(real["job_id"], "nothing").replace(real["batch_id"], "nothing") == missing.text
    for query in ("", "owner=alice", f"batch={batch['id']}", f"q={real['job_id']}", "q=alice", "status=succeeded"):
        listed = {name: team[name].get(f"/v1/jobs?{query}").json()["data"] for name in team.keys}
        assert {name: len(jobs) for name, jobs in listed.items()} == {"alice": 1, "ops": 1, "unnamed": 1, "bob": 0}
    assert listed["ops"][0]["owner"] == batch["owner"] == "alice"
    for name in ("alice", "ops", "unnamed"):
        assert team[name].get(f"/v1/jobs/{real['job_id']}/files/model.safetensors").status_code == 200


def test_a_running_job_shows_to_others_only_as_a_busy_worker(team):
    shared = team.folder / "shared"
    first, own, other = (
        team.submit(name, shared / "model", shared / "out").json()["id"] for name in ("alice", "alice", "bob")
    )
    team.ledger.workers.check_in(CPU_WORKER)
    assert team.ledger.leases.claim(CPU_WORKER).job_id == first
    assert team["alice"].get(f"/v1/jobs/{own}").json()["waiting_reason"].startswith(f"Job {first} is writing")
    assert team["bob"].get(f"/v1/jobs/{other}").json()["waiting_reason"].startswith("Another job is writing")
    seen = {name: team[name].get("/v1/workers").json() for name in ("alice", "bob", "ops")}
    assert [(it["data"][0]["busy"], it["data"][0]["job_id"], it["queued"]["auto"]) for it in seen.values()] == [
        (True, first, 1),
        (True, None, 1),
        (True, first, 2),
    ]
    assert [team[name].get("/metrics").status_code for name in ("bob", "ops", "unnamed")] == [403, 200, 200]


def test_each_key_has_its_own_queue_and_idempotency_keys(tmp_path):
    team = Team(tmp_path, max_queued=1)
    again = {"Idempotency-Key": "k"}
    first = team.submit("alice", tmp_path / "shared/a", headers=again)
    assert team.submit("alice", tmp_path / "shared/a").status_code == 429
    assert team.submit("bob", tmp_path / "shared/b", headers=again).status_code == 202
    assert team.submit("alice", tmp_path / "shared/a", headers=again).json() == first.json()


def test_every_location_is_held_to_the_keys_roots(team):
    alice, bob = team.folder / "alice", team.folder / "bob"
    (bob / "link").symlink_to(alice)
    output = team.submit("alice", alice / "model").json()["recipe"]["output"]["uri"]
    for place in map(str, (alice, bob / "link", bob / "../alice", f"{bob}by", output, "hf://org/a", "s3://runs/a")):
        for recipe in (
            {"source": place},
            {"source": {"uri": str(bob), "base": place}},
            {"source": str(bob), "steps": [{"op": "merge_lora", "adapter": {"uri": str(bob), "base": place}}]},
            {"source": str(bob), "steps": [{"op": "merge_lora", "adapter_config": f"{place}/a.json"}]},
            {"source": str(bob), "steps": [{"op": "average", "others": [place]}]},
            {"source": str(bob), "steps": [{"op": "graft", "donor": place, "match": "a"}]},
            {"source": str(bob), "output": place.replace("hf:", "s3:")},
        ):
            reply = team["bob"].post("/v1/jobs", json={"recipe": recipe})
            assert (reply.status_code, "roots of the key bob" in reply.text) == (403, True), recipe
        assert team.submit("bob", {"uri": place, "checkpoint": "all"}, route="/v1/batches").status_code == 403


def test_a_worker_keeps_to_the_keys_roots_though_its_own_are_wider(tmp_path):
    team = Team(tmp_path, read_roots=str(tmp_path), write_roots=str(tmp_path))
    private = save_model(tmp_path / "alice/model", weights_at(1))
    (tmp_path / "bob/linked").mkdir(parents=True)
    (tmp_path / "bob/linked/model.safetensors").symlink_to(private / "model.safetensors")
    assert team.submit("bob", tmp_path / "bob/linked").status_code == 202
    with refused("access_denied", "read_roots of the key bob"):
        team.run_next_job()

    copy = save_model(tmp_path / "alice/_ckptforge_held/a", weights_at(1))
    team.add("reader", [str(tmp_path / "alice")], [])
    team.submit("reader", copy, dry_run=True, temporary_copy=str(copy))
    ended = team.ledger.leases.release(team.ledger.leases.claim(CPU_WORKER), Ending({"warnings": []}))
    assert "write_roots of the key reader" in remove_spent_copy(ended, team.settings)
    assert (copy / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("service", "key", "allowed", "forbidden"),
    [
        (None, None, ["/work/a", "/work/out/alice/a", "hf://org/a"], ["/work/out", "/work/out/bob/a", "s3://b/a"]),
        (None, ["s3://b/alice", "hf://org"], ["s3://b/alice/a", "hf://org/a"], ["/work/a", "hf://other/a"]),
        (None, ["/work"], ["/work/a"], ["/work/out/bob/a", "/work/out/job_1"]),
        (None, ["/work/out/bob"], ["/work/out/bob/a", "/work/out/alice/a"], ["/work/out/carol/a"]),
        ("/work/out,s3://a", ["s3://"], ["s3://a/x"], ["s3://b/x"]),
        ("/work/out,s3://a", None, ["s3://a/x", "/work/out/alice/a"], ["/work/out/bob/a", "/work/a"]),
    ],
)
def test_a_keys_roots_keep_within_the_services_and_out_of_other_keys_outputs(service, key, allowed, forbidden):
    settings = Settings.checked({"working_directory": "/work", "output_root": "/work/out", "read_roots": service})
    roots = settings.readable(NamedKey("alice", key))
    for uri in allowed:
        roots.require(uri)
    for uri in forbidden:
        with refused("access_denied"):
            roots.require(uri)


def test_the_services_roots_do_not_open_where_another_key_writes(tmp_path):
    team = Team(tmp_path, read_roots=f"{tmp_path},s3://models,hf://", write_roots=f"{tmp_path},s3://models,hf://org")
    team.add("carol", None, ["s3://models/carol", "s3://models/both", "hf://org/carol"])
    team.add("dave", None, ["s3://models/both", "s3://models/carol/dave"])
    team.add("erin")
    team.add("reader", ["s3://models"])

    def readers(source):
        assert team.submit("ops", source).status_code == 202
        return {name for name in ("carol", "dave", "erin", "reader") if team.submit(name, source).status_code == 202}

    assert readers("s3://models/carol/1") == {"carol", "reader"}
    assert readers("s3://models/both/1") == {"carol", "dave", "reader"}
    assert readers("s3://models/carol/dave/1") == {"dave", "reader"}
    assert readers("s3://models/base") == {"carol", "dave", "erin", "reader"}
    assert readers("hf://org/carol@main") == readers("hf://Org/Carol") == {"carol"}
    assert team.submit("erin", "s3://models/base", "s3://models/carol/1").status_code == 403

    private = save_model(tmp_path / "alice/model", weights_at(1))
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/model.safetensors").symlink_to(private / "model.safetensors")
    key = team.ledger.requests.key_of(team.submit("erin", tmp_path / "linked").json()["id"])
    with refused("access_denied"):
        team.settings.storage(key).locate(str(tmp_path / "linked")).file("model.safetensors")


@pytest.mark.parametrize(
    ("key", "place"),
    [
        (NamedKey("bob", ["s3://b/bob"], ["s3://b/bob"]), r"s3://b/bob/..\alice"),
        (NamedKey("bob"), r"s3://b/out\alice"),
        (None, r"s3://b/..\other"),
    ],
)
def test_a_backslash_leads_out_of_no_root_in_a_store_that_takes_it_for_a_slash(key, place):
    settings = Settings.checked({"output_root": "s3://b/out", "read_roots": "s3://b", "write_roots": "s3://b"})
    for reach in (settings.storage(key).locate, settings.storage(key).output_store):
        with refused("access_denied", "backslash"):
            reach(place)


def test_the_file_is_followed_as_it_changes_and_never_opens_the_service(team):
    job = team.submit("alice", team.folder / "alice/model").json()["id"]
    team.run_next_job()
    link = team["alice"].get(f"/v1/jobs/{job}/links/model.safetensors").json()["url"]
    team.add("carol")
    assert [team[None].get(link).status_code, team["carol"].get("/v1/jobs").status_code] == [200, 200]
    path = team.settings.keys_path

    def statuses():
        return [team[name].get("/v1/jobs").status_code for name in ("alice", "bob", "unnamed", None)]

    path.write_text(yaml.safe_dump([entry for entry in yaml.safe_load(path.read_text()) if entry["name"] != "alice"]))
    assert (statuses(), team[None].get(link).status_code) == ([401, 200, 200, 401], 401)
    path.write_text(path.read_text() + "- name: [")
    assert statuses() == [503, 503, 200, 401]
    path.write_text("")
    assert statuses() == [401, 401, 200, 401]


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("name: a", "must be a list"),
        ("- {name: a, key_sha256: hunter2}", "Entry 1, key_sha256"),
        (f"- {{name: a, key_sha256: {hashlib.sha256().hexdigest()}}}", "key_sha256"),
        (f"- {{name: ../a, key_sha256: {HASH}}}", "names a folder"),
        (f"- {{name: a, key_sha256: {HASH}, read_root: [/a]}}", "read_root"),
        (f"- {{name: a, key_sha256: {HASH}, admin: 'no'}}", "admin"),
        (f"- {{name: a, key_sha256: {HASH}, write_roots: ['ftp://hunter2@a']}}", "write_roots"),
        (f"[{{name: a, key_sha256: {HASH}}}, {{name: b, key_sha256: {HASH.upper()}}}]", "same key_sha256"),
        (f"[{{name: a, key_sha256: {HASH}}}, {{name: A, key_sha256: {'cd' * 32}}}]", "same name"),
    ],
)
def test_a_faulty_file_is_explained_and_not_quoted(tmp_path, text, mention):
    (tmp_path / "keys").write_text(text)
    with refused("invalid_setting", "CKPTFORGE_KEYS_FILE", mention) as caught:
        KeysFile(tmp_path / "keys")
    assert "hunter2" not in caught.value.message


def test_roots_that_are_left_empty_are_none_and_not_the_services(tmp_path):
    (tmp_path / "keys").write_text(f"- name: a\n  key_sha256: {HASH}\n  read_roots:\n  write_roots: [hf://]")
    assert [caller.key for caller in KeysFile(tmp_path / "keys").callers()] == [NamedKey("a", [], ["hf://"])]


def test_the_command_prints_a_key_and_keeps_only_its_hash(tmp_path, monkeypatch):
    path = tmp_path / "new/keys.yaml"
    monkeypatch.setenv("CKPTFORGE_KEYS_FILE", str(path))
    monkeypatch.chdir(tmp_path)
    run = CliRunner().invoke
    key = run(app, ["keys", "add", "alice", "--read-root", "runs", "--read-root", "s3://a/"]).stdout.strip()
    digest = hashlib.sha256(key.encode()).hexdigest()
    entry = {"name": "alice", "key_sha256": digest, "read_roots": [str(tmp_path / "runs"), "s3://a"]}
    assert (yaml.safe_load(path.read_text()), path.stat().st_mode & 0o077) == ([entry], 0)
    path.write_text(text := f"# Ask in the channel.\n{path.read_text().strip()}")
    assert [run(app, ["keys", "add", name]).exit_code for name in ("Alice", "a/b")] == [2, 2]
    assert path.read_text() == text
    assert json.loads(run(app, ["keys", "add", "007", "--admin", "--json"]).stdout)["name"] == "007"
    assert path.read_text().startswith(text)
    assert [(caller.key.name, caller.only_owner) for caller in KeysFile(path).callers()] == [
        ("alice", "alice"),
        ("007", None),
    ]
    path.write_text(text := json.dumps([entry]))
    with refused("invalid_setting", "cannot be appended"):
        add_key(path, NamedKey("bob"))
    assert path.read_text() == text


def test_the_commands_list_and_revoke(team, monkeypatch):
    path, run = team.settings.keys_path, CliRunner().invoke
    monkeypatch.setenv("CKPTFORGE_KEYS_FILE", str(path))
    monkeypatch.setenv("CKPTFORGE_WRITE_ROOTS", "s3://models")
    path.write_text(path.read_text().replace("- name: bob", "# Until May.\n- name: bob"))
    assert "s3://runs is not within" in run(app, ["keys", "add", "carol", "--write-root", "s3://runs"]).stderr
    assert [run(app, ["keys", "remove", name]).exit_code for name in ("alice", "alice", "ops")] == [0, 2, 0]
    assert [team[name].get("/v1/jobs").status_code for name in ("alice", "ops", "bob")] == [401, 401, 200]
    assert path.read_text().startswith("# Until May.\n- name: bob")
    assert run(app, ["keys", "list"]).stdout.endswith("carol\n  reads  the service's roots\n  writes s3://runs\n")
    assert [key["name"] for key in json.loads(run(app, ["keys", "list", "--json"]).stdout)["data"]] == ["bob", "carol"]
    assert [run(app, ["keys", "remove", name]).exit_code for name in ("carol", "bob")] == [0, 0]
    assert (path.read_text(), team["bob"].get("/v1/jobs").status_code) == ("# Until May.\n", 401)
    path.write_text(text := f"[{{name: a, key_sha256: {HASH}}}, {{name: b, key_sha256: {'cd' * 32}}}]")
    assert (run(app, ["keys", "remove", "a"]).exit_code, path.read_text()) == (2, text)
