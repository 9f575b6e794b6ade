"""The type that each tensor is stored in. A named quantization is the mix that `llama-quantize` makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Kind

from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge_workers.quantization.encoding import Coded, Encoded
from ckptforge_workers.tensors import Layout, LazyTensor, dtypes, retype
from ckptforge_workers.tensors.dtypes import BY_NAME
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import all_finite
from ckptforge_workers.writers.gguf.architectures import TextModel
from ckptforge_workers.writers.gguf.container import Entry
from ckptforge_workers.writers.gguf.kernels import KERNELS


class Mix(NamedTuple):
    file_type: LlamaFileType
    usual: Kind
    head: Kind
    sensitive: Kind  # attn_v and ffn_down, in about half of the layers


_MIXES = {
    "q8_0": Mix(LlamaFileType.MOSTLY_Q8_0, Kind.Q8_0, Kind.Q8_0, Kind.Q8_0),
    "q4_0": Mix(LlamaFileType.MOSTLY_Q4_0, Kind.Q4_0, Kind.Q6_K, Kind.Q4_0),
    "q4_k_m": Mix(LlamaFileType.MOSTLY_Q4_K_M, Kind.Q4_K, Kind.Q6_K, Kind.Q6_K),
}
_FOR_SHORT_ROWS = {Kind.Q4_K: Kind.Q5_0, Kind.Q5_K: Kind.Q8_0, Kind.Q6_K: Kind.Q8_0}  # no multiple of 256
_FLOATS = {dtypes.float32: Kind.F32, dtypes.float16: Kind.F16, dtypes.bfloat16: Kind.BF16}
_FLOAT_FILES = {
    Kind.F32: LlamaFileType.ALL_F32,
    Kind.F16: LlamaFileType.MOSTLY_F16,
    Kind.BF16: LlamaFileType.MOSTLY_BF16,
}
_LAYERS_OF_70B = 80


def stored(tensors: Mapping[str, LazyTensor], model: TextModel, output: Output) -> dict[str, Entry]:
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    entries = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            entries[name] = _in_floats(retype(tensor, dtypes.float32, pinned=True))
        elif output.quantization is None:
            entries[name] = _in_floats(tensor)
        else:
            mix = _MIXES[output.quantization]
            entries[name] = _quantized(name, tensor, mix.head if name == head else _wanted(name, mix, model), output)
    return entries


def file_type(entries: Mapping[str, Entry], output: Output) -> LlamaFileType:
    if output.quantization:
        return _MIXES[output.quantization].file_type
    sizes = {kind: sum(entry.data.numel for entry in entries.values() if entry.kind == kind) for kind in _FLOAT_FILES}
    return _FLOAT_FILES[max(sizes, key=sizes.__getitem__)]


def _in_floats(tensor: LazyTensor) -> Entry:
    tensor = tensor if tensor.dtype in _FLOATS else retype(tensor, dtypes.float32)
    return Entry(tensor.shape, _FLOATS[tensor.dtype], tensor)


def _wanted(name: str, mix: Mix, model: TextModel) -> Kind:
    if not name.endswith(("attn_v.weight", "ffn_down.weight")):
        return mix.usual
    layer, count = int(name.split(".")[1]), model.layers
    if layer < count // 8 or layer >= 7 * count // 8 or (layer - count // 8) % 3 == 2:
        return mix.sensitive
    # So many heads share a 70B model's values that more bits for them cost next to nothing.
    shares_values = count == _LAYERS_OF_70B and model.fields["num_key_value_heads"] < model.heads
    return Kind.Q5_K if mix.usual == Kind.Q4_K and shares_values and "attn_v" in name else mix.usual


def _quantized(name: str, tensor: LazyTensor, kind: Kind, output: Output) -> Entry:
    rows, width = tensor.shape
    if width % GGML_QUANT_SIZES[kind][0]:
        kind = _FOR_SHORT_ROWS.get(kind, kind)
    block, size = GGML_QUANT_SIZES[kind]
    if width % block:
        return _in_floats(retype(tensor, BY_NAME[output.dtype or "float16"], pinned=True))

    def encode(values: torch.Tensor) -> Coded:
        fields, restore = KERNELS[kind](values)
        if not all(all_finite(field.float()) for field in fields if field.is_floating_point()):
            message = f"{name} holds {values.abs().max().item():g}, too much for the float16 scales of {kind.name}."
            raise ConversionError("non_finite", f"{message} Use `dtype: bfloat16` without `quantization`.")
        return Coded(torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1), restore)

    layout = Layout((rows, width // block * size), dtypes.uint8, size)
    return Entry(tensor.shape, kind, Encoded(name, tensor, str(output.quantization), encode, block, layout))
