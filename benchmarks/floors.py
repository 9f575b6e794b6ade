"""The least time that any tool could take on this machine: the slowest of storing, hashing and the bare arithmetic."""

import hashlib
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch

_PIECE_BYTES = 4 * 2**20
_ROWS, _COLUMNS, _RANK = 128, 2048, 16


class Floor(NamedTuple):
    disk: float
    hashing: float
    arithmetic: float


def floor_of(output, arithmetic, values, device):
    """For the files in the folder `output`, of which so many values took that arithmetic."""
    sizes = {path: path.stat().st_size for path in output.iterdir()}
    largest = max(sizes, key=sizes.get)
    memory = mmap.mmap(-1, 4 * _PIECE_BYTES, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with largest.open("rb") as file:
        file.readinto(memory)
    pieces = [memoryview(memory)[at % len(memory) :][:_PIECE_BYTES] for at in range(0, sizes[largest], _PIECE_BYTES)]
    scratch = output.with_name("floor")
    disk = _timed(_store, scratch, pieces) * sum(sizes.values()) / sizes[largest]
    scratch.unlink()
    return Floor(disk, _timed(_hash, pieces), _computing(arithmetic, values, device) if arithmetic else 0)


def _timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _store(path, pieces):
    """Past the page cache, from huge pages, and syncing meanwhile. No quicker way is known here."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    with ThreadPoolExecutor(1) as syncer:
        synced = syncer.submit(os.fsync, descriptor)
        for number, piece in enumerate(pieces):
            os.write(descriptor, piece)
            if number % 16 == 0 and synced.done():
                synced = syncer.submit(os.fsync, descriptor)
    os.fsync(descriptor)
    os.close(descriptor)


def _hash(pieces):
    """One file's SHA-256 cannot be shared among cores."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)


def _computing(arithmetic, values, device):
    """One tile, again and again in the cache, as if every core took an equal share and none slowed another."""
    torch.set_num_threads(1)
    with torch.device(device):
        kernel, repeats = arithmetic(), 200

    def repeat():
        for _ in range(repeats):
            result = kernel()
        result.cpu()

    repeat()
    return _timed(repeat) * values / (repeats * _ROWS * _COLUMNS) / len(os.sched_getaffinity(0))


def rounding():
    return torch.randn(_ROWS, _COLUMNS).bfloat16


def _merged():
    weight, left, right = (
        torch.randn(_ROWS, _COLUMNS).bfloat16(),
        torch.randn(_ROWS, _RANK),
        torch.randn(_RANK, _COLUMNS),
    )
    return lambda: weight.float().addmm_(left, right)


def merging():
    merged = _merged()
    return lambda: merged().bfloat16()


def merging_to_q8_0():
    merged = _merged()

    def kernel():
        blocks = merged().view(-1, 32)
        return blocks.mul_(127 / blocks.abs().amax(1, keepdim=True)).round_().to(torch.int8)

    return kernel


def from_nf4():
    codes, scales = torch.randint(256, (_ROWS * _COLUMNS // 2,)).byte(), torch.rand(_ROWS * _COLUMNS // 64, 1)
    pairs = torch.randn(512).view(torch.float64)
    return lambda: pairs.index_select(0, codes.int()).view(torch.float32).view(-1, 64).mul_(scales).bfloat16()


def to_fp8():
    weight = torch.randn(_ROWS, _COLUMNS).bfloat16()

    def kernel():
        rows = weight.float()
        return rows.div_(rows.abs().amax(1, keepdim=True) / 448).clamp_(-448, 448).to(torch.float8_e4m3fn)

    return kernel
