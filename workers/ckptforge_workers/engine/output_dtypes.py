"""The dtypes that an output is written in, and the config that has to say so."""

import re
from collections import Counter
from typing import Any

from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.quantization import is_plain_float, packed_names, quantized_by
from ckptforge_workers.quantization.declaration import settings_of
from ckptforge_workers.tensors import LazyTensor, dtypes, retype
from ckptforge_workers.tensors.dtypes import DType

_FLOAT_NAME = re.compile(r"(torch\.)?(b?float(16|32|64)?|bf16|fp16|fp32|half|double|auto)")


def with_output_dtype(checkpoint: Checkpoint, dtype: DType | None) -> Checkpoint:
    if dtype:
        floats = [name for name, tensor in _plain_floats(checkpoint).items() if not tensor.pinned]
        checkpoint = checkpoint.with_changed(floats, lambda tensor: retype(tensor, dtype))
    return _with_config_dtype(checkpoint)


def with_wide_weights_kept(view: View, dtype: DType | None) -> Checkpoint:
    """A loader widens what a model must have in float32, unless the model is bitsandbytes'."""
    checkpoint = view.checkpoint
    if not (dtype and view.model and settings_of(checkpoint).get("quant_method") == "bitsandbytes"):
        return checkpoint
    wide, floats = view.model.float32_when_loaded_in(dtype), _plain_floats(checkpoint)
    names = [name for name in floats if view.placement.renames.get(name) in wide and not floats[name].pinned]
    return checkpoint.with_changed(names, lambda tensor: retype(tensor, dtypes.float32, pinned=True))


def _plain_floats(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    packed = packed_names(checkpoint)
    return {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.is_float and name not in packed}


def warn_of_stored_dtypes(checkpoint: Checkpoint, findings: Findings) -> None:
    """For an output whose dtype nobody chose."""
    found = {tensor.dtype for tensor in _plain_floats(checkpoint).values() if not tensor.pinned}
    trained = checkpoint.origin.trained_dtype
    if len(found) > 1 and not quantized_by(checkpoint):
        names = " and ".join(sorted(dtype.name for dtype in found))
        findings.warn("mixed_dtypes", f"The output mixes {names}, as stored. Set `dtype` to get one.")
    elif found == {dtypes.float32} and trained in (dtypes.float16, dtypes.bfloat16):
        name = trained.name
        text = f"The output is float32, though the run trained in {name}. `dtype: {name}` gives half the size."
        findings.warn("wide_dtype", text)


def _with_config_dtype(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.json(CONFIG)
    sizes: Counter[DType] = Counter()
    for tensor in dict.fromkeys(_plain_floats(checkpoint).values()):
        if is_plain_float(tensor):  # no loader takes float8 as a model's dtype
            sizes[tensor.dtype] += tensor.nbytes
    if config is None or not sizes:
        return checkpoint
    if quantized_by(checkpoint):  # its few plain floats may be wider than the dtype that it computes in
        if all(tensor.verbatim for tensor in checkpoint.tensors.values()):
            return checkpoint
        if len(sizes) > 1:
            del sizes[dtypes.float32]
    _set_dtype(config, sizes.most_common(1)[0][0].name)
    return checkpoint.with_json(CONFIG, config)


def _names_a_float(value: object) -> bool:
    """A section may use the same key for something else, such as an int8 cache."""
    return isinstance(value, str) and _FLOAT_NAME.fullmatch(value) is not None


def _set_dtype(config: dict[str, Any], name: str) -> None:
    sections = [config]
    while sections:
        section = sections.pop()
        unset = name if section is config or "model_type" in section else None  # a model's null is filled in
        keys = [key for key in ("dtype", "torch_dtype") if key in section and _names_a_float(section[key] or unset)]
        section.update(dict.fromkeys(keys, name))
        sections += [item for key, item in section.items() if isinstance(item, dict) and "quantiz" not in key]
