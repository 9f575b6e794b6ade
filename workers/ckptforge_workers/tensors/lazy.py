"""A tensor that knows its shape and dtype, and where its values would come from."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from ckptforge import limits
from ckptforge.storage import File
from ckptforge_workers.tensors.checksums import Check
from ckptforge_workers.tensors.dtypes import dtype_name, is_packed
from ckptforge_workers.tensors.fetching import Extent, Stripe, Wanted, fetch

CPU = torch.device("cpu")
Shape = tuple[int, ...]
Allocate = Callable[[int], torch.Tensor]
_BOOKKEEPING_BYTES = 512  # the Python objects behind one range, which add up over hundreds of ranks


def new_buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8)


class LazyTensor:
    """Elements are addressed flat, in row-major order. Two names are tied when they hold the same object."""

    __slots__ = ("dtype", "grain", "numel", "pinned", "shape", "verbatim")
    copies = 1  # how many times its result's size `combine` allocates, in float32 or wider

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, *, grain: int = 1, verbatim: bool = False, pinned: bool = False
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.numel = math.prod(self.shape)
        self.dtype = dtype  # what will be written; `read` gives values that are not yet rounded to it
        self.grain = max(1, grain)  # reads that start and stop on multiples of this waste no work
        self.verbatim = verbatim  # the value is stored bytes, unchanged
        self.pinned = pinned  # a cast step chose the dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point and not is_packed(self.dtype)

    def inputs(self, start: int, stop: int) -> list["Range"]:
        """What the elements from `start` to `stop` are made of."""
        raise NotImplementedError

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        """Those elements, flat, given the values of `inputs`."""
        raise NotImplementedError

    def extents(self, start: int, stop: int) -> Iterator[Extent | Stripe]:
        """Where a verbatim tensor's bytes lie."""
        for piece in self.inputs(start, stop):
            yield from piece.tensor.extents(piece.start, piece.stop)

    def read(self, start: int, stop: int, device: torch.device = CPU) -> torch.Tensor:
        """Flat values. The device is used for arithmetic only, so the result may or may not be on it."""
        reading = Reading(self, start, stop)
        limits.require_within(reading.memory, limits.WHOLE_TENSOR_BYTES, "The memory needed to read one tensor")
        fetch(reading.wanted())
        return reading.value(device)

    def load(self) -> torch.Tensor:
        """The whole value, in memory. For small tensors."""
        return self.read(0, self.numel).view(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.shape)}, {dtype_name(self.dtype)})"


class Range(NamedTuple):
    tensor: LazyTensor
    start: int
    stop: int


class Stored(LazyTensor):
    """Contiguous little-endian bytes in one file."""

    __slots__ = ("checksum", "file", "offset")

    def __init__(
        self, file: File, offset: int, shape: Sequence[int], dtype: torch.dtype, checksum: Check | None = None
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
        self.data: torch.Tensor | None = None
        self.children = None if tensor.verbatim or start == stop else list(map(_Node, tensor.inputs(start, stop)))

    def walk(self) -> Iterator["_Node"]:
        yield self
        for child in self.children or ():
            yield from child.walk()

    def extents(self) -> list[Extent | Stripe]:
        tensor, start, stop = self.range
        return list(tensor.extents(start, stop))

    @property
    def nbytes(self) -> int:
        tensor, start, stop = self.range
        width = tensor.dtype.itemsize
        return (stop - start) * (width if self.children is None else tensor.copies * max(4, width))

    def value(self, device: torch.device) -> torch.Tensor:
        tensor, start, stop = self.range
        if self.children is not None:
            return tensor.combine(start, stop, [child.value(device) for child in self.children], device)
        return torch.empty(0, dtype=tensor.dtype) if self.data is None else self.data.view(tensor.dtype)


def _overhead(extent: Extent | Stripe) -> int:
    return extent.shares * (_BOOKKEEPING_BYTES + extent.share) if isinstance(extent, Stripe) else _BOOKKEEPING_BYTES


class Reading:
    """What it takes to produce one range: the bytes to fetch, and the memory held meanwhile."""

    def __init__(self, tensor: LazyTensor, start: int, stop: int) -> None:
        self._root = _Node(Range(tensor, start, stop))
        nodes = list(self._root.walk())
        self._leaves = [(node, node.extents()) for node in nodes if node.children is None and node.nbytes]
        self.stored_bytes = sum(leaf.nbytes for leaf, _ in self._leaves)
        fetching = sum(_overhead(extent) for _, extents in self._leaves for extent in extents)
        self.memory = sum(node.nbytes for node in nodes) + _BOOKKEEPING_BYTES * len(nodes) + fetching

    def wanted(self, allocate: Allocate = new_buffer) -> Iterator[Wanted]:
        """Buffers for `fetch` to fill. Readings that are fetched together share requests."""
        for leaf, extents in self._leaves:
            leaf.data = allocate(leaf.nbytes)
            buffer, position = leaf.data.numpy().data, 0
            for extent in extents:
                yield extent, buffer[position : position + extent.length]
                position += extent.length

    def value(self, device: torch.device) -> torch.Tensor:
        return self._root.value(device)

    def stored_values(self) -> Iterator[torch.Tensor]:
        """The stored values that the range is computed from."""
        return (leaf.value(CPU) for leaf, _ in self._leaves)
