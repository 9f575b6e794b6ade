"""Outputs on a Hub on loopback, through the real huggingface_hub."""

import json
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from huggingface_hub import ModelCard, constants, hf_hub_download

from ckptforge import ConversionError
from ckptforge.ledger.leases import Ending
from ckptforge.publication.audit import audit
from ckptforge.publication.deletion import delete_output
from ckptforge.publication.marker import Fence
from ckptforge.publication.publication import InterruptedTooLate
from ckptforge.publication.recovery import recover
from ckptforge.publication.survey import survey
from ckptforge.publication.target import Target
from ckptforge.scheduling.attempts import Attempt
from ckptforge.schemas.progress import Progress
from ckptforge.storage import Storage, hub_branch, patience
from ckptforge_workers import convert, plan
from tests.service.publication.kit import attempt, model, value_in, with_modules
from tests.support.checks import EXAMPLE, contents, refused
from tests.support.hub import READ_TOKEN, Refusal, Repository
from tests.support.ledgers import CPU_WORKER, run_next_job

REPO = "me/model"
URI = f"hf://{REPO}"
PUBLISHED = "Convert a checkpoint with ckptforge"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(patience, "_LONGEST_PAUSE", 0.001)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield
    assert list(tmp_path.glob("ckptforge-hub-*")) == []


@pytest.fixture
def one(tmp_path):
    return model(tmp_path / "1", 1)


@pytest.fixture
def two(tmp_path):
    return model(tmp_path / "2", 2)


def once(hub, moment, route, act):
    def hook(name):
        if name == route:
            setattr(hub, moment, lambda _: None)
            act()

    setattr(hub, moment, hook)


def fail(fault):
    def act():
        raise fault

    return act


def assert_holds(hub, value, uri=URI):
    files, found = hub.contents(REPO, uri.partition("@")[2] or "main"), audit(uri)
    assert (value_in(files), files["merges.txt"], found.intact) == (value, b"%d" % value, True)


@pytest.mark.parametrize("transport", ["lfs", "xet"])
def test_one_commit_holds_what_a_folder_would(hub, tmp_path, monkeypatch, transport):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", transport == "lfs")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    monkeypatch.setenv("HF_XET_XORB_COMPRESSION_POLICY", "none")
    recipe = {"source": EXAMPLE, "verify": ["readback"] * (transport == "lfs")}
    for uri in (URI, tmp_path / "out"):
        convert(recipe | {"output": {"uri": uri, "max_shard_size": "15kB"}})
    files, wanted = hub.contents(REPO), contents(tmp_path / "out")
    assert files.keys() == {*wanted, "README.md"}
    assert [name for name in wanted if files[name] != wanted[name]] == ["ckptforge.json"]
    assert (hub.messages(REPO), hub.repositories[REPO].private, audit(URI).intact) == ([PUBLISHED], True, True)
    assert ("xorb" in hub.requests, "put" in hub.requests) == (transport == "xet", transport == "lfs")
    card = ModelCard.load(hf_hub_download(REPO, "README.md", cache_dir=tmp_path))
    assert (card.data.library_name, "LlamaForCausalLM.from_pretrained('me/model')" in card.text) == (
        "transformers",
        True,
    )


def test_a_second_run_is_refused_or_replaces_all_that_the_first_wrote(hub, one, two):
    attempt(with_modules(one, "2_Dense"), URI, max_shard_size=64)
    hub.repositories[REPO].push({"notes.txt": b"mine"})
    hub.requests.clear()
    with refused("output_exists", "if_exists"):
        attempt(two, URI, if_exists="error")
    assert "put" not in hub.requests
    attempt(two, URI)
    assert hub.contents(REPO).keys() == {"model.safetensors", "merges.txt", "README.md", "ckptforge.json", "notes.txt"}
    assert (value_in(hub.contents(REPO)), len(hub.messages(REPO))) == (2, 3)


@pytest.mark.parametrize("name", ["model.safetensors", "merges.txt", "pytorch_model.bin"])
@pytest.mark.parametrize("is_first", [True, False])
def test_what_another_put_there_is_never_replaced(hub, one, name, is_first):
    hub.repositories[REPO] = Repository()
    if not is_first:
        attempt(one, URI)
    once(hub, "before", "commit", lambda: hub.repositories[REPO].push({name: b"x"}))
    with refused("output_exists", name):
        attempt(one, URI)
    assert hub.messages(REPO)[-1] == "by hand"


def test_a_card_with_its_pictures_is_no_obstacle_but_another_folder_is(hub, one):
    hub.repositories[REPO] = Repository(files={"README.md": b"mine", "assets/loss.png": b"x", "onnx/model.onnx": b"x"})
    with refused("output_exists", "holds onnx,"):
        attempt(one, URI)
    hub.repositories[REPO].push({"onnx/model.onnx": None})
    attempt(one, URI)
    assert_holds(hub, 1)


def test_a_public_repository_needs_asking_for(hub, one):
    attempt(one, URI, private=False)
    assert not hub.repositories[REPO].private
    for uri in (URI, f"{URI}@new"):
        with refused("access_denied", "public", "private: false"):
            plan({"source": one, "output": uri})
    hub.repositories["me/other"] = other = Repository()
    once(hub, "after", "batch", lambda: setattr(other, "private", False))
    with refused("access_denied", "public"):
        attempt(one, "hf://me/other")
    assert hub.contents("me/other") == {}


def test_a_new_branch_never_shows_the_model_of_main(hub, one, two):
    attempt(one, URI)
    seen = []
    once(hub, "after", "branch", lambda: seen.append(hub.contents(REPO, "runs/step-2")))
    attempt(two, f"{URI}@runs%2Fstep-2", if_exists="error")
    assert (seen, value_in(hub.contents(REPO, "runs/step-2"))) == ([{}], 2)
    assert_holds(hub, 1)
    hub.repositories["me/squashed"] = squashed = Repository(files={"model.safetensors": b"old"})
    squashed.tags["v1"] = squashed.branches["main"]
    with refused("output_exists", "first commit"):
        attempt(two, "hf://me/squashed@new")
    with refused("invalid_recipe", "tag"):
        attempt(two, "hf://me/squashed@v1")


@pytest.mark.parametrize("if_exists", ["error", "replace"])
def test_a_rival_that_commits_first_is_met_as_an_earlier_output(hub, one, two, if_exists):
    """Before the rival, the branch has the very files that are being sent, which huggingface_hub would leave out."""
    if if_exists == "replace":
        attempt(one, URI)
    once(hub, "before", "commit", lambda: attempt(two, URI, max_shard_size=64))
    if if_exists == "replace":
        attempt(one, URI)
    else:
        with refused("output_exists"):
            attempt(one, URI, if_exists="error")
    assert_holds(hub, 1 if if_exists == "replace" else 2)
    assert set(hub.messages(REPO)) == {PUBLISHED}


def test_a_gitignore_drops_no_file(hub, one):
    hub.repositories[REPO] = Repository(files={".gitignore": b"model.safetensors\nmerges.txt"})
    attempt(one, URI)
    assert_holds(hub, 1)


@pytest.mark.parametrize(
    ("moment", "route", "fault"),
    [
        ("before", "commit", Refusal(503)),
        ("after", "commit", Refusal(500)),
        ("after", "commit", ConnectionError()),
        ("after", "create", ConnectionError()),
        ("before", "put", ConnectionError()),
    ],
)
def test_passing_faults_and_lost_replies_make_one_commit(hub, one, moment, route, fault):
    once(hub, moment, route, fail(fault))
    attempt(one, URI, if_exists="error")
    assert hub.messages(REPO) == [PUBLISHED]
    assert_holds(hub, 1)


def test_a_request_that_is_never_answered_is_given_up(hub, one, monkeypatch):
    monkeypatch.setattr(hub_branch, "_SILENCE_SECONDS", 1)
    ended = threading.Event()
    once(hub, "before", "put", ended.wait)
    attempt(one, URI)
    ended.set()
    assert_holds(hub, 1)


@pytest.mark.parametrize(("moment", "route"), [("before", "put"), ("before", "commit"), ("after", "commit")])
def test_ctrl_c_tells_the_truth_even_with_a_commit_on_its_way(hub, one, two, moment, route):
    attempt(one, URI)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background run with it ignored
    ended = threading.Event()

    def press():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        ended.wait()

    once(hub, moment, route, press)
    with pytest.raises(KeyboardInterrupt) as stop:
        attempt(two, URI)
    ended.set()
    for thread in threading.enumerate():
        if thread.name == "hub":
            thread.join()
    assert isinstance(stop.value, InterruptedTooLate) == (moment == "after")
    assert_holds(hub, 2 if moment == "after" else 1)


def test_a_commit_that_arrives_after_its_job_was_taken_away_is_refused(hub, one, two):
    found = []

    def take_away():
        found.append(recover(Target(URI, Storage()), Fence("job", 2), in_doubt=True))

    def require():
        if found:
            raise ConversionError("worker_lost", "The lease has run out.")

    attempt(one, URI)
    once(hub, "before", "commit", take_away)
    with refused("worker_lost"):
        attempt(two, URI, Fence("job", 1, require))
    assert found == [None]
    assert_holds(hub, 1)
    attempt(two, URI, Fence("job", 2))
    assert ".ckptforge-fence" not in hub.repositories[REPO].at("main").files


@pytest.mark.parametrize(("phase", "moves"), [("writing", 0), ("publishing", 1)])
def test_a_cancel_moves_the_branch_only_if_a_commit_may_be_on_its_way(hub, one, open_api, phase, moves):
    hub.repositories[REPO], api = Repository(), open_api(write_roots=URI)
    job = api.post("/v1/jobs", json={"recipe": {"source": str(one), "output": URI}}).headers["location"]
    leases = api.app.state.service.ledger.leases
    running = Attempt(leases, leases.claim(CPU_WORKER), api.app.state.service.settings, threading.Event())
    running.progress = Progress(phase, 0, 0)
    assert running.may_publish()
    api.post(f"{job}/cancel")
    running.conclude(Ending())
    assert (api.get(job).json()["status"], len(hub.messages(REPO))) == ("canceled", moves)


def test_a_job_whose_process_died_just_after_the_commit_has_succeeded(hub, one):
    assert recover(Target(URI, Storage()), Fence("job", 2), in_doubt=True) is None
    written = attempt(one, URI, Fence("job", 1))
    for job_id, found in (("job", written), ("other", None)):
        assert recover(Target(URI, Storage()), Fence(job_id, 2), in_doubt=bool(found)) == found
    assert hub.messages(REPO) == [PUBLISHED]


def test_a_failed_check_publishes_nothing(hub, one):
    once(hub, "after", "put", lambda: next(Path(tempfile.tempdir).glob("ckptforge-hub-*/model.*")).write_bytes(b"x"))
    with refused("verification_failed"):
        attempt(one, URI, verify=["readback"])
    assert hub.contents(REPO) == {}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("token", [READ_TOKEN, "hf_unknown"])
def test_a_token_that_may_not_write_is_refused_before_any_work(hub, one, monkeypatch, token, exists):
    hub.repositories |= {REPO: Repository()} if exists else {}
    monkeypatch.setenv("HF_TOKEN", token)
    with refused("access_denied", "HF_TOKEN") as caught:
        convert(
            {"source": one, "output": URI}, on_progress=lambda now: now.phase == "reading" or pytest.fail(now.phase)
        )
    assert token not in caught.value.message


def test_a_dry_run_makes_nothing_and_checks_the_room(hub, one, monkeypatch):
    plan({"source": one, "output": URI})
    assert hub.repositories == {}
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 10}))
    with refused("storage_error", "TMPDIR"):
        plan({"source": one, "output": URI})


def test_a_dry_run_counts_the_blocks_that_xet_holds(hub, tmp_path, monkeypatch):
    size = 2**29
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (source := tmp_path / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    peaks = []
    for is_off in (True, False):
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", is_off)
        peaks.append(plan({"source": source, "output": URI}).stats.peak_memory)
    assert round((peaks[1] - peaks[0]) / 2**26) == 5


def test_the_card_takes_the_licence_of_a_public_base_and_no_private_location(hub, one, direct):
    base_card = b"---\nlicense: other\nlicense_name: toy-1.0\nlanguage: [en, fr]\ndatasets: [x/y]\n---\nIts own prose."
    hub.repositories["org/base"] = Repository(private=False, files={"README.md": base_card})
    hub.repositories["org/secret"] = Repository()
    for base in ("org/base", "org/secret", "models/secret", "/data/secret"):
        (one / "README.md").write_text(f"---\nbase_model: {base}\npipeline_tag: /data/secret\n---\nIn /data/secret.")
        for name, data in contents(one).items():
            direct.put(f"secret/run/last/{name}", data)
        attempt("s3://secret-bucket/secret/run/last", URI)
        files = hub.contents(REPO)
        inherited = {"license": "other", "license_name": "toy-1.0", "language": ["en", "fr"], "base_model": base}
        wanted = {"tags": ["ckptforge"]} | (inherited if base == "org/base" else {})
        assert ModelCard(files["README.md"].decode()).data.to_dict() == wanted
        assert b"secret" not in files["README.md"] + files["ckptforge.json"]


@pytest.mark.parametrize(("trained_from", "task"), [("LlamaForCausalLM", "its-task"), ("LlamaModel", None)])
def test_the_card_takes_the_bases_task_only_for_the_same_class(hub, tmp_path, trained_from, task):
    config = json.dumps({"architectures": [trained_from]}).encode()
    files = {"README.md": b"---\nlicense: mit\npipeline_tag: its-task\n---\n", "config.json": config}
    hub.repositories["org/base"] = Repository(private=False, files=files)
    source = shutil.copytree(EXAMPLE, tmp_path / "run")
    (source / "README.md").write_text("---\nbase_model: org/base\n---\n")
    convert({"source": source, "output": URI})
    card = ModelCard(hub.contents(REPO)["README.md"].decode()).data
    assert (card.license, card.pipeline_tag) == ("mit", task)


def test_a_card_that_the_hub_refuses_or_a_person_wrote_does_not_stop_the_model(hub, one, two):
    (one / "README.md").write_text("---\nlicense: unheard-of\n---\n")
    attempt(one, URI)
    assert b"unheard-of" not in hub.contents(REPO)["README.md"]
    hub.repositories[REPO].push({"README.md": b"mine"})
    written = attempt(two, URI)
    assert_holds(hub, 2)
    delete_output(Target(URI, Storage()), written)
    assert hub.contents(REPO) == {"README.md": b"mine"}
    attempt(one, URI, if_exists="error")


def test_deleting_is_one_commit_that_spares_a_rival(hub, one, two):
    first, written = attempt(one, URI, Fence("first", 1)), []
    once(hub, "before", "commit", lambda: written.append(attempt(two, URI, Fence("rival", 1))))
    with refused("output_gone"):
        delete_output(Target(URI, Storage()), first)
    assert survey(Target(URI, Storage()), written[0]).state == "present"
    assert [delete_output(Target(URI, Storage()), written[0]) for _ in range(2)] == [True, False]
    assert (hub.contents(REPO), len(hub.messages(REPO))) == ({}, 3)


def test_the_service_keeps_to_its_write_roots_and_serves_the_files(hub, one, open_api):
    def submit(api, uri):
        return api.post("/v1/jobs", json={"recipe": {"source": str(one), "output": uri}})

    assert submit(open_api(), URI).status_code == 403
    api = open_api(write_roots=URI)
    assert [submit(api, uri).status_code for uri in (f"{URI}-2", "hf://other/model")] == [403, 403]
    job = submit(api, f"{URI}@{{job_id}}").json()["id"]
    run_next_job(api.app.state.service.ledger, api.app.state.service.settings)
    link = api.post(f"/v1/jobs/{job}/share").json()["url"]
    for route in (f"/v1/jobs/{job}", link):
        assert api.get(f"{route}/files/model.safetensors").content == hub.contents(REPO, job)["model.safetensors"]
    assert json.loads(hub.contents(REPO, job)["ckptforge.json"])["job_id"] == job
