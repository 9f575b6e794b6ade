"""llm-compressor's layouts, as in `compressed_tensors/compressors`."""

import re
from typing import NamedTuple

from pydantic import BaseModel

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.quantization.layers import Decoded, Layer, unsupported
from ckptforge_workers.quantization.schemes import fp8
from ckptforge_workers.quantization.schemes.records import Count
from ckptforge_workers.quantization.unpacking import (
    Block,
    count,
    e2m1,
    everywhere,
    scaled,
    unpacked_across,
    unpacked_down,
)
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock, dtypes, map_blocks, reshape
from ckptforge_workers.tensors.dtypes import DType

_FORMATS = {
    *(f"{name}-quantized" for name in ("float", "int", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
    "dense",
}


class _Weights(BaseModel):
    num_bits: Count = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Count, Count] | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy in (None, "group", "tensor_group") and self.group_size and self.group_size > 0:
            return 1, self.group_size
        if self.strategy not in (None, "tensor", "channel"):
            raise unsupported(f"compressed-tensors' strategy {self.strategy}")
        return fp8.ROW if self.strategy == "channel" or self.group_size == -1 else fp8.WHOLE


class _Group(BaseModel):
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(BaseModel):
    format: str = "dense"  # then it only tells of zeros in weights that are stored whole


class _Settings(BaseModel):
    config_groups: dict[str, _Group] | None = None
    format: str | None = None
    sparsity_config: _Sparsity | None = None


class _Fit(NamedTuple):
    bits: int
    block: Block
    symmetric: bool


def groups_of(stated: Json) -> list[_Weights]:
    settings = _Settings.model_validate(stated)
    groups = (settings.config_groups or {}).values()
    for key in ("transform_config", "moe_sparsity_config"):
        if stated.get(key):
            raise unsupported(f"compressed-tensors with a {key}")
    if settings.sparsity_config and settings.sparsity_config.format != "dense":
        raise unsupported(f"compressed-tensors with the sparsity_config {settings.sparsity_config.format}")
    for name in (settings.format, *(group.format for group in groups)):
        if name and name not in _FORMATS:
            raise unsupported(f"compressed-tensors' format {name}")
    return [group.weights for group in groups if group.weights]


def decode(layer: Layer, groups: list[_Weights]) -> Decoded:
    stored, scales = layer.part("weight_packed", "weight"), layer.part("weight_scale")
    is_packed = layer.find("weight_packed") is not None
    if is_packed and stored.dtype == dtypes.int32:
        return _packed_integers(layer, scales, groups)
    if is_packed:
        return _packed_floats(layer, scales, groups)
    if stored.dtype == dtypes.int8:
        codes = layer.matrix("weight")
        fit = _fitting(layer, codes.shape, scales, [group for group in groups if group.type == "int"])
        return _integers(layer, codes, scales, fit, 0)
    if not (stored.is_float and stored.dtype.itemsize == 1):
        raise layer.unsupported(f"scales beside a weight that is still {stored.dtype.name}")
    fit = _fitting(layer, stored.shape, scales, _floats(layer, groups, 8))
    if layer.find("weight_g_idx"):
        raise layer.unsupported("FP8 in shuffled groups")
    return Decoded(fp8.by_blocks(layer, stored, scales, fit.block), fp8.kind_of(fit.block))


def _floats(layer: Layer, groups: list[_Weights], bits: int) -> list[_Weights]:
    floats = [group for group in groups if (group.type, group.num_bits) == ("float", bits)]
    if not all(group.symmetric for group in floats):
        raise layer.unsupported("asymmetric floats")
    layer.find("weight_zero_point")  # older releases store zeros
    return floats


def _fitting(layer: Layer, shape: tuple[int, ...], scales: LazyTensor, groups: list[_Weights]) -> _Fit:
    """Groups name their layers by class, which only a loader can match. A layer's own shapes tell as much."""
    fits = [_Fit(group.num_bits, group.block, group.symmetric) for group in groups]
    fits = [fit for fit in fits if fp8.fits(shape, scales, fit.block)]
    layer.require(bool(fits), f"no config group fits a weight of {list(shape)} with scales of {list(scales.shape)}")
    if len({(fit.bits, *map(min, fit.block, shape[-2:])) for fit in fits}) > 1:
        raise layer.unsupported("shapes that fit several of the config's groups")
    has_zeros = layer.find("weight_zero_point") is not None
    return next((fit for fit in fits if fit.symmetric != has_zeros), fits[0])


def _packed_integers(layer: Layer, scales: LazyTensor, groups: list[_Weights]) -> Decoded:
    words, shape = layer.matrix("weight_packed"), layer.notes[layer.part("weight_shape")].long().flatten().tolist()
    layer.require(len(shape) == 2 and shape[0] == words.shape[0], f"its weight_shape is {shape}")
    integers = [group for group in groups if group.type == "int"]
    if odd := [group.num_bits for group in integers if group.num_bits not in (2, 4, 8)]:
        raise layer.unsupported(f"{odd[0]}-bit codes")
    fitting = [group for group in integers if count(shape[1] * group.num_bits, 32) == words.shape[1]]
    fit = _fitting(layer, tuple(shape), scales, fitting)
    return _integers(layer, unpacked_across(words, fit.bits, shape[1]), scales, fit, 2 ** (fit.bits - 1))


def _integers(layer: Layer, codes: LazyTensor, scales: LazyTensor, fit: _Fit, offset: int) -> Decoded:
    """Packing adds `offset` to what it packs, so that it has no sign."""
    grid = list(map(count, codes.shape, fit.block))
    zeros = offset if fit.symmetric else _zero_points(layer, grid, fit.bits, offset)
    weight = scaled(layer, codes, reshape(scales, grid), fit.block, zeros, layer.find("weight_g_idx"))
    return Decoded(weight, f"int{fit.bits}")


def _zero_points(layer: Layer, grid: list[int], bits: int, offset: int) -> LazyTensor:
    zeros = layer.part("weight_zero_point")
    if zeros.dtype == dtypes.int32:
        layer.require_shape("weight_zero_point", zeros, count(grid[0] * bits, 32), grid[1])
        return unpacked_down(zeros, bits, grid[0])
    layer.require(zeros.numel == grid[0] * grid[1], "its zero points do not fit its scales")
    return map_blocks(lambda _, tile: tile.float() + offset, [PerBlock(zeros, 1)], Layout(grid, dtypes.float32, 1))


def _packed_floats(layer: Layer, scales: LazyTensor, groups: list[_Weights]) -> Decoded:
    pairs = layer.matrix("weight_packed", dtypes.uint8)
    values = e2m1(unpacked_across(pairs, 4, 2 * pairs.shape[1]))
    block = _fitting(layer, values.shape, scales, _floats(layer, groups, 4)).block
    if is_nested := scales.dtype == fp8.FP8:
        divisor = layer.part("weight_global_scale")
        layer.require(divisor.numel == 1, "it has several global scales")
        sources, layout = [PerBlock(scales, 1), everywhere(divisor)], Layout(scales.shape, dtypes.float32, 1)
        scales = map_blocks(lambda _, scale, divisor: scale.float() / divisor.float(), sources, layout)
    return Decoded(fp8.by_blocks(layer, values, scales, block), "nvfp4" if is_nested else "mxfp4")


def declare_fp8_rows(plain: list[str], _: DType) -> Json:
    experts = [name for name in plain if name.endswith(".experts")]
    # vLLM asks about a layer's first expert by these names. It translates names into its own, but not patterns.
    firsts = [f"{name}.0.{part}_proj" for name in experts for part in ("gate", "up", "down")]
    common = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None}
    group = {
        "targets": ["Linear"],
        "format": "float-quantized",
        "weights": {**common, "strategy": "channel", "dynamic": False},
        "input_activations": {**common, "strategy": "token", "dynamic": True},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*plain, *firsts, *(rf"re:{re.escape(name)}\." for name in experts)],
        "kv_cache_scheme": None,
    }
