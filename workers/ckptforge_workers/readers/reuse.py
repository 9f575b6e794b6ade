"""Neither a Trainer nor `save_pretrained` empties its folder, so one folder may hold the weights of two runs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import Folder, locations
from ckptforge.storage.file_names import (
    ACCELERATE_FOLDER,
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    INDEX_SUFFIX,
    MODEL_FILES,
    TRAINER_STATE,
)
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import doubt
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.readers.dcp.reader import read_accelerate
from ckptforge_workers.readers.samples import Tensors, unlike_their_masters
from ckptforge_workers.readers.translation import with_findings
from ckptforge_workers.readers.weight_files import read_file, read_folder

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
    """As `read_folder`, with a doubt if shards beside it are of another model, or an adapter lies there."""
    saved = read_folder(folder, source)
    if saved is None:
        return None
    for name, sharded in _shards_beside(folder):
        ours, theirs = ({unwrap(key): item for key, item in each.tensors.items()} for each in (saved, sharded))
        shared = [key for key in ours if key in theirs]
        reshaped = [key for key in shared if ours[key].shape != theirs[key].shape]
        if unlike := (reshaped or _unlike_in_values(ours, theirs, folder)) if shared else list(ours):
            finding = f"The model in {folder.uri} and the {name} beside it differ in {listing(unlike, 2)}."
            saved = _doubted(saved, finding, name)
    return _with_adapter_noticed(saved, folder)


def _shards_beside(folder: Folder) -> Iterator[tuple[str, Checkpoint]]:
    """FSDP's in a Trainer's folder; and an index's, which `save_pretrained` writes without deleting a single file."""
    source = Source(uri=folder.uri)
    with suppress(ConversionError):  # they may have been thinned out once they were merged
        if TRAINER_STATE in folder.file_names and (sharded := read_accelerate(folder, source)):
            yield ACCELERATE_FOLDER, sharded
    with suppress(ConversionError):
        if (name := _first_of(MODEL_FILES, folder)) and (index := folder.file(name + INDEX_SUFFIX)):
            yield index.name, read_file(index, source, folder)


def _first_of(names: Iterable[str], folder: Folder) -> str | None:
    return next((name for name in names if name in folder.listing.files), None)


def _with_adapter_noticed(saved: Checkpoint, folder: Folder) -> Checkpoint:
    """transformers puts an adapter on the model beside it. That may be its base, its merge, or another run's model."""
    model, adapter = _first_of(MODEL_FILES, folder), _first_of(ADAPTER_FILES, folder)
    if not (model and adapter and ADAPTER_CONFIG in folder.file_names) or any(map(is_adapter_tensor, saved.tensors)):
        return saved
    finding = f"{folder.uri} holds both a model and {adapter}, which would be left out."
    advice = f"Give its {model} as the source and, unless that has the adapter merged, its {adapter} as an `adapter`."
    left_out = doubt("dropped_training", f"{finding} {advice}")
    return with_findings(saved, left_out._replace(unless_read=locations.join(folder.uri, adapter)))


def _unlike_in_values(saved: Tensors, sharded: Tensors, folder: Folder) -> list[str]:
    both = {name: item for name, item in sharded.items() if name in saved and item.shape == saved[name].shape}
    floats = {name: item for name, item in both.items() if item.is_float and saved[name].is_float}
    return unlike_their_masters(saved, floats, folder, _ROUNDING)


def _doubted(checkpoint: Checkpoint, finding: str, other: str) -> Checkpoint:
    advice = f"They may be of two runs: give the one that you mean, {other} or the model's file."
    return with_findings(checkpoint, doubt("masters_differ", f"{finding} {advice}"))
