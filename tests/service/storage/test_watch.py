"""What is remembered of a local file's reads, to hold them against the file if it comes into doubt."""

import os
import random
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptforge.storage import Storage
from ckptforge.storage.crcs import Runs
from tests.support.checks import refused

DATA = random.Random(0).randbytes(2**16)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rank").write_bytes(DATA)
    return tmp_path / "rank"


def swap_in(path, data):
    """As `rsync -t` does."""
    other, before = path.with_name("other"), path.stat()
    other.write_bytes(data)
    os.utime(other, ns=(before.st_atime_ns, before.st_mtime_ns))
    other.replace(path)


def read_in_lanes(file, lanes, size):
    for offset in range(0, file.size // lanes, size):
        for lane in range(lanes):
            file.read(lane * file.size // lanes + offset, size)


def test_memory_does_not_grow_with_the_reads_of_several_lanes_and_passes(path):
    file = Storage().file(str(path))
    tracemalloc.start()
    for _ in range(2):
        read_in_lanes(file, lanes=4, size=32)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/ckptforge/storage/*")])
    tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 30_000


@pytest.mark.parametrize("passes", ["a", "aa", "ab", "ba", "aab", "bab"])
def test_every_read_counts_though_the_same_bytes_were_read_from_the_other_version(path, passes):
    versions = {"a": DATA, "b": DATA[:100] + bytes([DATA[100] ^ 1]) + DATA[101:]}
    file = Storage().file(str(path))
    for version in passes:
        swap_in(path, versions[version])
        read_in_lanes(file, lanes=2, size=512)
    swap_in(path, versions["b"])
    with refused("source_changed"):
        file.storage.require_unchanged()


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 4)), max_size=300))
def test_runs_cover_what_was_added_with_the_right_crcs(reads):
    runs, covered = Runs(), set()
    for start, length in reads:
        runs.add(start, start + length, zlib.crc32(DATA[start : start + length]))
    for start, stop, crc in runs:
        assert crc == zlib.crc32(DATA[start:stop])
        covered.update(range(start, stop))
    assert covered == {at for start, length in reads for at in range(start, start + length)}
