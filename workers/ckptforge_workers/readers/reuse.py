"""A Trainer does not empty its checkpoint-N, so one folder may hold the weights of two runs."""

from contextlib import suppress
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge.storage.file_names import ACCELERATE_FOLDER, MODEL_FILES, TRAINER_STATE
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import doubt
from ckptforge_workers.naming import unwrap
from ckptforge_workers.readers.dcp.reader import read_accelerate
from ckptforge_workers.readers.samples import Tensors, unlike_their_masters
from ckptforge_workers.readers.weight_files import read_folder

_ROUNDING = 2**-7  # either may have been rounded to 16 bits


def compared_with_saved_model(sharded: Checkpoint, folder: Folder) -> Checkpoint:
    """With a doubt, if the Trainer's whole model beside these rank files has other values."""
    if TRAINER_STATE not in folder.file_names or set(MODEL_FILES[:2]).isdisjoint(folder.file_names):
        return sharded
    saved = None
    with suppress(ConversionError):  # under ZeRO-3 it may be a stub
        saved = read_folder(folder, Source(uri=folder.uri))
    if not (unlike := _unlike_in_values(saved.tensors if saved else {}, sharded.tensors, folder)):
        return sharded
    finding = f"The rank files in {folder.uri} and the model beside them differ in {listing(unlike, 2)}."
    return _doubted(sharded, finding, "the tag's folder")


def read_saved_model(folder: Folder, source: Source) -> Checkpoint | None:
    """As `read_folder`, with a doubt if FSDP's shards beside it are of another model. A Trainer saves only one."""
    saved, sharded = read_folder(folder, source), None
    if saved and TRAINER_STATE in folder.file_names:
        with suppress(ConversionError):  # they may have been thinned out once they were merged
            sharded = read_accelerate(folder, Source(uri=folder.uri))
    if not (saved and sharded):
        return saved
    ours, theirs = ({unwrap(name): item for name, item in each.tensors.items()} for each in (saved, sharded))
    shared = [name for name in ours if name in theirs]
    reshaped = [name for name in shared if ours[name].shape != theirs[name].shape]
    if not (unlike := (reshaped or _unlike_in_values(ours, theirs, folder)) if shared else list(ours)):
        return saved
    finding = f"The model in {folder.uri} and the {ACCELERATE_FOLDER} beside it differ in {listing(unlike, 2)}."
    return _doubted(saved, finding, "that folder")


def _unlike_in_values(saved: Tensors, sharded: Tensors, folder: Folder) -> list[str]:
    both = {name: item for name, item in sharded.items() if name in saved and item.shape == saved[name].shape}
    floats = {name: item for name, item in both.items() if item.is_float and saved[name].is_float}
    return unlike_their_masters(saved, floats, folder, _ROUNDING)


def _doubted(checkpoint: Checkpoint, finding: str, other: str) -> Checkpoint:
    advice = f"They may be of two runs: give the one that you mean, {other} or the model's file."
    findings = (*checkpoint.origin.findings, doubt("masters_differ", f"{finding} {advice}"))
    return replace(checkpoint, origin=replace(checkpoint.origin, findings=findings))
