"""An output file as a list of pieces. Every size, and so every offset, is known before a value is read."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckptforge.storage import File
from ckptforge_workers.checkpoint import SideFile
from ckptforge_workers.tensors import LazyTensor, Stored, dtypes


@dataclass
class Crc32:
    value: int = 0

    def update(self, data: memoryview) -> None:
        self.value = zlib.crc32(data, self.value)


@dataclass(frozen=True, slots=True)
class Values:
    """A tensor's values. Its offset in the file must be a multiple of its item size."""

    name: str
    tensor: LazyTensor
    crc: Crc32 | None = None

    def __len__(self) -> int:
        return self.tensor.nbytes


@dataclass(frozen=True)
class Deferred:
    """Bytes that depend on earlier pieces: their checksums, or the scales that were found for them."""

    size: int
    render: Callable[[], bytes]

    def __len__(self) -> int:
        return self.size


Piece = bytes | Values | Deferred


@dataclass(frozen=True)
class OutputFile:
    name: str
    pieces: Sequence[Piece]

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.pieces))


def copy_of(name: str, content: SideFile) -> OutputFile:
    if isinstance(content, File):
        return OutputFile(name, [Values(name, Stored(content, 0, (content.size,), dtypes.uint8))])
    return OutputFile(name, [content])


def storage_order(tensor: LazyTensor) -> tuple[str, int]:
    """A sort key that puts neighbours in the source side by side, so that their reads can be joined."""
    start, stop = 0, min(1, tensor.numel)
    while start < stop and not isinstance(tensor, Stored):
        inputs = [piece for piece in tensor.inputs(start, stop) if piece.start < piece.stop]
        if not inputs:
            return "", 0
        tensor, start, stop = inputs[0].tensor, inputs[0].start, inputs[0].start + 1
    return (tensor.file.uri, tensor.offset + start * tensor.dtype.itemsize) if isinstance(tensor, Stored) else ("", 0)
