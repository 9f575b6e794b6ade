"""A distributed checkpoint's folder as one state dict."""

from typing import Any

from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge.storage.file_names import ACCELERATE_FOLDER
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.state_dicts import TOP_LEVEL, find_state_dict


def read_dcp(folder: Folder, source: Source) -> Checkpoint | None:
    """None when `folder` is not such a checkpoint."""
    saved = DistributedCheckpoint.find(folder)
    return read_state_dict(saved, saved.saved_object(), source) if saved else None


def read_state_dict(saved: DistributedCheckpoint, root: dict[Any, Any], source: Source) -> Checkpoint:
    """`root` is the saved object, or a part of it."""
    found = find_state_dict(root, source.key, saved.folder.uri)
    tensors = saved.tensors(ref.storage.key for ref in found.refs.values())
    resolved = source if found.key == TOP_LEVEL else source.model_copy(update={"key": found.key})
    origin = Origin(resolved, "dcp", {"ranks": saved.ranks}, findings=found.findings(saved.folder.name))
    return Checkpoint({name: tensors[ref.storage.key] for name, ref in found.refs.items()}, origin)


def read_accelerate(folder: Folder, source: Source) -> Checkpoint | None:
    inner = folder.folder(ACCELERATE_FOLDER)
    return read_dcp(inner, source) if inner else None
