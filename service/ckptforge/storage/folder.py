"""Files on a local or mounted disk."""

import errno
import mmap
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from operator import attrgetter
from pathlib import Path
from uuid import uuid4

from ckptforge.errors import ConversionError
from ckptforge.storage.direct_writer import DirectWriter, write_fully
from ckptforge.storage.store import STAGING_PREFIX, Entry, Listing, Receipt, Upload, WritableStore, source_changed

_BUFFERS_PER_CALL = 512  # below every system's IOV_MAX
_DIRECT_FROM_BYTES = 32 * 2**20
_COPY_BYTES = 4 * 2**20


@contextmanager
def coded_disk_faults(action: str, path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _coded(error, action, path) from error


def _coded(error: OSError, action: str, path: str | Path) -> ConversionError:
    message = f"Could not {action} {path}: {error.strerror or error}."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return ConversionError("access_denied", message)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return ConversionError("storage_error", f"{message} Free some space first.", retryable=False)
    if error.errno in (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP):
        return ConversionError("invalid_recipe", message)
    return ConversionError("storage_error", message)


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, str(status.st_mtime_ns))


class FolderStore(WritableStore):
    remote, commits_by = False, "rename"

    def __init__(self) -> None:
        self._syncer = ThreadPoolExecutor(1, "sync")

    def stat(self, uri: str) -> Entry | None:
        with coded_disk_faults("read", uri), suppress(FileNotFoundError, NotADirectoryError):
            status = Path(uri).stat()
            return _entry(uri, status) if stat.S_ISREG(status.st_mode) else None
        return None

    def children(self, uri: str) -> Listing | None:
        with coded_disk_faults("list", uri), suppress(FileNotFoundError, NotADirectoryError):
            listing = Listing({}, [])
            for child in sorted(os.scandir(Path(uri)), key=attrgetter("name")):
                with suppress(OSError):  # a file that has just gone
                    if child.is_symlink() and not Path(child).exists():
                        listing.broken_links.append(child.name)
                    status = child.stat()
                    if stat.S_ISDIR(status.st_mode):
                        listing.folders.append(child.name)
                    elif stat.S_ISREG(status.st_mode):
                        listing.files[child.name] = _entry(child.path, status)
            return listing
        return None

    def read_into(self, entry: Entry, offset: int, buffers: Sequence[memoryview]) -> os.stat_result:
        # Opened for each read, so that any number of ranks fits any limit on open files.
        try:
            descriptor = os.open(entry.uri, os.O_RDONLY | os.O_NONBLOCK)
            try:
                whole = _read_fully(descriptor, offset, list(buffers))
                status = os.fstat(descriptor)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise source_changed(entry.uri) from None
        except OSError as error:  # `coded_disk_faults` would add a tenth to a small read
            raise _coded(error, "read", entry.uri) from error
        if not whole or (status.st_size, str(status.st_mtime_ns)) != (entry.size, entry.version):
            raise source_changed(entry.uri)
        return status

    def begin(self, uri: str, size: int, attempt: str, memory: int, upload_id: str | None = None) -> Upload:
        if upload_id is None:
            upload_id = STAGING_PREFIX + attempt
            with coded_disk_faults("write", uri):
                staged = staged_path(uri, upload_id)
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.touch(exist_ok=False)
        return FolderUpload(self, uri, size, upload_id, self._syncer)

    def holds(self, uri: str, receipt: Receipt) -> bool:
        # Opened, since only then does NFS look past what it has cached of a file that another machine wrote.
        with (
            coded_disk_faults("read", uri),
            suppress(FileNotFoundError),
            staged_path(uri, receipt.upload_id).open("rb") as file,
        ):
            return _entry(uri, os.fstat(file.fileno())).version == receipt.stamp
        return False

    def abort(self, uri: str, upload_id: str) -> None:
        staged = staged_path(uri, upload_id)
        self.delete(str(staged))
        self.remove_if_empty(str(staged.parent))

    def complete(self, uri: str, receipt: Receipt) -> bool:
        with coded_disk_faults("write", uri), suppress(FileNotFoundError):
            staged = staged_path(uri, receipt.upload_id)
            staged.replace(uri)
            self.remove_if_empty(str(staged.parent))
            return True
        return self.stamped(uri, receipt.stamp) is not None

    def stamped(self, uri: str, stamp: str) -> Entry | None:
        """The stamp is the time of the last write, which a rename keeps."""
        entry = self.stat(uri)
        return entry if entry and entry.version == stamp else None

    def open_uploads(self, folder: str) -> list[tuple[str, str]]:
        with coded_disk_faults("list", folder):
            staged = [file for at in ("", "*/") for file in Path(folder).glob(f"{at}{STAGING_PREFIX}*/*")]
        return [(str(file.parent.parent / file.name), file.parent.name) for file in staged]

    def put(self, uri: str, data: bytes, *, only_new: bool = False) -> None:
        with coded_disk_faults("write", uri):
            while not _put_once(Path(uri), data, only_new):
                pass

    def delete(self, uri: str, version: str | None = None) -> None:
        if version and not self.stamped(uri, version):
            return
        with coded_disk_faults("remove", uri), suppress(NotADirectoryError):
            Path(uri).unlink(missing_ok=True)

    def delete_tree(self, uri: str) -> None:
        try:
            with suppress(FileNotFoundError):
                shutil.rmtree(uri)  # which follows no link
        except OSError as error:
            raise ConversionError("access_denied", f"Could not remove {uri}: {error.strerror or error}.") from error

    def absent_folders(self, folder: str) -> int:
        return sum(not path.exists() for path in (Path(folder), *Path(folder).parents))

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            Path(folder).rmdir()

    def sync_folder(self, uri: str) -> None:
        with coded_disk_faults("write", uri):
            descriptor = os.open(uri, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot
                    raise
            finally:
                os.close(descriptor)

    def free_bytes(self, uri: str) -> int | None:
        with coded_disk_faults("write", uri):
            usage = shutil.disk_usage(next(path for path in (Path(uri), *Path(uri).parents) if path.exists()))
        return usage.free if usage.total else None  # a mounted bucket may report no size at all


def staged_path(uri: str, upload_id: str) -> Path:
    """Staged files have their final names, in a hidden folder, so that a loader can try them there."""
    if not upload_id.startswith(STAGING_PREFIX) or "/" in upload_id:
        raise ConversionError("corrupt_checkpoint", f"The record of the upload of {uri} is damaged.")
    path = Path(uri)
    return path.parent / upload_id / path.name


def is_draft(name: str) -> bool:
    """Of a `put`. Anyone may delete one: a writer that is still alive makes another."""
    return re.fullmatch(r"\.ckptforge-[0-9a-f]{32}", name) is not None


def _put_once(path: Path, data: bytes, only_new: bool) -> bool:
    """False if its draft was deleted meanwhile."""
    draft = path.with_name(f".ckptforge-{uuid4().hex}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            (_rename_unless_taken if only_new else Path.replace)(draft, path)
            return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def _rename_unless_taken(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)
    except OSError:  # the name is taken, or the file system has no links
        if not os.path.lexists(path):
            draft.replace(path)


def _read_fully(descriptor: int, offset: int, buffers: list[memoryview]) -> bool:
    first = 0
    while first < len(buffers):
        count = os.preadv(descriptor, buffers[first : first + _BUFFERS_PER_CALL], offset)
        if not count:
            return False
        offset += count
        while first < len(buffers) and count >= len(buffers[first]):
            count -= len(buffers[first])
            first += 1
        if count:
            buffers[first] = buffers[first][count:]
    return True


class FolderUpload(Upload):
    def __init__(self, store: FolderStore, uri: str, size: int, upload_id: str, syncer: ThreadPoolExecutor) -> None:
        self.store, self.uri, self.id = store, uri, upload_id
        self._staged = staged_path(uri, upload_id)
        self.readable_at = str(self._staged)
        self._syncer = syncer
        self._descriptor: int | None = None
        self._synced: Future[Receipt] | None = None
        self._is_large = size >= _DIRECT_FROM_BYTES
        self._direct: DirectWriter | None = None

    def _open(self) -> int:
        # Never with O_CREAT: an aborted upload must stay gone.
        if self._descriptor is None:
            self._descriptor = os.open(self._staged, os.O_WRONLY | os.O_NOFOLLOW)
            self._direct = DirectWriter(self._descriptor) if self._is_large else None
        return self._descriptor

    def write(self, data: memoryview) -> None:
        with coded_disk_faults("write", self.uri):
            descriptor = self._open()
            if self._direct:
                self._direct.write(data)
            else:
                write_fully(descriptor, data)

    def copy(self, original: Entry) -> Receipt:
        pages = memoryview(mmap.mmap(-1, _COPY_BYTES, mmap.MAP_PRIVATE))
        for offset in range(0, original.size, _COPY_BYTES):
            chunk = pages[: original.size - offset]
            self.store.read_into(original, offset, [chunk])
            self.write(chunk)
        self.finish()
        return self.wait()

    def finish(self) -> None:
        if self._direct:
            with coded_disk_faults("write", self.uri):
                self._direct.flush()
        self.stop()
        self._synced = self._syncer.submit(self._sync)

    def _sync(self) -> Receipt:
        with coded_disk_faults("write", self.uri), self._staged.open("r+b") as file:
            os.fsync(file.fileno())
            return Receipt(self.id, _entry(self.uri, os.fstat(file.fileno())).version)

    def wait(self) -> Receipt:
        assert self._synced is not None
        return self._synced.result()

    def stop(self) -> None:
        if self._direct:
            self._direct.close()
        descriptor, self._descriptor, self._direct = self._descriptor, None, None
        if descriptor is not None:
            with coded_disk_faults("write", self.uri):
                os.close(descriptor)
