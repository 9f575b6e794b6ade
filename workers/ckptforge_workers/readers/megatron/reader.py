"""The row of `READERS` for Megatron."""

from dataclasses import replace
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge.storage.file_names import CONFIG, TRACKER
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.readers.megatron.families import Architecture
from ckptforge_workers.readers.megatron.names import Save
from ckptforge_workers.readers.megatron.rank_files import read_rank_files
from ckptforge_workers.readers.megatron.renaming import Renamed
from ckptforge_workers.readers.megatron.torch_dist import is_torch_dist, read_torch_dist
from ckptforge_workers.readers.megatron.verl import find_verl_save


def read_megatron(folder: Folder, source: Source) -> Checkpoint | None:
    """None when `folder` is not Megatron's. With a `key`, `torch_dist` is left to be read as plain tensors."""
    if source.key is not None:
        return None
    if verl := find_verl_save(folder):
        save = verl.read_shards()
        return _checkpoint(save, source, verl.export or verl.role) if save else verl.read_export(source)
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
    findings = (*checkpoint.origin.findings, *save.options.doubts_about(model), *renamed.findings)
    origin = replace(checkpoint.origin, findings=findings)
    checkpoint = replace(checkpoint, tensors=renamed.tensors, origin=origin, as_saved=True)
    _require_whole(checkpoint, save.names.where)
    return checkpoint


def _require_whole(checkpoint: Checkpoint, where: str) -> None:
    """Megatron saves every weight, so what is absent was lost. A base's untrained values must not take its place."""
    view = view_of(checkpoint)
    if view.model is None:
        assert view.undescribed
        message = f"The config for {where} is not that of a plain model: {view.undescribed.reason}."
        raise ConversionError("unsupported_feature", f"{message} Give the config of the model that was trained.")
    unmade = [name for item in view.placement.conversions if item.fault for name in item.results]
    if missing := view.missing + unmade:
        message = f"{where} lacks {listing(missing, 4)}, which the config's model has."
        raise ConversionError("incomplete_checkpoint", f"{message} Check that all ranks are there, and the config.")
    for name in view.misshapen:
        shape, wanted = view.shapes[name], view.model.shapes[name]
        # The gate fits a config to the number of tokens or labels.
        if name.startswith("model.layers.") or shape[1:] != wanted[1:]:
            message = f"{name} in {where} is {list(shape)}, where the config makes it {list(wanted)}."
            raise ConversionError("shape_mismatch", f"{message} Check that all ranks are there, and the config.")
