"""Reading a whole file in order, in fixed memory."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ckptforge.schemas.manifest import WrittenFile
from ckptforge.storage.storage import File

T = TypeVar("T")
R = TypeVar("R")
_CHUNK_BYTES = 4 * 2**20
_READS_AHEAD = 4


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """As `map`, with a few calls running ahead. `Executor.map` would hold every result that is not yet taken."""
    with ThreadPoolExecutor(_READS_AHEAD, "read-ahead") as threads:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(threads.submit(read, item))
            if len(running) == _READS_AHEAD:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def chunks(file: File) -> Iterator[bytearray]:
    def read(offset: int) -> bytearray:
        data = bytearray(min(_CHUNK_BYTES, file.size - offset))
        file.read_into(offset, [memoryview(data)])
        return data

    yield from read_ahead(read, range(0, file.size, _CHUNK_BYTES))
    if file.watch:
        file.watch.require_unchanged()


def describe_change(file: File, written: WrittenFile, on_read: Callable[[int], None] = lambda _: None) -> str | None:
    """How a stored file differs from its record; None if it does not."""
    if file.size != written.size:
        return f"has {file.size:,} bytes instead of {written.size:,}"
    return None if sha256_of(file, on_read) == written.sha256 else "has the right size but another SHA-256"


def sha256_of(file: File, on_read: Callable[[int], None] = lambda _: None) -> str:
    digest = hashlib.sha256()
    for chunk in chunks(file):
        digest.update(chunk)
        on_read(len(chunk))
    return digest.hexdigest()
