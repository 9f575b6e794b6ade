"""A job's memory budget, held as equal buffers that blocks take in file order and give back."""

import threading
from dataclasses import dataclass

import torch

from ckptforge_workers.streaming.blocks import Block

ALIGNMENT = 64
_SPARE_BYTES = 2 * ALIGNMENT


def pinnable(slab_size: int) -> int:
    """The largest size, up to this, that wastes no pinned memory, which torch hands out in powers of two."""
    return max(1, (1 << (slab_size.bit_length() - 1)) - _SPARE_BYTES)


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

    def __init__(self, slab_size: int, count: int, device: torch.device) -> None:
        self._slab_size, self._count = slab_size, count
        self._pins_for = device if device.type == "cuda" else None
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
                return Slab(torch.empty(block.memory + _SPARE_BYTES, dtype=torch.uint8), shares)
            return Slab(self._idle.pop() if self._idle else self._allocate(), shares)

    def _allocate(self) -> torch.Tensor:
        size = self._slab_size + _SPARE_BYTES
        if self._pins_for:
            try:
                with torch.cuda.device(self._pins_for):  # pinning takes memory on the current GPU
                    return torch.empty(size, dtype=torch.uint8, pin_memory=True)
            except RuntimeError:  # it only makes copies faster
                self._pins_for = None
        return torch.empty(size, dtype=torch.uint8)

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
