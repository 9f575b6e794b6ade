"""For trainers whose checkpoints only the model's config can make whole, or turn into transformers' layout."""

from collections.abc import Callable
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Finding, doubt


def translated(checkpoint: Checkpoint, base: Checkpoint | None, facts_will_do: bool) -> Checkpoint:
    """After the reader's `Origin.translate`, which is given the checkpoint with its own config or the base's."""
    origin = checkpoint.origin
    if origin.translate is None:
        return checkpoint
    config = checkpoint.files.get(CONFIG) or (base.files.get(CONFIG) if base else None)
    if config is not None:
        configured = checkpoint.with_files({CONFIG: config})
        return origin.translate(replace(configured, origin=replace(origin, translate=None)))
    message = (
        f"{origin.source.uri} has no {CONFIG}, which is needed to make a model for transformers of it. "
        f"Give `base`: the model that training started from, or a folder with only {CONFIG}."
    )
    if not (checkpoint.tensors or facts_will_do):
        raise ConversionError("incomplete_checkpoint", message)
    return with_findings(checkpoint, doubt("no_config", message, "incomplete_checkpoint"))


def with_findings(checkpoint: Checkpoint, *findings: Finding) -> Checkpoint:
    return replace(checkpoint, origin=replace(checkpoint.origin, findings=(*checkpoint.origin.findings, *findings)))


def require_fitting(checkpoint: Checkpoint, where: str) -> None:
    """For a decoder that has just been given transformers' names."""
    view = view_of(checkpoint)
    if view.model is None:
        assert view.undescribed
        message = f"The config for {where} is not that of a plain model: {view.undescribed.reason}."
        raise ConversionError("unsupported_feature", f"{message} Give the config of the model that was trained.")
    require_every_weight(view, where)
    for name in view.misshapen:
        shape, wanted = view.shapes[name], view.model.shapes[name]
        # The gate fits a config to the number of tokens or labels.
        if name.startswith("model.layers.") or shape[1:] != wanted[1:]:
            message = f"{name} in {where} is {list(shape)}, where the config makes it {list(wanted)}."
            raise ConversionError("shape_mismatch", f"{message} Check that all ranks are there, and the config.")


def require_every_weight(view: View, where: str) -> None:
    """These trainers save every weight, so what is absent was lost. A base's values must not take its place."""
    unmade = [name for item in view.placement.conversions if item.fault for name in item.results]
    if missing := view.missing + unmade:
        message = f"{where} lacks {listing(missing, 4)}, which the config's model has."
        raise ConversionError("incomplete_checkpoint", f"{message} Check that all ranks are there, and the config.")


def with_copies_tied(checkpoint: Checkpoint, are_copies: Callable[[str, str], bool]) -> Checkpoint:
    """A tie that the config claims, and that was saved as two copies, is one tensor again."""
    view = view_of(checkpoint)
    tensors = dict(checkpoint.tensors)
    for claimed in view.claimed_ties if view.model else ():
        stored = [name for name, live in view.placement.renames.items() if live in claimed]
        tensors |= {name: tensors[stored[0]] for name in stored[1:] if are_copies(stored[0], name)}
    return replace(checkpoint, tensors=tensors)
