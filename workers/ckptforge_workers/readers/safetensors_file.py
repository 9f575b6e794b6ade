"""A safetensors file. The library maps whole files, so the header is read here, by byte range."""

import math
import sys
from typing import Any, NamedTuple

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.documents import parse_json_object
from ckptforge.storage import File
from ckptforge_workers.readers.torch_save.torch_pickle import as_shape, as_tensor_shape
from ckptforge_workers.tensors import LazyTensor, Shape, Stored, dtypes
from ckptforge_workers.tensors.dtypes import BY_SAFETENSORS_CODE


class _Entry(NamedTuple):
    code: str
    shape: tuple[Any, ...]
    start: Any
    stop: Any


def _compact(value: dict[str, Any]) -> _Entry | dict[str, Any]:
    """As it is parsed: the dicts and lists of a large header would be a job's peak of memory."""
    match value:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]}:
            return _Entry(sys.intern(code), tuple(shape), start, stop)
    return value


def read_safetensors(file: File) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """Its tensors and its metadata."""
    length = int.from_bytes(file.read(0, 8), "little")
    file.require_range(8, length)
    limits.require_within(length, limits.HEADER_BYTES, f"The size of the header in {file.uri}")
    header = parse_json_object(file.read(8, length), f"The header of {file.uri}", _compact)
    metadata = header.pop("__metadata__", None)
    limits.require_within(max(map(len, header), default=0), limits.NAME_LENGTH, f"The length of a name in {file.uri}")
    limits.require_within(len(header), limits.TENSORS, f"The number of tensors in {file.uri}")
    shapes: dict[Shape, Shape] = {}  # one object for equal ones
    tensors = {name: _tensor(file, 8 + length, name, header.pop(name), shapes) for name in list(header)}
    position = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        position = position + tensor.nbytes if tensor.offset == position else -1
    if position != file.size:
        message = f"{file.uri} is damaged: its tensors overlap or leave gaps. Copy it again."
        raise ConversionError("corrupt_checkpoint", message)
    return dict(tensors), metadata if isinstance(metadata, dict) else {}


def _tensor(file: File, data_offset: int, name: str, description: Any, shapes: dict[Shape, Shape]) -> Stored:
    try:
        if not isinstance(description, _Entry):
            raise TypeError
        code, shape = description.code, as_tensor_shape(description.shape)
        start, stop = as_shape((description.start, description.stop))
        if code not in BY_SAFETENSORS_CODE:
            message = f"{name} in {file.uri} has a dtype that torch lacks: {code[:40]}."
            raise ConversionError("unsupported_feature", message)
        dtype = BY_SAFETENSORS_CODE[code]
        if dtype is dtypes.float4_pairs:
            shape = (*shape[:-1], shape[-1] // 2)
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise ValueError
    except (TypeError, ValueError, IndexError) as error:
        message = f"{file.uri} is damaged: the header's entry for {name} is not valid. Copy it again."
        raise ConversionError("corrupt_checkpoint", message) from error
    return Stored(file, data_offset + start, shapes.setdefault(shape, shape), dtype)
