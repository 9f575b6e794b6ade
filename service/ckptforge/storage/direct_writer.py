"""Appends to a large file past the page cache.

An output must be synced anyway. Through the cache, that costs about as much CPU as hashing it, and pushes the source
out of memory; straight to the disk it costs almost none.
"""

import errno
import fcntl
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

_DIRECT = getattr(os, "O_DIRECT", 0)
_BUFFER_BYTES = 4 * 2**20
_BUFFERS = 4


def write_fully(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


class DirectWriter:
    """Falls back to ordinary writes on a file system that has no direct ones."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._disk = ThreadPoolExecutor(1, "disk")
        self._queued: deque[tuple[Future[None], memoryview]] = deque()
        self._filling, self._filled = _aligned_buffer(), 0
        self._set_direct(True)

    def write(self, data: memoryview) -> None:
        while data:
            count = min(len(data), _BUFFER_BYTES - self._filled)
            self._filling[self._filled : self._filled + count] = data[:count]
            data, self._filled = data[count:], self._filled + count
            if self._filled == _BUFFER_BYTES:
                self._queued.append((self._disk.submit(self._store, self._filling), self._filling))
                self._filling = self._oldest_buffer() if len(self._queued) == _BUFFERS else _aligned_buffer()
                self._filled = 0

    def flush(self) -> None:
        """Write the rest, which is no whole number of sectors."""
        while self._queued:
            self._oldest_buffer()
        self._set_direct(False)
        write_fully(self._descriptor, self._filling[: self._filled])

    def close(self) -> None:
        self._disk.shutdown(cancel_futures=True)

    def _oldest_buffer(self) -> memoryview:
        stored, buffer = self._queued.popleft()
        stored.result()
        return buffer

    def _store(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                if error.errno != errno.EINVAL or not fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & _DIRECT:
                    raise
                self._set_direct(False)

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_DIRECT
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _DIRECT if direct else flags)
        except OSError:
            if not direct:
                raise


def _aligned_buffer() -> memoryview:
    return memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
