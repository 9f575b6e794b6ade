"""Writers that overlap, requests that arrive late, and a store that drops an upload."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from ckptforge import ConversionError
from ckptforge.publication.marker import Fence
from ckptforge.publication.recovery import recover
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from tests.service.publication.kit import LAYOUTS, OUT, assert_is_all, attempt, model, value_in
from tests.support.checks import refused
from tests.support.servers import PATIENCE_SECONDS
from tests.support.strict_s3 import Refusal

CHANGES = ("PutObject", "CompleteMultipartUpload", "DeleteObject")


def assert_holds(store, value):
    files = store.contents("out")
    assert (value_in(files), files["merges.txt"]) == (value, str(value).encode())
    assert_is_all(store)


@pytest.mark.parametrize(
    ("old", "stale", "last", "like_google"), [("one file", "shards", 0, False), ("shards", "one file", 2, True)]
)
def test_a_stale_attempt_that_wakes_at_any_change_spares_its_successor(direct, tmp_path, old, stale, last, like_google):
    """The successor goes back to the very names that the stale attempt was removing, where If-Match is no help."""
    direct.like_google = like_google
    sources = [model(tmp_path / str(value), value) for value in range(3)]
    attempt(sources[0], **LAYOUTS[old])
    start, outcomes = direct.snapshot(), []

    def succeed():
        attempt(sources[last], fence=Fence("successor", 1), **LAYOUTS[old])

    for number in count():
        direct.restore(start)
        changes, overtaken = count(), threading.Event()

        def freeze(request, number=number, changes=changes, overtaken=overtaken):
            if request.operation in CHANGES and next(changes) == number:
                direct.before = lambda _: None
                overtaken.set()
                recover(Target(OUT, Storage()), Fence("job", 2))
                try:
                    succeed()
                    outcomes.append("published")
                except ConversionError as refusal:
                    outcomes.append("waited" if "was deleting" in refusal.message else refusal)

        def require(overtaken=overtaken):
            if overtaken.is_set():
                raise ConversionError("worker_lost", "The lease is lost.")

        direct.before = freeze
        with suppress(ConversionError):
            attempt(sources[1], fence=Fence("job", 1, require), **LAYOUTS[stale])
        if not overtaken.is_set():
            break
        if outcomes[number] == "waited":
            assert_holds(direct, 1)
            succeed()
        assert_holds(direct, last)
    assert set(outcomes) == {"published", "waited"}
    assert outcomes.count("published") > 10


def dropping_the_single_file(store, folder, at_the_delete):
    attempt(model(folder / "1", 1))

    def hook(request):
        if (request.operation, request.key) == ("DeleteObject", "out/model.safetensors"):
            store.before = lambda _: None
            at_the_delete()

    store.before = hook
    attempt(model(folder / "2", 2), fence=Fence("job", 1), max_shard_size=64)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_name_is_not_taken_while_an_unanswered_delete_may_arrive(direct, tmp_path, monkeypatch, is_killed):
    states = []

    def time_out():
        states.append(direct.snapshot())
        raise Refusal(504, "GatewayTimeout")

    dropping_the_single_file(direct, tmp_path, time_out)
    if is_killed:
        direct.restore(states[0])
    attempt(tmp_path / "2", max_shard_size=64)
    with refused("output_exists", "model.safetensors", "60 minutes"):
        attempt(tmp_path / "1")
    later = time.time() + 3600
    monkeypatch.setattr("ckptforge.publication.errands.time", SimpleNamespace(time=lambda: later))
    attempt(tmp_path / "1")
    assert_holds(direct, 1)


def test_a_name_that_another_machine_was_deleting_waits_for_its_user(direct, tmp_path, monkeypatch):
    states = []
    dropping_the_single_file(direct, tmp_path, lambda: states.append(direct.snapshot()))
    direct.restore(states[0])
    monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    with refused("output_exists", "process has ended") as caught:
        attempt(tmp_path / "1")
    del direct.objects[caught.value.message.partition("delete s3://models/")[2].removesuffix(".")]
    attempt(tmp_path / "1")
    assert_holds(direct, 1)


@pytest.mark.parametrize("like_google", [False, True])
def test_an_error_after_the_switch_leaves_no_barrier(direct, tmp_path, monkeypatch, like_google):
    """Google's store cannot copy a part, so the bytes are sent again by a job that has already failed."""
    direct.like_google = like_google
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    attempt(model(tmp_path / "1", 1))

    def fail(request):
        if (request.operation, request.key) == ("CompleteMultipartUpload", "out/model.safetensors"):
            direct.after = lambda _: None
            raise Refusal(500, "InternalError")

    direct.after = fail
    attempt(model(tmp_path / "2", 2))
    assert_holds(direct, 2)


def test_two_writers_that_both_show_the_marker_do_not_both_publish(strict, tmp_path, monkeypatch):
    """Google's store lets the second marker replace the first, after the first writer has read its own back."""
    monkeypatch.setattr("ckptforge.publication.publication._RIVAL_SECONDS", PATIENCE_SECONDS)
    strict.like_google = True
    both_looked, first_went_on = threading.Barrier(2, timeout=60), threading.Event()
    both_recorded = threading.Barrier(2, timeout=60)
    records = count()

    def interleave(request):
        if request.operation == "PutObject" and request.key.endswith(".in-progress"):
            if both_looked.wait():
                first_went_on.wait(60)
        elif request.operation == "PutObject" and next(records) < 2:
            first_went_on.set()
            both_recorded.wait()

    strict.before = interleave
    with ThreadPoolExecutor(2) as threads:
        runs = {n: threads.submit(attempt, model(tmp_path / str(n), n), if_exists="error") for n in (1, 2)}
    [winner] = [value for value, run in runs.items() if not run.exception()]
    assert runs[3 - winner].exception().code == "output_exists"
    assert_holds(strict, winner)


def test_a_conflict_on_the_conditional_write_is_tried_again(strict, tmp_path):
    conflicts = [Refusal(409, "ConditionalRequestConflict")] * 2

    def conflict(request):
        if "If-None-Match" in request.headers and conflicts:
            raise conflicts.pop()

    strict.before = conflict
    attempt(model(tmp_path / "1", 1))
    assert not conflicts
    assert_holds(strict, 1)


def overtake(store, ending):
    """As if somebody had deleted the key since its upload was opened."""

    def hook(request):
        if request.operation == "CompleteMultipartUpload" and request.key.endswith(ending):
            store.uploads[request.query["uploadId"]].overtaken = True
            store.before = lambda _: None

    store.before = hook


@pytest.mark.parametrize("ending", ["00002-of-00002.safetensors", ".index.json", "out/merges.txt"])
def test_weights_that_vanish_as_they_are_completed_leave_the_old_output(direct, tmp_path, ending):
    attempt(model(tmp_path / "1", 1), max_shard_size=64)
    overtake(direct, ending)
    with refused("storage_error", "dropped", "Nothing was replaced"):
        attempt(model(tmp_path / "2", 2), max_shard_size=64)
    assert_holds(direct, 1)


def test_a_manifest_that_vanishes_is_no_success(direct, tmp_path):
    overtake(direct, "ckptforge.json")
    with refused("storage_error", "ckptforge.json", "cannot be finished"):
        attempt(model(tmp_path / "1", 1))


def test_recovery_spares_weights_that_were_saved_after_the_crash(direct, tmp_path):
    attempt(model(tmp_path / "1", 1))
    states = []
    direct.after = lambda request: request.key.endswith(".commit") and states.append(direct.snapshot())
    attempt(model(tmp_path / "2", 2), fence=Fence("job", 1))
    direct.restore(next(state for state in states if any(key.endswith(".commit") for key in state[0])))
    direct.put("out/model.safetensors", b"mine")
    assert recover(Target(OUT, Storage()), Fence("job", 2)) is None
    assert (direct.contents("out")["model.safetensors"], direct.uploads) == (b"mine", {})


@pytest.mark.parametrize("like_google", [False, True])
def test_a_check_runs_before_the_switch(direct, tmp_path, like_google):
    direct.like_google = like_google
    attempt(model(tmp_path / "1", 1), verify=["readback"])
    assert_holds(direct, 1)

    def damage(request):
        if request.operation == "CompleteMultipartUpload" and request.key.endswith("model.safetensors"):
            stored = direct.objects[request.key]
            direct.objects[request.key] = replace(stored, data=stored.data[:-1] + b"!")

    direct.after = damage
    with refused("verification_failed", "model.safetensors"):
        attempt(model(tmp_path / "2", 2), verify=["readback"])
    assert_holds(direct, 1)
