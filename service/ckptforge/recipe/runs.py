"""A training run's folder, which holds one folder for each save."""

import json
import re

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import DEEPSPEED_POINTERS, MODEL_FILES, TRACKER, manifest_name, marker_name

# As the Trainer, verl, Megatron, torchtitan and NeMo AutoModel name a save. The first that a folder has counts.
_SAVES = [
    re.compile(stem + "([0-9]{1,12})")
    for stem in ("checkpoint-", "checkpoint_", "global_step_", "iter_", "step-", "step_", "epoch_[0-9]+_step_")
]
_TAG = re.compile("global_step([0-9]{1,12})")  # what DeepSpeed calls a save
_SUBFOLDERS = ("checkpoint", "checkpoints")  # torchtitan keeps its saves a level down, and so do many scripts
_RELEASE = "release"  # Megatron's name for a save that no training step led to
_MOST_LISTED = 12


def step_of(folder: Folder) -> int | None:
    """What the name of a save's folder says."""
    return next((int(found[1]) for save in _SAVES if (found := save.fullmatch(folder.name))), None)


def step_in(name: str) -> int | None:
    """What the name of a save or of a DeepSpeed tag says."""
    return next((int(found[1]) for save in (*_SAVES, _TAG) if (found := save.fullmatch(name))), None)


def tags_in(folder: Folder) -> dict[int, str]:
    """DeepSpeed's tags by number, in order."""
    return _numbered(folder, _TAG)


def _numbered(folder: Folder, like: re.Pattern[str]) -> dict[int, str]:
    return dict(sorted((int(found[1]), name) for name in folder.folder_names if (found := like.fullmatch(name))))


def read_pointer(folder: Folder, name: str) -> str:
    """The tag that a file such as DeepSpeed's `latest` names."""
    data = file.read_all(4096) if (file := folder.file(name)) else b""
    try:
        return data.decode(json.detect_encoding(data)).strip()
    except UnicodeDecodeError:
        message = f"{name} in {folder.uri} is not text. Delete it, or choose a tag with `tag`."
        raise ConversionError("corrupt_checkpoint", message) from None


def saves_in(folder: Folder) -> dict[int, str]:
    """Folder names by number, in order."""
    series = [saves for save in _SAVES if (saves := _numbered(folder, save))]
    trained = (saves for saves in series if len(series) == 1 or not _are_outputs(folder, saves))
    return next(trained, series[0] if series else {})


def run_in(folder: Folder) -> Folder | None:
    """The folder that holds the saves."""
    places = filter(None, (folder, *map(folder.folder, _SUBFOLDERS)))
    runs = [place for place in places if saves_in(place) or is_tracked(place)]
    has_rivals = len(runs) + bool(tags_in(folder)) > 1
    return next((run for run in runs if not (has_rivals and _are_outputs(run, saves_in(run)))), None)


def _are_outputs(folder: Folder, saves: dict[int, str]) -> bool:
    """A run's models may have been converted into its own folder, under names like those of saves."""
    ours = {manifest_name(None), marker_name(manifest_name(None))}
    ends = (folder.folder(saves[end(saves)]) for end in (min, max))  # each costs a listing
    return bool(saves) and all(each and not ours.isdisjoint(each.file_names) for each in ends)


def is_tracked(folder: Folder) -> bool:
    """Whether a tracker file says which save is the last whole one, and nothing else says what to read."""
    names = folder.listing.files
    has_saves = _RELEASE in folder.folder_names or bool(saves_in(folder))
    return TRACKER in names and has_saves and names.keys().isdisjoint((*MODEL_FILES, *DEEPSPEED_POINTERS))


def choose_save(found: File | Folder, source: Source) -> tuple[Folder, Source]:
    """The save that `source.checkpoint` or the tracker names, or the only one; and the source with its number."""
    run = run_in(found) if isinstance(found, Folder) else None
    wanted = source.checkpoint
    if wanted == "all":
        message = "`checkpoint: all` is for a batch's source, or its adapter. Give a number here, or `latest`."
        raise ConversionError("invalid_recipe", message)
    if run is None:
        if isinstance(found, Folder) and wanted is not None and wanted == step_of(found):
            return found, source
        if isinstance(found, Folder) and step_of(found) is None and not source.tag and tags_in(found):
            return found, source.model_copy(update={"checkpoint": None, "tag": _chosen_tag(found, wanted)})
        message = f"{found.uri} holds no checkpoint-N folders, nor any like them."
        raise ConversionError("source_not_found", f"{message} Give the run's folder, or leave `checkpoint` out.")
    saves = saves_in(run)
    if not isinstance(wanted, int) and (tracker := run.file(TRACKER)):
        return _tracked_save(run, tracker, source)
    if wanted is None and len(saves) > 1:
        message = f"{run.uri} holds several checkpoints: {_names(saves)}."
        raise ConversionError("ambiguous_input", f"{message} Choose one with `checkpoint`: a number, or `latest`.")
    number = wanted if isinstance(wanted, int) else max(saves)
    chosen = run.folder(saves[number]) if number in saves else None
    if chosen is None:
        like = re.sub(r"[0-9]+$", "", saves[max(saves)]) if saves else "step "
        raise ConversionError("source_not_found", f"{run.uri} has no {like}{number}. It has: {_names(saves)}.")
    return chosen, source.model_copy(update={"checkpoint": number})


def _chosen_tag(run: Folder, wanted: int | str | None) -> str:
    tags = tags_in(run)
    if not isinstance(wanted, int):
        return next(filter(None, (read_pointer(run, pointer) for pointer in DEEPSPEED_POINTERS)), tags[max(tags)])
    if wanted not in tags:
        raise ConversionError("source_not_found", f"{run.uri} has no global_step{wanted}. It has: {_names(tags)}.")
    return tags[wanted]


def _tracked_save(run: Folder, tracker: File, source: Source) -> tuple[Folder, Source]:
    """A save with a higher number may still be being written."""
    text = tracker.read_all(4096).decode(errors="replace").strip()
    saves = saves_in(run)
    number = int(text) if re.fullmatch("[0-9]{1,12}", text) else None
    if number is None and text != _RELEASE:
        message = f"{tracker.uri} does not hold the number of a step. Choose one with `checkpoint`: {_names(saves)}."
        raise ConversionError("corrupt_checkpoint", message)
    chosen = run.folder(_RELEASE if number is None else saves.get(number, ""))
    if chosen is None:
        message = f"{tracker.uri} names the save {text}, which is not there."
        raise ConversionError("incomplete_checkpoint", f"{message} Choose one with `checkpoint`: {_names(saves)}.")
    return chosen, source.model_copy(update={"checkpoint": number})


def _names(saves: dict[int, str]) -> str:
    names = list(saves.values())
    earlier = f"{len(names) - _MOST_LISTED} earlier ones, " if len(names) > _MOST_LISTED else ""
    return earlier + ", ".join(names[-_MOST_LISTED:]) or "none with a number"
