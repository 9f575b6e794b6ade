"""verl's Megatron runs: `dist_ckpt` and `huggingface`, in a role's folder or in its `model`."""

import re
from dataclasses import dataclass, replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge.storage.file_names import TRANSFORMER_CONFIG, holds_weights
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.megatron.names import Save
from ckptforge_workers.readers.megatron.options import Options
from ckptforge_workers.readers.megatron.torch_dist import read_distributed, require_readable
from ckptforge_workers.readers.verl.folders import ACTOR, EXPORT, step_facts

_SHARDS, _MODEL = "dist_ckpt", "model"
_DATA_LOADER = re.compile(r"data(_[0-9]+)?\.pt")  # its state, in every step's folder


@dataclass(frozen=True)
class VerlSave:
    role: Folder  # actor or critic
    shards: Folder | None
    export: Folder | None

    def read_shards(self) -> Save | None:
        """None where verl put only the optimizer there, or nothing."""
        if self.shards is None or not self.shards.file_names:
            return None
        require_readable(self.shards)
        saved = DistributedCheckpoint.find(self.shards)
        if saved is None:
            raise ConversionError("incomplete_checkpoint", f"{self.shards.uri} lacks .metadata. Copy it again.")
        file = self.role.file(TRANSFORMER_CONFIG)
        save = read_distributed(saved, Options(file.read_json(), self.role.uri) if file else None)
        return save and replace(save, step=step_facts(self.role).get("step"))


def find_verl_save(folder: Folder) -> VerlSave | None:
    """From a step's folder, or any on the way down to the shards."""
    if folder.name == _SHARDS:
        holder = _above(folder)
    elif _has_weights(folder):
        return None
    else:
        role = folder.folder(ACTOR) or folder
        holder = role.folder(_MODEL) or role
    if holder is None:
        return None
    is_verls = holder.name == _MODEL or TRANSFORMER_CONFIG in holder.file_names
    if not (_SHARDS in holder.folder_names or (is_verls and EXPORT in holder.folder_names)):
        return None
    role = (holder.name == _MODEL and _above(holder)) or holder
    return VerlSave(role, holder.folder(_SHARDS), holder.folder(EXPORT))


def refuse_bare_step(folder: Folder, _source: Source) -> None:
    """Where no reader found the model, the data loader's state must not be taken for it."""
    is_step = ACTOR in folder.folder_names or folder.name.startswith("global_step_")
    if is_step and any(map(_DATA_LOADER.fullmatch, folder.file_names)) and not _has_weights(folder):
        message = f"{folder.uri} is a step of verl with no weights in a known layout."
        raise ConversionError("incomplete_checkpoint", f"{message} Was `model` among verl's save_contents?")


def _has_weights(folder: Folder) -> bool:
    return any(holds_weights(name) and not _DATA_LOADER.fullmatch(name) for name in folder.file_names)


def _above(folder: Folder) -> Folder | None:
    return folder.storage.folder_above(folder.uri)
