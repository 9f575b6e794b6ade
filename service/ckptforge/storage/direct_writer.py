"""Appends to a large file past the page cache.

An output must be synced anyway. Through the cache, that costs about as much CPU as hashing it, and pushes the source
out of memory; straight to the disk it costs almost none.
"""

import errno
import fcntl
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor

PAGE_BYTES = 4096
_DIRECT = getattr(os, "O_DIRECT", 0)
_NOT_DIRECTLY = (errno.EINVAL, errno.EFAULT)  # the second is for memory that a GPU's driver has mapped
_SYNC_EVERY_BYTES = 64 * 2**20


def write_fully(descriptor: int, *buffers: memoryview) -> None:
    pending = list(filter(None, buffers))
    while pending:
        count = os.writev(descriptor, pending)
        while pending and count >= len(pending[0]):
            count -= len(pending.pop(0))
        if pending:
            pending[0] = pending[0][count:]


class DirectWriter:
    """Data must lie within a page of memory as it will within a page of the file.

    If it does not, or the file system has no direct writes, the rest of the file goes through the cache.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._syncer = ThreadPoolExecutor(1, "sync")
        self._synced: Future[None] | None = None
        self._page = memoryview(mmap.mmap(-1, PAGE_BYTES))  # the one that lies across two writes
        self._filled = self._stored = self._stored_at_sync = 0
        self._set_direct(True)

    def write(self, data: memoryview) -> None:
        rest = self._fill_page(data) if self._filled else data
        if 0 < self._filled < PAGE_BYTES:
            return
        whole = len(rest) - len(rest) % PAGE_BYTES
        self._store(self._page[: self._filled], rest[:whole])
        self._filled = 0
        self._fill_page(rest[whole:])
        if self._stored >= self._stored_at_sync + _SYNC_EVERY_BYTES:
            self._sync_meanwhile()

    def flush(self) -> None:
        """Write the rest, which is no whole number of sectors."""
        self._set_direct(False)
        self._store(self._page[: self._filled])
        if self._synced:
            self._synced.result()

    def close(self) -> None:
        self._syncer.shutdown()

    def _fill_page(self, data: memoryview) -> memoryview:
        """Returns what does not fit."""
        count = min(len(data), PAGE_BYTES - self._filled)
        self._page[self._filled : self._filled + count] = data[:count]
        self._filled += count
        return data[count:]

    def _sync_meanwhile(self) -> None:
        """Or the disk would begin to empty its own cache only at the end. A fault is told to one sync alone."""
        if self._synced is None or self._synced.done():
            if self._synced:
                self._synced.result()
            self._synced = self._syncer.submit(os.fsync, self._descriptor)
            self._stored_at_sync = self._stored

    def _store(self, *buffers: memoryview) -> None:
        try:
            write_fully(self._descriptor, *buffers)
        except OSError as error:
            if error.errno not in _NOT_DIRECTLY or not fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & _DIRECT:
                raise
            self._set_direct(False)
            os.lseek(self._descriptor, self._stored, os.SEEK_SET)  # some may have been written
            write_fully(self._descriptor, *buffers)
        self._stored += sum(map(len, buffers))

    def _set_direct(self, direct: bool) -> None:
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL) & ~_DIRECT
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | _DIRECT if direct else flags)
        except OSError:
            if not direct:
                raise
