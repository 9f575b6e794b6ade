"""Records and uploads that outlast their writer, or their sending."""

import gc
import os
import time
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from ckptforge import ConversionError
from ckptforge.publication.deletion import delete_output
from ckptforge.publication.errands import Errand
from ckptforge.publication.marker import Fence
from ckptforge.publication.recovery import discard, recover
from ckptforge.publication.target import Target
from ckptforge.storage import Storage, s3_upload
from tests.service.publication.kit import LAYOUTS, OUT, assert_is_all, attempt, model
from tests.service.publication.test_crashes import Died, dead_from_change
from tests.support.checks import contents, refused
from tests.support.strict_s3 import Refusal


@pytest.mark.parametrize("layout", ["one file", "shards"])
def test_a_commit_whose_weights_were_cut_short_after_a_crash_leaves_the_old_output(tmp_path, layout):
    out, new = tmp_path / "out", model(tmp_path / "2", 2)
    attempt(model(tmp_path / "1", 1), out, **LAYOUTS[layout])
    old = contents(out)
    for number in count():
        with suppress(Died), dead_from_change(number):
            attempt(new, out, **LAYOUTS[layout])
        if list(out.glob(".*.commit")):
            break
        discard(Target(str(out), Storage()), force=False)
    os.truncate(staged := max(out.glob(".*/model*.safetensors")), 100)
    os.utime(staged, (1, 1))
    discard(Target(str(out), Storage()), force=False)
    assert contents(out) == old


def test_a_frozen_writer_deletes_no_shard_of_an_output_that_came_after_a_deletion(direct, tmp_path):
    """Only an empty place gives shards the plain names that an earlier output had."""
    first, refusals = model(tmp_path / "1", 1), []
    attempt(first, **LAYOUTS["shards"])

    def freeze(request):
        if request.operation == "DeleteObject" and request.key.startswith("out/model-00001"):
            direct.before = lambda _: None
            delete_output(Target(OUT, Storage()), recover(Target(OUT, Storage()), Fence("job", 2)))
            with refused("output_exists", "was deleting") as refusal:
                attempt(first, if_exists="error", **LAYOUTS["shards"])
            refusals.append(refusal)

    direct.before = freeze
    with suppress(ConversionError):
        attempt(model(tmp_path / "2", 2), fence=Fence("job", 1), **LAYOUTS["shards"])
    assert refusals
    attempt(first, if_exists="error", **LAYOUTS["shards"])
    assert_is_all(direct)


def test_a_record_that_is_listed_and_cannot_be_read_is_an_error(direct):
    def refuse(request):
        assert direct.requests["HeadObject"] < 100
        if request.operation == "GetObject":
            raise Refusal(412, "PreconditionFailed")

    direct.put("out/ckptforge.json", b"{}")
    direct.before = refuse
    with refused("storage_error", "ckptforge.json"):
        Target(OUT, Storage()).manifest()


def test_a_name_that_may_still_be_deleted_is_refused_with_the_time_that_is_left(direct):
    errand = Errand.by_this_process(commit="ab", removes=["config.json"], ended=time.time() - 45 * 60)
    with refused("output_exists", "in 15 minutes"):
        errand.require_clear_of(Target(OUT, Storage()), ["config.json"])


def test_of_a_part_that_is_sent_an_upload_keeps_only_the_reply(direct, monkeypatch):
    def futures():
        gc.collect()
        return sum(type(item) is Future for item in gc.get_objects())

    monkeypatch.setattr(s3_upload, "_PART_BYTES", 16)
    before, upload = futures(), Storage().writable_store(OUT).begin(f"{OUT}/file", 1600, "ab", 0)
    upload.write(memoryview(bytes(1600)))
    upload.finish()
    assert len(upload.wait().parts) == 100
    assert futures() - before < 20


def test_the_draft_of_a_killed_writers_record_goes_with_the_next_clean_up(tmp_path, monkeypatch):
    target = Target(str(out := tmp_path / "out"), Storage())

    def leave_a_draft():
        with monkeypatch.context() as killed:
            for step in ("replace", "unlink"):
                killed.setattr(Path, step, lambda *_, **__: None)
            target.store.put(target.locate("record"), b"{}")
        assert list(out.glob(".*"))

    for clean_up in (lambda: recover(target, Fence("job", 1)), lambda: attempt(model(tmp_path / "1", 1), out)):
        leave_a_draft()
        clean_up()
        assert not list(out.glob(".*"))


@pytest.mark.parametrize("only_new", [False, True])
def test_a_writer_whose_draft_is_cleaned_up_makes_another(tmp_path, monkeypatch, only_new):
    target, sync = Target(str(tmp_path), Storage()), os.fsync

    def clean_up_once(_):
        monkeypatch.setattr(os, "fsync", sync)
        recover(target, Fence("another job", 1))
        assert not list(tmp_path.iterdir())

    monkeypatch.setattr(os, "fsync", clean_up_once)
    target.store.put(target.locate("record"), b"{}", only_new=only_new)
    assert contents(tmp_path) == {"record": b"{}"}
