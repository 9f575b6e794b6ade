"""A writer is stopped dead before each one of its changes to the store in turn."""

import hashlib
import json
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from functools import cache
from itertools import count, product
from pathlib import Path

import pytest

from ckptforge import ConversionError
from ckptforge.publication.audit import audit
from ckptforge.publication.barriers import BARRIER
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.publication import Publication
from ckptforge.publication.recovery import recover, settle
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from ckptforge.storage.folder import FolderStore
from ckptforge.storage.s3 import S3Store
from ckptforge.storage.s3_client import make_client
from ckptforge_workers import convert, load
from tests.service.publication.kit import assert_unmixed, attempt, model, value_in, with_modules
from tests.support.checks import contents, refused
from tests.support.places import OnDisk

FIRST_RELEASE = Path(__file__).parent / "fixtures/first-release"
CHANGES = list(product((FolderStore, S3Store), ("begin", "put", "delete", "abort", "complete")))


@pytest.fixture(autouse=True)
def one_client(monkeypatch):
    monkeypatch.setattr("ckptforge.storage.s3.make_client", cache(make_client))


class Died(BaseException):
    pass


@contextmanager
def dead_from_change(number):
    counter, lock = count(), threading.Lock()

    def guarded(original):
        def method(*arguments, **options):
            with lock:
                made = next(counter)
            if made >= number:
                raise Died
            return original(*arguments, **options)

        return method

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in CHANGES:
            patch.setattr(owner, name, guarded(getattr(owner, name)))
        yield


def finished_job(place):
    """Whose whole output is there, or None for nothing at all. Anything in between fails."""
    files = place.contents()
    assert not place.open_uploads()
    if not files:
        return None
    manifest = json.loads(files.pop("ckptforge.json"))
    found = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert found == {file["name"]: file["sha256"] for file in manifest["files"]}
    return manifest["job_id"]


def test_recovery_leaves_a_first_output_or_none(tmp_path):
    place, source, outcomes = OnDisk(tmp_path / "out"), model(tmp_path / "1", 1), set()
    for number in count():
        with suppress(Died), dead_from_change(number):
            attempt(source, place.uri, Fence("job", 1), max_shard_size=64)
            break
        adopted = recover(Target(place.uri, Storage()), Fence("job", 2))
        assert finished_job(place) == (adopted and "job")
        outcomes.add(adopted is not None)
        shutil.rmtree(place.folder, ignore_errors=True)
    assert outcomes == {False, True}


def test_recovery_leaves_the_old_output_or_the_new(place, tmp_path):
    """The two models take turns to replace each other. On a disk, each also has a folder that the other lacks."""
    sources, outputs = [model(tmp_path / str(value), value) for value in (0, 1)], []
    for value, source in enumerate(sources):
        if isinstance(place, OnDisk):
            with_modules(source, f"{value}_Dense")
        attempt(source, place.uri, Fence("old", 1), max_shard_size=64)
        outputs.append(place.contents())
    there, owner, outcomes = 1, "old", set()
    for number in count():
        with suppress(Died), dead_from_change(number):
            attempt(sources[1 - there], place.uri, Fence(f"job{number}", 1), max_shard_size=64)
            break
        assert_unmixed(place.contents(), *outputs)
        if adopted := recover(Target(place.uri, Storage()), Fence(f"job{number}", 2)):
            there, owner = 1 - there, f"job{number}"
        assert finished_job(place) == owner
        if isinstance(place, OnDisk):
            assert [path.name for path in place.folder.glob("*/") if path.is_dir()] == [f"{there}_Dense"]
        outcomes.add(adopted is not None)
    assert outcomes == {False, True}


@pytest.mark.parametrize("frozen_at", range(4))
def test_a_stale_attempt_cannot_publish_over_its_successor(place, tmp_path, frozen_at):
    """The first attempt freezes just after one of its lease checks, and wakes when another job has finished."""
    checks = count()

    def require():
        number = next(checks)
        if number > frozen_at:
            raise ConversionError("worker_lost", "The lease is lost.")
        if number == frozen_at:
            recover(Target(place.uri, Storage()), Fence("stale", 2))
            attempt(model(tmp_path / "2", 2), place.uri, Fence("successor", 1))

    with pytest.raises(ConversionError):
        attempt(model(tmp_path / "1", 1), place.uri, Fence("stale", 1, require))
    assert finished_job(place) == "successor"


def test_a_stale_holder_cannot_clean_up_after_its_successor(place):
    target = Target(place.uri, Storage())
    with closing(Publication(target, {"a": 1}, Replacement(), Fence("job", 3))) as publication:
        publication.open(2**24)
        recover(target, Fence("job", 1))
        assert [marker.claim for marker in Marker.find_all(target)] == [3]
        assert place.open_uploads()
    assert finished_job(place) is None


@pytest.mark.parametrize("late", [Marker.show, Marker.store])
@pytest.mark.parametrize("whose", ["job", "another"])
def test_a_stale_attempt_that_wakes_as_its_successor_begins_does_not_end_the_job(place, tmp_path, late, whose):
    target, source, checks = Target(place.uri, Storage()), model(tmp_path / "1", 1), count()
    stale = Marker.by_this_process(job_id=whose, claim=1).model_copy(update={"attempt": "0"})
    with refused("output_exists") as caught:
        attempt(source, place.uri, Fence("job", 3, lambda: next(checks) or late(stale, target)))
    assert caught.value.retryable == (whose == "job")
    attempt(source, place.uri, Fence("job", 5))
    assert finished_job(place) == "job"


def test_a_live_writer_is_waited_for_and_a_dead_one_reclaimed(place, tmp_path):
    target, source = Target(place.uri, Storage()), model(tmp_path / "1", 1)
    Publication(target, {"a": 1}, Replacement(), Fence()).open(2**24)
    [marker], recipe = Marker.find_all(target), {"source": source, "output": place.uri}
    with refused("output_exists", "is writing", "Wait"):
        attempt(source, place.uri)
    marker.model_copy(update={"host": "elsewhere"}).store(target)
    with refused("output_exists", "elsewhere", "replace"):
        convert(recipe)
    marker.model_copy(update={"process_started": 0}).store(target)
    manifest = convert(recipe)
    assert set(place.contents()) == {"ckptforge.json", *(file.name for file in manifest.files)}
    assert not place.open_uploads()


def test_an_output_that_was_left_in_mid_commit_is_not_taken_for_a_whole_one(tmp_path):
    out = tmp_path / "out"
    attempt(model(tmp_path / "1", 1), tmp_path / "old")
    for number in count():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        with suppress(Died), dead_from_change(number):
            attempt(model(tmp_path / "2", 2), out)
        if value_in(contents(out)) == 2:
            break
    assert (out / "merges.txt").read_bytes() == BARRIER
    for look in (audit, load):
        with refused("incomplete_checkpoint", "being replaced"):
            look(str(out))
    with refused("output_exists", "already holds an output"):  # the same process may try again
        attempt(tmp_path / "2", out, if_exists="error")
    assert audit(str(out)).intact
    assert (out / "merges.txt").read_text() == "2"


def test_an_output_of_the_first_release_is_replaced(place, tmp_path):
    for name, data in contents(FIRST_RELEASE / "finished").items():
        place.put(name, data)
    attempt(model(tmp_path / "3", 3), place.uri, Fence("new", 1), max_shard_size=64)
    assert (finished_job(place), value_in(place.contents())) == ("new", 3)


def test_a_commit_of_the_first_release_is_finished_on_a_disk(tmp_path):
    out = shutil.copytree(FIRST_RELEASE / "killed-in-commit", tmp_path / "out")
    target = Target(str(out), Storage())
    settle(target, *Marker.find_all(target))
    assert (audit(str(out)).intact, value_in(contents(out))) == (True, 2)
    assert list(out.glob(".*")) == []


def test_a_commit_of_the_first_release_is_cleared_from_a_bucket(strict, tmp_path):
    for name, data in contents(FIRST_RELEASE / "killed-in-commit").items():
        if not name.startswith("."):
            strict.put(f"out/{name}", data)
    manifest = attempt(model(tmp_path / "3", 3))
    assert set(strict.contents("out")) == {"ckptforge.json", *(file.name for file in manifest.files)}
