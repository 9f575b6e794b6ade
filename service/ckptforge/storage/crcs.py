"""The CRCs of runs of a file's bytes. Those of neighbours give that of both, so no byte is read again for it."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

_JOINED_BYTES = 2**20
_CHUNK_BYTES = 4 * 2**20
_SPARE_NUMBERS = 3 * 64


class Run(NamedTuple):
    start: int
    stop: int
    crc: int


def joined(left: Run, right: Run) -> Run:
    return Run(left.start, right.stop, crc32_combine(left.crc, right.crc, right.stop - right.start))


class Runs:
    """Added in any order, they take room only for each gap between them. Those that overlap all count."""

    __slots__ = ("_most_numbers", "_numbers")

    def __init__(self) -> None:
        self._numbers = array("q")  # three for each: there can be a gap for every tensor of every rank
        self._most_numbers = _SPARE_NUMBERS

    def add(self, start: int, stop: int, crc: int) -> None:
        self._numbers.fromlist([start, stop, crc])
        if len(self._numbers) > self._most_numbers:
            self._join()

    def __iter__(self) -> Iterator[Run]:
        self._join()
        return map(Run._make, self._triples())

    def _triples(self) -> Iterator[tuple[int, int, int]]:
        numbers = iter(self._numbers)
        return zip(numbers, numbers, numbers, strict=True)

    def _join(self) -> None:
        ending_at: dict[int, list[tuple[int, int, int]]] = {}
        for start, stop, crc in sorted(self._triples()):
            if before := ending_at.get(start):
                first, _, head = before.pop()
                run = first, stop, crc32_combine(head, crc, stop - start)
            else:
                run = start, stop, crc
            ending_at.setdefault(stop, []).append(run)
        self._numbers = array("q", [number for runs in ending_at.values() for run in set(runs) for number in run])
        self._most_numbers = 2 * len(self._numbers) + _SPARE_NUMBERS


def crc_of(buffers: Sequence[memoryview]) -> int:
    if len(buffers) > 1 and sum(map(len, buffers)) <= _JOINED_BYTES:
        return crc32(b"".join(buffers))  # each call hands over the GIL, which costs more than this copy
    crc = 0
    for buffer in buffers:
        crc = crc32(buffer, crc)
    return crc


def read_crc(read_into: Callable[[int, Sequence[memoryview]], object], start: int, stop: int) -> int:
    buffer, crc = memoryview(bytearray(max(0, min(_CHUNK_BYTES, stop - start)))), 0
    for offset in range(start, stop, _CHUNK_BYTES):
        chunk = buffer[: stop - offset]
        read_into(offset, [chunk])
        crc = crc32(chunk, crc)
    return crc
