"""For trainers with names and layouts of their own, which only the model's config can turn into transformers'."""

from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import doubt


def translated(checkpoint: Checkpoint, base: Checkpoint | None, facts_will_do: bool) -> Checkpoint:
    """After the reader's `Origin.translate`, which is given the checkpoint with its own config or the base's."""
    origin = checkpoint.origin
    if origin.translate is None:
        return checkpoint
    config = checkpoint.files.get(CONFIG) or (base.files.get(CONFIG) if base else None)
    if config is not None:
        return origin.translate(
            replace(checkpoint.with_files({CONFIG: config}), origin=replace(origin, translate=None))
        )
    message = (
        f"{origin.source.uri} has no {CONFIG}, which is needed to give its tensors the layout of transformers. "
        f"Give `base`: the model that training started from, or a folder with only {CONFIG}."
    )
    if not (checkpoint.tensors or facts_will_do):
        raise ConversionError("incomplete_checkpoint", message)
    findings = (*origin.findings, doubt("no_config", message, "incomplete_checkpoint"))
    return replace(checkpoint, origin=replace(origin, findings=findings))
