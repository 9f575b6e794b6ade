"""What a place that holds files must be able to do. Faults leave a store as coded errors."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from ckptforge.errors import ConversionError

if TYPE_CHECKING:
    from ckptforge.storage.hub_branch import Branch

STAGING_PREFIX = ".ckptforge-staging-"  # of an attempt's hidden folder, for files that are not yet to be seen
_REQUESTS_AT_ONCE = 16
T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class Entry:
    """One version of a file. Reading it fails with `source_changed` once the file is another."""

    uri: str
    size: int
    version: str


@dataclass(frozen=True)
class Listing:
    """A folder's direct children, by name."""

    files: dict[str, Entry]
    folders: list[str]
    broken_links: list[str] = field(default_factory=list)


class Store(ABC):
    remote: bool  # requests are slow, so they are joined and overlapped

    @abstractmethod
    def stat(self, uri: str) -> Entry | None:
        """The file at `uri`; None for a folder or nothing."""

    @abstractmethod
    def children(self, uri: str) -> Listing | None:
        """The folder at `uri`; None for a file or nothing."""

    @abstractmethod
    def read_into(self, entry: Entry, offset: int, buffers: Sequence[memoryview]) -> os.stat_result | None:
        """Fill each buffer in turn from one run of bytes. The caller keeps within the file and asks for some.

        A disk returns the status that the file had afterwards.
        """

    def pin(self, uri: str, version: str) -> None:  # noqa: B027 - most have nothing to do
        """Go on finding this version of a file, if the store keeps old ones."""

    @abstractmethod
    def stamped(self, uri: str, stamp: str) -> Entry | None:
        """The file at `uri`, if it is still the one that a receipt with this stamp was given for."""

    def names_under(self, uri: str) -> set[str]:
        """Of the files at any depth."""
        listing = self.children(uri) or Listing({}, [])
        return {*listing.files, *(f"{at}/{name}" for at in listing.folders for name in self.names_under(f"{uri}/{at}"))}

    def for_each(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Side by side, where waiting for the store is most of the work."""
        items = list(items)
        if not self.remote or len(items) < 2:
            return list(map(work, items))
        # A pool does not wait for a thread whose start was interrupted, so its request could outlast the clean-up.
        all_started: Future[None] = Future()
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "request") as threads:
            try:
                results = threads.map(lambda item: all_started.result() or work(item), items)
                all_started.set_result(None)
            finally:
                all_started.cancel()
            return list(results)

    def link(self, uri: str, public_endpoint: str | None, seconds: int) -> str | None:
        """A URL that serves the file to anyone for a while, if the store makes those."""
        return None

    def branch(self, uri: str) -> "Branch | None":
        """Where the store takes an output as one commit, and no uploads one by one."""
        return None

    def writable(self, uri: str) -> "WritableStore":
        raise ConversionError("invalid_recipe", f"{uri} takes only whole models. Use a path or s3://.")


@dataclass(frozen=True)
class Receipt:
    """All that any process needs to complete an upload."""

    upload_id: str
    stamp: str  # the completed file bears it, and no file that is later saved under its name does
    parts: list[dict[str, str]] = field(default_factory=list)


class Sink(ABC):
    """A file being written in order."""

    @abstractmethod
    def write(self, data: memoryview) -> None:
        """Append. The buffer is the caller's again on return."""

    @abstractmethod
    def finish(self) -> None:
        """Say that all is written. It may still be on its way."""

    @abstractmethod
    def wait(self) -> Receipt:
        """Return once every byte is safely stored."""

    @abstractmethod
    def stop(self) -> None:
        """Send nothing more, and let go of what this process holds for the upload."""


class Upload(Sink):
    """Nothing shows under its name until it is completed."""

    uri: str
    store: "WritableStore"
    id: str  # lets another process abort it
    readable_at: str | None  # where its bytes can be read before then, if anywhere

    @abstractmethod
    def copy(self, original: Entry) -> Receipt:
        """Instead of `write`, `finish` and `wait`: take the content of a file in the same store."""

    def complete(self) -> None:
        if not self.store.complete(self.uri, self.wait()):
            raise ConversionError("storage_error", f"Could not write {self.uri}: its upload was aborted or dropped.")


class WritableStore(Store):
    commits_by: Literal["rename", "completion"]  # only a file that will be renamed can be read before it appears
    request_lifetime = 0  # seconds for which a request may still take effect, once its sender has gone

    def writable(self, uri: str) -> "WritableStore":
        return self

    @abstractmethod
    def begin(self, uri: str, size: int, attempt: str, memory: int, upload_id: str | None = None) -> Upload:
        """Open an upload of about `size` bytes. All uploads together buffer about `memory` bytes.

        With `upload_id`, it is one that was opened before, by any process, and has not been written to.
        """

    @abstractmethod
    def holds(self, uri: str, receipt: Receipt) -> bool:
        """Whether an upload's bytes are still there, as far as the store will tell."""

    @abstractmethod
    def complete(self, uri: str, receipt: Receipt) -> bool:
        """Make an upload's file appear, in one step. Safe to repeat. False if it was aborted or lost."""

    @abstractmethod
    def abort(self, uri: str, upload_id: str) -> None:
        """Discard an upload so that it can never complete. Safe to repeat, and harmless once it has completed."""

    @abstractmethod
    def open_uploads(self, folder: str) -> list[tuple[str, str]]:
        """The URI and id of unfinished uploads into a folder, where the store can list them."""

    @abstractmethod
    def put(self, uri: str, data: bytes, *, only_new: bool = False) -> None:
        """Write a small file at once. With `only_new`, most stores leave one that exists; read it back to know."""

    @abstractmethod
    def delete(self, uri: str, version: str | None = None) -> None:
        """Remove a file if it exists and, where one is given, is that version."""

    @abstractmethod
    def delete_tree(self, uri: str) -> None:
        """Remove a folder with all in it. Safe to repeat, and to do from two places at once."""

    def sync_folder(self, uri: str) -> None:
        """Make what was completed or deleted in a folder survive a power cut, if a reply does not mean that."""

    def absent_folders(self, folder: str) -> int:
        """How many of this folder and those above it a write there would make, in a store that has folders."""
        return 0

    def remove_if_empty(self, folder: str) -> None:
        """In such a store."""

    def free_bytes(self, uri: str) -> int | None:
        """The room for new files at `uri`, which need not exist. None if the store sets no limit."""
        return None


def source_changed(uri: str) -> ConversionError:
    message = f"{uri} changed or vanished while it was being read. Convert again once nothing is writing to it."
    return ConversionError("source_changed", message)
