"""Many small byte ranges, fetched with few requests. Only the smallest are copied."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, wait
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np

from ckptforge.storage import File
from ckptforge_workers.tensors.checksums import Check

# Bytes between two ranges are read as well when that is cheaper than another request.
_LOCAL_GAP = 256
_REMOTE_GAP = 64 * 2**10
_MOST_KEPT_GAP = _LOCAL_GAP  # padding. A checksum or a watch needs the real bytes, and threads share `_DISCARD`
_DISCARD = memoryview(bytearray(_REMOTE_GAP))


class Extent(NamedTuple):
    file: File
    offset: int
    length: int
    checksum: Check | None = None  # of a run of bytes that this is part of


class Part(Protocol):
    def extent(self, start: int, stop: int) -> Extent: ...


class Stripe(NamedTuple):
    """Bytes that lie in small equal shares, one at `offset` in each part. Past `length` they are padding."""

    parts: Sequence[Part]
    offset: int
    share: int
    length: int

    @property
    def shares(self) -> int:
        return -(-self.length // self.share)


Wanted = tuple[Extent | Stripe, memoryview]


class _Table:
    """Neighbouring stripes, fetched as one row from each part. A buffer for each share would cost ranks x tensors."""

    def __init__(self, stripes: list[tuple[Stripe, memoryview]]) -> None:
        self._stripes = stripes
        first, last = stripes[0][0], stripes[-1][0]
        self._parts, self._start, self._stop = first.parts, first.offset, last.offset + last.share
        self._rows = np.empty((max(stripe.shares for stripe, _ in stripes), self._stop - self._start), np.uint8)

    def wanted(self) -> list[tuple[Extent, memoryview]]:
        return [(self._parts[at].extent(self._start, self._stop), row.data) for at, row in enumerate(self._rows)]

    def hand_out(self) -> None:
        for stripe, buffer in self._stripes:
            column = stripe.offset - self._start
            buffer[:] = self._rows[:, column : column + stripe.share].ravel()[: stripe.length].data


def _tables(wanted: Iterable[Wanted]) -> list[_Table]:
    stripes = [(piece, buffer) for piece, buffer in wanted if isinstance(piece, Stripe)]
    runs: list[list[tuple[Stripe, memoryview]]] = []
    for stripe, buffer in sorted(stripes, key=lambda item: (id(item[0].parts), item[0].offset)):
        last = runs[-1][-1][0] if runs else None
        if not (last and last.parts is stripe.parts and last.offset + last.share == stripe.offset):
            runs.append([])
        runs[-1].append((stripe, buffer))
    return list(map(_Table, runs))


@dataclass(slots=True)
class _Request:
    file: File
    offset: int
    stop: int
    buffers: list[memoryview] = field(default_factory=list)
    checked: list[tuple[Check, int, list[memoryview]]] = field(default_factory=list)
    last_checksum: Check | None = None

    def extend(self, extent: Extent, buffer: memoryview) -> None:
        gap, checksum = extent.offset - self.stop, extent.checksum
        is_kept = gap <= _MOST_KEPT_GAP
        added = [memoryview(bytearray(gap)) if is_kept else _DISCARD[:gap], buffer] if gap else [buffer]
        if checksum and checksum is self.last_checksum and is_kept:
            self.checked[-1][2].extend(added)
        elif checksum:
            self.checked.append((checksum, extent.offset, [buffer]))
        self.buffers += added
        self.stop = extent.offset + extent.length
        self.last_checksum = checksum

    def send(self) -> None:
        crc = self.file.read_into(self.offset, self.buffers)
        for checksum, offset, buffers in self.checked:
            checksum.add(offset, buffers, crc if len(buffers) == len(self.buffers) else None)


def fetch(wanted: Iterable[Wanted], requests: Executor | None = None) -> None:
    """Fill each buffer from its extent. With `requests`, remote ones are sent side by side."""
    wanted = list(wanted)
    tables = _tables(wanted)
    extents = [(piece, buffer) for piece, buffer in wanted if isinstance(piece, Extent)]
    _send(_join(chain(extents, *(table.wanted() for table in tables))), requests)
    for table in tables:
        table.hand_out()


def _send(joined: list[_Request], requests: Executor | None) -> None:
    if requests is None or len(joined) < 2 or not any(request.file.store.remote for request in joined):
        for request in joined:
            request.send()
        return
    futures = [requests.submit(request.send) for request in joined]
    try:
        for future in futures:
            future.result()
    finally:
        wait([future for future in futures if not future.cancel()])  # none may still write to a buffer


def _join(wanted: Iterable[tuple[Extent, memoryview]]) -> list[_Request]:
    joined: list[_Request] = []
    for extent, buffer in sorted(wanted, key=lambda item: (item[0].file.uri, item[0].offset)):
        file, offset = extent.file, extent.offset
        last = joined[-1] if joined and joined[-1].file.entry is file.entry else None
        if not (last and 0 <= offset - last.stop <= (_REMOTE_GAP if file.store.remote else _LOCAL_GAP)):
            last = _Request(file, offset, offset)
            joined.append(last)
        last.extend(extent, buffer)
    return joined
