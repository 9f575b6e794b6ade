"""Named lazy tensors with their side files: what readers make, steps change and writers write."""

import json
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.documents import parse_json_object
from ckptforge.schemas.manifest import LineageEntry
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.findings import Finding
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.tensors.dtypes import DType

Json = dict[str, Any]
SideFile = File | bytes
_configs: WeakKeyDictionary[File, Json] = WeakKeyDictionary()  # every changed checkpoint would fetch its config anew


@dataclass(frozen=True)
class Origin:
    """What a reader learned beyond the tensors."""

    source: Source  # with the tag, key and checkpoint number that were chosen
    format: str
    facts: Mapping[str, int | str] = field(default_factory=dict)  # stage, ranks, step and the like
    folders: tuple[Folder, ...] = ()  # where side files are looked for, nearest first
    trained_dtype: DType | None = None
    frozen_excluded: bool = False  # saved without its frozen tensors, and nothing has supplied them
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of a safetensors file
    findings: tuple[Finding, ...] = ()
    unsaved: tuple[str, ...] = ()  # tensors that it names without values, which the base must have
    adapter_config: File | None = None  # where a trainer keeps its LoRA settings, if not beside the weights
    # Gives the tensors transformers' names and layout, once there is a config: the checkpoint's own or its base's.
    translate: "Callable[[Checkpoint], Checkpoint] | None" = None

    def beside(self, name: str) -> File | None:
        """A file next to the weights, whether or not it is one that comes along."""
        return next(filter(None, (folder.file(name) for folder in self.folders)), None)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Never changed in place: each `with_` method returns a new one."""

    tensors: Mapping[str, LazyTensor]
    origin: Origin
    files: Mapping[str, SideFile] = field(default_factory=dict)
    lineage: tuple[LineageEntry, ...] = ()
    unedited_config: Json | None = None  # the config that steps have edited, where that is not the stored one
    as_saved: bool = False  # its names are likelier to be those that transformers saves than those in memory
    dequantized_from: frozenset[str] = frozenset()  # the schemes on whose steps its values lay

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """config.json, for reading; empty when there is none. To change it, use `json` and `with_json`."""
        return self.json(CONFIG) or {}

    def read(self, name: str) -> bytes:
        file = self.files[name]
        return file.read_all() if isinstance(file, File) else file

    def json(self, name: str) -> Json | None:
        """A side file, parsed afresh, so that the caller may edit it."""
        file = self.files.get(name)
        if file is None:
            return None
        if not isinstance(file, File):
            return parse_json_object(file, name)
        if name != CONFIG:
            return file.read_json()
        if file not in _configs:
            _configs[file] = file.read_json()
        return deepcopy(_configs[file])

    def with_json(self, name: str, document: Json) -> Self:
        if json.dumps(document) == json.dumps(self.json(name)):  # unlike ==, this tells 4 from 4.0 and true from 1
            return self
        return self.with_files({name: dump_json(document)})

    def with_files(self, files: Mapping[str, SideFile]) -> Self:
        """These side files, added to the others or in their place."""
        return replace(self, files={**self.files, **files})

    def with_tensors(self, tensors: Mapping[str, LazyTensor] | Iterable[tuple[str, LazyTensor]]) -> Self:
        """Exactly these tensors. Two under one name are refused."""
        named: dict[str, LazyTensor] = {}
        for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
            if name in named:
                message = f"Two tensors would be named {name}. Rename or drop one of them first."
                raise ConversionError("invalid_recipe", message)
            named[name] = tensor
        return replace(self, tensors=named)

    def without(self, names: Iterable[str]) -> Self:
        gone = set(names)
        return replace(self, tensors={name: tensor for name, tensor in self.tensors.items() if name not in gone})

    def with_changed(self, names: Iterable[str], change: Callable[[LazyTensor], LazyTensor]) -> Self:
        """Apply `change` to the named tensors. Those that were tied to each other stay tied."""
        names = list(names)
        changed = {tensor: change(tensor) for tensor in dict.fromkeys(self.tensors[name] for name in names)}
        return self.with_tensors({**self.tensors, **{name: changed[self.tensors[name]] for name in names}})

    def ties(self) -> list[list[str]]:
        """Groups of names that share one tensor."""
        groups: dict[LazyTensor, list[str]] = {}
        for name, tensor in self.tensors.items():
            groups.setdefault(tensor, []).append(name)
        return [names for names in groups.values() if len(names) > 1]


def dump_json(document: Json) -> bytes:
    return (json.dumps(document, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
