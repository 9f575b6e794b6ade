"""What was merged into a model before, and whether it is the model that the adapter expects."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.manifest import LineageEntry
from ckptforge_workers.checkpoint import Checkpoint

_BASE_MODEL = "base_model"


def recorded(checkpoint: Checkpoint, entry: LineageEntry, warn: Callable[[str], None]) -> Checkpoint:
    """The checkpoint with this step in its lineage, unless the lineage proves the step wrong."""
    earlier = [other for other in checkpoint.lineage if other.sha256 == entry.sha256]
    held = _scale_held(earlier)
    if held and entry.op == "merge_lora":
        message = f"{entry.adapter} is in this model already: it was merged from {earlier[0].adapter}."
        raise ConversionError("already_merged", f"{message} Start from the base, or use unmerge_lora first.")
    if earlier and entry.op == "unmerge_lora":
        if not held:
            message = f"The adapter {entry.adapter} was unmerged from this model already. Leave this step out."
            raise ConversionError("not_merged", message)
        if left := _scale_held([*earlier, entry]):
            warn(f"The adapter was merged at scale {held:g}, so it is still in the model at scale {left:g}.")
    return replace(checkpoint, lineage=(*checkpoint.lineage, entry))


def _scale_held(entries: list[LineageEntry]) -> float:
    """A first unmerge undid a merge that left no record."""
    counted = entries[1:] if entries and entries[0].op == "unmerge_lora" else entries
    return round(math.fsum(entry.scale if entry.op == "merge_lora" else -entry.scale for entry in counted), 9)


def warn_of_other_base(checkpoint: Checkpoint, expected: str, warn: Callable[[str], None]) -> None:
    """Only names can be compared, so a copy under another name is warned of too."""
    source = checkpoint.origin.source
    place = (source.base or source).uri
    merged_for = [(entry.model_extra or {}).get(_BASE_MODEL) for entry in checkpoint.lineage]
    known = [name for name in (place, checkpoint.config.get("_name_or_path"), *merged_for) if isinstance(name, str)]
    if _segments(expected) and not any(_segments(expected)[-1] in _segments(name) for name in known):
        warn(f"The adapter was trained on {expected}, and is merged into {place}. Check that they are the same model.")


def _segments(location: str) -> list[str]:
    return [segment for segment in re.split(r"[/\\@]|--", location.lower()) if segment.strip(".")]
