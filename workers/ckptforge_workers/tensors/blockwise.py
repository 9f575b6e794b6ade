"""Arithmetic on quantization blocks. Unlike `map_rows` it keeps dtypes, so packed integers arrive whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckptforge_workers.tensors.arithmetic import TILE_ELEMENTS
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.lazy import LazyTensor, Range
from ckptforge_workers.tensors.on_demand import Device, torch


class PerBlock(NamedTuple):
    """A source, in which each run of `size` elements serves `blocks` blocks in a row."""

    tensor: LazyTensor
    size: int
    blocks: int = 1

    def runs(self, first: int, end: int) -> tuple[int, int]:
        return first // self.blocks, -(-end // self.blocks)


class Layout(NamedTuple):
    """A result, in which each block has `size` elements. The last block may be short."""

    shape: Sequence[int]
    dtype: DType
    size: int


class Blockwise(LazyTensor):
    def __init__(self, compute: Callable[..., torch.Tensor], sources: Sequence[PerBlock], layout: Layout) -> None:
        self._compute, self._sources, self._size = compute, sources, max(1, layout.size)
        self._at_once = max(1, TILE_ELEMENTS // max([self._size, *(source.size for source in sources)]))
        grain = max([1, *(-(-source.tensor.grain // max(1, source.size)) for source in sources)]) * self._size
        super().__init__(layout.shape, layout.dtype, grain=min(grain, math.prod(layout.shape)))

    def _blocks(self, start: int, stop: int) -> tuple[int, int]:
        return start // self._size, -(-stop // self._size)

    def inputs(self, start: int, stop: int) -> list[Range]:
        blocks = self._blocks(start, stop)
        return [
            Range(source.tensor, *(min(run * source.size, source.tensor.numel) for run in source.runs(*blocks)))
            for source in self._sources
        ]

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        first, end = self._blocks(start, stop)
        tables = [
            _table(source, value, first, end, device) for source, value in zip(self._sources, values, strict=True)
        ]
        results = []
        for block in range(first, end, self._at_once):
            blocks = slice(block, min(end, block + self._at_once))
            is_all = end - first <= self._at_once
            tiles = tables if is_all else [table[blocks.start - first : blocks.stop - first] for table in tables]
            results.append(self._compute(blocks, *tiles).reshape((blocks.stop - block) * self._size))
        joined = results[0] if len(results) == 1 else torch.cat(results)
        return joined[start - first * self._size : stop - first * self._size]


def _table(source: PerBlock, value: torch.Tensor, first: int, end: int, device: Device) -> torch.Tensor:
    """A row for each block."""
    start, stop = source.runs(first, end)
    value = value.to(device, source.tensor.dtype.in_torch, non_blocking=True)
    if short := (stop - start) * source.size - value.numel():
        value = torch.cat((value, value.new_zeros(short)))
    table = value.view(stop - start, source.size)
    if stop - start == 1:
        return table.expand(end - first, -1)
    if source.blocks == 1:
        return table
    return table.index_select(0, torch.arange(first, end, device=device) // source.blocks - start)


def map_blocks(compute: Callable[..., torch.Tensor], sources: Sequence[PerBlock], layout: Layout) -> LazyTensor:
    """`compute(block_slice, *tiles)` returns those blocks of the result. Floats may be left unrounded.

    Each tile is `[blocks in the slice, size]` on the job's device, in its source's dtype (`retype` the source to get
    computed values unrounded), and must not be changed. Zeros fill a short last block, whose result is cut to size.
    Which blocks come together depends on the reads, so a block's result must depend on that block alone.
    """
    return Blockwise(compute, sources, layout)
