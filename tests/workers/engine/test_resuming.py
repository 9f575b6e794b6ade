"""A large conversion that runs alone, and is run again."""

import json
import os
import tracemalloc

import pytest
import torch
from typer.testing import CliRunner

from ckptforge.publication.audit import audit
from ckptforge.publication.recovery import discard
from ckptforge.publication.target import Target
from ckptforge.storage import Storage
from ckptforge_workers import convert
from ckptforge_workers.cli.app import app
from ckptforge_workers.engine.resuming import ShelfBoard
from ckptforge_workers.engine.sharing import ShardReceipt
from tests.service.publication.kit import OUT, assert_is_all, assert_unmixed, model, value_in
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.support.crew import Crew, edit_unnoticeably, killed_after
from tests.support.synthetic_zero import layer_shapes, write_random_zero3

SHARD_BYTES = 16_000


@pytest.fixture(autouse=True)
def _always_resumable(monkeypatch):
    monkeypatch.setenv("CKPTFORGE_SPREAD_BYTES", "0")


def weights(value):
    return {name: torch.full((SHARD_BYTES // 4,), value + number / 8) for number, name in enumerate("abcd")}


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "in", weights(1))


def run(source, uri, **output):
    """Returns how many shards it had to write."""
    written = []
    recipe = {"source": source, "output": {"uri": uri, "max_shard_size": SHARD_BYTES, **output}}
    convert(recipe, on_progress=lambda progress: progress.phase == "writing" and written.append(progress.bytes_done))
    assert audit(str(uri)).intact
    return (written[-1] - written[0]) // SHARD_BYTES


def interrupt(source, uri, after=3, **output):
    take = ShelfBoard.take

    def take_or_stop(board, most):
        if len(board.receipts()) == after:
            raise KeyboardInterrupt
        return take(board, most)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShelfBoard, "take", take_or_stop)
        with pytest.raises(KeyboardInterrupt):
            run(source, uri, **output)


def assert_tidy(place):
    assert (place.open_uploads(), [name for name in place.contents() if name.startswith(".")]) == ([], [])


def test_a_second_run_writes_only_what_is_missing_even_on_another_machine(source, place, monkeypatch, caplog):
    interrupt(source, place.uri)
    assert "Convert again to go on" in caplog.text
    assert not [name for name in place.contents() if name.startswith("model")]
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert run(source, place.uri) == 1
    assert "Going on from the 48.3 kB" in caplog.text
    assert_tidy(place)


def test_a_second_run_that_is_stopped_as_it_takes_over_loses_nothing(source, place, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    interrupt(source, place.uri)
    with monkeypatch.context() as patch:
        patch.setattr(ShelfBoard, "_read_receipt", stop)
        with pytest.raises(KeyboardInterrupt):
            run(source, place.uri)
    assert run(source, place.uri) == 1
    assert_tidy(place)


def test_with_nothing_stored_nothing_stays(source, place):
    interrupt(source, place.uri, after=0)
    assert (place.contents(), place.open_uploads()) == ({}, [])


@pytest.mark.parametrize("change", ["source", "recipe"])
def test_another_conversion_starts_over(source, tmp_path, change):
    interrupt(source, tmp_path / "out")
    if change == "source":
        save_model(source, weights(2))
    run(source, tmp_path / "out", dtype="float32" if change == "source" else "float16", max_shard_size=8000)
    want = weights(2) if change == "source" else {name: item.half() for name, item in weights(1).items()}
    assert_identical(read_model(tmp_path / "out"), want)
    assert list((tmp_path / "out").glob(".*")) == []


def test_shards_of_a_source_that_was_swapped_in_place_are_not_published(source, tmp_path):
    interrupt(source, tmp_path / "out")
    edit_unnoticeably(source)
    with refused("source_changed", "Convert again"):
        run(source, tmp_path / "out")
    assert run(source, tmp_path / "out") == 4
    assert_identical(read_model(tmp_path / "out"), read_model(source))


def zero_a_page(path):
    """As after a power cut on a disk or a file server that answers a sync too early: the size and time have lasted."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_staged_shard_that_has_only_its_size_and_time_left_is_written_again(source, tmp_path):
    interrupt(source, tmp_path / "out")
    zero_a_page(next((tmp_path / "out").glob(".*/model-00002-*.safetensors")))
    run(source, tmp_path / "out")
    assert_identical(read_model(tmp_path / "out"), weights(1))
    assert list((tmp_path / "out").glob(".*")) == []


def test_a_later_attempt_of_a_job_writes_such_a_shard_again_too(source, tmp_path):
    out = tmp_path / "out"
    crew = Crew(f"sqlite:///{tmp_path}/ledger.db", {"source": source, "output": {"uri": out, "max_shard_size": "17kB"}})
    crew.attempt(killed_after(2))
    zero_a_page(next(out.glob(".*/model-00002-*.safetensors")))
    assert crew.attempt(killed_after(3)).status == "succeeded"
    assert_identical(read_model(out), weights(1))
    assert crew.events("reassigned") == ["model-00002-of-00004.safetensors from worker-1 is written again."]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)], ids=["removed", "cut"])
@pytest.mark.parametrize("ending", [".safetensors", ".receipt"])
def test_a_staged_shard_or_receipt_that_was_harmed_is_written_again(source, tmp_path, harm, ending):
    interrupt(source, tmp_path / "out")
    harm(min((tmp_path / "out").glob(f".*/model-*{ending}"), key=lambda path: path.name))
    assert run(source, tmp_path / "out") == 2
    assert_identical(read_model(tmp_path / "out"), weights(1))


def test_an_upload_that_the_store_has_dropped_is_written_again(source, bucket):
    interrupt(source, f"{bucket.uri}/out")
    upload = next(upload for upload in bucket.open_uploads() if "00001-of" in upload["Key"])
    bucket.client.abort_multipart_upload(
        Bucket=bucket.uri.split("/")[2], Key=upload["Key"], UploadId=upload["UploadId"]
    )
    assert run(source, f"{bucket.uri}/out") == 2


def test_a_writer_that_died_on_another_machine_is_taken_over_from_by_replace(source, tmp_path, monkeypatch):
    interrupt(source, tmp_path / "out")
    [record] = (tmp_path / "out").glob(".*.writer")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"paused": False, "host": "gone"}))
    with refused("output_exists", "if_exists: replace"):
        run(source, tmp_path / "out")
    assert "--force" in CliRunner().invoke(app, ["discard", str(tmp_path / "out")]).output
    assert run(source, tmp_path / "out", if_exists="replace") == 1


def test_discard_removes_the_unfinished_output_and_leaves_the_finished_one(source, place):
    run(source, place.uri)
    finished = place.contents()
    interrupt(source, place.uri, if_exists="replace")
    assert CliRunner().invoke(app, ["discard", place.uri]).exit_code == 0
    assert (place.contents(), place.open_uploads()) == (finished, [])


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize("made", ["out", "new/out"])
def test_discard_removes_the_folders_that_the_conversion_made_and_no_other(source, tmp_path, made, runs):
    (mine := tmp_path / "mine").mkdir()
    for uri in (mine / made, mine):
        for run_number in range(runs):
            interrupt(source, uri, after=1 + run_number)
        discard(Target(str(uri), Storage()), force=False)
        assert list(mine.iterdir()) == []


def test_receipts_take_little_memory_for_each_rank_and_shard(tmp_path):
    ranks, shards = 32, 8
    write_random_zero3(tmp_path / "run", layer_shapes(shards, 40_000), ranks, groups=1)
    interrupt(tmp_path / "run", tmp_path / "out", after=shards - 2)
    stored = [file.read_bytes() for file in (tmp_path / "out").glob(".*/*.receipt")]
    tracemalloc.start()
    receipts = list(map(ShardReceipt.model_validate_json, stored))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 200 * ranks * len(receipts)


def states_during(store, work):
    """What a kill after each request would leave."""
    states = []

    def record(request):
        with store.lock:
            if (state := store.snapshot()) not in states:
                states.append(state)

    store.after = record
    work()
    store.after = lambda _: None
    return states


def test_what_follows_a_kill_at_any_request_leaves_one_whole_output(direct, tmp_path):
    """The run that is killed has itself resumed another, and replaces an older output."""
    options = {"if_exists": "replace", "max_shard_size": 64}
    run(model(tmp_path / "old", 1), OUT, **options)
    old, new = direct.contents("out"), model(tmp_path / "new", 2)
    interrupt(new, OUT, after=1, **options)
    states = states_during(direct, lambda: run(new, OUT, **options))
    finished = direct.contents("out")
    for state in states:
        direct.restore(state)
        discard(Target(OUT, Storage()), force=True)
        assert_is_all(direct, errands=True)
        direct.restore(state)
        assert_unmixed(direct.contents("out"), old, finished)
        run(new, OUT, **options)
        assert value_in(direct.contents("out")) == 2
        assert_is_all(direct, errands=True)
