"""The chunks of one tensor, each of which is a small torch.save file."""

import math
import struct
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.dcp.metadata import Place
from ckptforge_workers.readers.torch_save.torch_file import ZipArchive, storage_offset, view_at
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef
from ckptforge_workers.tensors import LazyTensor, Range, Shape, Stored
from ckptforge_workers.tensors.bits import Bits
from ckptforge_workers.tensors.checksums import Checksum
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.mosaic import Tiling

_MOST_HEAD_BYTES = 2**16
_DESCRIPTOR = struct.Struct("<4sI")  # follows a zip entry's data, and starts with its CRC
Kind = tuple[DType, Shape, int]  # with its length in the file


@dataclass(frozen=True)
class Layout:
    """How a chunk lies in its range: `head` is every byte before its values, the pickle among them."""

    head: bytes
    ref: TensorRef
    grain: int
    is_plain: bool  # its storage holds its values in order, and nothing else


def read_layout(file: File, offset: int, kind: Kind) -> Layout:
    dtype, shape, length = kind
    if length == math.prod(shape) * dtype.itemsize:
        message = f"{file.uri} was saved with SerializationFormat.SAFETENSORS. Save it in the default format."
        raise ConversionError("unsupported_feature", message)
    archive = ZipArchive(file, offset, length)
    ref = archive.root
    if isinstance(ref, TensorRef) and (ref.shape, ref.dtype) == (shape, dtype):
        start = storage_offset(file, archive, ref)
        if archive.pickle_offset < start < offset + _MOST_HEAD_BYTES:
            view = view_at(file, start, ref)
            is_aligned = (start - offset) % dtype.itemsize == 0
            is_plain = isinstance(view, Stored) and view.nbytes == ref.storage.nbytes and is_aligned
            return Layout(file.read(offset, start - offset), ref, view.grain, is_plain)
    message = f"{file.uri} does not hold at byte {offset:,} what .metadata says. They are not from one save."
    raise ConversionError("corrupt_checkpoint", message)


class Chunks:
    """Opening every chunk would take requests for each rank of each tensor.

    So chunks of one kind share the layout of one of them. That guess is checked against each chunk's own head, which
    lies next to its first values, before any of its values is used.
    """

    def __init__(
        self,
        tiling: Tiling,
        dtype: DType,
        places: Iterator[Place],
        files: Mapping[int, Stored],  # each as one run of bytes
        layouts: Mapping[Kind, Layout],
    ) -> None:
        self.tiling, self.dtype, self._files, self._layouts = tiling, dtype, files, layouts
        self._places = array("q", chain.from_iterable(places))
        self.confirmed = bytearray(len(tiling.boxes))  # those whose head is the guessed one
        self.exceptions: dict[int, Layout] = {}
        self.checksums: dict[int, Checksum] = {}  # of those that are being read

    def part(self, number: int) -> LazyTensor:
        file, offset, length = self._places[3 * number : 3 * number + 3]
        kind = self.dtype, self.tiling.boxes[number].shape, length
        return _Chunk(self, number, self._files[file], offset, kind, self._layouts[kind])


class _Chunk(LazyTensor):
    copies = 0

    def __init__(self, among: Chunks, number: int, data: Stored, offset: int, kind: Kind, guess: Layout) -> None:
        super().__init__(guess.ref.shape, guess.ref.dtype, grain=guess.grain, stored_as=guess.ref.dtype)
        self._among, self._number, self._kind, self._guess = among, number, kind, guess
        self._data, self._file = data, data.file
        self._offset, self._values_offset = offset, offset + len(guess.head)

    def inputs(self, start: int, stop: int) -> list[Range]:
        """Its first values come with the head before them, and its last with the descriptor after them."""
        first = self._values_offset + start * self.dtype.itemsize if start else self._offset
        if not self._guess.is_plain:
            head = Range(self._data, self._offset, self._offset if start else self._values_offset)
            return [head, Range(self._values(self._guess), start, stop)]
        end = self._values_offset + stop * self.dtype.itemsize + (_DESCRIPTOR.size if stop == self.numel else 0)
        return [Range(self._data, first, end)]

    def rearrange(self, start: int, stop: int, values: list[Bits]) -> Bits:
        data = values[0].data
        first = 0 if start else len(self._guess.head)
        if own := self._own_layout(data[:first]):
            return self._values(own).fetched(start, stop).bits()
        if not self._guess.is_plain:
            return values[1]
        end = first + (stop - start) * self.dtype.itemsize
        self._check(start, data[first:end], data[end:])
        return values[0][first:end].view(self.dtype.bits)

    def _own_layout(self, head: memoryview) -> Layout | None:
        """None where the guess is right."""
        among, number, guessed = self._among, self._number, self._guess.head
        if not among.confirmed[number] and number not in among.exceptions:
            if guessed == (bytes(head) or self._file.read(self._offset, len(guessed))):
                among.confirmed[number] = True
            else:
                among.exceptions[number] = read_layout(self._file, self._offset, self._kind)
        return among.exceptions.get(number)

    def _check(self, start: int, values: memoryview, descriptor: memoryview) -> None:
        fresh = Checksum(self._file, self._values_offset, self.nbytes, 0, "one of its chunks")
        checksum = self._among.checksums.setdefault(self._number, fresh)
        if descriptor:
            signature, crc = _DESCRIPTOR.unpack(descriptor)
            checksum.expected = crc if signature == b"PK\x07\x08" else 0
        checksum.add(self._values_offset + start * self.dtype.itemsize, [values])
        if checksum.is_done and (checksum.expected or descriptor):
            self._among.checksums.pop(self._number, None)

    def _values(self, layout: Layout) -> LazyTensor:
        return view_at(self._file, self._offset + len(layout.head), layout.ref)
