"""A job's memory budget, held as equal buffers that blocks take in file order and give back."""

import mmap
import threading
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckptforge.storage.direct_writer import PAGE_BYTES
from ckptforge_workers.streaming.blocks import Block
from ckptforge_workers.tensors import CPU
from ckptforge_workers.tensors.bits import ALIGNMENT, Bytes, new_buffer
from ckptforge_workers.tensors.on_demand import torch

_SPARE_BYTES = PAGE_BYTES + ALIGNMENT
_SEEN_FREED_BYTES = 4 * 2**20
_HUGE_PAGE_BYTES = 2 * 2**20


def pinnable(slab_size: int) -> int:
    """The largest size, up to this, that wastes no pinned memory, which torch hands out in powers of two."""
    return max(1, (1 << (slab_size.bit_length() - 1)) - _SPARE_BYTES)


def _new_pages(size: int, first: Block) -> Bytes:
    """Not from malloc, which would keep freed slabs for each thread that ever made one."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if first.memory >= _HUGE_PAGE_BYTES:  # in those, a block is one request to a disk. Small blocks would waste them
        with suppress(AttributeError, OSError):  # only Linux has them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


@dataclass(slots=True)
class Slab:
    data: Bytes
    shares: int
    used: int = 0

    def take_first(self, block: Block) -> Bytes:
        """Aligned as in the file, so that each tensor can be viewed in its dtype, and a disk needs no copy."""
        start = block.offset % PAGE_BYTES
        self.used = start + block.size
        return self.data[start : self.used]

    def take(self, size: int) -> Bytes:
        start = -(-self.used // ALIGNMENT) * ALIGNMENT
        self.used = start + size
        return self.data[start : self.used]


class SlabPool:
    """Reused buffers cost no page faults, and leave the allocator nothing to fragment."""

    def __init__(self, slab_size: int, count: int, device: str) -> None:
        self._slab_size, self._count = slab_size, count
        self._pins_for = None if device == CPU else device
        self._free_shares = count
        self._idle: list[Bytes] = []
        self._changed = threading.Condition()
        self._queue = threading.Lock()  # or a large block would wait for as long as other lanes had small ones
        self._closed = False
        # Until glibc has seen a larger piece freed, it hands each tile's memory back, to be faulted in again.
        new_buffer(_SEEN_FREED_BYTES)

    def reserve(self, block: Block) -> Slab | None:
        """Wait for room. A block larger than the whole budget waits to run alone. None once closed."""
        shares = min(self._count, -(-block.memory // self._slab_size))
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._closed or self._free_shares >= shares)
            if self._closed:
                return None
            self._free_shares -= shares
            if block.memory > self._slab_size:
                del self._idle[self._free_shares :]
                return Slab(_new_pages(block.memory + _SPARE_BYTES, block), shares)
            return Slab(self._idle.pop() if self._idle else self._allocate(block), shares)

    def _allocate(self, block: Block) -> Bytes:
        size = self._slab_size + _SPARE_BYTES
        if self._pins_for:
            try:
                with torch.cuda.device(torch.device(self._pins_for)):  # pinning takes memory on the current GPU
                    return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
            except RuntimeError:  # it only makes copies faster
                self._pins_for = None
        return _new_pages(size, block)

    def release(self, slab: Slab) -> None:
        with self._changed:
            if len(slab.data) == self._slab_size + _SPARE_BYTES:
                self._idle.append(slab.data)
            self._free_shares += slab.shares
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
