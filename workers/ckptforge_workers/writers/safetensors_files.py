"""Lays tensors out as safetensors files. The library needs every tensor in memory, so the header is made here."""

import json
from collections.abc import Mapping
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge.storage.file_names import weights_stem
from ckptforge_workers.checkpoint import Checkpoint, dump_json
from ckptforge_workers.streaming.files import OutputFile, Values, storage_order
from ckptforge_workers.tensors import LazyTensor, dtype_name
from ckptforge_workers.tensors.dtypes import SAFETENSORS_CODE, is_packed

_METADATA = "__metadata__"
_LIBRARY_HEADER_LIMIT = 100_000_000


def safetensors_file(name: str, tensors: Mapping[str, LazyTensor]) -> OutputFile:
    # Widest first keeps every tensor aligned, as the format allows no padding between them.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].dtype.itemsize, storage_order(item[1])))
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    offset = 0
    for tensor_name, tensor in ordered:
        header[tensor_name] = {**_describe(tensor_name, tensor), "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    limits.require_within(len(text), _LIBRARY_HEADER_LIMIT, f"The size of the header of {name}")
    return OutputFile(name, [len(text).to_bytes(8, "little") + text, *(Values(*item) for item in ordered)])


def _describe(name: str, tensor: LazyTensor) -> dict[str, Any]:
    if name == _METADATA:
        raise ConversionError("invalid_recipe", f"safetensors keeps the name {name} for itself. Rename that tensor.")
    if tensor.dtype not in SAFETENSORS_CODE or (is_packed(tensor.dtype) and not tensor.shape):
        message = f"{name} is {dtype_name(tensor.dtype)}, which safetensors cannot hold. Use `format: torch`."
        raise ConversionError("unsupported_feature", message)
    shape = (*tensor.shape[:-1], tensor.shape[-1] * 2) if is_packed(tensor.dtype) else tensor.shape
    return {"dtype": SAFETENSORS_CODE[tensor.dtype], "shape": shape}


def safetensors_weights(checkpoint: Checkpoint, output: Output, tag: str | None) -> list[OutputFile]:
    """One file, or shards and their index. Under any stem, model.safetensors or its index leads to the weights."""
    tensors, max_shard_size, stem = checkpoint.tensors, output.max_shard_size, weights_stem(checkpoint.config, "model")
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if max_shard_size and filled and tensor.nbytes and filled + tensor.nbytes > max_shard_size:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    limits.require_within(len(shards), limits.OUTPUT_FILES, "The number of shards that this max_shard_size gives")
    tagged = f"{stem}-{tag}" if tag else stem
    named = {f"{tagged}-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
    indexed = {stem, "model"}
    if len(shards) == 1:
        named, indexed = {f"{stem}.safetensors": shards[0]}, indexed - {stem}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = [safetensors_file(file, shard) for file, shard in named.items()]
    return [*files, *(OutputFile(f"{name}.safetensors.index.json", [dump_json(index)]) for name in sorted(indexed))]
