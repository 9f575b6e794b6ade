"""The file's layout, from ggml's docs/gguf.md. The library's writer needs a local file, so the header is made here."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUF_MAGIC, GGUF_VERSION, GGMLQuantizationType, GGUFValueType

from ckptforge.errors import ConversionError
from ckptforge.recipe.output import Output
from ckptforge.storage.file_names import GGUF_FILE, single_file_of
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.streaming.files import OutputFile, Piece, Values
from ckptforge_workers.tensors import LazyTensor, Shape

Value = bool | int | float | str | list[str] | np.ndarray
Metadata = dict[str, Value]
HEADER = "header"  # the one side file of a translated checkpoint
_SCALARS = {bool: (GGUFValueType.BOOL, "?"), int: (GGUFValueType.UINT32, "I"), float: (GGUFValueType.FLOAT32, "f")}
_ELEMENTS = {"int32": GGUFValueType.INT32, "float32": GGUFValueType.FLOAT32}


class Entry(NamedTuple):
    shape: Shape
    kind: GGMLQuantizationType
    data: LazyTensor


def header(metadata: Metadata, entries: Mapping[str, Entry]) -> bytes:
    data = bytearray(struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(entries), len(metadata)))
    for key, value in metadata.items():
        try:
            data += _text(key) + _typed(value)
        except (struct.error, OverflowError, UnicodeError) as error:
            raise ConversionError("corrupt_checkpoint", f"GGUF cannot hold this model's {key}: {error}.") from error
    offset = 0
    for name, (shape, kind, tensor) in entries.items():
        data += _text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)
        offset += tensor.nbytes + len(_padding(tensor.nbytes))
    return bytes(data + _padding(len(data)))


def gguf_weights(checkpoint: Checkpoint, output: Output, _: str | None) -> list[OutputFile]:
    """Of a translated checkpoint."""
    pieces: list[Piece] = [checkpoint.read(HEADER)]
    for name, tensor in checkpoint.tensors.items():
        pieces += Values(name, tensor), _padding(tensor.nbytes)
    return [OutputFile(single_file_of(output.uri) or GGUF_FILE, pieces)]


def _padding(size: int) -> bytes:
    return bytes(-size % GGUF_DEFAULT_ALIGNMENT)


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _typed(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", GGUFValueType.STRING) + _text(value)
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", GGUFValueType.ARRAY, _ELEMENTS[value.dtype.name], len(value)) + value.tobytes()
    if isinstance(value, list):
        data = bytearray(struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, len(value)))
        for text in value:
            data += _text(text)
        return bytes(data)
    kind, code = _SCALARS[type(value)]
    return struct.pack(f"<I{code}", kind, value)
