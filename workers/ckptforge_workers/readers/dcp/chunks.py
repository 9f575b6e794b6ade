"""Chunks as lazy tensors, and whole tensors from chunks."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.dcp.metadata import Chunk
from ckptforge_workers.readers.torch_save.torch_file import ZipArchive, storage_offset, view_at
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef
from ckptforge_workers.tensors import LazyTensor, Range, Shape, Stored, concat
from ckptforge_workers.tensors.checksums import Checksum

_MOST_HEAD_BYTES = 2**16
_DESCRIPTOR = struct.Struct("<4sI")  # follows a zip entry's data, and starts with its CRC


@dataclass(frozen=True)
class Layout:
    """How a chunk lies in its range: `head` is every byte before its values, the pickle among them."""

    head: bytes
    ref: TensorRef
    grain: int


def read_layout(file: File, chunk: Chunk, dtype: torch.dtype) -> Layout:
    archive = ZipArchive(file, chunk.offset, chunk.length)
    ref = archive.root
    if isinstance(ref, TensorRef) and (ref.shape, ref.dtype) == (chunk.shape, dtype):
        offset = storage_offset(file, archive, ref)
        if archive.pickle_offset < offset < chunk.offset + _MOST_HEAD_BYTES:
            return Layout(file.read(chunk.offset, offset - chunk.offset), ref, view_at(file, offset, ref).grain)
    message = f"{file.uri} does not hold at byte {chunk.offset:,} what .metadata says. They are not from one save."
    raise ConversionError("corrupt_checkpoint", message)


class ChunkTensor(LazyTensor):
    """Opening every chunk would take requests for each rank of each tensor.

    So chunks of one shape, dtype and length share the layout of one of them, and each read checks that guess
    against the chunk's own head, which lies next to its values.
    """

    copies = 0

    def __init__(self, file: File, chunk: Chunk, layout: Layout) -> None:
        super().__init__(chunk.shape, layout.ref.dtype, grain=layout.grain)
        file.require_range(chunk.offset, chunk.length)
        self._file, self._chunk, self._layout = file, chunk, layout
        self._offset = chunk.offset + len(layout.head)
        self._checksum = None
        if layout.ref.storage.nbytes == self.nbytes and isinstance(self._values(layout), Stored):
            self._checksum = Checksum(file, self._offset, self.nbytes, 0, "one of its chunks")

    def inputs(self, start: int, stop: int) -> list[Range]:
        head = Stored(self._file, self._chunk.offset, (len(self._layout.head),), torch.uint8)
        ranges = [Range(head, 0, head.numel), Range(self._values(self._layout), start, stop)]
        if self._checksum and stop == self.numel:
            descriptor = Stored(self._file, self._offset + self.nbytes, (_DESCRIPTOR.size,), torch.uint8)
            ranges.append(Range(descriptor, 0, descriptor.numel))
        return ranges

    def combine(self, start: int, stop: int, values: list[torch.Tensor], device: torch.device) -> torch.Tensor:
        if values[0].numpy().tobytes() == self._layout.head:
            if self._checksum:
                self._check(self._checksum, start, *values[1:])
            return values[1]
        return self._values(read_layout(self._file, self._chunk, self.dtype)).read(start, stop)

    def _check(self, checksum: Checksum, start: int, values: torch.Tensor, after: torch.Tensor | None = None) -> None:
        if after is not None:
            signature, crc = _DESCRIPTOR.unpack(after.numpy().data)
            checksum.expected = crc if signature == b"PK\x07\x08" else 0
        checksum.add(self._offset + start * self.dtype.itemsize, [values.view(torch.uint8).numpy().data])

    def _values(self, layout: Layout) -> LazyTensor:
        return view_at(self._file, self._chunk.offset + len(layout.head), layout.ref)


Placed = tuple[Shape, LazyTensor]  # a part, and where its first element goes


def assemble(parts: Sequence[Placed], corner: Shape, shape: Shape, depth: int = 0) -> LazyTensor | None:
    """The box at `corner`, from the parts inside it. None unless they fill it exactly."""
    if len(parts) == 1:
        return parts[0][1] if (parts[0][0], parts[0][1].shape) == (corner, shape) else None
    for axis in range(len(shape) if depth < limits.NESTING else 0):
        slabs = _slabs(parts, axis)
        if len(slabs) < 2:
            continue
        edges = [corner[axis], *(slab[0][0][axis] for slab in slabs[1:]), corner[axis] + shape[axis]]
        joined = []
        for slab, first, end in zip(slabs, edges, edges[1:], strict=False):
            whole = assemble(slab, _with(corner, axis, first), _with(shape, axis, end - first), depth + 1)
            if whole is None:
                return None
            joined.append(whole)
        return concat(joined, axis)
    return None


def _slabs(parts: Sequence[Placed], axis: int) -> list[list[Placed]]:
    """The parts in groups, cut wherever a plane across `axis` meets none of them."""
    slabs: list[list[Placed]] = []
    reach = 0
    for corner, part in sorted(parts, key=lambda placed: placed[0][axis]):
        if corner[axis] >= reach:
            slabs.append([])
        slabs[-1].append((corner, part))
        reach = max(reach, corner[axis] + part.shape[axis])
    return slabs


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
