"""Two checkpoints of any format, compared value by value in fixed memory."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ckptforge.recipe import Recipe
from ckptforge.schemas.progress import Progress
from ckptforge.storage import Storage
from ckptforge.storage.file_names import CONFIG
from ckptforge.storage.reading import read_ahead
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.conventions import is_per_token
from ckptforge_workers.description.meaning import disagreements
from ckptforge_workers.description.ties import stand_ins
from ckptforge_workers.engine.runtime import coded_faults
from ckptforge_workers.readers.opening import open_source
from ckptforge_workers.tensors import LazyTensor, dtypes
from ckptforge_workers.tensors.dtypes import dtype_of
from ckptforge_workers.tensors.on_demand import exact_arithmetic, torch

_READ_ELEMENTS = 2**20
_TILE_ELEMENTS = 2**16  # widened to float64 a little at a time, which stays in a core's cache
Pair = tuple[LazyTensor, LazyTensor]


@dataclass(frozen=True)
class Difference:
    """Between two tensors of one shape, or the sum over several such pairs."""

    elements: int = 0
    unequal: int = 0
    beyond_tolerance: int = 0
    non_finite: int = 0  # unequal, with NaN or infinity on either side; always beyond tolerance
    max_abs: float = 0.0  # over the finite values

    def __add__(self, other: Difference) -> Difference:
        return Difference(
            self.elements + other.elements,
            self.unequal + other.unequal,
            self.beyond_tolerance + other.beyond_tolerance,
            self.non_finite + other.non_finite,
            max(self.max_abs, other.max_abs),
        )


@dataclass
class Comparison:
    compared: int = 0
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    tied: dict[str, str] = field(default_factory=dict)  # a name that one side leaves out, and what stands for it
    shapes: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)
    dtypes: dict[str, tuple[str, str]] = field(default_factory=dict)
    values: dict[str, Difference] = field(default_factory=dict)  # of tensors that are not equal
    config: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # fields that make the models answer differently
    warnings: list[str] = field(default_factory=list)

    @property
    def agree(self) -> bool:
        """Dtypes do not count: what a cast did to the values does."""
        beyond = any(difference.beyond_tolerance for difference in self.values.values())
        return not (self.only_in_a or self.only_in_b or self.shapes or self.config or beyond)


def compare(
    a: str | Mapping[str, Any],
    b: str | Mapping[str, Any],
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> Comparison:
    """Floats agree where `|a - b| <= atol + rtol * |b|`. Integers must be equal, and NaN equals NaN."""
    with coded_faults(), exact_arithmetic():
        first, second = (open_source(Recipe.parse({"source": item}).absolute().source, Storage()) for item in (a, b))
        warnings = list(map(str, dict.fromkeys(first.origin.findings + second.origin.findings)))
        result = Comparison(config=disagreements(first.config, second.config), warnings=warnings)
        pairs = _pair_up(first, second, result)
        totals = dict.fromkeys(pairs.values(), Difference())  # a tie is read once
        done, total = 0, sum(x.nbytes + y.nbytes for x, y in totals)
        ranges = (item for pair in list(totals) for item in _ranges(pair))
        for (x, y), difference in read_ahead(partial(_compare_range, atol, rtol), ranges):
            totals[x, y] += difference
            done += difference.elements * (x.dtype.itemsize + y.dtype.itemsize)
            on_progress(Progress("reading", done, total))
    result.compared = len(pairs)
    result.values = {name: totals[pair] for name, pair in pairs.items() if totals[pair].unequal}
    return result


def _pair_up(a: Checkpoint, b: Checkpoint, result: Comparison) -> dict[str, Pair]:
    """The tensors whose values can be compared. All else goes into `result`."""
    pairs = {}
    twins = [_stand_ins(a, b), _stand_ins(b, a)]
    for name in {**a.tensors, **b.tensors}:
        in_a, in_b = (name if name in x.tensors else tied.get(name) for x, tied in zip((a, b), twins, strict=True))
        if in_a is None or in_b is None:
            (result.only_in_b if in_a is None else result.only_in_a).append(name)
            continue
        if in_a != in_b:
            result.tied[name] = in_b if in_a == name else in_a
        x, y = a.tensors[in_a], b.tensors[in_b]
        if x.dtype != y.dtype:
            result.dtypes[name] = (x.dtype.name, y.dtype.name)
        if x.shape == y.shape:
            pairs[name] = (x, y)
        else:
            result.shapes[name] = (list(x.shape), list(y.shape))
    return pairs


def _stand_ins(side: Checkpoint, other: Checkpoint) -> dict[str, str]:
    """Without a config, no loader would tie more than the head and the embedding."""
    return {name: twin for name, twin in stand_ins(side, other).items() if CONFIG in side.files or is_per_token(name)}


def _ranges(pair: Pair) -> Iterator[tuple[Pair, int, int]]:
    size, grain = pair[0].numel, max(tensor.grain for tensor in pair)
    step = max(1, _READ_ELEMENTS // grain) * grain
    return ((pair, start, min(size, start + step)) for start in range(0, size, step))


def _compare_range(atol: float, rtol: float, item: tuple[Pair, int, int]) -> tuple[Pair, Difference]:
    pair, start, stop = item
    x, y = (tensor.read(start, stop).to(tensor.dtype.in_torch).contiguous() for tensor in pair)
    if x.dtype == y.dtype and torch.equal(x.view(torch.uint8), y.view(torch.uint8)):
        return pair, Difference(stop - start)
    tiles = (slice(first, first + _TILE_ELEMENTS) for first in range(0, stop - start, _TILE_ELEMENTS))
    return pair, sum((_compare_values(x[tile], y[tile], atol, rtol) for tile in tiles), Difference())


def _compare_values(x: torch.Tensor, y: torch.Tensor, atol: float, rtol: float) -> Difference:
    count = x.numel()
    if dtypes.float4_pairs in (dtype_of(x), dtype_of(y)):  # torch can do no arithmetic on these
        changed = int((x.view(torch.uint8) != y.view(torch.uint8)).sum()) if x.dtype == y.dtype else count
        return Difference(count, changed, changed)
    wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
    a, b = x.to(wide), y.to(wide)
    gap = (a - b).abs()
    if not any(side.is_floating_point() or side.is_complex() for side in (x, y)):
        changed = int((x.long() != y.long()).sum())  # float64 cannot tell large neighbours apart
        return Difference(count, changed, changed, 0, float(gap.max()))
    allowed, non_finite = atol + rtol * b.abs() if rtol else atol, 0
    if not gap.max().isfinite():
        finite = a.isfinite() & b.isfinite()
        non_finite = int((~finite & (a != b) & ~(a.isnan() & b.isnan())).sum())
        gap = gap.where(finite, 0).clamp(max=sys.float_info.max)
    unequal, beyond = int(gap.count_nonzero()), int((gap > allowed).count_nonzero())
    return Difference(count, unequal + non_finite, beyond + non_finite, non_finite, float(gap.max()))
