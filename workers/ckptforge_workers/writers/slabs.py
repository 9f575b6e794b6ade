"""A job's memory budget, held as equal buffers that blocks take in file order and give back."""

import threading
from dataclasses import dataclass

import torch

from ckptforge_workers.writers.blocks import Block

ALIGNMENT = 64


@dataclass(slots=True)
class Slab:
    data: torch.Tensor
    shares: int
    used: int = 0

    def take(self, size: int, misalignment: int = 0) -> torch.Tensor:
        start = -(-self.used // ALIGNMENT) * ALIGNMENT + misalignment
        self.used = start + size
        return self.data[start : self.used]


class SlabPool:
    """Reused buffers cost no page faults, and leave the allocator nothing to fragment."""

    def __init__(self, slab_size: int, count: int, pinned: bool) -> None:
        self._slab_size, self._count, self._pinned = slab_size, count, pinned
        self._free_shares = count
        self._idle: list[torch.Tensor] = []
        self._changed = threading.Condition()
        self._closed = False

    def reserve(self, block: Block) -> Slab | None:
        """Wait for room. A block larger than the whole budget waits to run alone. None once closed."""
        shares = min(self._count, -(-block.memory // self._slab_size))
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free_shares >= shares)
            if self._closed:
                return None
            self._free_shares -= shares
            if block.memory > self._slab_size:
                del self._idle[self._free_shares :]
                return Slab(self._allocate(block.memory, pinned=False), shares)
            return Slab(self._idle.pop() if self._idle else self._allocate(self._slab_size, self._pinned), shares)

    def _allocate(self, size: int, pinned: bool) -> torch.Tensor:
        return torch.empty(size + 2 * ALIGNMENT, dtype=torch.uint8, pin_memory=pinned)

    def release(self, slab: Slab) -> None:
        with self._changed:
            if len(slab.data) == self._slab_size + 2 * ALIGNMENT:
                self._idle.append(slab.data)
            self._free_shares += slab.shares
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
