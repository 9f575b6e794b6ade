"""What the schemes' decoders are made of. Packed codes have the first value in the lowest bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ckptforge_workers.quantization.layers import Layer
from ckptforge_workers.tensors import (
    Layout,
    LazyTensor,
    PerBlock,
    Resident,
    concat,
    constant,
    dtypes,
    map_blocks,
    reshape,
    window,
)
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import widened

Block = tuple[int, int]
_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_POWERS_OF_TWO = [*(2.0 ** (byte - 127) for byte in range(255)), math.nan]


def count(size: int, block: int) -> int:
    """How many blocks cover it."""
    return -(-size // block)


def everywhere(tensor: LazyTensor) -> PerBlock:
    """A small tensor that every block needs whole."""
    return PerBlock(tensor, tensor.numel, 2**62)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The last axis grows to hold each word's codes in turn."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)


def unpacked_across(words: LazyTensor, bits: int, columns: int) -> LazyTensor:
    """Each word holds neighbours in a row."""
    layout = Layout((words.shape[0], columns), dtypes.uint8, columns)
    return map_blocks(lambda _, tile: _fields(tile, bits)[:, :columns], [PerBlock(words, words.shape[1])], layout)


def unpacked_down(words: LazyTensor, bits: int, rows: int, places: Sequence[int] | None = None) -> LazyTensor:
    """Each word holds neighbours in a column. `places` says where in it each of those is, if not in turn."""
    columns, per_word = words.shape[1], 8 * words.dtype.itemsize // bits

    def unpack(_: slice, tile: torch.Tensor) -> torch.Tensor:
        return torch.stack([(tile >> bits * place & 2**bits - 1).byte() for place in places or range(per_word)], 1)

    return map_blocks(unpack, [PerBlock(words, columns)], Layout((rows, columns), dtypes.uint8, per_word * columns))


def _looked_up(codes: LazyTensor, values: list[float]) -> LazyTensor:
    table = Resident(lambda: torch.tensor(values, dtype=torch.float32))

    def look_up(_: slice, tile: torch.Tensor) -> torch.Tensor:
        return table.get(tile.device).index_select(0, tile.view(torch.uint8).flatten().int())

    return map_blocks(look_up, [PerBlock(codes, 1)], Layout(codes.shape, dtypes.float32, 1))


def e2m1(codes: LazyTensor) -> LazyTensor:
    """The values of 4-bit floats."""
    return _looked_up(codes, _E2M1)


def factors(layer: Layer, scales: LazyTensor) -> LazyTensor:
    """Scales that are plain bytes are exponents."""
    if scales.dtype in (dtypes.uint8, dtypes.float8_e8m0fnu):
        return _looked_up(scales, _POWERS_OF_TWO)
    layer.require(scales.is_float, "its scales are not floats")
    return scales


def scaled(
    layer: Layer,
    codes: LazyTensor,
    scales: LazyTensor,
    block: Block,
    zeros: LazyTensor | int = 0,
    groups: LazyTensor | None = None,
) -> LazyTensor:
    """`(code - zero) * scale` for a matrix. `groups` gives each column's block, where those are not in order."""
    rows, columns = codes.shape
    grid, width = (count(rows, block[0]), count(columns, block[1])), min(block[1], columns)
    layer.require_shape("grid of scales", scales, *grid)
    sources = [PerBlock(codes, columns), PerBlock(factors(layer, scales), grid[1], block[0])]
    if isinstance(zeros, LazyTensor):
        layer.require_shape("grid of zero points", zeros, *grid)
        sources.append(PerBlock(zeros, grid[1], block[0]))
    elif zeros:
        sources.append(everywhere(constant(torch.tensor(zeros))))
    is_shifted = len(sources) > 2
    if groups:
        layer.require_shape("g_idx", groups, columns)
        sources.append(everywhere(groups))

    def decode(_: slice, codes: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        values = widened(codes) if codes.itemsize == 1 else codes.to(torch.float32, copy=True)
        per_block = [widened(other).float() for other in others[: 1 + is_shifted]]
        if groups or columns % width:
            index = others[-1][0].long() if groups else torch.arange(columns, device=values.device) // width
            layer.require(0 <= index.min().item() <= index.max().item() < grid[1], "its g_idx names no group")
            per_block = [item.expand(-1, grid[1]).index_select(1, index) for item in per_block]
        else:
            values, per_block = values.view(len(values), -1, width), [item[..., None] for item in per_block]
        return (values.sub_(per_block[1]) if is_shifted else values).mul_(per_block[0])

    return map_blocks(decode, sources, Layout(codes.shape, dtypes.float32, columns))


def by_expert(layer: Layer, decode: Callable[..., LazyTensor], codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """`decode(codes, scales)` of each matrix in a stack of them. One scale may serve them all."""
    experts = codes.shape[0]
    layer.require(scales.numel == 1 or scales.shape[:1] == (experts,), "it does not have scales for each expert")

    def own(tensor: LazyTensor, expert: int) -> LazyTensor:
        return window(tensor, expert * (tensor.numel // experts), tensor.shape[1:]) if tensor.numel > 1 else tensor

    parts = [decode(own(codes, expert), own(scales, expert)) for expert in range(experts)]
    return reshape(concat(parts), (experts, *parts[0].shape))
