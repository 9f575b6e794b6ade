"""Whether a checkpoint is quantized, and which of its tensors then mean nothing in another dtype."""

import re

import torch

from ckptforge.errors import ConversionError
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.tensors import LazyTensor, dtype_name

# What each scheme stores beside a layer's weight, or in its place.
_SCHEMES = {
    "bitsandbytes": r"weight\.(absmax|quant_map|nested_\w+|quant_state\..*)|SCB",
    "GPTQ and AWQ": "qweight",
    "compressed-tensors": "weight_packed|weight_scale",
    "block FP8": "weight_scale_inv",
    "ModelOpt": "weight_scale_2",
}
_COMPANION = re.compile(rf"(?P<module>.+?)\.({'|'.join(_SCHEMES.values())})")
_CODES = (torch.int16, torch.int32)
_SCALE = re.compile(r"\.(\w+_)?(scales|amax|zero_point)$|\.(input|output|weight|[qkv]|prob)(_\w+)?_scale(_\w+)?$")


def quantized_by(checkpoint: Checkpoint) -> str | None:
    """What shows that it is."""
    sections = (checkpoint.config, *checkpoint.config.values())
    if any(isinstance(section, dict) and section.get("quantization_config") for section in sections):
        return "quantization_config"
    if "hf_quant_config.json" in checkpoint.files:
        return "hf_quant_config.json"
    return next(filter(_COMPANION.fullmatch, checkpoint.tensors), None)


def packed_names(checkpoint: Checkpoint) -> set[str]:
    """The quantized weights and all that is stored with them, biases apart. 4-bit values may pose as any dtype."""
    if not quantized_by(checkpoint):
        return set()
    modules = {name: _module(name) for name in checkpoint.tensors}
    packed = {
        modules[name]
        for name, tensor in checkpoint.tensors.items()
        if _COMPANION.fullmatch(name) or (tensor.ndim > 1 and (tensor.dtype.itemsize == 1 or tensor.dtype in _CODES))
    }
    return {
        name
        for name, module in modules.items()
        if (module in packed and not name.endswith("bias")) or _SCALE.search(name)
    }


def _module(name: str) -> str:
    found = _COMPANION.fullmatch(name)
    return found["module"] if found else name.rpartition(".")[0]


def is_plain_float(tensor: LazyTensor) -> bool:
    """Whether the values are the weights themselves. Integers and float8 mean nothing without their scales."""
    return tensor.is_float and tensor.dtype.itemsize > 1


def require_plain_float(name: str, tensor: LazyTensor) -> None:
    if not is_plain_float(tensor):
        message = f"{name} is {dtype_name(tensor.dtype)}, so it is probably quantized. Use an unquantized checkpoint."
        raise ConversionError("unsupported_feature", message)
