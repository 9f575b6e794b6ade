"""verl's Megatron runs: `dist_ckpt` and `huggingface`, in a role's folder or in its `model`."""

from dataclasses import dataclass, replace

from ckptforge.errors import ConversionError
from ckptforge.storage import Folder
from ckptforge.storage.file_names import TRANSFORMER_CONFIG, holds_weights
from ckptforge_workers.readers.megatron.names import Save
from ckptforge_workers.readers.megatron.options import Options
from ckptforge_workers.readers.megatron.torch_dist import is_torch_dist, read_torch_dist
from ckptforge_workers.readers.verl.folders import ACTOR, EXPORT, step_facts

_SHARDS, _MODEL = "dist_ckpt", "model"


@dataclass(frozen=True)
class VerlSave:
    role: Folder  # actor or critic
    shards: Folder | None
    export: Folder | None

    def read_shards(self) -> Save | None:
        """None where verl put only the optimizer there, or nothing."""
        if self.shards is None or not self.shards.file_names:
            return None
        if not is_torch_dist(self.shards):
            message = f"{self.shards.uri} is unfinished, or in Megatron's format fsdp_dtensor: it lacks metadata.json."
            raise ConversionError("incomplete_checkpoint", f"{message} If {EXPORT} has weights, give that folder.")
        file = self.role.file(TRANSFORMER_CONFIG)
        save = read_torch_dist(self.shards, Options(file.read_json(), self.role.uri) if file else None)
        return save and replace(save, step=step_facts(self.role).get("step"))


def find_verl_save(folder: Folder) -> VerlSave | None:
    """From a step's folder, or any on the way down to the shards."""
    if folder.name == _SHARDS:
        holder = _above(folder)
    elif any(map(holds_weights, folder.file_names)):
        return None
    else:
        role = folder.folder(ACTOR) or folder
        holder = role.folder(_MODEL) or role
    if holder is None or not (_SHARDS in holder.folder_names or (holder.name == _MODEL and holder.folder(EXPORT))):
        return None
    role = (holder.name == _MODEL and _above(holder)) or holder
    return VerlSave(role, holder.folder(_SHARDS), holder.folder(EXPORT))


def _above(folder: Folder) -> Folder | None:
    return folder.storage.folder_above(folder.uri)
