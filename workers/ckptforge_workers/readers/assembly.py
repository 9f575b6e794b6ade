"""Whole tensors from the parts in ranks' files. Ranks x tensors of objects would fill memory, so parts are numbers."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.tensors import LazyTensor, Shape, Stored, zeros
from ckptforge_workers.tensors.checksums import Checksum, TransientChecksum
from ckptforge_workers.tensors.mosaic import Box, Mosaic, tiling_of
from ckptforge_workers.tensors.passes import same_values

_MOST_SAMPLED = 64  # copies whose values are compared, for want of equal checksums
_SAMPLE = slice(2**12)
_FIELDS = 5
_FILES_AT_ONCE = 16


class Part(NamedTuple):
    corner: Shape
    values: LazyTensor
    whole: Shape | None = None  # None where only the parts show it
    is_synchronized: bool = True  # ranks that hold the same part hold the same values, as they need not of a buffer


class _Rank(NamedTuple):
    file: File
    begun: dict[int, Checksum]


class _Parts:
    """Of one tensor."""

    def __init__(self, first: Part, ranks: list[_Rank]) -> None:
        self.dtype, self.whole, self._ranks = first.values.dtype, first.whole, ranks
        self.ndim = len(first.corner)
        self.numbers: dict[Box, int] = {}
        self._shapes: list[Shape] = []
        self.rows = array("q")  # for each: its rank and offset; the offset, size and CRC of the storage that it is in
        self.views: dict[int, LazyTensor] = {}  # those that are not stored in order

    def add(self, box: Box, values: LazyTensor) -> None:
        self.numbers[box] = number = len(self._shapes)
        self._shapes.append(box.shape)
        checksum = _checksum(values)
        storage = (*checksum.span, checksum.expected) if checksum else (0, 0, 0)
        self.rows.extend((len(self._ranks) - 1, values.offset if isinstance(values, Stored) else 0, *storage))
        if not isinstance(values, Stored):
            self.views[number] = values

    def part(self, number: int) -> LazyTensor:
        rank, offset, start, size, crc = self.rows[_FIELDS * number : _FIELDS * (number + 1)]
        file, begun = self._ranks[rank]
        checksum = TransientChecksum(begun, file, (start, size), crc) if crc else None
        return self.views.get(number) or Stored(file, offset, self._shapes[number], self.dtype, checksum)

    def file_and_crc(self, number: int) -> tuple[File, int]:
        return self._ranks[self.rows[_FIELDS * number]].file, self.rows[_FIELDS * number + 4]

    def fingerprint(self) -> tuple[object, ...] | None:
        """Equal for tensors with equal bytes; None where the files do not tell."""
        offsets, starts, crcs = self.rows[1::_FIELDS], self.rows[2::_FIELDS], self.rows[4::_FIELDS]
        return (self.dtype, self._shapes, crcs) if all(crcs) and offsets == starts else None


class Assembly:
    """Takes each rank's file in turn. Of a part that several hold, the first copy is read."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._ranks: list[_Rank] = []
        self._tensors: dict[str, _Parts] = {}
        self._boxes: dict[Box, Box] = {}
        self._count = self._sampled = 0
        self._difference: Finding | None = None

    def read(self, files: Sequence[File], parts_in: Callable[[File], list[tuple[str, Part]]]) -> None:
        """A few files at a time, side by side."""
        counted = files[0].storage.counted(parts_in, len(files))
        for first in range(0, len(files), _FILES_AT_ONCE):
            some = files[first : first + _FILES_AT_ONCE]
            for file, parts in zip(some, some[0].store.for_each(counted, some), strict=True):
                self.add(file, parts)

    def add(self, file: File, parts: Iterable[tuple[str, Part]]) -> None:
        self._ranks.append(_Rank(file, {}))
        for name, part in parts:
            values = part.values
            known = self._tensors.get(name) or self._tensors.setdefault(name, _Parts(part, self._ranks))
            if (values.dtype, part.whole) != (known.dtype, known.whole):
                raise self._unlike(name, file)
            if not values.numel:
                continue
            if not known.ndim == len(part.corner) == values.ndim:
                raise self._unlike(name, file)
            box = Box(part.corner, values.shape)
            if box not in known.numbers:
                self._count += 1
                known.add(self._boxes.setdefault(box, box), values)
            elif part.is_synchronized and not self._difference:
                self._compare(name, known, known.numbers[box], values)
        limits.require_within(self._count, limits.DCP_CHUNKS, f"The number of tensors' parts in {self._where}")

    def _unlike(self, name: str, file: File) -> ConversionError:
        message = f"{name} has another dtype or shape in {file.uri} than in the files before it."
        return ConversionError("corrupt_checkpoint", f"{message} They are not from one save.")

    def _compare(self, name: str, known: _Parts, number: int, copy: LazyTensor) -> None:
        first, crc = known.file_and_crc(number)
        checksum = _checksum(copy)
        if crc and checksum and checksum.expected == crc:
            return
        self._sampled += 1
        span = slice(None) if crc and checksum else _SAMPLE  # checksums may differ by padding alone
        if self._sampled <= _MOST_SAMPLED and not same_values(known.part(number), copy, span):
            files = f"{first.name} and {self._ranks[-1].file.name} in {self._where}"
            message = f"{files} should hold the same values of {name}, and do not. They are from different steps,"
            advice = "or the ranks drifted apart. Copy one save again; else the first copy of each tensor is taken."
            self._difference = doubt("ranks_differ", f"{message} {advice}", "corrupt_checkpoint")

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (self._difference,) if self._difference else ()

    def tensors(self) -> dict[str, LazyTensor]:
        """Names for the same stored bytes get one object, which is what a tie is."""
        made: dict[tuple[object, ...], LazyTensor] = {}
        tensors = {}
        for name, parts in self._tensors.items():
            whole = self._whole(name, parts)
            is_tieable = whole.numel and not parts.views
            identity = (whole.shape, whole.dtype, parts.rows.tobytes()) if is_tieable else (name,)
            tensors[name] = made.setdefault(identity, whole)
        return tensors

    def have_equal_checksums(self, one: str, other: str) -> bool:
        fingerprint = self._tensors[one].fingerprint()
        return fingerprint is not None and fingerprint == self._tensors[other].fingerprint()

    def _whole(self, name: str, parts: _Parts) -> LazyTensor:
        boxes, parts.numbers = tuple(parts.numbers), {}
        shape = parts.whole
        if shape is None:
            axes = range(parts.ndim)
            shape = tuple(max((box.corner[axis] + box.shape[axis] for box in boxes), default=0) for axis in axes)
            limits.require_within(math.prod(shape), limits.OUTPUT_BYTES, f"The size of {name}")
        if 0 in shape:
            return zeros(shape, parts.dtype)
        tiling = tiling_of(shape, boxes)
        if tiling is None:
            message = f"The parts of {name} in {self._where} leave gaps or overlap."
            raise ConversionError("incomplete_checkpoint", f"{message} Copy every node's files of one save there.")
        grain = max((view.grain for view in parts.views.values()), default=1)
        return Mosaic(tiling, parts.dtype, parts.part, part_grain=grain, verbatim=not parts.views)


def _checksum(values: LazyTensor) -> Checksum | None:
    return values.checksum if isinstance(values, Stored) and isinstance(values.checksum, Checksum) else None
