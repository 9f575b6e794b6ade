"""Notices a local file that gives way to another of the same size and time, as `cp -p` and `rsync -t` can make it.

Such a file has another inode or change time. But so has one that was given a hard link or new permissions, or that
lies on a mounted bucket. So those only raise the question, and the content answers it.
"""

import os
import threading
from array import array
from collections.abc import Sequence
from operator import attrgetter

from zlib_ng.zlib_ng import crc32, crc32_combine

from ckptforge.storage.store import Entry, Store, source_changed

_SAMPLES = 8
_SAMPLE_BYTES = 1024
_JOINED_BYTES = 2**20
_CHUNK_BYTES = 4 * 2**20
_identity_in = attrgetter("st_ino", "st_nlink", "st_ctime_ns")
_Identity = tuple[int, int, int]


def crc_of(buffers: Sequence[memoryview]) -> int:
    if len(buffers) > 1 and sum(map(len, buffers)) <= _JOINED_BYTES:
        return crc32(b"".join(buffers))  # each call hands over the GIL, which costs more than this copy
    crc = 0
    for buffer in buffers:
        crc = crc32(buffer, crc)
    return crc


class Watch:
    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self._lock = threading.Lock()
        self._identity: _Identity | None = None
        self._sampled: int | None = None  # stands for the parts that have not been read yet
        self._read = array("q")  # the start, stop and CRC of each run of bytes
        self._is_in_doubt = False

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Returns the CRC of what was read."""
        if self._sampled is None:
            with self._lock:
                if self._identity is None:
                    self._identity = self._identify()
                    self._sampled = self._sample() if self._identity else None
        status = self._store.read_into(self._entry, offset, buffers)
        crc, length = crc_of(buffers), sum(map(len, buffers))
        with self._lock:
            self._compare(_identity_in(status) if status else None)
            if self._read and self._read[-2] == offset:
                self._read[-2] += length
                self._read[-1] = crc32_combine(self._read[-1], crc, length)
            else:
                self._read.extend((offset, offset + length, crc))
        return crc

    def require_unchanged(self) -> None:
        """Call once all reading is done. A file that is in doubt must still hold every byte that was read."""
        with self._lock:
            self._compare(self._identify())
            for first in range(0, len(self._read) if self._is_in_doubt else 0, 3):
                start, stop, crc = self._read[first : first + 3]
                if self._crc_now(start, stop) != crc:
                    raise source_changed(self._entry.uri)
            self._is_in_doubt = False

    def _identify(self) -> _Identity | None:
        """None for a file that is gone or plainly another, which any further read will report."""
        try:
            status = os.stat(self._entry.uri)  # noqa: PTH116 - a Path costs more than the call
        except OSError:
            return None
        is_alike = (status.st_size, str(status.st_mtime_ns)) == (self._entry.size, self._entry.version)
        return _identity_in(status) if is_alike else None

    def _compare(self, now: _Identity | None) -> None:
        known = self._identity
        if known and now and now != known:
            if self._sample() not in (self._sampled, None):
                raise source_changed(self._entry.uri)
            (inode, links, _), (known_inode, known_links, _) = now, known
            only_links_changed = inode == known_inode and links != known_links
            self._is_in_doubt |= not only_links_changed
            self._identity = now

    def _sample(self) -> int | None:
        """None for a file that has just gone, which any further read will report."""
        stops = [self._entry.size * number // _SAMPLES for number in range(1, _SAMPLES + 1)]
        try:
            descriptor = os.open(self._entry.uri, os.O_RDONLY | os.O_NONBLOCK)
            try:
                samples = [os.pread(descriptor, _SAMPLE_BYTES, max(0, stop - _SAMPLE_BYTES)) for stop in stops]
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return crc32(b"".join(samples))

    def _crc_now(self, start: int, stop: int) -> int:
        buffer, crc = memoryview(bytearray(min(_CHUNK_BYTES, stop - start))), 0
        for offset in range(start, stop, _CHUNK_BYTES):
            chunk = buffer[: stop - offset]
            self._store.read_into(self._entry, offset, [chunk])
            crc = crc32(chunk, crc)
        return crc
