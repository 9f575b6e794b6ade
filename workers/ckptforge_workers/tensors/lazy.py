"""A tensor that knows its shape and dtype, and where its values would come from."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ckptforge import limits
from ckptforge.storage import File
from ckptforge_workers.tensors.bits import Bits, Bytes, bits_of, in_torch, new_buffer, numbers
from ckptforge_workers.tensors.checksums import Check
from ckptforge_workers.tensors.dtypes import DType, dtype_of
from ckptforge_workers.tensors.fetching import Extent, Stripe, Wanted, fetch
from ckptforge_workers.tensors.on_demand import CPU, Device, torch

Shape = tuple[int, ...]
Allocate = Callable[[int], Bytes]
_BOOKKEEPING_BYTES = 512  # the Python objects behind one range, which add up over hundreds of ranks


class LazyTensor:
    """Elements are addressed flat, in row-major order. Two names are tied when they hold the same object."""

    __slots__ = ("dtype", "grain", "numel", "pinned", "shape", "stored_as", "verbatim")
    copies = 1  # how many times its result's size `combine` allocates, in float32 or wider

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DType,
        *,
        grain: int = 1,
        verbatim: bool = False,
        pinned: bool = False,
        stored_as: DType | None = None,
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.numel = math.prod(self.shape)
        self.dtype = dtype  # what will be written; `read` gives values that are not yet rounded to it
        self.grain = max(1, grain)  # reads that start and stop on multiples of this waste no work
        self.verbatim = verbatim  # the value is stored bytes, unchanged
        self.pinned = pinned  # a cast step chose the dtype
        # Where stored elements are only moved about, their dtype. Then `rearrange` stands in for `combine`.
        self.stored_as = dtype if verbatim else stored_as

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def inputs(self, start: int, stop: int) -> list[Range]:
        """What the elements from `start` to `stop` are made of."""
        raise NotImplementedError

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        """Those elements, flat, given the values of `inputs`."""
        raise NotImplementedError

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        """The same without torch, for a tensor that has a `stored_as`."""
        raise NotImplementedError

    def extents(self, start: int, stop: int) -> Iterator[Extent | Stripe]:
        """Where a verbatim tensor's bytes lie."""
        for piece in self.inputs(start, stop):
            yield from piece.tensor.extents(piece.start, piece.stop)

    def bytes_to_read(self, start: int, stop: int) -> int:
        """About how many stored bytes those elements take. Unlike a `Reading`, this does not look for each rank's."""
        if self.verbatim or start == stop:
            return (stop - start) * self.dtype.itemsize
        return sum(piece.tensor.bytes_to_read(piece.start, piece.stop) for piece in self.inputs(start, stop))

    def read(self, start: int, stop: int, device: Device = CPU) -> torch.Tensor:
        """Flat values. The device is used for arithmetic only, so the result may or may not be on it."""
        return self.fetched(start, stop).value(device)

    def numbers(self, start: int, stop: int, dtype: DType | None = None) -> npt.NDArray[Any]:
        """Flat values as they would be written, or rounded to `dtype`. Stored ones seldom need torch for that."""
        return self.fetched(start, stop).numbers(dtype or self.dtype)

    def fetched(self, start: int, stop: int) -> Reading:
        reading = Reading(self, start, stop)
        limits.require_within(reading.memory, limits.WHOLE_TENSOR_BYTES, "The memory needed to read one tensor")
        fetch(reading.wanted())
        return reading

    def load(self) -> torch.Tensor:
        """The whole value, in memory. For small tensors."""
        return self.read(0, self.numel).view(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype.name})"


class Range(NamedTuple):
    tensor: LazyTensor
    start: int
    stop: int


class Stored(LazyTensor):
    """Contiguous little-endian bytes in one file."""

    __slots__ = ("checksum", "file", "offset")

    def __init__(
        self, file: File, offset: int, shape: Sequence[int], dtype: DType, checksum: Check | None = None
    ) -> None:
        super().__init__(shape, dtype, verbatim=True)
        file.require_range(offset, self.nbytes)
        self.file, self.offset = file, offset
        self.checksum = checksum

    def extents(self, start: int, stop: int) -> Iterator[Extent]:
        width = self.dtype.itemsize
        yield self.extent(start * width, stop * width)

    def extent(self, start: int, stop: int) -> Extent:
        """Of a range of its bytes."""
        return Extent(self.file, self.offset + start, stop - start, self.checksum)


class _Node:
    """One range in a reading: stored bytes, or a combination of other nodes."""

    __slots__ = ("children", "data", "range")

    def __init__(self, range: Range) -> None:
        tensor, start, stop = self.range = range
        self.data: Bytes | None = None
        self.children = None if tensor.verbatim or start == stop else list(map(_Node, tensor.inputs(start, stop)))

    def extents(self) -> list[Extent | Stripe]:
        tensor, start, stop = self.range
        return list(tensor.extents(start, stop))

    @property
    def nbytes(self) -> int:
        tensor, start, stop = self.range
        width = tensor.dtype.itemsize
        return (stop - start) * (width if self.children is None else tensor.copies * max(4, width))

    def value(self, device: Device) -> torch.Tensor:
        tensor, start, stop = self.range
        if tensor.stored_as:
            return in_torch(self.bits(), tensor.stored_as)
        if self.children is None:
            return torch.empty(0, dtype=tensor.dtype.in_torch)
        return tensor.combine(start, stop, [child.value(device) for child in self.children], device)

    def bits(self) -> Bits:
        tensor, start, stop = self.range
        assert tensor.stored_as
        if self.children is not None:
            return tensor.rearrange(start, stop, [child.bits() for child in self.children])
        return np.empty(0, tensor.stored_as.bits) if self.data is None else self.data.view(tensor.dtype.bits)


def _overhead(extent: Extent | Stripe) -> int:
    return extent.shares * (_BOOKKEEPING_BYTES + extent.share) if isinstance(extent, Stripe) else _BOOKKEEPING_BYTES


class Reading:
    """What it takes to produce one range: the bytes to fetch, and the memory held meanwhile."""

    def __init__(self, tensor: LazyTensor, start: int, stop: int) -> None:
        self._root = _Node(Range(tensor, start, stop))
        self._leaves: list[tuple[_Node, list[Extent | Stripe]]] = []
        self.memory = 0
        self.passing = 0  # the part of it that is held only while the value is computed
        nodes = [self._root]
        while nodes:
            node = nodes.pop()
            size = node.nbytes
            self.memory += size + _BOOKKEEPING_BYTES
            if node.children is not None:
                nodes += reversed(node.children)
                self.passing += size
            elif size:
                self._leaves.append((node, extents := node.extents()))
                self.memory += sum(map(_overhead, extents))

    def wanted(self, allocate: Allocate = new_buffer) -> Iterator[Wanted]:
        """Buffers for `fetch` to fill. Readings that are fetched together share requests."""
        for leaf, extents in self._leaves:
            leaf.data = allocate(leaf.nbytes)
            buffer, position = leaf.data.data, 0
            for extent in extents:
                yield extent, buffer[position : position + extent.length]
                position += extent.length

    def value(self, device: Device) -> torch.Tensor:
        return self._root.value(device)

    def bits(self) -> Bits:
        """Of a tensor that has a `stored_as`, in that dtype."""
        return self._root.bits()

    def numbers(self, rounded_to: DType) -> npt.NDArray[Any]:
        if stored_as := self._root.range.tensor.stored_as:
            return numbers(self.bits(), stored_as, rounded_to)
        value = self.value(CPU)
        return numbers(bits_of(value), dtype_of(value), rounded_to)

    def stored_values(self) -> Iterator[tuple[Bits, DType]]:
        """The stored values that the range is computed from."""
        return ((leaf.bits(), leaf.range.tensor.dtype) for leaf, _ in self._leaves)
