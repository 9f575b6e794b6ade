import errno
import fcntl
import mmap
import os
import random

import pytest
import torch

from ckptforge.storage import direct_writer
from ckptforge.storage.folder import FolderStore
from ckptforge_workers import convert
from tests.support.checks import refused, save_model

MIB = 2**20


def upload_in_pieces(path, data, misalignment=0):
    upload, cuts = FolderStore().begin(str(path), 2**30, "0", 0), random.Random(0)
    view = memoryview(mmap.mmap(-1, misalignment + len(data)))[misalignment:]
    view[:] = data
    try:
        while view:
            size = cuts.choice([0, 1, 4095, 4096, MIB + 7, 3 * MIB])
            upload.write(view[:size])
            view = view[size:]
        upload.finish()
        upload.wait()
        upload.complete()
    finally:
        upload.stop()


def watch_direct_writes(monkeypatch, code):
    """Each is cut short, and its size listed. With a `code`, all but the first fail."""
    writev, direct = os.writev, []

    def failing(descriptor, buffers):
        if not fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            return writev(descriptor, buffers)
        if code and direct:
            raise OSError(code, os.strerror(code))
        direct.append(writev(descriptor, [buffers[0][: MIB // 2]]))
        return direct[-1]

    monkeypatch.setattr(os, "writev", failing)
    return direct


@pytest.mark.parametrize("size", [1, 4 * MIB, 21 * MIB + 13])
@pytest.mark.parametrize(("fault", "misalignment"), [(None, 0), (errno.EINVAL, 0), (errno.EFAULT, 0), (None, 1)])
def test_a_large_file_holds_exactly_what_was_written(tmp_path, monkeypatch, size, fault, misalignment):
    watch_direct_writes(monkeypatch, fault)
    data = random.Random(size).randbytes(size)
    upload_in_pieces(tmp_path / "file", data, misalignment)
    assert (tmp_path / "file").read_bytes() == data


def test_a_conversion_writes_all_but_its_last_page_past_the_cache(tmp_path, monkeypatch):
    source = save_model(tmp_path / "in", {"odd": torch.ones(7), "large": torch.ones(17 * MIB + 1)})
    direct = watch_direct_writes(monkeypatch, None)
    manifest = convert({"source": source, "output": {"uri": tmp_path / "out", "dtype": "fp16"}})
    assert 0 <= manifest.stats.bytes_written - sum(direct) < direct_writer.PAGE_BYTES


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    watch_direct_writes(monkeypatch, errno.ENOSPC)
    with refused("storage_error", "Free some space"):
        upload_in_pieces(tmp_path / "file", bytes(5 * MIB))
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("size", [5 * MIB, 21 * MIB])
def test_a_fault_that_only_an_early_sync_hears_of_is_not_lost(tmp_path, monkeypatch, size):
    faults = [OSError(errno.EIO, "Input/output error")]

    def failing_once(_):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(direct_writer, "_SYNC_EVERY_BYTES", 4 * MIB)
    monkeypatch.setattr(os, "fsync", failing_once)
    with refused("storage_error", "Input/output"):
        upload_in_pieces(tmp_path / "file", bytes(size))
