"""Where an output's files go."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ValidationError

from ckptforge.errors import ConversionError, tolerating
from ckptforge.publication.records import Record, record_name
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage import File, Storage, locations
from ckptforge.storage.file_names import manifest_name, marker_name, single_file_of
from ckptforge.storage.store import Entry, Store, WritableStore

if TYPE_CHECKING:
    from ckptforge.storage.hub_branch import Branch

M = TypeVar("M", bound=BaseModel)
_MOST_READS = 10  # of a record that is replaced between the look at it and the read


@dataclass(frozen=True)
class Target:
    """An output location. Reading it here does not count as reading a source."""

    uri: str
    storage: Storage

    @property
    def single_file(self) -> str | None:
        return single_file_of(self.uri)

    @property
    def folder(self) -> str:
        return (locations.parent(self.uri) or self.uri) if self.single_file else self.uri

    @property
    def manifest_name(self) -> str:
        return manifest_name(self.single_file)

    @property
    def marker_name(self) -> str:
        return marker_name(self.manifest_name)

    def record(self, attempt: str, kind: Record) -> str:
        return record_name(self.manifest_name, attempt, kind)

    @property
    def reader(self) -> Store:
        """Also for a place that takes no uploads one by one."""
        return self.storage.output_store(self.uri)

    @property
    def store(self) -> WritableStore:
        return self.storage.writable_store(self.uri)

    def branch(self) -> "Branch | None":
        return self.reader.branch(self.uri)

    def locate(self, name: str) -> str:
        """Names also come from old manifests and markers, which anyone may have edited."""
        if {"", ".", ".."} & set(re.split(r"[/\\]", name)) or "\0" in name:
            raise ConversionError("corrupt_checkpoint", f"A record in {self.folder} names a file outside it: {name!r}.")
        uri = locations.join(self.folder, name)
        self.storage.output_store(uri)
        return uri

    def file_names(self) -> list[str]:
        listing = self.reader.children(self.folder)
        return list(listing.files) if listing else []

    def read_entry(self, name: str) -> tuple[Entry, bytes] | None:
        uri = self.locate(name)
        for _ in range(_MOST_READS):
            if (entry := self.reader.stat(uri)) is None:
                return None
            with tolerating("source_changed"):
                return entry, File(entry, self.reader, Storage()).read_all()
        raise ConversionError("storage_error", f"Could not read {uri}: the store keeps serving another version of it.")

    def read(self, name: str) -> bytes | None:
        found = self.read_entry(name)
        return found[1] if found else None

    def read_record(self, name: str, kind: type[M]) -> M | None:
        data = self.read(name)
        try:
            return None if data is None else kind.model_validate_json(data)
        except ValidationError:
            message = f"{self.locate(name)} is damaged. Delete it if nothing is writing there."
            raise ConversionError("output_exists", message) from None

    def manifest(self) -> Manifest | None:
        data = self.read(self.manifest_name)
        return None if data is None else Manifest.parse(data, self.locate(self.manifest_name))

    def require_apart_from_sources(self, names: Iterable[str]) -> None:
        sources = {locations.real(uri): uri for uri in self.storage.opened}
        for name in names:
            if source := sources.get(locations.real(self.locate(name))):
                raise ConversionError("invalid_recipe", f"The output would overwrite {source}. Choose a new location.")

    def sync(self, names: Iterable[str]) -> None:
        for folder in {self.locate(name).rpartition("/")[0] or "/" for name in names}:
            self.store.sync_folder(folder)
