"""Finds what a source names, and the reader for it."""

from dataclasses import replace

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe.runs import choose_save, is_tracked, run_in
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge.storage import File, Folder, Storage, locations
from ckptforge.storage.file_names import CONFIG, INDEX_SUFFIX
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.base import with_base
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.dcp.reader import read_accelerate
from ckptforge_workers.readers.deepspeed.reader import read_deepspeed
from ckptforge_workers.readers.megatron.reader import read_if_megatrons, read_megatron
from ckptforge_workers.readers.megatron.verl import refuse_bare_step
from ckptforge_workers.readers.meta.consolidated import read_consolidated
from ckptforge_workers.readers.meta.titan import read_titan_or_dcp
from ckptforge_workers.readers.parts import refuse_broken_links, refuse_unfinished
from ckptforge_workers.readers.reuse import read_saved_model
from ckptforge_workers.readers.sharded_safetensors import read_sharded_safetensors
from ckptforge_workers.readers.side_files import find_lineage, find_side_files
from ckptforge_workers.readers.translation import translated
from ckptforge_workers.readers.verl.reader import read_verl
from ckptforge_workers.readers.weight_files import read_file


def _read_distributed(folder: Folder, source: Source) -> Checkpoint | None:
    """Only `.metadata` tells whose it is, and that is too large to read twice."""
    saved = DistributedCheckpoint.find(folder)
    return (read_if_megatrons(saved, source) or read_titan_or_dcp(saved, source)) if saved else None


# The first that knows a folder reads it; the others return None. `Origin.folders` may say where side files are.
READERS = (
    read_deepspeed,
    read_verl,
    read_megatron,
    read_consolidated,
    read_sharded_safetensors,
    _read_distributed,
    refuse_bare_step,
    read_saved_model,
    read_accelerate,
)


def open_source(
    source: Source, storage: Storage, *, config_will_do: bool = False, facts_will_do: bool = False
) -> Checkpoint:
    checkpoint = read_source(source, storage, config_will_do)
    base = open_source(source.base, storage, config_will_do=True) if source.base else None
    checkpoint = translated(checkpoint, base, facts_will_do)
    if base:
        checkpoint = with_base(checkpoint, base)
    limits.require_within(len(checkpoint.tensors), limits.TENSORS, f"The number of tensors in {source.uri}")
    return checkpoint


def read_source(source: Source, storage: Storage, config_will_do: bool = False) -> Checkpoint:
    """The source itself, with its side files and without its base. A base may be a folder with no weights."""
    found = _locate(source.uri, storage)
    if source.checkpoint is not None or (isinstance(found, Folder) and is_tracked(found) and not source.tag):
        found, source = choose_save(found, source)
    if isinstance(found, File):
        if source.tag is not None:
            message = f"{found.uri} is a file, so it has no tag {source.tag!r}. Give a DeepSpeed checkpoint's folder."
            raise ConversionError("source_not_found", message)
        folder = storage.folder_above(found.uri)
        single_file = None if found.name.endswith(INDEX_SUFFIX) else found.name
        return _with_surroundings(read_file(found, source, folder), folder, single_file)
    checkpoint = _read_any(found, source)
    if checkpoint is None and source.checkpoint is None and run_in(found):
        found, source = choose_save(found, source)
        checkpoint = _read_any(found, source)
    if checkpoint is None and config_will_do and CONFIG in found.file_names:
        return _with_surroundings(Checkpoint({}, Origin(source, "config")), found, None)
    if checkpoint is None:
        contents = listing([f"{name}/" for name in found.folder_names] + found.file_names) or "nothing"
        message = f"{found.uri} holds no checkpoint. It holds: {contents}. Give the checkpoint's own folder or file."
        raise ConversionError("unsupported_format", message)
    return checkpoint


def _locate(location: str, storage: Storage) -> File | Folder:
    try:
        return storage.locate(location)
    except ConversionError as error:
        uri = locations.normalize(location)
        if error.code != "source_not_found" or not (above := storage.folder_above(uri)):
            raise
        refuse_broken_links(above, lambda name: name == locations.name(uri))
        hint = did_you_mean(locations.name(uri), above.folder_names + above.file_names)
        raise ConversionError(error.code, error.message + hint) from None


def _read_any(folder: Folder, source: Source) -> Checkpoint | None:
    refuse_unfinished(folder)
    checkpoint = next(filter(None, (read(folder, source) for read in READERS)), None)
    return checkpoint and _with_surroundings(checkpoint, (*checkpoint.origin.folders, folder)[0], None)


def _with_surroundings(checkpoint: Checkpoint, folder: Folder | None, single_file: str | None) -> Checkpoint:
    if folder is None:
        return checkpoint
    origin = replace(checkpoint.origin, folders=(folder,))
    return replace(checkpoint, origin=origin, files=find_side_files(folder), lineage=find_lineage(folder, single_file))
