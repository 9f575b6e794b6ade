"""A config claims ties, and the stored values decide them."""

from collections.abc import Collection
from contextlib import suppress

from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.conventions import TIE_FLAG
from ckptforge_workers.description.fields import text_sections, walk, with_fields
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.model import family_of, model_of
from ckptforge_workers.description.view import View
from ckptforge_workers.tensors.passes import same_values

_FIRST, _LAST = 2**12, 2**22


def ties_of(view: View, names: Collection[str]) -> list[list[str]]:
    """The groups with any of these names that are one tensor once loaded. Stored copies are read, to be sure."""
    ties = []
    for claimed in view.claimed_ties:
        if any(name in names for name in claimed) and claimed[0] in view.tensors:
            first = view.tensors[claimed[0]]
            ties.append([name for name in claimed if same_values(first, view.tensors[name])])
    return [tied for tied in ties if len(tied) > 1 and any(name in names for name in tied)]


def has_false_claim(view: View) -> bool:
    """Whether a head plainly differs from the embedding that the config ties it to. Added tokens come last."""
    claimed = next((names for names in view.claimed_ties if view.head in names and view.embedding in names), ())
    stored = [view.tensors[name] for name in claimed if name not in view.implied and name in view.tensors]
    ends = (slice(_FIRST), slice(-_LAST, None))
    return not all(same_values(stored[0], other, end) for other in stored[1:] for end in ends)


def stand_ins(checkpoint: Checkpoint, fuller: Checkpoint) -> dict[str, str]:
    """For names that only the fuller checkpoint stores: the stored one that a loader of this one would take."""
    stored = checkpoint.tensors
    absent = [name for name in fuller.tensors if name not in stored]
    if absent and CONFIG in checkpoint.files:
        view = view_of(checkpoint)
        places = view.locate(absent) if view.implied else {}
        sources = {name: view.implied[place] for name, place in places.items() if place in view.implied}
        return {name: view.sources.get(source, [source])[0] for name, source in sources.items()}
    firsts = ((names, next(filter(stored.__contains__, names), None)) for names in fuller.ties())
    return {name: first for names, first in firsts if first for name in names if name not in stored}


def without_claim(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.json(CONFIG) or {}
    for section in text_sections(config):
        if section is config or TIE_FLAG in section:
            section[TIE_FLAG] = False
    return checkpoint.with_json(CONFIG, config)


def untied(view: View) -> Checkpoint:
    """With a config that claims no tie, and all that it implied stored.

    transformers leaves tensors that differ apart, but other loaders trust the claim. It stays where the setting
    means more than the tie, as it does to T5.
    """
    checkpoint, model = view.checkpoint, view.model
    if CONFIG not in checkpoint.files:
        return checkpoint
    if model is None:
        return without_claim(view.with_values({name: view.tensors[name] for name in view.implied}))
    with suppress(Undescribed):
        filled = family_of(checkpoint.config).fields
        stated = {path for path, _ in walk(checkpoint.config)}
        flags = {path: False for path, value in walk(filled) if path[-1] == TIE_FLAG and value}
        flags = {path: False for path in flags if path in stated or len(path) == 1 or "text_config" in path} or flags
        config = with_fields(checkpoint.config, flags, filled)
        before, after = dict(walk(filled)), dict(walk(family_of(config).fields))
        same_otherwise = all(after.get(path) == value for path, value in before.items() if path[-1] != TIE_FLAG)
        apart = model_of(config, model.class_name)
        if same_otherwise and not model.runs_by_tie and apart.shapes == model.shapes and apart.ties != model.ties:
            needed = {name: view.tensors[name] for name in view.implied if name not in apart.ties}
            return view.with_values(needed).with_json(CONFIG, config)
    return checkpoint


def is_tied_regardless(view: View) -> bool:
    """T5 ties its head even where the config says not to. Other loaders take the config at its word."""
    config = view.checkpoint.config
    return bool(view.model and config.get(TIE_FLAG) is False and family_of(view.model.config).fields.get(TIE_FLAG))


def tied_again(view: View) -> list[str]:
    """The checkpoint's names that need not be written, because the loader is sure to tie them to one that is."""
    if view.model is None or is_tied_regardless(view):
        return []
    renames = view.placement.renames
    stored = {live: view.checkpoint.tensors[name] for name, live in renames.items()}
    ties = {name: source for name, source in view.model.ties.items() if source not in view.model.ties}
    return [name for name, live in renames.items() if live in ties and stored.get(ties[live]) is stored[live]]
