"""bitsandbytes' NF4, FP4 and LLM.int8, as `QuantState.as_dict` and `Linear8bitLt` store them."""

from __future__ import annotations

import json
import math

from pydantic import BaseModel, Field

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.quantization.encoding import Coded, Encoded
from ckptforge_workers.quantization.layers import Decoded, Layer
from ckptforge_workers.quantization.schemes.bnb_codes import nearest_in, normalized
from ckptforge_workers.quantization.schemes.records import Count
from ckptforge_workers.quantization.unpacking import count
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock, Resident, constant, dtypes, map_blocks
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.on_demand import torch

BLOCK = 64
STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")


class _State(BaseModel):
    quant_type: str
    blocksize: int = Field(ge=16, le=2**16, multiple_of=16)
    shape: list[Count] = Field(min_length=1)
    nested_blocksize: Count | None = None
    nested_offset: float = 0


def decode(layer: Layer, _: object) -> Decoded:
    if layer.part("weight").dtype == dtypes.int8 and not layer.find(*STATES):
        return Decoded(_int8(layer), "int8")
    state = _State.model_validate_json(layer.notes[layer.part(*STATES)].byte().numpy().tobytes())
    packed, table, size = layer.part("weight"), layer.part("weight.quant_map"), math.prod(state.shape)
    # `bnb_4bit_quant_storage` may label the bytes as any dtype.
    layer.require(packed.nbytes == count(size, 2), f"{packed.nbytes:,} bytes cannot hold a weight of {state.shape}")
    layer.require_shape("quant_map", table, 16)
    # One look-up gives both values of a byte, the high nibble's first, as the halves of a 64-bit word.
    # torch looks floats up twice as fast as integers.
    pairs = Resident(torch.cartesian_prod(*[layer.notes[table].float()] * 2).view(torch.float64).flatten())

    def kernel(_: slice, packed: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
        values = pairs.get(packed.device, torch.float64).index_select(0, packed.view(torch.uint8).flatten().int())
        return values.view(torch.float32).view(-1, state.blocksize).mul_(largest)

    sources = [
        PerBlock(packed, state.blocksize // 2 // packed.dtype.itemsize),
        PerBlock(_absmax(layer, state, count(size, state.blocksize)), 1),
    ]
    return Decoded(map_blocks(kernel, sources, Layout(state.shape, dtypes.float32, state.blocksize)), state.quant_type)


def _absmax(layer: Layer, state: _State, blocks: int) -> LazyTensor:
    stored = layer.part("weight.absmax")
    layer.require_shape("absmax", stored, blocks)
    is_as_stated = stored.dtype == dtypes.uint8 if state.nested_blocksize else stored.is_float
    layer.require(is_as_stated, f"its absmax is {stored.dtype.name}")
    if state.nested_blocksize is None:
        return stored
    scales, table = layer.part("weight.nested_absmax"), layer.part("weight.nested_quant_map")
    layer.require_shape("nested_absmax", scales, count(blocks, state.nested_blocksize))
    layer.require_shape("nested_quant_map", table, 256)
    values, size = Resident(layer.notes[table]), min(blocks, state.nested_blocksize)

    def kernel(_: slice, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return values.get(codes.device).take(codes.long()).mul_(scales).add_(state.nested_offset)

    return map_blocks(kernel, [PerBlock(stored, size), PerBlock(scales, 1)], Layout((blocks,), dtypes.float32, size))


def _int8(layer: Layer) -> LazyTensor:
    codes, largest, layout = layer.matrix("weight"), layer.part("SCB"), layer.find("weight_format")
    if layout and layer.notes[layout].any():
        raise layer.unsupported("a weight_format that is tiled for one kind of GPU")
    layer.require_shape("SCB", largest, codes.shape[0])
    sources = [PerBlock(codes, codes.shape[1]), PerBlock(largest, 1)]
    return map_blocks(lambda _, *tiles: from_int8(*tiles), sources, Layout(codes.shape, dtypes.float32, codes.shape[1]))


def from_int8(codes: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    return (codes * largest.float()).mul_(1 / 127)


def _to_nf4(blocks: torch.Tensor) -> Coded:
    values, largest = normalized(blocks)
    codes = nearest_in("nf4")(values)
    return Coded(codes[:, ::2] << 4 | codes[:, 1::2], lambda: nearest_in("nf4").values(codes).mul_(largest), largest)


def encode_nf4(name: str, weight: LazyTensor) -> dict[str, LazyTensor]:
    codes = Encoded(name, weight, "nf4", _to_nf4, BLOCK, Layout((count(weight.numel, 2), 1), dtypes.uint8, BLOCK // 2))
    state = {"quant_type": "nf4", "blocksize": BLOCK, "dtype": weight.dtype.name, "shape": weight.shape}
    return {
        name: codes,
        f"{name}.absmax": codes.scales(Layout((count(weight.numel, BLOCK),), dtypes.float32, 1)),
        f"{name}.quant_map": constant(nearest_in("nf4").table),
        f"{name}.quant_state.bitsandbytes__nf4": constant(torch.tensor(list(json.dumps(state).encode())).byte()),
    }


def declare_nf4(plain: list[str], dtype: DType) -> Json:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": dtype.name,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": plain,
    }
