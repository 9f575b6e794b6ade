import errno
import fcntl
import os
import random

import pytest

from ckptforge.storage.folder import FolderStore
from tests.support.checks import refused

MIB = 2**20


def upload_in_pieces(path, data):
    upload, cuts, view = FolderStore().begin(str(path), 2**30, "0", 0), random.Random(0), memoryview(data)
    try:
        while view:
            size = cuts.choice([1, 4095, MIB + 7, 9 * MIB])
            upload.write(view[:size])
            view = view[size:]
        upload.finish()
        upload.wait()
        upload.complete()
    finally:
        upload.stop()


def failing_direct_writes(monkeypatch, code):
    write = os.write

    def failing(descriptor, data):
        if len(data) == 4 * MIB and (code != errno.EINVAL or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT):
            raise OSError(code, os.strerror(code))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", failing)


@pytest.mark.parametrize("size", [1, 4 * MIB, 21 * MIB + 13])
@pytest.mark.parametrize("supported", [True, False])
def test_a_large_file_holds_exactly_what_was_written(tmp_path, monkeypatch, size, supported):
    if not supported:
        failing_direct_writes(monkeypatch, errno.EINVAL)
    data = random.Random(size).randbytes(size)
    upload_in_pieces(tmp_path / "file", data)
    assert (tmp_path / "file").read_bytes() == data


def test_a_fault_in_the_background_is_not_lost(tmp_path, monkeypatch):
    failing_direct_writes(monkeypatch, errno.ENOSPC)
    with refused("storage_error", "Free some space"):
        upload_in_pieces(tmp_path / "file", bytes(5 * MIB))
    assert not (tmp_path / "file").exists()
