"""A pass over one tensor, for results that need all of it: a norm, a mean, a hash."""

import math
from collections.abc import Iterator

import torch

from ckptforge_workers.tensors.dtypes import is_packed
from ckptforge_workers.tensors.lazy import LazyTensor

_PASS_ELEMENTS = 2**21


def row_tiles(tensor: LazyTensor, rows: int | None = None) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield each slice of rows with its `[rows, width]` values, unrounded. The cuts depend on the tensor alone.

    `rows` defaults to the first axis; pass the number of elements to ignore the shape. Do not change the values.
    """
    rows = math.prod(tensor.shape[:1]) if rows is None else rows
    if not tensor.numel:
        return
    width = tensor.numel // rows
    step = max(1, max(1, _PASS_ELEMENTS // tensor.grain) * tensor.grain // width)
    for first in range(0, rows, step):
        end = min(rows, first + step)
        yield slice(first, end), tensor.read(first * width, end * width).view(end - first, width)


def same_values(one: LazyTensor, other: LazyTensor, span: slice = slice(None)) -> bool:
    """As they would be written, over a span of their flat elements. Stops at the first difference."""
    if one is other or one.shape != other.shape:
        return one is other
    start, count, _ = span.indices(one.numel)
    step = 2**12  # a small first read, which usually settles it
    while start < count:
        stop = min(count, start + step)
        if not torch.equal(*(tensor.read(start, stop).to(tensor.dtype).double() for tensor in (one, other))):
            return False
        start, step = stop, max(_PASS_ELEMENTS // 2, one.grain, other.grain)
    return True


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.float() if values.dtype.itemsize == 1 else values


def all_finite(values: torch.Tensor) -> bool:
    if not values.dtype.is_floating_point or is_packed(values.dtype) or not values.numel():
        return True
    values = widened(values)
    # A sum is the cheapest pass that sees every value. It can also overflow, which the extremes then tell apart.
    return math.isfinite(values.sum().item()) or all(math.isfinite(end.item()) for end in values.aminmax())
