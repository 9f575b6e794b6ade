"""A job's files and folders, in whichever store they are."""

import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from ckptforge import limits
from ckptforge.errors import ConversionError, tolerating
from ckptforge.schemas.documents import parse_json_object
from ckptforge.storage import locations
from ckptforge.storage.patience import Patience
from ckptforge.storage.roots import Roots
from ckptforge.storage.store import Entry, Listing, Store, WritableStore
from ckptforge.storage.watch import Identity, Watch

T = TypeVar("T")
R = TypeVar("R")


class Storage:
    """One job's way to its files. It keeps to the roots, and records what was read."""

    def __init__(
        self, read_roots: Roots | None = None, write_roots: Roots | None = None, patience: Patience | None = None
    ) -> None:
        self.patience = patience or Patience()
        self._read_roots, self._write_roots = read_roots, write_roots
        self._stores: dict[str, Store] = {}
        self._lock, self._telling = threading.Lock(), threading.Lock()
        self.opened: dict[str, Entry] = {}
        self._watches: dict[str, Watch] = {}
        self.bytes_read = 0
        self.on_reading: Callable[[float], None] = lambda _: None

    def store(self, uri: str) -> Store:
        return self._store(locations.scheme(uri))

    def _store(self, kind: str) -> Store:
        with self._lock:
            if kind not in self._stores:
                self._stores[kind] = _make_store(kind, self.patience)
            return self._stores[kind]

    def output_store(self, uri: str) -> Store:
        if self._write_roots:
            self._write_roots.require(uri)
        scheme = locations.scheme(uri)
        return self._store("hf-outputs" if scheme == "hf" else scheme)  # sources keep to one commit, and outputs move

    def writable_store(self, uri: str) -> WritableStore:
        return self.output_store(uri).writable(uri)

    def require_readable(self, uri: str) -> None:
        if self._read_roots:
            self._read_roots.require(uri)

    def locate(self, location: str) -> "File | Folder":
        uri = locations.normalize(location)
        found = self.folder(uri) or self.file(uri)
        if found is None:
            raise ConversionError("source_not_found", f"Nothing is at {uri}. Check the spelling.")
        return found

    def file(self, uri: str) -> "File | None":
        self.require_readable(uri)
        entry = self.store(uri).stat(uri)
        return self.open(entry) if entry else None

    def require_file(self, location: str) -> "File":
        if (file := self.file(locations.normalize(location))) is None:
            raise ConversionError("source_not_found", f"No file is at {location}. Check the spelling.")
        return file

    def folder(self, uri: str) -> "Folder | None":
        self.require_readable(uri)
        listing = self.store(uri).children(uri)
        return Folder(uri, listing, self) if listing else None

    def folder_above(self, uri: str) -> "Folder | None":
        """The folder that holds `uri`, or None where there is none or it may not be listed."""
        parent = locations.parent(uri)
        with tolerating("access_denied"):
            return self.folder(parent) if parent else None
        return None

    def open(self, entry: Entry) -> "File":
        self.require_readable(entry.uri)
        store = self.store(entry.uri)
        with self._lock:
            entry = self.opened.setdefault(entry.uri, entry)  # the first version seen is the only one
            if not store.remote and entry.uri not in self._watches:
                self._watches[entry.uri] = Watch(store, entry)
        return File(entry, store, self, self._watches.get(entry.uri))

    def fingerprint(self, uri: str) -> tuple[int, str, int | None]:
        """Of a file that was opened. Two processes that get the same one read the same bytes."""
        entry, watch = self.opened[uri], self._watches.get(uri)
        return entry.size, entry.version, watch.fingerprint() if watch else None

    def identity(self, uris: Iterable[str]) -> Identity:
        """Of the local files among these, all in one."""
        each = [identity for uri in uris if (watch := self._watches.get(uri)) and (identity := watch.identity)]
        inodes, links, times = (zlib.crc32(repr([one[part] for one in each]).encode()) for part in range(3))
        return inodes, links, times

    def require_unchanged(self) -> None:
        """Once all is read: it came from one version of each file."""
        for watch in list(self._watches.values()):
            watch.require_unchanged()

    def counted(self, read: Callable[[T], R], total: int) -> Callable[[T], R]:
        """`read`, which then also tells `on_reading` what share of its `total` calls is done."""
        done = count(1)

        def read_and_tell(item: T) -> R:
            result = read(item)
            with self._telling:
                self.on_reading(next(done) / total)
            return result

        return read_and_tell

    def count_read(self, size: int) -> None:
        with self._lock:
            self.bytes_read += size


def _make_store(kind: str, patience: Patience) -> Store:
    # Imported on use: boto3 and huggingface_hub take longer to load than a small local job takes to run.
    if kind == "s3":
        from ckptforge.storage.s3 import S3Store

        return S3Store(patience)
    if kind == "hf-outputs":
        from ckptforge.storage.hub_branch import HubOutputs

        return HubOutputs(patience)
    if kind == "hf":
        from ckptforge.storage.hub import HubStore

        return HubStore(patience)
    from ckptforge.storage.folder import FolderStore

    return FolderStore()


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class File:
    """One version of a stored file, read by byte range."""

    entry: Entry
    store: Store = field(repr=False)
    storage: Storage = field(repr=False)
    watch: Watch | None = field(default=None, repr=False)  # for a local file, whose version says too little

    @property
    def uri(self) -> str:
        return self.entry.uri

    @property
    def name(self) -> str:
        return locations.name(self.entry.uri)

    @property
    def size(self) -> int:
        return self.entry.size

    def require_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            message = f"{self.uri} is cut short or damaged: it has {self.size:,} bytes, and needs data outside them."
            raise ConversionError("corrupt_checkpoint", f"{message} Copy it again.")

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int | None:
        """Fill each buffer in turn, with one request. Returns their CRC if the watch has worked it out anyway."""
        length = sum(map(len, buffers))
        self.require_range(offset, length)
        if not length:
            return None
        crc, filled = None, [buffer for buffer in buffers if buffer]
        if self.watch:
            crc = self.watch.read_into(offset, filled)
        else:
            self.store.read_into(self.entry, offset, filled)
        self.storage.count_read(length)
        return crc

    def read(self, offset: int, length: int) -> bytes:
        self.require_range(offset, length)
        buffer = bytearray(length)
        self.read_into(offset, [memoryview(buffer)])
        return bytes(buffer)

    def read_all(self, limit: int = limits.JSON_BYTES) -> bytes:
        limits.require_within(self.size, limit, f"The size of {self.uri}")
        return self.read(0, self.size)

    def read_json(self) -> dict[str, Any]:
        return parse_json_object(self.read_all(), self.uri)


@dataclass(frozen=True, eq=False)
class Folder:
    uri: str
    listing: Listing = field(repr=False)
    storage: Storage = field(repr=False)

    @property
    def name(self) -> str:
        return locations.name(self.uri)

    @property
    def store(self) -> Store:
        return self.storage.store(self.uri)

    @property
    def file_names(self) -> list[str]:
        return list(self.listing.files)

    @property
    def folder_names(self) -> list[str]:
        return self.listing.folders

    def file(self, name: str) -> File | None:
        """A direct child. Only listed names are found, so a name from an index cannot lead elsewhere."""
        entry = self.listing.files.get(name)
        return self.storage.open(entry) if entry else None

    def read_each(self, read: Callable[[T], R], items: Collection[T]) -> list[R]:
        """For a checkpoint's many files: side by side where that helps, and with progress."""
        return self.store.for_each(self.storage.counted(read, len(items)), items)

    def folder(self, name: str) -> "Folder | None":
        return self.storage.folder(locations.join(self.uri, name)) if name in self.listing.folders else None
