"""A Trainer does not empty its checkpoint-N, so one folder may hold the weights of two runs."""

from contextlib import suppress
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder
from ckptforge.storage.file_names import MODEL_FILES
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import doubt
from ckptforge_workers.readers.samples import unlike_their_masters
from ckptforge_workers.readers.weight_files import read_folder

_ROUNDING = 2**-7  # either may have been rounded to 16 bits


def compared_with_saved_model(sharded: Checkpoint, folder: Folder) -> Checkpoint:
    """With a doubt, if the Trainer's whole model beside these rank files has other values."""
    if "trainer_state.json" not in folder.file_names or set(MODEL_FILES[:2]).isdisjoint(folder.file_names):
        return sharded
    saved = None
    with suppress(ConversionError):  # under ZeRO-3 it may be a stub
        saved = read_folder(folder, Source(uri=folder.uri))
    theirs, ours = saved.tensors if saved else {}, sharded.tensors
    both = {name: item for name, item in ours.items() if name in theirs and item.shape == theirs[name].shape}
    floats = {name: item for name, item in both.items() if item.is_float and theirs[name].is_float}
    if not (unlike := unlike_their_masters(theirs, floats, folder, _ROUNDING)):
        return sharded
    finding = f"The rank files in {folder.uri} and the model beside them differ in {listing(unlike, 2)}."
    advice = "They may be of two runs: give the one that you mean, the tag's folder or the model's file."
    findings = (*sharded.origin.findings, doubt("masters_differ", f"{finding} {advice}"))
    return replace(sharded, origin=replace(sharded.origin, findings=findings))
