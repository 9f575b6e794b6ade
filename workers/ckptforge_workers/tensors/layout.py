"""Primitives that move elements and do no arithmetic."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch

from ckptforge_workers.tensors.arithmetic import Tiled
from ckptforge_workers.tensors.dtypes import common_dtype
from ckptforge_workers.tensors.fetching import Extent, Stripe
from ckptforge_workers.tensors.lazy import LazyTensor, Range, Stored

_SMALL_SHARE_BYTES = 4096  # copying this much is quicker than giving it a buffer of its own


def _cat(values: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    if len(values) == 1:
        return values[0]
    dtype = common_dtype(value.dtype for value in values)
    device = next((value.device for value in values if not value.is_cpu), values[0].device)
    return torch.cat([value.to(device, dtype) for value in values], axis)


class _Pieces(LazyTensor):
    """Ranges of other tensors, one after another."""

    def __init__(self, shape: Sequence[int], parts: Sequence[LazyTensor]) -> None:
        pinned = [part for part in parts if part.pinned]
        dtype = common_dtype(part.dtype for part in pinned or parts)
        verbatim = all(part.verbatim and part.dtype == dtype for part in parts)
        super().__init__(shape, dtype, grain=max(part.grain for part in parts), verbatim=verbatim, pinned=bool(pinned))

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        # A range that lies in a narrower part must not come out differently from one that also meets a wider part.
        widened = not self.is_float or self.dtype == torch.float64
        return _cat([value.to(self.dtype) for value in values] if widened else values)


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
        super().__init__(shape, source.dtype, grain=grain, pinned=source.pinned)

    def _rows(self, start: int, stop: int) -> tuple[int, int]:
        return start // self._row, -(-stop // self._row)

    def inputs(self, start: int, stop: int) -> list[Range]:
        first, end = self._rows(start, stop)
        origin = self._offset + first * self._strides[0]
        return [Range(self._source, origin, origin + (end - first - 1) * self._strides[0] + self._row_span)]

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        first, end = self._rows(start, stop)
        rows = values[0].as_strided((end - first, *self.shape[1:]), self._strides)
        return rows.contiguous().view(-1)[start - first * self._row : stop - first * self._row]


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
    return Tiled(lambda _, rows: rows[:, columns], [source], shape, source.dtype, outer, arithmetic=False)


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
    return Tiled(lambda _, *rows: _cat(rows, 1), parts, chain.shape, chain.dtype, outer, arithmetic=False)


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
