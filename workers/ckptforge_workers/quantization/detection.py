"""Whether a checkpoint is quantized, and which of its tensors then mean nothing in another dtype."""

import re
from collections.abc import Iterable

from ckptforge.errors import ConversionError
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization.declaration import declared_by
from ckptforge_workers.quantization.schemes.table import METHODS
from ckptforge_workers.tensors import LazyTensor, dtypes

_CODES = (dtypes.int16, dtypes.int32)
_ONLY_OF_FUSED = {"blocks", "scales"}  # elsewhere these are ordinary names
# Of activations and of the attention cache: a plain model has no use for them.
ACTIVATION_SCALE = re.compile(
    r"(\.|_proj_)((input|output|activation|[qkv]|kv|prob)(_global)?_(scale|zero_point)|qscale_act)$|_quantizer\._amax$"
)
_SCALE = re.compile(r"\.(\w+_)?(scales|amax|zero_point)$|\.(input|output|weight|[qkv]|kv|prob)(_\w+)?_scale(_\w+)?$")


class Signs:
    """Finds a quantized layer by one of these parts."""

    def __init__(self, parts: Iterable[str]) -> None:
        parts = set(parts)
        linear = "|".join(map(re.escape, parts - _ONLY_OF_FUSED)) or "(?!)"
        endings = {f"_{part}" for part in parts} | {part[6:] for part in parts if part.startswith("weight")}
        self._pattern = re.compile(rf"(.+)\.(?:{linear})|(.+_proj)(?:{'|'.join(map(re.escape, endings))})")

    def weight(self, name: str) -> str | None:
        """The name of the plain weight."""
        found = self._pattern.fullmatch(name)
        return found and (found[2] or f"{found[1]}.weight")


ANY_SIGN = Signs(part for method in METHODS.values() for part in method.signs)


def quantized_by(checkpoint: Checkpoint) -> str | None:
    """What shows that it is."""
    return declared_by(checkpoint) or next(filter(ANY_SIGN.weight, checkpoint.tensors), None)


def packed_names(checkpoint: Checkpoint) -> set[str]:
    """The quantized weights and all that is stored with them, biases apart. 4-bit values may pose as any dtype."""
    if not quantized_by(checkpoint):
        return set()
    modules = {name: module_of(name) for name in checkpoint.tensors}
    packed = {
        modules[name]
        for name, tensor in checkpoint.tensors.items()
        if ANY_SIGN.weight(name) or (tensor.ndim > 1 and (tensor.dtype.itemsize == 1 or tensor.dtype in _CODES))
    }
    return {
        name
        for name, module in modules.items()
        if (module in packed and not name.endswith("bias")) or _SCALE.search(name)
    }


def kept_together(checkpoint: Checkpoint) -> list[list[str]]:
    """All the names, in order, but with a quantized weight's parts in one list: loaders need them at once."""
    packed = packed_names(checkpoint)
    groups: dict[tuple[bool, str], list[str]] = {}
    for name in checkpoint.tensors:
        groups.setdefault((name in packed, module_of(name) if name in packed else name), []).append(name)
    return list(groups.values())


def module_of(name: str) -> str:
    return name.partition(".weight.")[0] if ".weight." in name else name.rpartition(".")[0]


def is_plain_float(tensor: LazyTensor) -> bool:
    """Whether the values are the weights themselves. Integers and float8 mean nothing without their scales."""
    return tensor.is_float and tensor.dtype.itemsize > 1


def require_plain_float(name: str, tensor: LazyTensor) -> None:
    if not is_plain_float(tensor):
        message = f"{name} is {tensor.dtype.name}, so it is probably quantized. Put a `dequantize` step first."
        raise ConversionError("unsupported_feature", message)
