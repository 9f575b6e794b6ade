"""A pass over one tensor, for results that need all of it: a norm, a mean, a hash."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ckptforge_workers.tensors.dtypes import dtype_of
from ckptforge_workers.tensors.fetching import fetch
from ckptforge_workers.tensors.lazy import LazyTensor, Reading
from ckptforge_workers.tensors.on_demand import CPU, torch

_PASS_ELEMENTS = 2**21
_REQUEST_THREADS = 16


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
        if not np.array_equal(one.numbers(start, stop), other.numbers(start, stop)):
            return False
        start, step = stop, max(_PASS_ELEMENTS // 2, one.grain, other.grain)
    return True


def fetched_together(tensors: Iterable[LazyTensor]) -> dict[LazyTensor, Reading]:
    """Small tensors, whole. Neighbours are fetched together: a request for each would be slow from a bucket."""
    readings = {tensor: Reading(tensor, 0, tensor.numel) for tensor in tensors}
    with ThreadPoolExecutor(_REQUEST_THREADS, "request") as requests:
        fetch((piece for reading in readings.values() for piece in reading.wanted()), requests)
    return readings


def loaded_together(tensors: Iterable[LazyTensor]) -> dict[LazyTensor, torch.Tensor]:
    return {tensor: reading.value(CPU).view(tensor.shape) for tensor, reading in fetched_together(tensors).items()}


def _is_finite_e4m3(values: torch.Tensor) -> bool:
    """Its one value that is not has all seven lower bits set."""
    is_e4m3 = values.dtype == torch.float8_e4m3fn and values.numel() > 0
    return is_e4m3 and (values.view(torch.uint8) & 0x7F).max().item() < 0x7F


def widened(values: torch.Tensor) -> torch.Tensor:
    if values.is_cpu and _is_finite_e4m3(values):
        # torch converts these one at a time. With its bits moved, each is a float16 that is 256 times smaller.
        bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(256)
    return values.float() if values.dtype.itemsize == 1 else values


def all_finite(values: torch.Tensor) -> bool:
    if not dtype_of(values).is_float or not values.numel() or _is_finite_e4m3(values):
        return True
    values = widened(values)
    # A sum is the cheapest pass that sees every value. It can also overflow, which the extremes then tell apart.
    return math.isfinite(values.sum().item()) or all(math.isfinite(end.item()) for end in values.aminmax())


def magnitudes(rows: torch.Tensor) -> torch.Tensor:
    """The largest of each row of float32, as a column. Their bits sort alike, and torch is quicker on integers."""
    return rows.abs().view(torch.int32).amax(1, keepdim=True).view(torch.float32)
