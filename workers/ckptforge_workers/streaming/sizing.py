"""How a memory budget is spent."""

from dataclasses import dataclass
from typing import Self

from ckptforge_workers.streaming.slabs import pinnable

_MIB = 2**20
_BLOCK = 12 * _MIB
_BUDGET_FOR_A_LANE = 32 * _MIB  # what its upload holds, and blocks enough to keep it busy
_HELD_FOR_A_BUCKET = 8 * _MIB  # by each upload, while it is being written


@dataclass(frozen=True)
class Sizing:
    block_memory: int
    blocks: int
    threads: int  # that compute at once
    makers: int  # from a remote source there are more, since most are waiting for it
    lanes: int  # files in flight
    upload_memory: int  # for parts on their way, and one that is being filled

    @classmethod
    def choose(
        cls, budget: int, threads: int, source_files: int, remote_source: bool, remote_output: bool, on_gpu: bool
    ) -> Self:
        lanes = max(1, min(threads, budget // _BUDGET_FOR_A_LANE))
        upload_memory = budget // 2 if remote_output else 0
        room = budget - upload_memory - (lanes - 1) * _HELD_FOR_A_BUCKET * remote_output
        # From a disk, blocks beyond those that keep every thread busy only push each other out of the cache.
        busy = max(4, threads + 2 * lanes)
        # Each block wakes four threads, so it is as large as leaves room for those.
        usual = _BLOCK if remote_source else min(_BLOCK, max(_BLOCK // 2, room // busy))
        # A block can need one request for each rank, so more ranks call for larger blocks.
        wanted = max(usual, source_files * _MIB // (2 if remote_source else 8))
        block_memory = max(1, min(wanted, room // 2))
        if on_gpu:
            block_memory = pinnable(block_memory)
        blocks = max(1, min(room // block_memory, max(16, busy + threads) if remote_source else busy))
        return cls(block_memory, blocks, threads, blocks if remote_source else threads, lanes, upload_memory)
