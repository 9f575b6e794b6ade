"""bitsandbytes' tables of values, and its way to choose among them."""

import torch

NF4 = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)
FP4_VALUES = torch.tensor([-12, -8, -6, -4, -3, -2, -0.0625, 0, 0.0625, 2, 3, 4, 6, 8, 12]) / 12
_CELLS = 512  # from 0 to 1: so many that none holds two midpoints of a 4-bit table


def _midpoints(table: torch.Tensor) -> torch.Tensor:
    return (table[:-1] + table[1:]) / 2


# The table of double quantization: each power of ten has twice the values of the one below.
_SIZES = torch.cat([_midpoints(torch.linspace(0.1, 1, 2**power + 1)) * 10 ** (power - 6) for power in range(7)])
_DYNAMIC = torch.cat((-_SIZES, _SIZES, torch.tensor([0.0, 1.0]))).sort().values


def normalized(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row between -1 and 1, and its largest magnitude."""
    largest = blocks.abs().amax(1, keepdim=True)
    return (blocks * (1 / largest.clamp(min=1e-38))).clamp_(-1, 1), largest


def _cells(values: torch.Tensor) -> torch.Tensor:
    return (values * _CELLS).add_(_CELLS).int()


class Nearest:
    """The places in a sorted table of 4-bit values. As `torch.bucketize`, which takes ten times as long on a CPU."""

    def __init__(self, table: torch.Tensor) -> None:
        self.table, bounds = table, _midpoints(table)
        self._below = torch.bucketize(torch.arange(2 * _CELLS + 1), _cells(bounds)).byte()
        self._bounds = torch.full(self._below.shape, torch.inf).index_put((_cells(bounds),), bounds)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        cells = _cells(values).flatten()
        below, bounds = (item.to(values.device).index_select(0, cells) for item in (self._below, self._bounds))
        return below.add_(values.flatten() > bounds).view(values.shape)

    def values(self, places: torch.Tensor) -> torch.Tensor:
        return self.table.to(places.device).index_select(0, places.flatten().int()).view(places.shape)


def in_8_bits(blocks: torch.Tensor) -> torch.Tensor:
    """What double quantization leaves of these values."""
    values, largest = normalized(blocks)
    table = _DYNAMIC.to(blocks.device)
    return table[torch.bucketize(values, _midpoints(table))] * largest


NEAREST = {"nf4": Nearest(NF4), "fp4": Nearest(FP4_VALUES)}
