"""Lays tensors out as safetensors files. The library needs every tensor in memory, so the header is made here."""

import json
from collections.abc import Mapping
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge.storage.file_names import weights_stem
from ckptforge_workers.checkpoint import Checkpoint, dump_json
from ckptforge_workers.quantization.detection import kept_together
from ckptforge_workers.quantization.encoding import Scales
from ckptforge_workers.streaming.files import Deferred, OutputFile, Piece, Values, storage_order
from ckptforge_workers.tensors import LazyTensor, dtypes

_METADATA = "__metadata__"
_LIBRARY_HEADER_LIMIT = 100_000_000
_as_json = json.JSONEncoder(separators=(",", ":")).encode


def safetensors_file(name: str, tensors: Mapping[str, LazyTensor]) -> OutputFile:
    followers = _scales_after_codes(tensors)

    def place(tensor: LazyTensor) -> tuple[int, tuple[str, int]]:
        """Widest first keeps every tensor aligned, as the format allows no padding between them."""
        return -(followers[tensor][1] if tensor in followers else tensor).dtype.itemsize, storage_order(tensor)

    following = {scales_name for scales_name, _ in followers.values()}
    ordered: list[tuple[str, LazyTensor]] = []
    pieces: list[Piece] = []
    for leader in sorted((key for key in tensors if key not in following), key=lambda key: place(tensors[key])):
        ordered.append((leader, tensors[leader]))
        pieces.append(Values(leader, tensors[leader]))
        if follower := followers.get(tensors[leader]):
            ordered.append(follower)
            pieces.append(Deferred(follower[1].nbytes, follower[1].after_codes()))
    # Entry by entry: as one document, the header of many small tensors would be a job's peak of memory.
    text, offset = bytearray(_as_json({_METADATA: {"format": "pt"}})[:-1].encode()), 0
    for tensor_name, tensor in ordered:
        entry = {**_describe(tensor_name, tensor), "data_offsets": [offset, offset + tensor.nbytes]}
        text += f",{_as_json(tensor_name)}:{_as_json(entry)}".encode()
        offset += tensor.nbytes
    text += b"}"
    text += b" " * (-len(text) % 8)
    limits.require_within(len(text), _LIBRARY_HEADER_LIMIT, f"The size of the header of {name}")
    return OutputFile(name, [len(text).to_bytes(8, "little") + text, *pieces])


def _scales_after_codes(tensors: Mapping[str, LazyTensor]) -> dict[LazyTensor, tuple[str, Scales]]:
    """The scales that this job computes with each weight's codes, where they can follow those and stay aligned."""
    present = set(tensors.values())
    return {
        scales.codes: (name, scales)
        for name, scales in tensors.items()
        if isinstance(scales, Scales) and scales.codes in present and scales.codes.nbytes % scales.dtype.itemsize == 0
    }


def _describe(name: str, tensor: LazyTensor) -> dict[str, Any]:
    if name == _METADATA:
        raise ConversionError("invalid_recipe", f"safetensors keeps the name {name} for itself. Rename that tensor.")
    if not tensor.dtype.code or (tensor.dtype is dtypes.float4_pairs and not tensor.shape):
        message = f"{name} is {tensor.dtype.name}, which safetensors cannot hold. Use `format: torch`."
        raise ConversionError("unsupported_feature", message)
    shape = (*tensor.shape[:-1], tensor.shape[-1] * 2) if tensor.dtype is dtypes.float4_pairs else tensor.shape
    return {"dtype": tensor.dtype.code, "shape": shape}


def safetensors_weights(checkpoint: Checkpoint, output: Output, tag: str | None) -> list[OutputFile]:
    """One file, or shards and their index. Under any stem, model.safetensors or its index leads to the weights."""
    tensors, max_shard_size, stem = checkpoint.tensors, output.max_shard_size, weights_stem(checkpoint.config, "model")
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for names in kept_together(checkpoint):
        size = sum(tensors[name].nbytes for name in names)
        if max_shard_size and filled and size and filled + size > max_shard_size:
            shards.append({})
            filled = 0
        shards[-1] |= {name: tensors[name] for name in names}
        filled += size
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
