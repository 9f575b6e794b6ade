"""The arithmetic: everything that an adapter does to one tensor, as one streamed computation."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptforge_workers.steps.lora.adapter import Replacement
from ckptforge_workers.steps.lora.opening import Correction
from ckptforge_workers.tensors import (
    LazyTensor,
    Resident,
    ResidentView,
    concat,
    map_rows,
    map_whole,
    reshape,
    retype,
    row_tiles,
    window,
)
from ckptforge_workers.tensors.on_demand import torch

Change = Callable[[slice, "torch.Tensor"], "torch.Tensor"]  # may change the rows that it is given in place
_DECOMPOSITION_OVERHEAD = 8


class Block:
    """Adds `left @ right` to a run of rows."""

    __slots__ = ("left", "right")

    def __init__(self, left: torch.Tensor, right: torch.Tensor) -> None:
        self.left, self.right = ResidentView(left), ResidentView(right)

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.left.get(), self.right.get()


@dataclass(eq=False, slots=True)
class Delta:
    """A low-rank change to a tensor that is seen as a matrix, whose rows the blocks cover in order, in equal runs."""

    blocks: Sequence[Block]
    rank: int
    scaling: float  # the adapter's own, without the step's scale
    transposed: bool = False  # output units run along the columns
    magnitude: torch.Tensor | None = None
    correction: Correction | None = None
    norm: float = field(init=False)  # Frobenius, from two rank-by-rank products

    def __post_init__(self) -> None:
        pairs = map(Block.factors, self.blocks)
        squares = sum(((left.T @ left).double() * (right @ right.T).double()).sum().item() for left, right in pairs)
        self.norm = abs(self.scaling) * float(max(0.0, squares) ** 0.5)

    @property
    def rows(self) -> int:
        return sum(len(block.left) for block in self.blocks)

    @property
    def is_additive(self) -> bool:
        return self.magnitude is None and self.correction is None


class Rows(NamedTuple):
    indices: list[int]  # ascending
    values: torch.Tensor


@dataclass(eq=False, slots=True)
class Edit:
    """Applied in this order."""

    replacement: Replacement | None = None
    token_rows: Rows | None = None
    deltas: list[Delta] = field(default_factory=list)


def apply_edit(base: LazyTensor | None, edit: Edit, scale: float, observed: Callable[[Change], Change]) -> LazyTensor:
    """`base` is None for a tensor that the adapter brings. `observed` wraps the arithmetic, to measure it."""
    tensor = edit.replacement.tensor if edit.replacement else base
    assert tensor
    if base and base.is_float and tensor.is_float:
        tensor = retype(tensor, base.dtype, pinned=base.pinned)
    if edit.token_rows:
        tensor = map_rows(_replacing(edit.token_rows), [tensor])
    for delta in edit.deltas:
        tensor = _with_delta(tensor, delta, scale, observed)
    return tensor


def _with_delta(source: LazyTensor, delta: Delta, scale: float, observed: Callable[[Change], Change]) -> LazyTensor:
    add = _Adding(delta, scale)
    if delta.correction:

        def change(rows: slice, weight: torch.Tensor) -> torch.Tensor:
            weight = add(rows, _residual(weight, delta))
            if delta.magnitude is None:
                return weight
            norms = torch.linalg.vector_norm(weight, dim=int(not delta.transposed), keepdim=True)
            return weight.mul_(delta.magnitude.to(weight).view_as(norms) / norms)

        whole = observed(change)
        return map_whole(
            lambda weight: whole(slice(0, len(weight)), weight), [source], overhead=_DECOMPOSITION_OVERHEAD
        )
    if delta.magnitude is None and delta.blocks[1:]:
        return _by_expert(source, delta, observed(add))
    if delta.magnitude is None:
        return map_rows(observed(add), [source], rows=delta.rows)
    if delta.transposed:
        return map_rows(observed(_normalizing_columns(add, source, delta.magnitude)), [source])
    return map_rows(observed(_normalizing_rows(add, delta.magnitude)), [source])


def _by_expert(source: LazyTensor, delta: Delta, change: Change) -> LazyTensor:
    """Experts may be stored and written one by one, and a tile over several would be computed for each of them."""
    rows, width = len(delta.blocks[0].left), source.numel // delta.rows

    def changed(first: int) -> LazyTensor:
        own = window(source, first * width, (rows, width))
        return map_rows(lambda span, tile: change(slice(first + span.start, first + span.stop), tile), [own])

    return reshape(concat([changed(first) for first in range(0, delta.rows, rows)]), source.shape)


def _replacing(tokens: Rows) -> Change:
    values = Resident(tokens.values)

    def replace(rows: slice, tile: torch.Tensor) -> torch.Tensor:
        first, end = bisect_left(tokens.indices, rows.start), bisect_left(tokens.indices, rows.stop)
        if first < end:
            tile[[index - rows.start for index in tokens.indices[first:end]]] = values.like(tile)[first:end]
        return tile

    return replace


@dataclass(slots=True)
class _Adding:
    delta: Delta
    scale: float

    def __call__(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        run, alpha = len(self.delta.blocks[0].left), self.delta.scaling * self.scale
        for origin in range(rows.start // run * run, rows.stop, run):
            block = self.delta.blocks[origin // run]
            first, end = max(rows.start, origin), min(rows.stop, origin + run)
            covered = tile[first - rows.start : end - rows.start]
            covered.addmm_(block.left.like(tile)[first - origin : end - origin], block.right.like(tile), alpha=alpha)
        return tile


def _normalizing_rows(add: Change, magnitude: torch.Tensor) -> Change:
    lengths = Resident(magnitude)

    def normalize(rows: slice, tile: torch.Tensor) -> torch.Tensor:
        tile = add(rows, tile)
        return tile.mul_((lengths.like(tile)[rows] / torch.linalg.vector_norm(tile, dim=1))[:, None])

    return normalize


def _normalizing_columns(add: Change, source: LazyTensor, magnitude: torch.Tensor) -> Change:
    """A column's norm needs every row, so the first tile waits for a pass of its own. Memory stays fixed."""

    def column_factors() -> torch.Tensor:
        squares = torch.zeros(len(magnitude), dtype=torch.float64)
        for _, tile in row_tiles(map_rows(add, [source])):
            squares += tile.square().sum(0)
        return magnitude / squares.sqrt()

    factors = Resident(column_factors)
    return lambda rows, tile: add(rows, tile).mul_(factors.like(tile))


def _residual(weight: torch.Tensor, delta: Delta) -> torch.Tensor:
    """What PiSSA or OLoRA left of the weight when it made its first factors from it."""
    matrix, rank = weight.T if delta.transposed else weight, delta.rank
    if not matrix.isfinite().all():
        return weight.fill_(torch.nan)  # as any decomposition of it is; the routines would raise instead
    if delta.correction == "pissa":
        left, singular, right = torch.linalg.svd(matrix, full_matrices=False)
        matrix -= (left[:, :rank] * singular[:rank]) @ right[:rank]
    else:
        basis = torch.linalg.qr(matrix[:, :rank]).Q
        matrix -= delta.scaling * basis @ (basis.T @ matrix)
    return weight
