"""Primitives that compute. They work on fixed tiles, so results never depend on how reads are cut."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from ckptforge_workers.tensors.bits import Bits, bits_of
from ckptforge_workers.tensors.dtypes import DType, dtype_of, working_dtype
from ckptforge_workers.tensors.lazy import LazyTensor, Range, Shape
from ckptforge_workers.tensors.on_demand import CPU, Device, torch

TILE_ELEMENTS = 2**18  # 1 MiB of float32, which stays in a core's cache
# torch loads its GPU solvers on the first call, and crashes if two threads make that at once.
_gpu_turn = threading.Lock()


class Tiled(LazyTensor):
    """The result and every source are seen as `rows` rows. A tile of result rows needs the same source rows."""

    __slots__ = ("_arithmetic", "_compute", "_rows", "_sources", "_tile_rows", "_width", "copies")

    def __init__(
        self,
        compute: Callable[..., torch.Tensor],
        sources: Sequence[LazyTensor],
        shape: Sequence[int],
        dtype: DType,
        rows: int,
        *,
        arithmetic: bool,
        overhead: int = 1,
    ) -> None:
        self._compute, self._sources, self._arithmetic, self.copies = compute, tuple(sources), arithmetic, overhead
        self._rows = rows = max(1, rows)
        assert all(count % rows == 0 for count in (math.prod(shape), *(source.numel for source in sources)))
        self._width = math.prod(shape) // rows
        self._tile_rows = max(1, TILE_ELEMENTS // max(1, self._width, *self._widths, sum(self._widths) // 4))
        rows_for_grains = [source.grain // max(1, width) for source, width in zip(sources, self._widths, strict=True)]
        tiles = -(-max([1, *rows_for_grains]) // self._tile_rows)
        grain = min(rows, tiles * self._tile_rows) * self._width
        super().__init__(shape, dtype, grain=grain, pinned=any(source.pinned for source in sources))

    @property
    def _widths(self) -> list[int]:
        return [source.numel // self._rows for source in self._sources]

    def _tiles(self, start: int, stop: int) -> tuple[int, int]:
        tile = self._tile_rows * self._width
        return start // tile * self._tile_rows, min(self._rows, -(-stop // tile) * self._tile_rows)

    def inputs(self, start: int, stop: int) -> list[Range]:
        first, end = self._tiles(start, stop)
        pairs = zip(self._sources, self._widths, strict=True)
        return [Range(source, first * width, end * width) for source, width in pairs]

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        first, end = self._tiles(start, stop)
        tables = [value.view(end - first, width) for value, width in zip(values, self._widths, strict=True)]
        working = working_dtype(self.dtype, *map(dtype_of, values)).in_torch
        results = []
        for row in range(first, end, self._tile_rows):
            rows = slice(row, min(end, row + self._tile_rows))
            tiles = [table[rows.start - first : rows.stop - first] for table in tables]
            if self._arithmetic:
                # Always a copy: `compute` may change it, and a kernel's rounding can depend on alignment.
                tiles = [tile.to(device, working, non_blocking=True, copy=True) for tile in tiles]
            results.append(self._compute(rows, *tiles).contiguous().view((rows.stop - row) * self._width))
        joined = results[0] if len(results) == 1 else torch.cat(results)
        return joined[start - first * self._width : stop - first * self._width]


def map_rows(
    compute: Callable[..., torch.Tensor],
    sources: Sequence[LazyTensor],
    *,
    rows: int | None = None,
    shape: Sequence[int] | None = None,
    dtype: DType | None = None,
) -> LazyTensor:
    """Streamed arithmetic: `compute(row_slice, *tiles)` returns those rows of the result, unrounded.

    Each tile is a private `[rows in the slice, width]` copy of one source, in float32 or wider, on the job's device.
    Shape and dtype default to the first source's, and `rows` to the shape's first axis; elementwise work passes
    the number of elements.
    """
    shape = sources[0].shape if shape is None else shape
    rows = math.prod(shape[:1]) if rows is None else rows
    return Tiled(compute, sources, shape, dtype or sources[0].dtype, rows, arithmetic=True)


def map_whole(
    compute: Callable[..., torch.Tensor],
    sources: Sequence[LazyTensor],
    *,
    shape: Sequence[int] | None = None,
    dtype: DType | None = None,
    overhead: int = 3,
) -> LazyTensor:
    """Arithmetic that needs whole tensors: `compute(*values)`, each a private copy in its own shape.

    This is the exception to fixed memory. `overhead` is how many results' worth it holds at its peak.
    """

    def compute_shaped(_: slice, *values: torch.Tensor) -> torch.Tensor:
        with nullcontext() if values[0].is_cpu else _gpu_turn:
            return compute(*(value.view(source.shape) for value, source in zip(values, sources, strict=True)))

    shape = sources[0].shape if shape is None else shape
    return Tiled(compute_shaped, sources, shape, dtype or sources[0].dtype, 1, arithmetic=True, overhead=overhead)


class _Retyped(LazyTensor):
    copies = 0

    def __init__(self, source: LazyTensor, dtype: DType, pinned: bool) -> None:
        verbatim = source.verbatim and source.dtype == dtype
        stored_as = source.stored_as if dtype.is_float or source.stored_as is dtype else None
        super().__init__(source.shape, dtype, grain=source.grain, verbatim=verbatim, pinned=pinned, stored_as=stored_as)
        self.source = source

    def inputs(self, start: int, stop: int) -> list[Range]:
        return [Range(self.source, start, stop)]

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: Device) -> torch.Tensor:
        return values[0] if self.is_float else values[0].to(self.dtype.in_torch)

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        return values[0]


def retype(source: LazyTensor, dtype: DType, *, pinned: bool = False) -> LazyTensor:
    """The same values, to be written as `dtype`. Only the writer rounds, so each value is rounded once."""
    if (source.dtype, source.pinned) == (dtype, pinned):
        return source
    return _Retyped(source.source if isinstance(source, _Retyped) else source, dtype, pinned)


class _Generated(LazyTensor):
    def __init__(self, make: Callable[[int, int], Bits], shape: Sequence[int], dtype: DType) -> None:
        super().__init__(shape, dtype, stored_as=dtype)
        self._make = make

    def inputs(self, start: int, stop: int) -> list[Range]:
        return []

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        return self._make(start, stop)


def constant(value: torch.Tensor) -> LazyTensor:
    """A value that is already in memory."""
    flat = bits_of(value)
    return _Generated(lambda start, stop: flat[start:stop], value.shape, dtype_of(value))


def zeros(shape: Sequence[int], dtype: DType) -> LazyTensor:
    return _Generated(lambda start, stop: np.zeros(stop - start, dtype.bits), shape, dtype)


class Resident:
    """A small value that every tile needs, such as a mean row: made on first use, and once for each device."""

    def __init__(self, value: torch.Tensor | Callable[[], torch.Tensor]) -> None:
        self._value = value
        self._copies: dict[tuple[Device, torch.dtype | None], torch.Tensor] = {}
        self._lock = threading.Lock()

    def get(self, device: Device = CPU, dtype: torch.dtype | None = None) -> torch.Tensor:
        """In float32, unless told."""
        with self._lock:
            if not isinstance(self._value, torch.Tensor):
                self._value = self._value()
            if (device, dtype) not in self._copies:
                self._copies[device, dtype] = self._value.to(device, dtype or torch.float32)
            return self._copies[device, dtype]

    def like(self, tile: torch.Tensor) -> torch.Tensor:
        return self.get(tile.device, tile.dtype)


class ResidentView:
    """A view of a value in memory, in a fraction of a torch tensor's room. Views of one value share its `Resident`."""

    __slots__ = ("_layout", "_offset", "_whole")
    _wholes: ClassVar[WeakValueDictionary[tuple[int, torch.dtype], Resident]] = WeakValueDictionary()

    def __init__(self, view: torch.Tensor) -> None:
        storage = view.untyped_storage()
        key = storage.data_ptr(), view.dtype
        whole = self._wholes.get(key) or Resident(view.as_strided((storage.nbytes() // view.itemsize,), (1,), 0))
        self._whole = self._wholes[key] = whole
        self._offset, self._layout = view.storage_offset(), _shared((view.dtype, tuple(view.shape), view.stride()))

    def __len__(self) -> int:
        return self._layout[1][0]

    def get(self, device: Device = CPU) -> torch.Tensor:
        dtype, shape, strides = self._layout
        return self._whole.get(device, dtype).as_strided(shape, strides, self._offset)

    def like(self, tile: torch.Tensor) -> torch.Tensor:
        return self.get(tile.device).to(tile.dtype)


@lru_cache(maxsize=256)
def _shared(layout: tuple[torch.dtype, Shape, Shape]) -> tuple[torch.dtype, Shape, Shape]:
    """One object for equal ones."""
    return layout
