"""The part of a preparation that can be stored, so that another process can tell whether it has made the same one."""

import hashlib
import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any, Self

from pydantic import BaseModel

from ckptforge.recipe import Recipe
from ckptforge.schemas.manifest import Outcome
from ckptforge.storage import Storage, locations
from ckptforge.storage.file_names import DEEPSPEED_POINTERS, TRACKER
from ckptforge_workers.description.client import answerer
from ckptforge_workers.streaming.files import OutputFile

_POINTERS = (*DEEPSPEED_POINTERS, TRACKER)  # they only chose the save that the recipe now names, and may have moved on


class Blueprint(BaseModel):
    """Two with one digest write the same bytes."""

    recipe: dict[str, Any]  # with the save, the tag and the key that were chosen
    sizes: dict[str, int]  # of each file
    sources: dict[str, str]  # the version of each file that was opened
    warnings: list[str]
    digest: str

    @classmethod
    def of(cls, outcome: Mapping[str, Any], files: Mapping[str, OutputFile], storage: Storage, arithmetic: str) -> Self:
        sources = sorted(uri for uri in storage.opened if locations.name(uri) not in _POINTERS)
        # These say nothing of the bytes, and a second run may well differ in them.
        incidental = {"recipe": {"output": {"if_exists"}}, "sources": True, "warnings": True}
        digest = hashlib.sha256(answerer() + arithmetic.encode())
        digest.update(Outcome(**outcome).model_dump_json(exclude=incidental).encode())  # type: ignore[arg-type]
        sizes = {name: file.size for name, file in files.items()}
        digest.update(json.dumps([sizes, {uri: storage.fingerprint(uri) for uri in sources}]).encode())
        for file in files.values():
            for piece in file.pieces:
                digest.update(piece if isinstance(piece, bytes) else b"")
        versions = {uri: storage.opened[uri].version for uri in sources}
        known = {name: outcome[name] for name in ("recipe", "warnings")}
        return cls(**known, sizes=sizes, sources=versions, digest=digest.hexdigest())

    def follow(self, storage: Storage) -> Recipe:
        """The recipe to prepare again from, with a storage that then reads what was read before."""
        self._pin(storage)
        return Recipe.parse(self.recipe)

    def has_its_sources(self, storage: Storage) -> bool:
        """If not, its choices were made and checked for other files."""
        self._pin(storage)

        def is_unchanged(uri: str) -> bool:
            entry = storage.store(uri).stat(uri)
            return entry is not None and entry.version == self.sources[uri]

        by_store = groupby(self.sources, storage.store)
        return all(all(store.for_each(is_unchanged, uris)) for store, uris in by_store)

    def _pin(self, storage: Storage) -> None:
        for uri, version in self.sources.items():
            storage.store(uri).pin(uri, version)

    def open_the_rest(self, storage: Storage) -> None:
        """Some files are read only to check a choice, which the recipe now makes. They count if they have changed."""
        for uri in self.sources.keys() - storage.opened.keys():
            storage.file(uri)
