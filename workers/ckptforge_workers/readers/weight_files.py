"""Plain weights: one file, or the files that a model folder holds."""

import re
from functools import partial
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe.runs import saves_in
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import (
    ACCELERATE_FOLDER,
    ADAPTER_FILES,
    INDEX_SUFFIX,
    MODEL_FILES,
    SHARD,
    SIDE_FILE,
    TRAINING_STATE,
    holds_weights,
)
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.findings import Finding
from ckptforge_workers.readers import parts, shards
from ckptforge_workers.readers.safetensors_file import read_safetensors
from ckptforge_workers.readers.sniffing import is_checkpoint, sniff
from ckptforge_workers.readers.state_dicts import TOP_LEVEL, find_state_dict, refuse_key
from ckptforge_workers.readers.torch_save.torch_file import TorchFile

_NOT_WEIGHTS = re.compile(rf"\..*|.*\.(json|txt|md|py|ya?ml|log|zip|npz)|{TRAINING_STATE.pattern}")
_MOST_SNIFFED = 32
_FACTS = {"global_step": "step", "global_steps": "step", "step": "step", "epoch": "epoch"}


def read_file(file: File, source: Source, folder: Folder | None = None) -> Checkpoint:
    """A file that has to be a whole model, or the index of one. `folder` is the one that holds it."""
    if folder:
        parts.refuse_unfinished(folder)
        parts.refuse_unfinished(folder, file.name)
        if file.name.endswith(INDEX_SUFFIX):
            return shards.read_indexed(folder, file, partial(_read_tensors, source))
    parts.refuse_part(file, folder)
    return _read_tensors(source, file)


def read_folder(folder: Folder, source: Source) -> Checkpoint | None:
    """None when the folder holds no weight files."""
    parts.refuse_broken_links(folder, holds_weights)
    names = _weight_names(folder)
    if len(names) > 1 or (names and SHARD.fullmatch(names[0])):
        if family := shards.numbered_family(names):
            return shards.read_numbered(folder, family, partial(_read_tensors, source))
        message = f"{folder.uri} holds several weight files: {listing(names)}. Give one of them as the source."
        raise ConversionError("ambiguous_input", message)
    file = folder.file(names[0]) if names else None
    return read_file(file, source, folder) if file else None


def _weight_names(folder: Folder) -> list[str]:
    present = [name for name in folder.file_names if holds_weights(name) and not SIDE_FILE.fullmatch(name)]
    for name in MODEL_FILES:
        if name in present:
            index = folder.file(name + INDEX_SUFFIX)
            is_one_of_the_shards = index and name in shards.read_index(index).values()
            return [name + INDEX_SUFFIX if is_one_of_the_shards else name]
    indexes = [name for name in present if name.endswith(INDEX_SUFFIX)]
    numbered = [name for name in present if SHARD.fullmatch(name)]
    adapters = [name for name in ADAPTER_FILES if name in present]
    return indexes or numbered or adapters[:1] or present or _unusually_named(folder)


def _unusually_named(folder: Folder) -> list[str]:
    """Such as model_best.pth.tar. A run's folder may hold any file beside its saves, so there none counts."""
    names = [name for name in folder.file_names if not (_NOT_WEIGHTS.fullmatch(name) or SIDE_FILE.fullmatch(name))]
    if saves_in(folder) or ACCELERATE_FOLDER in folder.folder_names or len(names) > _MOST_SNIFFED:
        return []
    return [name for name in names if (file := folder.file(name)) and is_checkpoint(file)]


def _read_tensors(source: Source, file: File) -> Checkpoint:
    kind = sniff(file)
    if kind == "safetensors":
        refuse_key(source, file.uri)
        tensors, metadata = read_safetensors(file)
        return Checkpoint(tensors, Origin(source, "safetensors", metadata=metadata), as_saved=True)
    saved = TorchFile(file, kind)
    parts.refuse_saved_part(file, saved.root, source)
    from_deepspeed = isinstance(saved.root, dict) and "ds_version" in saved.root
    found = find_state_dict(saved.root, source.key or ("module" if from_deepspeed else None), file.uri)
    findings = found.findings(file.name)
    if from_deepspeed:
        text = f"{file.name} has weights in training precision. For the master weights, give its folder."
        findings += (Finding("training_precision", text),)
    resolved = source if found.key == TOP_LEVEL else source.model_copy(update={"key": found.key})
    tensors = {name: saved.tensor(ref) for name, ref in found.refs.items()}
    origin = Origin(resolved, "torch", _facts(saved.root), findings=findings)
    return Checkpoint(tensors, origin, as_saved=bool(re.fullmatch(r"pytorch_model(-.*)?\.bin", file.name)))


def _facts(root: Any) -> dict[str, int]:
    entries = root if isinstance(root, dict) else {}
    return {fact: entries[name] for name, fact in _FACTS.items() if type(entries.get(name)) is int}
