"""Checks a stored CRC from the ranges that a job reads anyway, in any order and on any thread."""

import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, Protocol
from weakref import WeakSet

from zlib_ng.zlib_ng import crc32_combine

from ckptforge.errors import ConversionError
from ckptforge.storage import File, Storage
from ckptforge.storage.crcs import Run, crc_of, joined, read_crc

# Padding keeps a job from reading quite all of a ZeRO partition. This little is fetched to make the check possible.
_MOST_UNWANTED_BYTES = 64 * 2**10
_MOST_UNWANTED_SHARE = 64
_STOP = attrgetter("stop")
_lock = threading.Lock()  # one for all: it is held only briefly, and a checkpoint can have a million checksums
_begun: WeakSet["Checksum"] = WeakSet()


class Check(Protocol):
    """What a stored tensor hands its bytes to as they are read."""

    @property
    def span(self) -> tuple[int, int]:
        """The offset and size of the bytes that it covers."""

    def add(self, offset: int, buffers: Sequence[memoryview], crc: int | None = None) -> None: ...


class PartlyRead(NamedTuple):
    """What one process has counted toward a checksum that takes the reads of others as well."""

    uri: str
    start: int
    size: int
    expected: int
    name: str
    runs: list[Run]


class Checksum:
    """Of `size` bytes from `offset`. Offsets are the file's. While `expected` is 0, nothing is known of them."""

    __slots__ = (
        "__weakref__",
        "_file",
        "_has_fetched_rest",
        "_missing",
        "_name",
        "_runs",
        "_start",
        "_stop",
        "expected",
    )

    def __init__(self, file: File, offset: int, size: int, expected: int, name: str) -> None:
        self._file, self._name = file, name
        self.expected = expected
        self._start, self._stop = offset, offset + size
        self._runs: list[Run] = []  # in order, and neighbours joined
        self._missing = size
        self._has_fetched_rest = False

    @property
    def span(self) -> tuple[int, int]:
        return self._start, self._stop - self._start

    @property
    def is_done(self) -> bool:
        return not self._missing

    def add(self, offset: int, buffers: Sequence[memoryview], crc: int | None = None) -> None:
        """Count bytes, with their CRC if it is known. Raises once all have been, if they are not as saved."""
        stop = offset + sum(map(len, buffers))
        if stop == offset:
            return
        is_counted = crc is not None and self._count(offset, stop, crc)
        while not is_counted:  # bytes that are read twice count once
            with _lock:
                gaps = self._gaps(offset, stop)
            is_counted = all(
                self._count(start, end, crc_of(_cut(buffers, start - offset, end - offset))) for start, end in gaps
            )
        self._judge()

    def add_counted(self, runs: Iterable[Run]) -> None:
        """Instead of `add`: what other checksums of the same bytes have counted. Only overlaps are read again."""
        reached = self._start
        for start, stop, crc in sorted(runs, key=lambda run: (run.start, -run.stop)):
            if stop > reached:
                overlap = read_crc(self._file.read_into, start, reached)
                self._count(max(start, reached), stop, crc ^ crc32_combine(overlap, 0, stop - reached))
                reached = stop
        self._judge()

    def so_far(self, storage: Storage) -> PartlyRead | None:
        if self._file.storage is not storage or self.is_done:
            return None
        return PartlyRead(self._file.uri, *self.span, self.expected, self._name, list(self._runs))

    def _judge(self) -> None:
        if self._missing:
            self._fetch_small_rest()
        elif self.expected and self._runs[0].crc != self.expected:
            message = f"{self._file.uri} is damaged: {self._name} fails its checksum. Copy it again."
            raise ConversionError("corrupt_checkpoint", message)

    def _gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        gaps = []
        for index in range(bisect_right(self._runs, start, key=_STOP), len(self._runs)):
            run = self._runs[index]
            if run.start >= stop:
                break
            if run.start > start:
                gaps.append((start, run.start))
            start = run.stop
        return [*gaps, (start, stop)] if start < stop else gaps

    def _count(self, start: int, stop: int, crc: int) -> bool:
        """False if another thread has counted some of these bytes in the meantime."""
        with _lock:
            runs, run = self._runs, Run(start, stop, crc)
            first = end = bisect_right(runs, start, key=_STOP)
            if end < len(runs) and runs[end].start < stop:
                return False
            if first and runs[first - 1].stop == start:
                first -= 1
                run = joined(runs[first], run)
            if end < len(runs) and runs[end].start == stop:
                run = joined(run, runs[end])
                end += 1
            self._missing -= stop - start
            if self._missing and not runs:
                _begun.add(self)
            runs[first:end] = [run]
            return True

    def _fetch_small_rest(self) -> None:
        if self._missing > min(_MOST_UNWANTED_BYTES, (self._stop - self._start) // _MOST_UNWANTED_SHARE):
            return
        with _lock:
            if self._has_fetched_rest:
                return
            self._has_fetched_rest = True
            gaps = self._gaps(self._start, self._stop)
        for start, stop in gaps:
            self.add(start, [memoryview(self._file.read(start, stop - start))])


class TransientChecksum(NamedTuple):
    """For ranks x tensors of small entries: a `Checksum` is kept in `begun` only while its bytes are being read."""

    begun: dict[int, Checksum]  # of one file, by offset
    file: File
    span: tuple[int, int]
    expected: int

    def add(self, offset: int, buffers: Sequence[memoryview], crc: int | None = None) -> None:
        start, size = self.span
        checksum = self.begun.setdefault(start, Checksum(self.file, start, size, self.expected, "one of its tensors"))
        checksum.add(offset, buffers, crc)
        if checksum.is_done:
            self.begun.pop(start, None)


def partly_read(storage: Storage) -> list[PartlyRead]:
    with _lock:
        return [part for checksum in _begun if (part := checksum.so_far(storage))]


def check_together(parts: Iterable[PartlyRead], storage: Storage) -> None:
    """Raises for bytes that the processes have read between them, and that are not as saved."""
    counted: dict[tuple[str, int, int], array[int]] = {}  # three numbers for each run, of which every shard has some
    known: dict[tuple[str, int, int], PartlyRead] = {}
    for part in parts:
        span = part.uri, part.start, part.size
        counted.setdefault(span, array("q")).extend(chain.from_iterable(part.runs))
        if part.expected or span not in known:
            known[span] = part
    for (uri, start, size), part in known.items():
        numbers = iter(counted[uri, start, size])
        checksum = Checksum(storage.open(storage.opened[uri]), start, size, part.expected, part.name)
        checksum.add_counted(map(Run, numbers, numbers, numbers))


def _cut(buffers: Sequence[memoryview], start: int, stop: int) -> Sequence[memoryview]:
    if start == 0 and stop == sum(map(len, buffers)):
        return buffers
    pieces = []
    for buffer in buffers:
        pieces.append(buffer[max(0, start) : max(0, stop)])
        start, stop = start - len(buffer), stop - len(buffer)
    return pieces
