"""Notices a local file that gives way to another of the same size and time, as `cp -p` and `rsync -t` can make it.

Such a file has another inode or change time. But so has one that was given a hard link or new permissions, or that
lies on a mounted bucket. So those only raise the question, and the content answers it.
"""

import os
import threading
from collections.abc import Sequence
from functools import partial
from operator import attrgetter

from zlib_ng.zlib_ng import crc32

from ckptforge.storage.crcs import Runs, crc_of, read_crc
from ckptforge.storage.store import Entry, Store, source_changed

_SAMPLES = 8
_SAMPLE_BYTES = 1024
_identity_in = attrgetter("st_ino", "st_nlink", "st_ctime_ns")
Identity = tuple[int, int, int]


def only_links_changed(known: Identity, now: Identity) -> bool:
    (inode, links, _), (known_inode, known_links, _) = now, known
    return inode == known_inode and links != known_links


class Watch:
    def __init__(self, store: Store, entry: Entry) -> None:
        self._store, self._entry = store, entry
        self._lock = threading.Lock()
        self._identity: Identity | None = None
        self._sampled: int | None = None  # stands for the parts that have not been read yet
        self._read = Runs()
        self._is_in_doubt = False

    @property
    def identity(self) -> Identity | None:
        """As it was last seen."""
        return self._identity

    def fingerprint(self) -> int | None:
        """Of samples of the file. It tells one process that another has met other content under the same version."""
        if self._sampled is None:
            with self._lock:
                if self._identity is None:
                    self._identity = self._identify()
                    self._sampled = self._sample() if self._identity else None
        return self._sampled

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        """Returns the CRC of what was read."""
        self.fingerprint()
        status = self._store.read_into(self._entry, offset, buffers)
        crc, length = crc_of(buffers), sum(map(len, buffers))
        with self._lock:
            self._compare(_identity_in(status) if status else None)
            self._read.add(offset, offset + length, crc)
        return crc

    def require_unchanged(self) -> None:
        """Call once all reading is done. A file that is in doubt must still hold every byte that was read."""
        with self._lock:
            self._compare(self._identify())
            for start, stop, crc in self._read if self._is_in_doubt else ():
                if read_crc(partial(self._store.read_into, self._entry), start, stop) != crc:
                    raise source_changed(self._entry.uri)
            self._is_in_doubt = False

    def _identify(self) -> Identity | None:
        """None for a file that is gone or plainly another, which any further read will report."""
        try:
            status = os.stat(self._entry.uri)  # noqa: PTH116 - a Path costs more than the call
        except OSError:
            return None
        is_alike = (status.st_size, str(status.st_mtime_ns)) == (self._entry.size, self._entry.version)
        return _identity_in(status) if is_alike else None

    def _compare(self, now: Identity | None) -> None:
        known = self._identity
        if known and now and now != known:
            if self._sample() not in (self._sampled, None):
                raise source_changed(self._entry.uri)
            self._is_in_doubt |= not only_links_changed(known, now)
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
