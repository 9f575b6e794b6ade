"""Resampling a matrix of positions. Sizes are `(length,)`, or `(height, width)` with rows in row-major order."""

from __future__ import annotations

import math

from ckptforge.errors import ConversionError
from ckptforge_workers.tensors import LazyTensor, Shape, map_whole, narrow, reshape, strided
from ckptforge_workers.tensors.on_demand import torch


def resample(
    name: str, matrix: LazyTensor, old: Shape, new: Shape, method: str, align_corners: bool, antialias: bool = False
) -> LazyTensor:
    if old == new:
        return matrix
    if method == "tile":
        return _tile(name, matrix, new[0])
    if method == "interleave":
        return _interleave(name, matrix, new[0])

    def compute(values: torch.Tensor) -> torch.Tensor:
        cells = values.view(*old, -1)
        if method == "nearest":
            return _nearest(cells, new)
        channels_first = cells.movedim(-1, 0)[None]
        blended: torch.Tensor = torch.nn.functional.interpolate(
            channels_first, new, None, method, align_corners, antialias=antialias
        )
        return blended[0].movedim(0, -1)

    return map_whole(compute, [matrix], shape=(math.prod(new), matrix.shape[1]))


def _nearest(cells: torch.Tensor, new: Shape) -> torch.Tensor:
    # In integers: torch's own `nearest` rounds the ratio to a float, and is then a row off at some sizes.
    for axis, size in enumerate(new):
        cells = cells.index_select(axis, torch.arange(size, device=cells.device) * cells.shape[axis] // size)
    return cells


def _tile(name: str, matrix: LazyTensor, length: int) -> LazyTensor:
    rows, width = matrix.shape
    if length < rows:
        return narrow(matrix, 0, 0, length)
    if length % rows:
        lower = length // rows * rows
        message = f"{name} has {rows:,} positions, and tiling needs a multiple of that, which {length:,} is not."
        raise ConversionError("shape_mismatch", f"{message} Use {lower:,} or {lower + rows:,}, or `method: linear`.")
    return reshape(strided(matrix, 0, (length // rows, matrix.numel), (0, 1)), (length, width))


def _interleave(name: str, matrix: LazyTensor, length: int) -> LazyTensor:
    rows, width = matrix.shape
    side, repeats = math.isqrt(rows), math.isqrt(length // rows)
    if side**2 != rows or (side * repeats) ** 2 != length:
        message = f"{name} cannot be interleaved from {rows:,} to {length:,} positions"
        raise ConversionError("shape_mismatch", f"{message}: each of these, and their ratio, must be a perfect square.")
    image = strided(matrix, 0, (side, repeats, side, repeats, width), (side * width, 0, width, 0, 1))
    return reshape(image, (length, width))
