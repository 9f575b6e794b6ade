"""GPTQ and AWQ: integers in groups along the inputs, stored `[in, out]` and packed into int32."""

from pydantic import AliasChoices, BaseModel, Field

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.quantization.layers import Decoded, Layer, unsupported
from ckptforge_workers.quantization.unpacking import count, scaled, unpacked_across, unpacked_down
from ckptforge_workers.tensors import Layout, LazyTensor, PerBlock, dtypes, map_blocks

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7


class _Settings(BaseModel):
    bits: int = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool | None = None
    dynamic: dict[str, object] | None = None  # other bits and group sizes for some layers
    format: str = ""


def _settings(stated: Json, method: str, formats: tuple[str, ...], keys: tuple[str, ...]) -> _Settings:
    named = [str(stated[key]).lower() for key in keys if stated.get(key)]
    if others := [name for name in named if name not in formats]:
        raise unsupported(f"{method} in the format {others[0]}")
    for key in ("is_marlin_format", "rotation", "adapter"):
        if stated.get(key):
            raise unsupported(f"{method} with {key}")
    return _Settings.model_validate({**stated, "format": next(iter(named), formats[0])})


def gptq_settings(stated: Json) -> _Settings:
    return _settings(stated, "GPTQ", ("gptq", "gptq_v2"), ("checkpoint_format", "format"))


def awq_settings(stated: Json) -> _Settings:
    if stated.get("backend") == "llm-awq":
        raise unsupported("AWQ in the format llm-awq")
    return _settings(stated, "AWQ", ("gemm",), ("version", "checkpoint_format", "format"))


def _parts(layer: Layer) -> tuple[LazyTensor, LazyTensor, LazyTensor]:
    return layer.matrix("qweight", dtypes.int32), layer.matrix("qzeros", dtypes.int32), layer.matrix("scales")


def _group_size(settings: _Settings, inputs: int, groups: int) -> int:
    stated = settings.group_size if settings.group_size > 0 else inputs
    is_overridden = settings.dynamic and count(inputs, stated) != groups and inputs % groups == 0
    return inputs // groups if is_overridden else stated


def decode_gptq(layer: Layer, settings: _Settings) -> Decoded:
    words, zeros, scales = _parts(layer)
    groups, outputs = scales.shape
    bits = 32 * zeros.shape[1] // outputs if settings.dynamic else settings.bits
    if bits not in (2, 4, 8):
        raise layer.unsupported(f"{bits}-bit GPTQ codes")
    order = layer.part("g_idx") if settings.desc_act else layer.find("g_idx")
    inputs = order.numel if order else words.shape[0] * 32 // bits
    layer.require_shape("qweight", words, count(inputs * bits, 32), outputs)
    layer.require_shape("qzeros", zeros, groups, count(outputs * bits, 32))
    if settings.format == "gptq":
        # GPTQModel takes one from each zero point a word at a time, so a zero point of 0 has borrowed from the next.
        ones = sum(1 << shift for shift in range(0, 32, bits))
        zeros = map_blocks(lambda _, tile: tile + ones, [PerBlock(zeros, 1)], Layout(zeros.shape, dtypes.int32, 1))
    codes = unpacked_across(layer.transposed(words), bits, inputs)
    zeros = unpacked_down(layer.transposed(zeros), bits, outputs)
    block = 1, _group_size(settings, inputs, groups)
    return Decoded(scaled(layer, codes, layer.transposed(scales), block, zeros, order), f"int{bits}")


def decode_awq(layer: Layer, settings: _Settings) -> Decoded:
    words, zeros, scales = _parts(layer)
    (groups, outputs), inputs = scales.shape, words.shape[0]
    if settings.bits != 4:
        raise layer.unsupported(f"{settings.bits}-bit AWQ codes")
    layer.require_shape("qweight", words, inputs, count(outputs, 8))
    layer.require_shape("qzeros", zeros, groups, count(outputs, 8))
    codes, zeros = (unpacked_down(layer.transposed(part), 4, outputs, _AWQ_PLACES) for part in (words, zeros))
    block = 1, _group_size(settings, inputs, groups)
    return Decoded(scaled(layer, codes, layer.transposed(scales), block, zeros), "int4")
