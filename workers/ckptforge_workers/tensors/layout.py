"""Primitives that move elements and do no arithmetic."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from ckptforge_workers.tensors import dtypes
from ckptforge_workers.tensors.arithmetic import Tiled
from ckptforge_workers.tensors.bits import Bits
from ckptforge_workers.tensors.dtypes import DType, common_dtype, dtype_of
from ckptforge_workers.tensors.fetching import Extent, Stripe
from ckptforge_workers.tensors.lazy import LazyTensor, Range, Stored
from ckptforge_workers.tensors.on_demand import Device, torch

_SMALL_SHARE_BYTES = 4096  # copying this much is quicker than giving it a buffer of its own


def _cat(values: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    if len(values) == 1:
        return values[0]
    dtype = common_dtype(map(dtype_of, values)).in_torch
    device = next((value.device for value in values if not value.is_cpu), values[0].device)
    return torch.cat([value.to(device, dtype) for value in values], axis)


def _stored_alike(parts: Sequence[LazyTensor], dtype: DType) -> DType | None:
    """The one dtype that they are all stored as, if `_Pieces.combine` would leave that as it is."""
    stored_as = parts[0].stored_as
    is_kept = stored_as is dtype or (dtype.is_float and dtype is not dtypes.float64)
    return stored_as if is_kept and all(part.stored_as is stored_as for part in parts) else None


class _Pieces(LazyTensor):
    """Ranges of other tensors, one after another."""

    def __init__(self, shape: Sequence[int], parts: Sequence[LazyTensor]) -> None:
        pinned = [part for part in parts if part.pinned]
        dtype = common_dtype(part.dtype for part in pinned or parts)
        verbatim = all(part.verbatim and part.dtype == dtype for part in parts)
        grain, stored_as = max(part.grain for part in parts), _stored_alike(parts, dtype)
        super().__init__(shape, dtype, grain=grain, verbatim=verbatim, pinned=bool(pinned), stored_as=stored_as)

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        # A range that lies in a narrower part must not come out differently from one that also meets a wider part.
        widened = not self.is_float or self.dtype is dtypes.float64
        return _cat([value.to(self.dtype.in_torch) for value in values] if widened else values)

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        return values[0] if len(values) == 1 else np.concatenate(values)


class _Window(_Pieces):
    copies = 0

    def __init__(self, source: LazyTensor, offset: int, shape: Sequence[int]) -> None:
        super().__init__(shape, [source])
        self._source, self._offset = source, offset

    def inputs(self, start: int, stop: int) -> list[Range]:
        return [Range(self._source, self._offset + start, self._offset + stop)]


class _Chain(_Pieces):
    def __init__(self, parts: Sequence[LazyTensor], shape: Sequence[int]) -> None:
        super().__init__(shape, parts)
        self._parts = [part for part in parts if part.numel]
        self._starts = list(accumulate((part.numel for part in self._parts), initial=0))

    def inputs(self, start: int, stop: int) -> list[Range]:
        ranges = []
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            ranges.append(Range(self._parts[index], start - first, end - first))
            start, index = end, index + 1
        return ranges


class _Striped(_Pieces):
    def __init__(self, parts: Sequence[Stored], offset: int, shape: Sequence[int]) -> None:
        super().__init__(shape, [parts[0]])
        self._parts, self._offset = parts, offset
        self._share = -(-self.numel // len(parts))

    def inputs(self, start: int, stop: int) -> list[Range]:
        ranges = []
        while start < stop:
            index, within = divmod(start, self._share)
            count = min(stop - start, self._share - within)
            ranges.append(Range(self._parts[index], self._offset + within, self._offset + within + count))
            start += count
        return ranges

    def extents(self, start: int, stop: int) -> Iterator[Extent | Stripe]:
        width = self.dtype.itemsize
        if stop - start == self.numel and 0 < self._share * width <= _SMALL_SHARE_BYTES:
            yield Stripe(self._parts, self._offset * width, self._share * width, self.nbytes)
        else:
            yield from super().extents(start, stop)


class _Strided(LazyTensor):
    def __init__(self, source: LazyTensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self._source, self._offset, self._strides = source, offset, tuple(strides)
        self._row = math.prod(shape[1:])
        self._row_span = span(shape[1:], strides[1:])
        # Rows that interleave in storage, as in a transpose, would each fetch nearly all of it.
        interleaved = 0 < strides[0] < self._row_span // 2
        grain = math.prod(shape) if interleaved else self._row
        super().__init__(shape, source.dtype, grain=grain, pinned=source.pinned, stored_as=source.stored_as)

    def _rows(self, start: int, stop: int) -> tuple[int, int]:
        return start // self._row, -(-stop // self._row)

    def inputs(self, start: int, stop: int) -> list[Range]:
        first, end = self._rows(start, stop)
        origin = self._offset + first * self._strides[0]
        return [Range(self._source, origin, origin + (end - first - 1) * self._strides[0] + self._row_span)]

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        first, end = self._rows(start, stop)
        rows = values[0].as_strided((end - first, *self.shape[1:]), self._strides)
        return rows.contiguous().view(-1)[start - first * self._row : stop - first * self._row]

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        first, end = self._rows(start, stop)
        strides = [stride * values[0].itemsize for stride in self._strides]
        rows = np.lib.stride_tricks.as_strided(values[0], (end - first, *self.shape[1:]), strides)
        return rows.ravel()[start - first * self._row : stop - first * self._row]


class _Columns(Tiled):
    """Each row is made of the same row of every source: a run of their columns, side by side."""

    def __init__(
        self, sources: Sequence[LazyTensor], columns: slice, shape: Sequence[int], dtype: DType, rows: int
    ) -> None:
        super().__init__(lambda _, *tiles: _cat(tiles, 1)[:, columns], sources, shape, dtype, rows, arithmetic=False)
        self._columns = columns
        if all(source.stored_as is sources[0].stored_as for source in sources):
            self.stored_as = sources[0].stored_as

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        first, end = self._tiles(start, stop)
        tables = [value.reshape(end - first, width) for value, width in zip(values, self._widths, strict=True)]
        joined = tables[0] if len(tables) == 1 else np.concatenate(tables, 1)
        return joined[:, self._columns].ravel()[start - first * self._width : stop - first * self._width]


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of its storage a view reaches over."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def window(source: LazyTensor, offset: int, shape: Sequence[int]) -> LazyTensor:
    """The flat elements from `offset` on, in a new shape."""
    assert offset >= 0
    assert offset + math.prod(shape) <= source.numel
    if isinstance(source, Stored):
        return Stored(source.file, source.offset + offset * source.dtype.itemsize, shape, source.dtype, source.checksum)
    if isinstance(source, _Window | _Chain) and (size := math.prod(shape)):
        # Parts that were joined and are cut apart again are those parts, with their own grain and order in storage.
        part, start, _ = source.inputs(offset, offset + 1)[0]
        if start + size <= part.numel and (part.dtype, part.pinned) == (source.dtype, source.pinned):
            return part if (start, tuple(shape)) == (0, part.shape) else window(part, start, shape)
    return _Window(source, offset, shape)


def reshape(source: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    assert math.prod(shape) == source.numel
    return source if source.shape == tuple(shape) else window(source, 0, shape)


def narrow(source: LazyTensor, axis: int, start: int, length: int) -> LazyTensor:
    """As `torch.narrow`."""
    assert 0 <= start <= start + length <= source.shape[axis]
    shape = (*source.shape[:axis], length, *source.shape[axis + 1 :])
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if outer == 1:
        return window(source, start * inner, shape)
    columns = slice(start * inner, (start + length) * inner)
    return _Columns([source], columns, shape, source.dtype, outer)


def concat(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    """As `torch.cat`. The caller has checked the shapes, because only it can name the tensors."""
    first = parts[0].shape
    assert all(part.shape[:axis] + part.shape[axis + 1 :] == first[:axis] + first[axis + 1 :] for part in parts)
    if len(parts) == 1:
        return parts[0]
    chain = _Chain(parts, (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :]))
    outer = math.prod(first[:axis])
    if outer == 1:
        return chain
    return _Columns(parts, slice(None), chain.shape, chain.dtype, outer)


def striped(parts: Sequence[Stored], offset: int, shape: Sequence[int]) -> LazyTensor:
    """A tensor cut into equal shares, one at `offset` in each part, the tail being padding.

    All parts are stored alike. The list is shared, not copied, so memory does not grow with ranks x tensors.
    """
    return _Striped(parts, offset, shape)


def strided(source: LazyTensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> LazyTensor:
    """As `torch.as_strided` on the flat source."""
    assert offset + span(shape, strides) <= source.numel
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    sizes, steps = [size for size, _ in axes], [stride for _, stride in axes]
    if 0 in sizes or steps == [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]:
        return window(source, offset, shape)
    return reshape(_Strided(source, offset, sizes, steps), shape)
