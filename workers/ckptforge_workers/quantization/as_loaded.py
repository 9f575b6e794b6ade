"""The weights that a run has after bitsandbytes has quantized a 16-bit model as it was loaded."""

from __future__ import annotations

from ckptforge_workers.quantization.schemes import bnb_codes
from ckptforge_workers.quantization.schemes.bitsandbytes import BLOCK, from_int8
from ckptforge_workers.quantization.unpacking import count
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock, Resident, dtypes, map_blocks
from ckptforge_workers.tensors.on_demand import torch

_NESTED_BLOCK = 256


def through_int8(weight: LazyTensor) -> LazyTensor:
    def kernel(_: slice, rows: torch.Tensor) -> torch.Tensor:
        rows = rows.half().float()
        largest = rows.abs().amax(1, keepdim=True)
        return from_int8((rows * (127 / largest.clamp(min=1e-30))).round_(), largest)

    return map_blocks(
        kernel, [PerBlock(weight, weight.shape[1])], Layout(weight.shape, dtypes.float32, weight.shape[1])
    )


def through_4_bits(weight: LazyTensor, kind: str, *, double: bool) -> LazyTensor:
    """Double quantization centres the blocks' scales on their mean, which takes a pass of its own."""
    nearest, size = bnb_codes.nearest_in(kind), BLOCK * (_NESTED_BLOCK if double else 1)
    blocks = count(weight.numel, BLOCK)
    layout = Layout((blocks,), dtypes.float32, 1)
    scales = map_blocks(lambda _, tile: tile.abs().amax(1).float(), [PerBlock(weight, BLOCK)], layout)
    mean = Resident(lambda: _sum(scales) / blocks)

    def kernel(runs: slice, tile: torch.Tensor) -> torch.Tensor:
        values, largest = bnb_codes.normalized(tile.float().reshape(-1, BLOCK))
        if double:
            centred = largest - mean.like(largest)
            centred[blocks - runs.start * _NESTED_BLOCK :] = 0  # the filling of a short last run
            largest = bnb_codes.in_8_bits(centred.view(-1, _NESTED_BLOCK)).view(-1, 1) + mean.like(largest)
        return nearest.values(nearest(values.nan_to_num_())).mul_(largest)

    return map_blocks(kernel, [PerBlock(weight, size)], Layout(weight.shape, dtypes.float32, size))


def _sum(scales: LazyTensor) -> torch.Tensor:
    step = 2**14  # each stands for a block, so that a plain pass would read too much at once
    parts = (scales.read(start, min(scales.numel, start + step)) for start in range(0, scales.numel, step))
    return torch.stack([part.double().sum() for part in parts]).sum()
