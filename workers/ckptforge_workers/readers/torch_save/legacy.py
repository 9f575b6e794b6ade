"""torch.save before torch 1.6: five pickles in a row, and then each storage behind its element count."""

from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.torch_save.pickles import PickleEnded
from ckptforge_workers.readers.torch_save.torch_pickle import StorageRef, load_torch_pickle

MAGIC = 0x1950A86A20F9469CFC6C
_FIRST_READ = 2**20
_COUNT_BYTES = 8


class LegacyArchive:
    def __init__(self, file: File) -> None:
        self._file = file
        self._storages: dict[str, StorageRef] = {}
        self.root, keys, position = self._read_pickles()
        self._places: dict[str, tuple[int, int]] = {}
        for key in keys:
            if not isinstance(key, str) or key not in self._storages or key in self._places:
                raise self._damaged("its list of storages does not match its tensors")
            self._places[key] = position + _COUNT_BYTES, self._storages[key].nbytes
            position = sum(self._places[key])
        # No offset is stored, so the sum of the sizes is the proof that each one is right.
        if position != file.size:
            raise self._damaged(f"it has {file.size:,} bytes where its tensors need {position:,}")

    def locate(self, key: str) -> tuple[int, int] | None:
        """A storage's offset in the file, and its size."""
        return self._places.get(key)

    def _read_pickles(self) -> tuple[Any, list[Any], int]:
        """Nothing says how long the pickles are, so more is read until they end."""
        length = _FIRST_READ
        while True:
            try:
                return self._parse(self._file.read(0, min(length, self._file.size, limits.PICKLE_BYTES)))
            except PickleEnded:
                if length >= self._file.size and self._file.size <= limits.PICKLE_BYTES:
                    raise
                if length >= limits.PICKLE_BYTES:
                    message = f"The pickle in {self._file.uri} is over the limit of {limits.PICKLE_BYTES:,} bytes."
                    raise ConversionError("limit_exceeded", message) from None
                length *= 8

    def _parse(self, data: bytes) -> tuple[Any, list[Any], int]:
        values, position = [], 0
        for _ in range(5):
            value, position = load_torch_pickle(data, self._file.uri, position, self._note)
            values.append(value)
        magic, _version, _system, root, keys = values  # the data is little-endian whatever the system was
        if magic != MAGIC or not isinstance(keys, list):
            raise self._damaged("its pickles are not those of torch.save")
        return root, keys, position

    def _note(self, storage: StorageRef) -> None:
        self._storages.setdefault(storage.key, storage)

    def _damaged(self, why: str) -> ConversionError:
        return ConversionError("corrupt_checkpoint", f"{self._file.uri} is damaged: {why}. Copy it again.")
