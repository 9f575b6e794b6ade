"""A file written by torch.save."""

import threading
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.sniffing import FileKind, sniff
from ckptforge_workers.readers.torch_save.legacy import LegacyArchive
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef, load_torch_pickle
from ckptforge_workers.readers.torch_save.zips import Zip
from ckptforge_workers.tensors import LazyTensor, Stored, strided
from ckptforge_workers.tensors.checksums import Checksum
from ckptforge_workers.tensors.layout import span

_MOST_RECENT, _MOST_RECENT_BYTES = 32, 8 * 2**20
_recent: dict[bytes, Any] = {}
_lock = threading.Lock()


def _parsed(data: bytes, where: str) -> Any:
    """Ranks write the same pickle, but for the name of their device, so hundreds of files need only a few parses."""
    with _lock:
        root = _recent[data] = _recent.pop(data) if data in _recent else load_torch_pickle(data, where)[0]
        while len(_recent) > _MOST_RECENT or sum(map(len, _recent)) > _MOST_RECENT_BYTES:
            del _recent[next(iter(_recent))]
        return root


class ZipArchive:
    """torch.save's zip: a whole file, or `length` bytes of one from `start`."""

    def __init__(self, file: File, start: int = 0, length: int | None = None) -> None:
        self._zip = Zip(file, start, length)
        self._top = next(iter(self._zip.entries), "").partition("/")[0]
        if f"{self._top}/constants.pkl" in self._zip.entries:
            message = f"{file.uri} is a TorchScript program. Load it with torch.jit.load and save its state_dict()."
            raise ConversionError("unsupported_format", message)
        if f"{self._top}/data.pkl" not in self._zip.entries:
            raise ConversionError("unsupported_format", f"{file.uri} is a zip, but not from torch.save. Unpack it.")
        order = self._zip.entries.get(f"{self._top}/byteorder")
        if order and order.size != len("little"):
            raise ConversionError("unsupported_format", f"{file.uri} was saved on a big-endian machine.")
        self.root = _parsed(self._zip.read(f"{self._top}/data.pkl", limits.PICKLE_BYTES), file.uri)
        self._checksums: dict[str, Checksum] = {}

    @property
    def pickle_offset(self) -> int:
        return self._zip.data_offset(f"{self._top}/data.pkl")

    def locate(self, key: str) -> tuple[int, int] | None:
        """A storage's offset in the file, and its size."""
        name = f"{self._top}/data/{key}"
        entry = self._zip.entries.get(name)
        return (self._zip.data_offset(name), entry.size) if entry else None

    def checksum(self, key: str, offset: int) -> Checksum | None:
        """Of the storage at `offset`, shared by all views of it. torch can be told to write zeros instead."""
        entry = self._zip.entries[f"{self._top}/data/{key}"]
        if entry.crc and key not in self._checksums:
            self._checksums[key] = Checksum(self._zip.file, offset, entry.size, entry.crc, f"storage {key[:40]}")
        return self._checksums.get(key)


class TorchFile:
    """`root` is the saved object, with a `TensorRef` in place of each tensor. Files share it: do not change it."""

    def __init__(self, file: File, kind: FileKind | None = None) -> None:
        self.file = file
        kind = kind or sniff(file)
        if kind == "safetensors":
            raise ConversionError("unsupported_format", f"{file.uri} is a safetensors file, not a torch.save one.")
        self._archive = LegacyArchive(file) if kind == "legacy" else ZipArchive(file)
        self.root: Any = self._archive.root
        self._bound: dict[TensorRef, LazyTensor] = {}

    def tensor(self, ref: TensorRef) -> LazyTensor:
        """Equal references give one object, which is what a tie is."""
        if 0 in ref.shape:
            return Stored(self.file, 0, ref.shape, ref.dtype)
        tensor = self._bound.get(ref)
        if tensor is None:
            archive = self._archive
            offset = storage_offset(self.file, archive, ref)
            checksum = archive.checksum(ref.storage.key, offset) if isinstance(archive, ZipArchive) else None
            tensor = self._bound[ref] = view_at(self.file, offset, ref, checksum)
        return tensor


def storage_offset(file: File, archive: ZipArchive | LegacyArchive, ref: TensorRef) -> int:
    """Where a view's storage starts, once it is known to hold all of the view."""
    offset, size = archive.locate(ref.storage.key) or (0, -1)
    if size != ref.storage.nbytes or (ref.offset + span(ref.shape, ref.strides)) * ref.dtype.itemsize > size:
        message = f"{file.uri} is damaged: storage {ref.storage.key[:40]} is missing or of the wrong size."
        raise ConversionError("corrupt_checkpoint", f"{message} Copy it again.")
    return offset


def view_at(file: File, offset: int, ref: TensorRef, checksum: Checksum | None = None) -> LazyTensor:
    """The view, of a storage that starts at `offset`."""
    storage = Stored(file, offset, (ref.storage.nbytes // ref.dtype.itemsize,), ref.dtype, checksum)
    return strided(storage, ref.offset, ref.shape, ref.strides)
