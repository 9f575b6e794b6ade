"""Cuts a file into blocks: runs of bytes whose making fits in a given amount of memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptforge import limits
from ckptforge_workers.streaming.files import Deferred, OutputFile, Values
from ckptforge_workers.tensors.arithmetic import TILE_ELEMENTS
from ckptforge_workers.tensors.lazy import Reading

_MOST_COMPUTED = 128  # in a block. More tiny tensors than this are made no sooner, and only take room


@dataclass(frozen=True, slots=True)
class Segment:
    """Part of one piece. Only values have a reading."""

    piece: memoryview | Values | Deferred
    size: int
    memory: int
    reading: Reading | None = None
    passing: int = 0


@dataclass(slots=True)
class Block:
    offset: int
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    memory: int = 0
    passing: int = 0
    computed: int = 0

    def memory_with(self, segment: Segment) -> int:
        """Segments are computed in turn, so of what each needs only meanwhile, the largest counts."""
        return self.memory + segment.memory - min(self.passing, segment.passing)

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.size += segment.size
        self.memory, self.passing = self.memory_with(segment), max(self.passing, segment.passing)
        self.computed += isinstance(segment.piece, Values) and not segment.piece.tensor.stored_as

    def places(self) -> Iterator[tuple[Segment, slice]]:
        offset = 0
        for segment in self.segments:
            yield segment, slice(offset, offset + segment.size)
            offset += segment.size


def cut(file: OutputFile, most_memory: int) -> Iterator[Block]:
    """A block is larger than `most_memory` only when it is one grain of a tensor, which cannot be cut."""
    block = Block(0)
    for piece in file.pieces:
        for segment in _segments(piece, most_memory):
            if block.segments and (block.memory_with(segment) > most_memory or block.computed == _MOST_COMPUTED):
                yield block
                block = Block(block.offset + block.size)
            block.add(segment)
    if block.segments:
        yield block


def _segments(piece: bytes | Values | Deferred, most_memory: int) -> Iterator[Segment]:
    if isinstance(piece, Deferred):
        yield Segment(piece, piece.size, piece.size)
    elif isinstance(piece, bytes):
        for start in range(0, len(piece), most_memory):
            part = memoryview(piece)[start : start + most_memory]
            yield Segment(part, len(part), len(part))
    else:
        yield from _value_segments(piece, most_memory)


def _value_segments(piece: Values, most_memory: int) -> Iterator[Segment]:
    tensor, start = piece.tensor, 0
    count = most_memory // tensor.dtype.itemsize
    while start < tensor.numel:
        if not tensor.stored_as:
            count = min(count, TILE_ELEMENTS)  # so that it is still in the core's cache when it is rounded and checked
        count = min(max(1, count // tensor.grain) * tensor.grain, tensor.numel - start)
        segment = _segment(piece, start, start + count)
        fits = segment.memory <= most_memory or count <= tensor.grain
        if fits:
            yield segment
            start += count
        # What this range cost is the guess for the next, a little short so that it seldom has to be cut again.
        count = min(int(count * 0.98 * most_memory / segment.memory), tensor.numel if fits else count - 1)


def _segment(piece: Values, start: int, stop: int) -> Segment:
    reading = Reading(piece.tensor, start, stop)
    size = (stop - start) * piece.tensor.dtype.itemsize
    return Segment(piece, size, reading.memory + (0 if piece.tensor.verbatim else size), reading, reading.passing)


def largest_grain(file: OutputFile) -> int:
    """The memory of the largest piece that cannot be cut. One past the limit is refused here, before any write."""
    largest = 0
    for piece in file.pieces:
        if isinstance(piece, Values) and piece.tensor.grain > 1:
            memory = _segment(piece, 0, min(piece.tensor.grain, piece.tensor.numel)).memory
            limits.require_within(memory, limits.WHOLE_TENSOR_BYTES, f"The memory needed to compute {piece.name}")
            largest = max(largest, memory)
    return largest
