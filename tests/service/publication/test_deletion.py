"""Deleting an output: only its own files, with a crash at each change, and beside a writer."""

import os
from contextlib import suppress
from itertools import count

import pytest

from ckptforge import ConversionError
from ckptforge.publication.audit import audit
from ckptforge.publication.deletion import delete_output
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.survey import survey
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from ckptforge_workers import load
from tests.service.publication.kit import LAYOUTS, OUT, assert_is_all, attempt, model, value_in, with_modules
from tests.service.publication.test_crashes import Died, dead_from_change
from tests.support.checks import contents, refused

CHANGES = ("PutObject", "CompleteMultipartUpload", "DeleteObject")


def at(uri):
    return Target(str(uri), Storage())


def write(source, uri, job="job", **output):
    return attempt(source, str(uri), Fence(job, 1), **output)


def state(uri, written):
    return survey(at(uri), written).state


def assert_whole_or_unloadable(files, whole):
    """Whatever is left after an entrance to the weights has gone, the config goes before any other file."""
    left = {name for name in whole if name in files}
    entrances = {"model.safetensors", "model.safetensors.index.json"}
    assert left == whole.keys() or not entrances & left
    assert left >= whole.keys() - entrances or "config.json" not in left


def test_only_the_jobs_files_go_and_the_place_can_be_used_again(place, tmp_path):
    source = with_modules(model(tmp_path / "1", 1), "2_Dense")
    written = write(source, place.uri, max_shard_size=64)
    assert state(place.uri, written) == "present"
    assert [delete_output(at(place.uri), written) for _ in range(2)] == [True, False]
    assert (state(place.uri, written), place.contents(), place.open_uploads()) == ("gone", {}, [])
    assert not (tmp_path / "new/out").exists()

    again = write(source, place.uri, "again", if_exists="error")
    place.put("README.md", b"mine")
    with refused("output_gone", "replaced"):
        delete_output(at(place.uri), written)
    assert survey(at(place.uri), written).successor.job_id == "again"
    delete_output(at(place.uri), again)
    assert place.contents() == {"README.md": b"mine"}


@pytest.mark.parametrize("name", ["../other/model.safetensors", r"..\other\model.safetensors"])
def test_no_record_leads_out_of_its_folder(name):
    with refused("corrupt_checkpoint", "outside it"):
        at(OUT).locate(name)


def test_a_single_file_leaves_its_neighbours(tmp_path):
    source = model(tmp_path / "in", 1)
    before, written = contents(source), write(source, source / "copy.pt", format="torch")
    delete_output(at(source / "copy.pt"), written)
    assert contents(source) == before


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("model.safetensors", "changed"),
        ("merges.txt", "changed"),
        ("ckptforge.json", "changed"),
        ("pytorch_model.bin", "present"),
    ],
)
def test_what_someone_saved_there_stops_it(direct, tmp_path, name, found):
    written = write(model(tmp_path / "1", 1), OUT)
    direct.put(f"out/{name}", bytes(len(direct.contents("out").get(name, b"other"))))
    before = direct.snapshot()
    with refused("output_changed", name, "Nothing was deleted"):
        delete_output(at(OUT), written)
    assert (state(OUT, written), direct.snapshot()) == (found, before)


def test_files_without_their_stamps_are_read_and_missing_ones_are_no_obstacle(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptforge.publication.survey._HASHED_AT_A_GLANCE", 0)
    out = tmp_path / "out"
    written = write(model(tmp_path / "1", 1), out)
    unstamped = written.model_copy(update={"stamps": {}})  # as the first release wrote it
    (out / "merges.txt").write_text("2")
    with refused("output_changed", "merges.txt"):
        delete_output(at(out), unstamped)
    (out / "merges.txt").unlink()
    os.utime(out / "model.safetensors", ns=(0, 0))
    assert survey(at(out), unstamped).missing == ["merges.txt"]
    delete_output(at(out), written)
    assert not out.exists()


@pytest.mark.parametrize("finisher", ["deleter", "writer"])
def test_a_crash_at_any_change_on_a_disk_is_finished_by_the_next_to_come(tmp_path, finisher):
    source, states = model(tmp_path / "1", 1, {"model_type": "own"}), set()
    for number in count():
        out = tmp_path / f"out{number}"
        written, whole = write(source, out, max_shard_size=64), contents(out)
        with suppress(Died), dead_from_change(number):
            delete_output(at(out), written)
            break
        assert_whole_or_unloadable(contents(out), whole)
        states.add(found := state(out, written))
        if found == "present":
            assert audit(str(out)).intact
        else:
            with pytest.raises(ConversionError):
                load(out)
        if finisher == "deleter":
            delete_output(at(out), written)
            assert not out.exists()
        else:
            write(source, out, "next", if_exists="replace" if found == "present" else "error", max_shard_size=64)
            assert (audit(str(out)).intact, list(out.glob(".*"))) == (True, [])
    assert states == {"present", "deleting", "gone"}


def test_a_kill_after_any_request_to_a_bucket_is_finished_by_a_repeat(direct, tmp_path):
    written = write(model(tmp_path / "1", 1, {"model_type": "own"}), OUT, max_shard_size=64)
    whole, snapshots = direct.contents("out"), []
    direct.after = lambda request: request.changes_something and snapshots.append(direct.snapshot())
    delete_output(at(OUT), written)
    direct.after = lambda _: None
    for snapshot in snapshots:
        direct.restore(snapshot)
        assert_whole_or_unloadable(direct.contents("out"), whole)
        delete_output(at(OUT), written)
        assert [name for name in direct.contents("out") if not name.endswith(".errand")] == []
        assert direct.uploads == {}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_writer_that_comes_at_any_change_of_a_deletion_loses_nothing(direct, tmp_path, monkeypatch, elsewhere):
    """It writes the same bytes under the same names, in a store that ignores If-Match."""
    direct.like_google, source, outcomes = True, model(tmp_path / "1", 1), set()
    if elsewhere:
        monkeypatch.setattr("ckptforge.publication.author.Authored.author_is_alive", lambda _: None)
    written, start = write(source, OUT), direct.snapshot()
    for number in count():
        direct.restore(start)
        changes, met = count(), []

        def freeze(request, number=number, changes=changes, met=met):
            if request.operation in CHANGES and next(changes) == number:
                direct.before = lambda _: None
                try:
                    met.append(write(source, OUT, "rival").job_id)
                except ConversionError as refusal:
                    met.append((refusal.code, refusal.retryable))

        direct.before = freeze
        try:
            delete_output(at(OUT), written)
        except ConversionError as refusal:
            met.append(refusal.code)
        if not met:
            break
        outcomes.add(met[0])
        assert set(met[1:]) <= {"output_gone", "output_busy"}
        if met[0] != "rival":
            write(source, OUT, "rival", if_exists="error")
        assert_is_all(direct)
    assert outcomes == {"rival", ("output_exists", True)}


def test_a_deletion_that_comes_at_any_change_of_a_replace_spares_it(direct, tmp_path):
    written, start, outcomes = write(model(tmp_path / "1", 1), OUT), direct.snapshot(), set()
    source = model(tmp_path / "2", 2)
    for number in count():
        direct.restore(start)
        changes, met = count(), []

        def freeze(request, number=number, changes=changes, met=met):
            if request.operation in CHANGES and next(changes) == number:
                direct.before = lambda _: None
                try:
                    met.append(delete_output(at(OUT), written))
                except ConversionError as refusal:
                    met.append(refusal.code)

        direct.before = freeze
        write(source, OUT, "rival", **LAYOUTS["one file"])
        assert value_in(direct.contents("out")) == 2
        assert_is_all(direct)
        if not met:
            break
        outcomes |= set(met)
    assert outcomes == {True, "output_busy", "output_gone"}


def test_the_records_of_a_job_that_may_resume_are_left_alone(tmp_path):
    out = tmp_path / "out"
    written = write(model(tmp_path / "1", 1), out)
    Marker.by_this_process(job_id="other", claim=1).store(at(out))
    with refused("output_busy"):
        delete_output(at(out), written)
    assert state(out, written) == "present"
