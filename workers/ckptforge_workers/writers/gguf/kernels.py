"""Encoders for ggml's block types. Each takes `[blocks, values]`; the byte layouts are those of ggml-common.h."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gguf import GGMLQuantizationType as Kind

from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import magnitudes
from ckptforge_workers.writers.gguf.searching import best_scales, best_scales_and_floors, inverse, peaks

_JUST_UNDER_HALF = 0.5 - 2**-25


class Blocks(NamedTuple):
    fields: tuple[torch.Tensor, ...]  # each `[blocks, n]`, in the order of a block's bytes. Scales are float16
    restore: Callable[[], torch.Tensor]


def _q8_0(values: torch.Tensor) -> Blocks:
    scale = magnitudes(values) / 127
    steps = values * inverse(scale)
    # Halves go away from zero, as in C. `copysign` would do as well as this `clamp`, in five times as long.
    codes = steps.add_(steps.clamp(-_JUST_UNDER_HALF, _JUST_UNDER_HALF)).to(torch.int8)
    return Blocks((scale.half(), codes), lambda: codes * scale.half().float())


def _symmetric(values: torch.Tensor, bits: int) -> Blocks:
    """Q4_0 and Q5_0: the largest value of a block gets code 0."""
    middle = 2 ** (bits - 1)
    scale = peaks(values) / -middle
    codes = (values * inverse(scale)).add_(middle + 0.5).clamp_(max=2 * middle - 1).to(torch.uint8)
    high = [_packed(codes >> 4, bits=1, run=1)] if bits > 4 else []
    fields = scale.half(), *high, _packed(codes & 15, bits=4, run=16)
    return Blocks(fields, lambda: (codes.float() - middle) * scale.half().float())


def _with_floors(values: torch.Tensor, bits: int) -> Blocks:
    """Q4_K and Q5_K: eight groups of 32, each with a scale and a floor, which are quantized to 6 bits in turn."""
    top, groups = 2**bits - 1, values.view(-1, 8, 32)
    scales, floors = (found.view(-1, 8) for found in best_scales_and_floors(values.view(-1, 32), top))
    scale_unit, scale_codes = _six_bits(scales)
    floor_unit, floor_codes = _six_bits(-floors)
    step = (scale_unit.float() * scale_codes).unsqueeze(2)
    depth = (floor_unit.float() * floor_codes).unsqueeze(2)
    codes = (groups + depth).mul_(inverse(step)).round_().clamp_(0, top).to(torch.uint8).flatten(1)
    # The first four groups' numbers lie in the low bits of eight bytes, and lend their top bits to the other four.
    lent = (part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scale_codes, floor_codes))
    rest = scale_codes[:, 4:] & 15 | floor_codes[:, 4:] << 4
    high = [_packed(codes >> 4, bits=1, run=32)] if bits > 4 else []
    fields = scale_unit, floor_unit, *lent, rest, *high, _packed(codes & 15, bits=4, run=32)
    return Blocks(fields, lambda: codes.view_as(groups) * step - depth)


def _six_bits(numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    unit = (numbers.amax(1, keepdim=True) / 63).half()
    return unit, (numbers * inverse(unit.float())).round_().clamp_(0, 63).to(torch.uint8)


def _q6_k(values: torch.Tensor) -> Blocks:
    """Sixteen groups of 16, each with a scale, which is quantized to 8 bits in turn."""
    scales = best_scales(values.view(-1, 16), 32).view(-1, 16)
    unit = (peaks(scales) / -128).half()
    scale_codes = (scales * inverse(unit.float())).round_().clamp_(-128, 127).to(torch.int8)
    step = (unit.float() * scale_codes).unsqueeze(2)
    signed = (values.view(-1, 16, 16) * inverse(step)).round_().clamp_(-32, 31)
    codes = (signed + 32).to(torch.uint8).flatten(1)
    fields = _packed(codes & 15, bits=4, run=64), _packed(codes >> 4, bits=2, run=32), scale_codes, unit
    return Blocks(fields, lambda: signed * step)


def _packed(codes: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Codes that lie `run` apart share a byte, the first in its lowest bits."""
    first, *others = codes.view(len(codes), -1, 8 // bits, run).unbind(2)
    for place, other in enumerate(others, 1):
        first = first.add(other, alpha=2 ** (place * bits))
    return first.flatten(1)


KERNELS: dict[Kind, Callable[[torch.Tensor], Blocks]] = {
    Kind.Q8_0: _q8_0,
    Kind.Q5_0: partial(_symmetric, bits=5),
    Kind.Q4_0: partial(_symmetric, bits=4),
    Kind.Q6_K: _q6_k,
    Kind.Q5_K: partial(_with_floors, bits=5),
    Kind.Q4_K: partial(_with_floors, bits=4),
}
