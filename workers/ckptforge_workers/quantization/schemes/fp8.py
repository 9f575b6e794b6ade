"""FP8 weights with a scale for the whole, for each row or for each block: `quant_method: fp8`, and ModelOpt's."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import BaseModel

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.quantization.encoding import Coded, Encoded
from ckptforge_workers.quantization.layers import Decoded, Layer, unsupported
from ckptforge_workers.quantization.schemes.records import Count
from ckptforge_workers.quantization.unpacking import Block, by_expert, count, scaled
from ckptforge_workers.tensors import Layout, LazyTensor, dtypes, reshape
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import magnitudes, widened

FP8 = dtypes.float8_e4m3fn
SIDE = 128
_LARGEST = 448.0
_ALL = 2**40
WHOLE, ROW = (_ALL, _ALL), (1, _ALL)


class _Settings(BaseModel):
    weight_block_size: tuple[Count, Count] | None = None


def blocks_of_fp8(settings: Json) -> list[Block]:
    block = _Settings.model_validate(settings).weight_block_size
    return [block] if block else [WHOLE, ROW]


def blocks_of_modelopt(settings: Json) -> list[Block]:
    algorithm = settings.get("quant_algo")
    if algorithm not in (None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN"):  # with none, only the cache is quantized
        raise unsupported(f"ModelOpt's {algorithm}")
    return [WHOLE, ROW]


def decode(layer: Layer, blocks: Sequence[Block]) -> Decoded:
    codes = layer.part("weight")
    if not (codes.is_float and codes.dtype.itemsize == 1):
        raise layer.unsupported(f"a weight that is {codes.dtype.name} and not FP8")
    # Whatever its name, loaders multiply by it.
    scales = layer.part("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
    block = next((block for block in blocks if fits(codes.shape, scales, block)), blocks[0])
    return Decoded(by_blocks(layer, codes, scales, block), kind_of(block))


def kind_of(block: Block) -> str:
    return {ROW: "fp8_dynamic", (SIDE, SIDE): "fp8_block"}.get(block, "fp8")


def fits(shape: Sequence[int], scales: LazyTensor, block: Block) -> bool:
    """Axes of size 1 are stored or left out as each tool pleases."""
    grid = (*shape[:-2], *map(count, shape[-2:], block))
    is_shared = block == WHOLE and scales.numel == 1
    return is_shared or [size for size in scales.shape if size != 1] == [size for size in grid if size != 1]


def by_blocks(layer: Layer, codes: LazyTensor, scales: LazyTensor, block: Block) -> LazyTensor:
    """For a matrix, or a stack of experts. Edge blocks may be short, so the grid does not tell the block's size."""
    layer.require(codes.ndim in (2, 3) and codes.numel > 0, f"its weight is {list(codes.shape)}")
    fault = f"scales of {list(scales.shape)} do not fit its {list(codes.shape)} weight and the config"
    layer.require(fits(codes.shape, scales, block), fault)

    def matrix(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
        return scaled(layer, codes, reshape(scales, list(map(count, codes.shape, block))), block)

    return matrix(codes, scales) if codes.ndim == 2 else by_expert(layer, matrix, codes, scales)


def _coded(values: torch.Tensor, scales: torch.Tensor) -> Coded:
    factors = scales.float()
    codes = (values / factors).clamp_(-_LARGEST, _LARGEST).to(FP8.in_torch)  # which has no infinity
    return Coded(codes, lambda: widened(codes).mul_(factors), scales)


def encode_rows(name: str, weight: LazyTensor) -> dict[str, LazyTensor]:
    rows, columns = weight.shape

    def kernel(values: torch.Tensor) -> Coded:
        scales = (magnitudes(values) / _LARGEST).to(weight.dtype.in_torch)
        return _coded(values, scales.masked_fill_(scales == 0, torch.finfo(scales.dtype).eps))

    codes = Encoded(name, weight, "fp8_dynamic", kernel, columns, Layout(weight.shape, FP8, columns))
    return {name: codes, f"{name}_scale": codes.scales(Layout((rows, 1), weight.dtype, 1))}


def encode_blocks(name: str, weight: LazyTensor) -> dict[str, LazyTensor]:
    rows, columns = weight.shape
    band, grid = SIDE * columns, (rows // SIDE, columns // SIDE)

    def kernel(values: torch.Tensor) -> Coded:
        blocks = values.view(-1, SIDE, grid[1], SIDE)
        scales = blocks.abs().amax(1, keepdim=True).amax(3, keepdim=True) / _LARGEST
        return _coded(blocks, scales.masked_fill_(scales == 0, 1))

    codes = Encoded(name, weight, "fp8_block", kernel, band, Layout(weight.shape, FP8, band))
    return {name: codes, f"{name}_scale_inv": codes.scales(Layout(grid, dtypes.float32, grid[1]))}


def declare_blocks(plain: list[str], _: DType) -> Json:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [SIDE, SIDE],
        "modules_to_not_convert": plain,
    }
