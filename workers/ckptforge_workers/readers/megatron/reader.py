"""The rows of `READERS` for Megatron."""

from dataclasses import replace
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.megatron.families import Architecture
from ckptforge_workers.readers.megatron.names import Save
from ckptforge_workers.readers.megatron.rank_files import read_rank_files
from ckptforge_workers.readers.megatron.renaming import Renamed
from ckptforge_workers.readers.megatron.torch_dist import is_megatrons, read_distributed, require_readable
from ckptforge_workers.readers.megatron.trainers import nemo_weights, side_files_of
from ckptforge_workers.readers.megatron.verl import find_verl_save
from ckptforge_workers.readers.state_dicts import refuse_key
from ckptforge_workers.readers.translation import require_fitting, with_findings
from ckptforge_workers.readers.verl.folders import read_export


def read_megatron(folder: Folder, source: Source) -> Checkpoint | None:
    """Rank files, and the folders of verl and NeMo. None for any other."""
    if source.key is not None and ".metadata" in folder.file_names:
        return None
    if verl := find_verl_save(folder):
        save = verl.read_shards()
        if save is None:
            return read_export(verl.role, verl.export, source, "weights in dist_ckpt")
        return _checkpoint(save, source, verl.export or verl.role)
    weights = nemo_weights(folder)
    require_readable(weights or folder)
    if saved := weights and DistributedCheckpoint.find(weights):
        return read_if_megatrons(saved, source)
    save = read_rank_files(folder)
    return _checkpoint(save, source, side_files_of(folder)) if save else None


def read_if_megatrons(saved: DistributedCheckpoint, source: Source) -> Checkpoint | None:
    """With a `key`, it is left to be read as plain tensors."""
    if source.key is not None or not is_megatrons(saved):
        return None
    if not (save := read_distributed(saved)):
        message = f"{saved.folder.uri} holds none of a model's weights. Save the model too."
        raise ConversionError("incomplete_checkpoint", message)
    return _checkpoint(save, source, side_files_of(saved.folder))


def _checkpoint(save: Save, source: Source, side_files: Folder) -> Checkpoint:
    """Until there is a config, the whole tensors go by Megatron's names."""
    refuse_key(source, save.names.where)
    tensors = {piece.name: piece.tensor for piece in save.pieces}
    if len(tensors) < len(save.pieces):
        raise ConversionError("corrupt_checkpoint", f"{save.names.where} holds some of its weights twice.")
    facts = {**save.facts, "step": save.step} if type(save.step) is int else save.facts
    findings = tuple(save.names.findings())
    origin = Origin(source, "megatron", facts, (side_files,), findings=findings, translate=partial(_translated, save))
    return Checkpoint(tensors, origin)


def _translated(save: Save, checkpoint: Checkpoint) -> Checkpoint:
    model = Architecture(checkpoint.config, save.names.where)
    save.options.require_sizes_of(model)
    renamed = Renamed(save, model)
    checkpoint = replace(checkpoint, tensors=renamed.tensors, as_saved=True)
    require_fitting(checkpoint, save.names.where)
    return with_findings(checkpoint, *save.options.doubts_about(model), *renamed.findings)
