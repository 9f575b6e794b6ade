"""A training run's folder, which holds one `checkpoint-N` for each save."""

import re

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import File, Folder

_SAVE = re.compile(r"checkpoint[-_]([0-9]{1,12})")
_MOST_LISTED = 12


def saves_in(folder: Folder) -> dict[int, str]:
    """Folder names by number, in order."""
    return dict(sorted((int(found[1]), name) for name in folder.folder_names if (found := _SAVE.fullmatch(name))))


def choose_save(found: File | Folder, source: Source) -> tuple[Folder, Source]:
    """The save that `source.checkpoint` names, or the only one; and the source with its number filled in."""
    saves = saves_in(found) if isinstance(found, Folder) else {}
    wanted = source.checkpoint
    if not saves or isinstance(found, File):
        own = _SAVE.fullmatch(found.name)
        if own and isinstance(found, Folder) and wanted == int(own[1]):
            return found, source
        message = f"{found.uri} holds no checkpoint-N folders. Give the run's folder, or leave `checkpoint` out."
        raise ConversionError("source_not_found", message)
    if wanted is None and len(saves) > 1:
        message = f"{found.uri} holds several checkpoints: {_names(saves)}."
        raise ConversionError("ambiguous_input", f"{message} Choose one with `checkpoint`: a number, or `latest`.")
    number = wanted if isinstance(wanted, int) else max(saves)
    chosen = found.folder(saves[number]) if number in saves else None
    if chosen is None:
        raise ConversionError("source_not_found", f"{found.uri} has no checkpoint-{number}. It has: {_names(saves)}.")
    return chosen, source.model_copy(update={"checkpoint": number})


def _names(saves: dict[int, str]) -> str:
    names = list(saves.values())
    earlier = f"{len(names) - _MOST_LISTED} earlier ones, " if len(names) > _MOST_LISTED else ""
    return earlier + ", ".join(names[-_MOST_LISTED:])
