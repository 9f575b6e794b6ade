"""The row of `READERS` for Megatron."""

from dataclasses import replace
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge.storage.file_names import CONFIG, TRACKER
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.megatron.families import Architecture
from ckptforge_workers.readers.megatron.names import Save
from ckptforge_workers.readers.megatron.rank_files import read_rank_files
from ckptforge_workers.readers.megatron.renaming import Renamed
from ckptforge_workers.readers.megatron.torch_dist import is_torch_dist, read_torch_dist
from ckptforge_workers.readers.megatron.verl import find_verl_save
from ckptforge_workers.readers.state_dicts import refuse_key
from ckptforge_workers.readers.translation import require_fitting, with_findings
from ckptforge_workers.readers.verl.folders import read_export


def read_megatron(folder: Folder, source: Source) -> Checkpoint | None:
    """None when `folder` is not Megatron's. With a `key`, `torch_dist` is left to be read as plain tensors."""
    if source.key is not None and ".metadata" in folder.file_names:
        return None
    if verl := find_verl_save(folder):
        save = verl.read_shards()
        if save is None:
            return read_export(verl.role, verl.export, source, "weights in dist_ckpt")
        return _checkpoint(save, source, verl.export or verl.role)
    if is_torch_dist(folder):
        if not (save := read_torch_dist(folder)):
            raise ConversionError("incomplete_checkpoint", f"{folder.uri} holds none of a model's weights.")
    elif not (save := read_rank_files(folder)):
        return None
    # Some trainers copy the config and the tokenizer to the run's folder.
    run = None if CONFIG in folder.file_names else folder.storage.folder_above(folder.uri)
    return _checkpoint(save, source, run if run and {CONFIG, TRACKER} <= run.listing.files.keys() else folder)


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
