"""Quantizes a weight as it streams by, and measures what that loses."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import Quantization
from ckptforge.schemas.messages import significant
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock
from ckptforge_workers.tensors.arithmetic import TILE_ELEMENTS
from ckptforge_workers.tensors.blockwise import Blockwise
from ckptforge_workers.tensors.passes import all_finite

_MEASURED_TILES = 8  # of each weight, evenly spread. Decoding all of them would double the work


class Coded(NamedTuple):
    """What a kernel makes of `[blocks, values in a block]` in float32, which it must not change."""

    codes: torch.Tensor
    restore: Callable[[], torch.Tensor]  # the values that a loader gets back, in their order
    scales: torch.Tensor | None = None  # where they are a tensor of their own


Kernel = Callable[[torch.Tensor], Coded]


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
        source = PerBlock(weight, self._tile_blocks * block)
        super().__init__(self._encode, [source], codes._replace(size=self._tile_blocks * codes.size))

    def _encode(self, tiles: slice, values: torch.Tensor) -> torch.Tensor:
        codes = [self._code(tiles.start + index, tile).codes for index, tile in enumerate(values)]
        return codes[0] if len(codes) == 1 else torch.stack(codes)

    def _code(self, tile: int, values: torch.Tensor) -> Coded:
        values = values.float().view(-1, self._block)
        if not all_finite(values):
            message = f"{self._name} holds NaN or infinity, or overflows its dtype, so it cannot be quantized."
            raise ConversionError("non_finite", message)
        coded = self._kernel(values)
        if tile in self._measured:
            parts = coded.restore().reshape(values.shape) - values, values
            lost, whole = (torch.linalg.vector_norm(part, dim=1).double().square().sum().item() for part in parts)
            self._squares[tile] = lost, whole
        return coded

    @property
    def error(self) -> float:
        """The norm of what is lost over the norm of the weight. Known once it is written."""
        lost, whole = (math.fsum(pair[side] for pair in self._squares.values()) for side in (0, 1))
        return math.sqrt(lost / whole) if whole else 0.0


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
