"""The plain weights that a quantized checkpoint stands for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import ValidationError

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization.declaration import KEY, settings_of, undeclared
from ckptforge_workers.quantization.detection import ACTIVATION_SCALE, ANY_SIGN, Signs, module_of
from ckptforge_workers.quantization.layers import Layer, unsupported
from ckptforge_workers.quantization.schemes.records import Method
from ckptforge_workers.quantization.schemes.table import METHODS
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.tensors.passes import loaded_together
from ckptforge_workers.tensors.transposing import Transposer

_NOTE_BYTES = 2**12
_WEIGHT = re.compile(r"(\.weight|_proj)$")
_UNQUANTIZED_PART = re.compile(r"bias$|\.lora_")
_SCALED_INPUT = re.compile(r"\.(\w*(act|gelu)\w*\.scales|pre_quant_scale)$")  # AWQ's, which no weight has taken in


class Decoding(NamedTuple):
    checkpoint: Checkpoint  # that declares nothing, with the decoded weights in float32
    kinds: dict[str, str]  # for each of those
    method: Method


def decoded(checkpoint: Checkpoint) -> Decoding:
    """Only the tensors tell which layers are quantized: the config's list of plain ones is for a loader."""
    tensors, stated = checkpoint.tensors, settings_of(checkpoint)
    method = _method(checkpoint, stated.get("quant_method") if stated else None)
    with _reading(f"The {KEY}"):
        settings = method.settings(stated)
    signs = Signs(method.signs)
    found = (signs.weight(name) or (_is_coded(name, tensor) and name) for name, tensor in tensors.items())
    transposer = Transposer()
    layers = [Layer(weight, tensors, {}, transposer) for weight in dict.fromkeys(found) if weight]
    small = [note for layer in layers for part in method.notes if (note := layer.find(part))]
    limits.require_within(max((note.nbytes for note in small), default=0), _NOTE_BYTES, "A quantization state's size")
    notes = loaded_together(small)
    weights, kinds = {}, {}
    for layer in layers:
        layer.notes = notes
        with _reading(f"The quantization state of {layer.name}"):
            weights[layer.weight], kinds[layer.weight] = method.decode(layer, settings)
    owners = {name: layer.weight for layer in layers for name in layer.used}
    rest = [name for name in tensors if name not in owners and not ACTIVATION_SCALE.search(name)]
    _require_plain(rest, checkpoint, {layer.name for layer in layers})
    plain = weights | {name: tensors[name] for name in rest}
    in_order = dict.fromkeys(owners.get(name, name) for name in tensors)
    result = undeclared(checkpoint).with_tensors({name: plain[name] for name in in_order if name in plain})
    return Decoding(result, kinds, method)


def _method(checkpoint: Checkpoint, name: object) -> Method:
    if name is None and any(map(Signs(METHODS["bitsandbytes"].signs).weight, checkpoint.tensors)):
        name = "bitsandbytes"  # whose tensors say it all
    if name is None:
        message = f"The weights are quantized, but no {KEY} has a quant_method."
        raise ConversionError("unsupported_feature", f"{message} Put the model's own config.json beside them.")
    if str(name).lower() not in METHODS:
        message = f"The quant_method {name} cannot be dequantized here. These can: {listing(METHODS)}."
        raise ConversionError("unsupported_feature", message)
    return METHODS[str(name).lower()]


def _is_coded(name: str, tensor: LazyTensor) -> bool:
    return tensor.dtype.itemsize == 1 and tensor.ndim > 1 and _WEIGHT.search(name) is not None


def _require_plain(names: list[str], checkpoint: Checkpoint, modules: set[str]) -> None:
    """A part that no decoder has asked for may change what the others mean."""
    for name in names:
        tensor = checkpoint.tensors[name]
        is_part = module_of(name) in modules and not _UNQUANTIZED_PART.search(name)
        is_bytes = tensor.dtype.itemsize == 1 and tensor.ndim > 1 and not re.search("(bias|mask)$", name)
        if is_part or is_bytes or ANY_SIGN.weight(name) or _SCALED_INPUT.search(name):
            raise unsupported(f"A model with the tensor {name}")


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        where = ".".join(map(str, fault["loc"])) or "it"
        raise ConversionError("corrupt_checkpoint", f"{subject} is not valid. For {where}: {fault['msg']}.") from error
