"""Many small byte ranges, fetched with few requests and no copies."""

from collections.abc import Iterable
from concurrent.futures import Executor, wait
from dataclasses import dataclass
from typing import NamedTuple

from ckptforge.storage import File

# Bytes between two ranges are read and thrown away when that is cheaper than another request.
_LOCAL_GAP = 256
_REMOTE_GAP = 64 * 2**10
_DISCARD = memoryview(bytearray(_REMOTE_GAP))


class Extent(NamedTuple):
    file: File
    offset: int
    length: int


@dataclass(slots=True)
class _Request:
    file: File
    offset: int
    stop: int
    buffers: list[memoryview]

    def send(self) -> None:
        self.file.read_into(self.offset, self.buffers)


def fetch(wanted: Iterable[tuple[Extent, memoryview]], requests: Executor | None = None) -> None:
    """Fill each buffer from its extent. With `requests`, remote ones are sent side by side."""
    joined = _join(wanted)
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
    for (file, offset, length), buffer in sorted(wanted, key=lambda item: (item[0].file.uri, item[0].offset)):
        last = joined[-1] if joined and joined[-1].file.entry is file.entry else None
        if last and 0 <= offset - last.stop <= (_REMOTE_GAP if file.store.remote else _LOCAL_GAP):
            last.buffers += (_DISCARD[: offset - last.stop], buffer)
            last.stop = offset + length
        else:
            joined.append(_Request(file, offset, offset + length, [buffer]))
    return joined
