"""A writer is stopped dead before each one of its changes to the store in turn."""

import hashlib
import json
import shutil
import threading
from contextlib import closing, contextmanager, suppress
from itertools import count, product
from pathlib import Path

import pytest

from ckptforge import ConversionError
from ckptforge.publication.audit import audit
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.publication import Publication
from ckptforge.publication.recovery import recover, settle
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from ckptforge.storage.folder import FolderStore
from ckptforge.storage.s3 import S3Store
from ckptforge_workers import convert, load
from tests.service.publication.kit import attempt, model, value_in
from tests.support.checks import contents, refused

FIRST_RELEASE = Path(__file__).parent / "fixtures/first-release"
CHANGES = list(product((FolderStore, S3Store), ("begin", "put", "delete", "abort", "complete")))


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


@pytest.mark.parametrize(
    ("place", "replacing"), [("disk", False), ("disk", True), ("bucket", True)], indirect=["place"]
)
def test_recovery_leaves_the_old_output_or_the_new(place, replacing, tmp_path):
    old, new = model(tmp_path / "1", 1), model(tmp_path / "2", 2)
    outcomes = set()
    for number in count():
        if replacing:
            attempt(old, place.uri, Fence("old", 1), max_shard_size=64)
        with suppress(Died), dead_from_change(number):
            attempt(new, place.uri, Fence(f"job{number}", 1), max_shard_size=64)
            break
        if replacing:
            assert value_in(place.contents()) in (1, 2)
        adopted = recover(Target(place.uri, Storage()), Fence(f"job{number}", 2))
        owner = finished_job(place)
        assert (owner == f"job{number}") == (adopted is not None)
        outcomes.add(owner and owner[:3])
        if owner and not replacing:
            for name in place.contents():
                Target(place.uri, Storage()).store.delete(f"{place.uri}/{name}")
    assert outcomes == {"old" if replacing else None, "job"}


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
    for number in count():
        attempt(model(tmp_path / "1", 1), out)
        with suppress(Died), dead_from_change(number):
            attempt(model(tmp_path / "2", 2), out)
        if value_in(contents(out)) == 2:
            break
    assert (out / "merges.txt").read_text() == "1"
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
