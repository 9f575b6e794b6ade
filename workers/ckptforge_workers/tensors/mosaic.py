"""A tensor that ranks have cut into boxes, along any axes.

Any flat range of the whole meets a box in one flat range of that box. So a read takes one run of bytes from each box
that it meets, however many rows it spans, and none that it does not need.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from ckptforge import limits
from ckptforge_workers.tensors.bits import Bits
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.lazy import LazyTensor, Range, Shape


class Box(NamedTuple):
    corner: Shape
    shape: Shape


class Tiling:
    """Boxes that fill a shape. Tensors that are cut alike share one, so memory does not grow with ranks x tensors."""

    def __init__(self, shape: Shape, boxes: tuple[Box, ...]) -> None:
        self.shape, self.boxes = shape, boxes
        self._strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        corners, sizes = np.array(boxes, np.int64).reshape(len(boxes), 2, len(shape)).transpose(1, 0, 2)
        strides = np.array(self._strides, np.int64)
        firsts, lasts = corners @ strides, (corners + sizes - 1) @ strides
        order = np.argsort(firsts)
        self.is_flat = bool((lasts - firsts + 1 == sizes.prod(1)).all())  # each box is one run of the whole
        self._order: list[int] = order.tolist()
        self._firsts: list[int] = firsts[order].tolist()
        self._reaches: list[int] = np.maximum.accumulate(lasts[order] + 1).tolist()
        self._corners, self._sizes = corners[order], sizes[order]
        self._steps = self._sizes.prod(1, keepdims=True) // self._sizes.cumprod(1)

    def runs(self, start: int, stop: int) -> list[tuple[int, int, int]]:
        """Each box that holds some of these elements: its number, and where they start and stop in it."""
        near = slice(bisect_right(self._reaches, start), bisect_right(self._firsts, stop - 1))
        if self.is_flat:
            spans = zip(self._order[near], self._firsts[near], self._reaches[near], strict=True)
            return [(number, max(start, first) - first, min(stop, end) - first) for number, first, end in spans]
        runs = zip(self._order[near], self._before(start, near), self._before(stop, near), strict=True)
        return [(number, first, end) for number, first, end in runs if first < end]

    def _before(self, position: int, near: slice) -> list[int]:
        """How many elements of each box come before this one of the whole."""
        within, sizes = np.array(self._index(position)) - self._corners[near], self._sizes[near]
        counts = np.minimum(np.maximum(within, 0), sizes) * self._steps[near]
        counts[:, 1:] *= ((within >= 0) & (within < sizes)).cumprod(1)[:, :-1]
        before: list[int] = counts.sum(1).tolist()
        return before

    def _index(self, position: int) -> Shape:
        index = []
        for stride in self._strides:
            index.append(position // stride)
            position %= stride
        return tuple(index)

    def boxes_of_range(self, start: int, stop: int) -> Iterator[Box]:
        """In order: the rest of a row, whole rows, the start of a row, and so on for more axes."""
        while start < stop:
            axis = next(axis for axis, step in enumerate(self._strides) if start % step == 0 and step <= stop - start)
            corner = self._index(start)
            count = min((stop - start) // self._strides[axis], self.shape[axis] - corner[axis])
            yield Box(corner, (*[1] * axis, count, *self.shape[axis + 1 :]))
            start += count * self._strides[axis]


@lru_cache(maxsize=32)
def tiling_of(shape: Shape, boxes: tuple[Box, ...]) -> Tiling | None:
    """None unless the boxes, of which none is empty, fill the shape with no gap and no overlap."""
    if not boxes or any(len(box.corner) != len(shape) or len(box.shape) != len(shape) for box in boxes):
        return None
    cut = [axis for axis, size in enumerate(shape) if any(box.corner[axis] or box.shape[axis] != size for box in boxes)]
    limits.require_within(len(boxes) << len(cut), limits.CORNERS, "The number of corners of one tensor's parts")
    # Count each box's vertices with alternating signs. In an exact tiling all cancel but those of the whole.
    balance: Counter[tuple[int, ...]] = Counter()
    signs = [math.prod(each) for each in product((1, -1), repeat=len(cut))]
    for weight, (corner, sizes) in [(-1, Box((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        vertices = product(*((corner[axis], corner[axis] + sizes[axis]) for axis in cut))
        for vertex, sign in zip(vertices, signs, strict=True):
            balance[vertex] += weight * sign
    return None if any(balance.values()) else Tiling(shape, boxes)


class Mosaic(LazyTensor):
    """`part(number)` gives the stored values of a box, and is called only when they are read.

    `part_grain` is the largest grain among the parts, and `verbatim` says that all of them are so.
    """

    def __init__(
        self,
        tiling: Tiling,
        dtype: DType,
        part: Callable[[int], LazyTensor],
        *,
        part_grain: int = 1,
        verbatim: bool = False,
    ) -> None:
        grain = part_grain
        if part_grain > 1 and not tiling.is_flat:
            grain *= -(-math.prod(tiling.shape[1:]) // min(math.prod(box.shape[1:]) for box in tiling.boxes))
        grain = min(grain, math.prod(tiling.shape))
        super().__init__(tiling.shape, dtype, grain=grain, verbatim=verbatim and tiling.is_flat, stored_as=dtype)
        self._tiling, self._part = tiling, part

    def inputs(self, start: int, stop: int) -> list[Range]:
        return [Range(self._part(number), first, end) for number, first, end in self._tiling.runs(start, stop)]

    def bytes_to_read(self, start: int, stop: int) -> int:
        """One part stands for all."""
        part = self._part(0)
        return (stop - start) * part.bytes_to_read(0, part.numel) // part.numel

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        if len(values) == 1:
            return values[0]
        if self._tiling.is_flat:
            return np.concatenate(values)
        result = unfilled = np.empty(stop - start, self.dtype.bits)
        unused = list(values)
        boxes = [self._tiling.boxes[number] for number, _, _ in self._tiling.runs(start, stop)]
        for wanted in self._tiling.boxes_of_range(start, stop):
            target, unfilled = np.split(unfilled, [math.prod(wanted.shape)])
            for at, box in enumerate(boxes):
                place = target.reshape(wanted.shape)[_overlap(wanted, box)]
                place[...] = unused[at][: place.size].reshape(place.shape)
                unused[at] = unused[at][place.size :]
        return result


def _overlap(outer: Box, box: Box) -> tuple[slice, ...]:
    """The part of `outer` that `box` covers."""
    edges = zip(outer.corner, box.corner, box.shape, strict=True)
    return tuple(slice(max(0, first - origin), max(0, first + size - origin)) for origin, first, size in edges)
