"""bitsandbytes' tables of values, and its way to choose among them."""

from __future__ import annotations

from functools import cache

from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import magnitudes

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4_TWELFTHS = (-12, -8, -6, -4, -3, -2, -0.0625, 0, 0.0625, 2, 3, 4, 6, 8, 12)
_CELLS = 512  # from 0 to 1: so many that none holds two midpoints of a 4-bit table


def _midpoints(table: torch.Tensor) -> torch.Tensor:
    return (table[:-1] + table[1:]) / 2


@cache
def _dynamic() -> torch.Tensor:
    """The table of double quantization: each power of ten has twice the values of the one below."""
    edges = (torch.linspace(0.1, 1, 2**power + 1, dtype=torch.float32) for power in range(7))
    sizes = torch.cat([_midpoints(edge) * 10 ** (power - 6) for power, edge in enumerate(edges)])
    return torch.cat((-sizes, sizes, sizes.new_tensor([0, 1]))).sort().values


def normalized(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row between -1 and 1, and its largest magnitude."""
    largest = magnitudes(blocks)
    return (blocks * (1 / largest.clamp(min=1e-38))).clamp_(-1, 1), largest


def _cells(values: torch.Tensor) -> torch.Tensor:
    return (values * _CELLS).add_(_CELLS).int()


class Nearest:
    """The places in a sorted table of 4-bit values. As `torch.bucketize`, which takes ten times as long on a CPU."""

    def __init__(self, table: torch.Tensor) -> None:
        self.table, bounds = table, _midpoints(table)
        self._below = torch.bucketize(torch.arange(2 * _CELLS + 1), _cells(bounds)).byte()
        self._bounds = table.new_full(self._below.shape, torch.inf).index_put((_cells(bounds),), bounds)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        cells = _cells(values).flatten()
        below, bounds = (item.to(values.device).index_select(0, cells) for item in (self._below, self._bounds))
        return below.add_(values.flatten() > bounds).view(values.shape)

    def values(self, places: torch.Tensor) -> torch.Tensor:
        return self.table.to(places.device).index_select(0, places.flatten().int()).view(places.shape)


def in_8_bits(blocks: torch.Tensor) -> torch.Tensor:
    """What double quantization leaves of these values."""
    values, largest = normalized(blocks)
    table = _dynamic().to(blocks.device)
    return table[torch.bucketize(values, _midpoints(table))] * largest


@cache
def nearest_in(kind: str) -> Nearest:
    values, divisor = (_NF4, 1) if kind == "nf4" else (_FP4_TWELFTHS, 12)
    return Nearest(torch.tensor(values, dtype=torch.float32) / divisor)
