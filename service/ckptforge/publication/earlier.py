"""What is in an output's place already, and whether it may go."""

from collections.abc import Collection
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest, WrittenFile
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Storage
from ckptforge.storage.file_names import hides, is_looked_for
from ckptforge.storage.reading import describe_change
from ckptforge.storage.store import Entry


class Found(NamedTuple):
    versions: dict[str, str]  # of each file that the new output takes the place of
    manifest: Manifest | None = None


class EarlierOutput:
    def __init__(self, target: Target, new_names: Collection[str], replacement: Replacement) -> None:
        self._target, self._new_names, self._replacement = target, new_names, replacement
        self._unchanged: set[tuple[Entry, str]] = set()

    def find(self) -> Found:
        """Refuses to touch or to hide any file but its own."""
        target = self._target
        present = self._present_beside() if target.single_file else self._present_inside()
        if not present:
            return Found({})
        if (stored := target.read_entry(target.manifest_name)) is None:
            message = f"{target.uri} already holds {listing(sorted(present))}, which ckptforge did not write."
            raise ConversionError("output_exists", f"{message} Choose a new location or an empty folder.")
        record, data = stored
        earlier = Manifest.parse(data, record.uri)
        earlier_names = [file.name for file in earlier.files]
        target.require_apart_from_sources(earlier_names)
        self._replacement.require_allowed(earlier, target.uri)
        in_the_way = {name for name in present if name in self._new_names or is_looked_for(name)}
        if foreign := sorted(in_the_way.difference(earlier_names)):
            message = f"{target.uri} holds {listing(foreign)}, which the earlier output did not write."
            raise ConversionError("output_exists", f"{message} Move that away, or choose a new location.")
        entries = target.reader.for_each(lambda file: self._as_written(file, earlier), earlier.files)
        found = {name: entry.version for name, entry in zip(earlier_names, entries, strict=True) if entry}
        return Found(found | {target.manifest_name: record.version}, earlier)

    def _as_written(self, file: WrittenFile, earlier: Manifest) -> Entry | None:
        """A file without its stamp may only have been copied, so it is read and hashed. None if it is gone."""
        store, uri = self._target.reader, self._target.locate(file.name)
        entry = store.stamped(uri, earlier.stamps[file.name]) if file.name in earlier.stamps else None
        if entry and entry.size == file.size:
            return entry
        entry = store.stat(uri)
        if entry and (entry, file.sha256) not in self._unchanged:
            if change := describe_change(File(entry, store, Storage()), file):
                message = f"{uri} has changed since ckptforge wrote it: it {change}. Replacing would destroy that."
                raise ConversionError("output_exists", f"{message} Move or delete it, or choose a new location.")
            self._unchanged.add((entry, file.sha256))
        return entry

    def _present_beside(self) -> set[str]:
        target, name = self._target, str(self._target.single_file)
        if target.reader.children(target.uri):
            raise ConversionError("output_exists", f"{target.uri} is a folder. Choose another file name.")
        neighbours = target.file_names()
        if name not in neighbours and (hidden := [other for other in neighbours if hides(name, other)]):
            message = f"Loaders would take {target.uri} instead of {listing(hidden)}, which is in that folder."
            raise ConversionError("output_exists", f"{message} Choose another folder or file name.")
        return {name, target.manifest_name}.intersection(neighbours)

    def _present_inside(self) -> set[str]:
        target, store = self._target, self._target.reader
        found = store.children(target.uri)
        if found is None:
            if store.stat(target.uri):
                raise ConversionError("output_exists", f"{target.uri} is a file. Choose a new location.")
            return set()
        present = {name for name in found.files if not name.startswith(".")}
        for folder in found.folders:
            if any(name.startswith(f"{folder}/") for name in self._new_names):
                inner = store.children(target.locate(folder))
                present |= {f"{folder}/{name}" for name in (inner.files if inner else ())}
            elif not folder.startswith("."):
                present.add(folder)
        return present - {target.marker_name}
