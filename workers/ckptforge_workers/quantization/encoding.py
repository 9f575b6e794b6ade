"""Quantizes a weight as it streams by, and measures what that loses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import Quantization
from ckptforge.schemas.messages import significant
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock
from ckptforge_workers.tensors.arithmetic import TILE_ELEMENTS
from ckptforge_workers.tensors.blockwise import Blockwise
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import all_finite

_MEASURED_TILES = 8  # of each weight, evenly spread. Decoding all of them would double the work


class Coded(NamedTuple):
    """What a kernel makes of `[blocks, values in a block]` in float32, which it must not change."""

    codes: torch.Tensor
    restore: Callable[[], torch.Tensor]  # the values that a loader gets back, in their order
    scales: torch.Tensor | None = None  # where they are a tensor of their own


Kernel = Callable[["torch.Tensor"], Coded]


class Encoded(Blockwise):
    """The codes of a weight, rounded to its dtype first, in blocks of `block` values. Zeros fill the last.

    Written as it is, with no view around it, its error goes into the manifest. NaN and infinity are refused.
    """

    def __init__(self, name: str, weight: LazyTensor, scheme: str, kernel: Kernel, block: int, codes: Layout) -> None:
        self.scheme, self.parameters = scheme, weight.numel
        self._name, self._weight, self._kernel, self._block = name, weight, kernel, block
        # Fixed tiles keep the figures the same however reads are cut.
        self._tile_blocks = _blocks_in_a_tile(weight, block)
        tiles = -(-weight.numel // (self._tile_blocks * block))
        self._measured = {tiles * (2 * part + 1) // (2 * _MEASURED_TILES) for part in range(_MEASURED_TILES)}
        self._squares: dict[int, tuple[float, float]] = {}
        self.kept_scales: dict[int, torch.Tensor] | None = None  # by tile, once a writer has asked for them
        super().__init__(*self._by_tiles("codes", codes))

    def scales(self, layout: Layout) -> Scales:
        return Scales(self, *self._by_tiles("scales", layout))

    def _by_tiles(self, part: str, layout: Layout) -> tuple[Callable[..., torch.Tensor], list[PerBlock], Layout]:
        def compute(tiles: slice, values: torch.Tensor) -> torch.Tensor:
            parts = [getattr(self._code(tiles.start + index, tile), part) for index, tile in enumerate(values)]
            return parts[0] if len(parts) == 1 else torch.stack(parts)

        source = PerBlock(self._weight, self._tile_blocks * self._block)
        return compute, [source], layout._replace(size=self._tile_blocks * layout.size)

    def _code(self, tile: int, values: torch.Tensor) -> Coded:
        values = values.float().view(-1, self._block)
        if not all_finite(values):
            message = f"{self._name} holds NaN or infinity, or overflows its dtype, so it cannot be quantized."
            raise ConversionError("non_finite", f"{message} Use a checkpoint from before the run diverged.")
        coded = self._kernel(values)
        if tile in self._measured:
            parts = coded.restore().reshape(values.shape) - values, values
            lost, whole = (torch.linalg.vector_norm(part, dim=1).double().square().sum().item() for part in parts)
            self._squares[tile] = lost, whole
        if self.kept_scales is not None and coded.scales is not None:
            self.kept_scales[tile] = coded.scales.flatten().cpu()
        return coded

    @cached_property
    def error(self) -> float:
        """The norm of what is lost over the norm of the weight. Known once it is written."""
        lost, whole = (math.fsum(pair[side] for pair in self._squares.values()) for side in (0, 1))
        return math.sqrt(lost / whole) if whole else 0.0


class Scales(Blockwise):
    """Read as any other tensor, these take a second pass over the weight."""

    def __init__(
        self, codes: Encoded, compute: Callable[..., torch.Tensor], sources: list[PerBlock], layout: Layout
    ) -> None:
        super().__init__(compute, sources, layout)
        self.codes = codes

    def after_codes(self) -> Callable[[], bytes]:
        """For a writer that puts them right after the codes: it gets those found meanwhile, which are then freed."""
        kept = self.codes.kept_scales = {}

        def take() -> bytes:
            scales = torch.cat([kept.pop(tile) for tile in range(len(kept))])
            return scales[: self.numel].view(torch.uint8).numpy().tobytes()

        return take


def _blocks_in_a_tile(weight: LazyTensor, block: int) -> int:
    """Where it can, a tile ends where one of the weight's does, so that none of those is computed twice."""
    shared = math.lcm(block, weight.grain)
    unit = shared if shared <= 2 * TILE_ELEMENTS else block
    blocks = max(1, -(-weight.numel // block))
    return min(blocks, max(1, TILE_ELEMENTS // unit) * unit // block)


def errors_of(written: Iterable[tuple[str, LazyTensor]]) -> Quantization | None:
    """The figures of those tensors of an output that this job quantized."""
    encoded = {name: tensor for name, tensor in written if isinstance(tensor, Encoded)}
    if not encoded:
        return None
    errors = {name: encoded[name].error for name in sorted(encoded)}
    worst = max(errors, key=errors.__getitem__)
    return Quantization(
        scheme=" and ".join(sorted({tensor.scheme for tensor in encoded.values()})),
        tensors=len(errors),
        mean_relative_error=significant(math.fsum(errors.values()) / len(errors)),
        worst_relative_error=significant(errors[worst]),
        worst_tensor=worst,
    )
