"""A distributed checkpoint's entries, for the readers of the frameworks that save one."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge_workers.readers.dcp.chunks import Chunks, Kind, Layout, read_layout
from ckptforge_workers.readers.dcp.metadata import FAULTS, Metadata, Place
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer
from ckptforge_workers.readers.torch_save.torch_file import ZipArchive
from ckptforge_workers.tensors import LazyTensor, Stored, dtypes, zeros
from ckptforge_workers.tensors.mosaic import Mosaic, tiling_of

_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")


class DistributedCheckpoint:
    """`entries` has each tensor's shape and dtype, and `objects` the other names. Only what is asked for is opened.

    A layer or an expert of a stacked tensor is a `window` of it, or a `narrow` on its first axis. Either costs
    nothing, and reads only its own bytes. (`narrow` on a later axis reads whole rows.)
    """

    def __init__(self, folder: Folder, metadata: File) -> None:
        self.folder, self._uri = folder, metadata.uri
        with self._understood():
            self._metadata = Metadata(metadata)
        self.entries, self.objects = self._metadata.tensors, self._metadata.objects
        self.ranks = len({named[1] for name in self._metadata.file_names if (named := _DATA_FILE.fullmatch(name))})
        self._files: dict[int, Stored] = {}
        self._layouts: dict[Kind, Layout] = {}

    @classmethod
    def find(cls, folder: Folder) -> Self | None:
        """None when `folder` is not such a checkpoint."""
        names = folder.file_names
        has_data = any(name.endswith(".distcp") for name in names)
        only_metadata = ".metadata" in names and all(name.startswith(".") for name in names)
        if not (has_data or only_metadata):
            return None
        if file := folder.file(".metadata"):
            return cls(folder, file)
        if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
            message = f"{folder.uri} has metadata for each rank, as saved with use_collectives=False."
            raise ConversionError("unsupported_feature", f"{message} Save it without that.")
        message = f"{folder.uri} lacks .metadata. The save did not finish, or a copy skipped the file for being hidden."
        raise ConversionError("incomplete_checkpoint", message)

    def saved_object(self) -> dict[Any, Any]:
        """The nested dict that was saved. Tensors are references, whose storage key is the entry's name."""
        with self._understood():
            return self._metadata.saved_object()

    def load_object(self, name: str) -> Any:
        """One of `objects`, as `TorchFile.root` would give it."""
        with self._understood():
            file, offset, length = self._metadata.place_of_object(name)
        self._open({file: offset + length})
        return ZipArchive(self._files[file].file, offset, length).root

    def tensors(self, names: Iterable[str]) -> dict[str, LazyTensor]:
        """Ask for all at once: the few requests that it takes then go side by side."""
        reaches: dict[int, int] = {}
        samples: dict[Kind, Place] = {}
        found = {name: self._chunks(name, reaches, samples) for name in names}
        self._open(reaches)

        def layout(kind: Kind) -> Layout:
            return read_layout(self._files[samples[kind].file].file, samples[kind].offset, kind)

        new = [kind for kind in samples if kind not in self._layouts]
        self._layouts.update(zip(new, self.folder.read_each(layout, new), strict=True))
        return {name: self._whole(name, *parts) for name, parts in found.items()}

    def _chunks(
        self, name: str, reaches: dict[int, int], samples: dict[Kind, Place]
    ) -> tuple[Chunks | None, set[Kind]]:
        """Notes how far each file must reach, and one chunk of each kind."""
        shape, dtype = self.entries[name]
        if 0 in shape:
            return None, set()
        with self._understood():
            places = self._metadata.chunks(name)
        tiling = tiling_of(shape, tuple(places))
        if tiling is None:
            message = f"The chunks of {name} in {self.folder.uri} leave gaps or overlap. Were all ranks saved?"
            raise ConversionError("incomplete_checkpoint", message)
        kinds = {(dtype, box.shape, place.length): place for box, place in places.items()}
        samples.update(kinds)
        for file, offset, length in places.values():
            reaches[file] = max(reaches.get(file, 0), offset + length)
        return Chunks(tiling, dtype, iter(places.values()), self._files, self._layouts), set(kinds)

    def _whole(self, name: str, chunks: Chunks | None, kinds: set[Kind]) -> LazyTensor:
        if chunks is None:
            return zeros(*self.entries[name])
        grain = max(self._layouts[kind].grain for kind in kinds)
        return Mosaic(chunks.tiling, chunks.dtype, chunks.part, part_grain=grain)

    def _open(self, reaches: dict[int, int]) -> None:
        names = {number: self._metadata.file_names[number] for number in reaches}
        if outside := sorted(name[:200] for name in names.values() if "/" in name):
            raise ConversionError("corrupt_checkpoint", f"{self._uri} points outside its folder: {outside[0]}.")
        files = {number: file for number, name in names.items() if (file := self.folder.file(name))}
        if missing := sorted(name for number, name in names.items() if number not in files):
            message = f"{self.folder.uri} lacks {listing(missing)}, which .metadata lists."
            raise ConversionError("incomplete_checkpoint", f"{message} Copy the files of every node.")
        for number, file in files.items():
            refuse_lfs_pointer(file)
            file.require_range(0, reaches[number])
            self._files.setdefault(number, Stored(file, 0, (file.size,), dtypes.uint8))

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except FAULTS as error:
            message = f"{self._uri} is damaged: it does not describe a distributed checkpoint. Copy it again."
            raise ConversionError("corrupt_checkpoint", message) from error
