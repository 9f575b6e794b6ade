"""What was merged into a model before, and whether it is the model that the adapter expects."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import LineageEntry
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.steps.lora.edits import Edit
from ckptforge_workers.tensors import row_tiles

_BASE_MODEL = "base_model"
_QUANTIZED_COPY = re.compile(r"(-unsloth)?-(bnb-[48]bit|gptq.*|awq|fp8)$", re.IGNORECASE)
_SAMPLED_LAYERS = 16
_SIGMAS = 4  # of the overlap that unrelated weights would have by chance


def recorded(checkpoint: Checkpoint, entry: LineageEntry, findings: Findings) -> Checkpoint:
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
            text = f"The adapter was merged at scale {held:g}, so it is still in the model at scale {left:g}."
            findings.warn("partly_unmerged", text)
    return replace(checkpoint, lineage=(*checkpoint.lineage, entry))


def _scale_held(entries: list[LineageEntry]) -> float:
    """A first unmerge undid a merge that left no record."""
    counted = entries[1:] if entries and entries[0].op == "unmerge_lora" else entries
    return round(math.fsum(entry.scale if entry.op == "merge_lora" else -entry.scale for entry in counted), 9)


def judge_base(checkpoint: Checkpoint, expected: str, findings: Findings) -> None:
    """Only names can be compared. A folder may be called anything, but two names on the Hub are two models."""
    source = checkpoint.origin.source
    place = (source.base or source).uri
    merged_for = [(entry.model_extra or {}).get(_BASE_MODEL) for entry in checkpoint.lineage]
    known = [name for name in (place, checkpoint.config.get("_name_or_path"), *merged_for) if isinstance(name, str)]
    trained_on = _segments(_QUANTIZED_COPY.sub("", expected))
    if not trained_on or any({trained_on[-1], _segments(expected)[-1]} & set(_segments(name)) for name in known):
        return
    text = f"The adapter was trained on {expected}, and is merged into {place}."
    if place.startswith("hf://") and re.fullmatch(r"\w[\w.-]*/[\w.-]+", expected):
        findings.refuse("other_base", f"{text} Give that model as the base.")
    else:
        findings.warn("base_name", f"{text} Their names differ, as those of a copy may.")


def require_unmerged(edits: Mapping[str, Edit], base: View, findings: Findings) -> None:
    """loralib's eval() merges in place and keeps the factors. Then the weights hold the whole of their product."""
    overlap = squares = noise = 0.0
    for name, edit in islice(edits.items(), _SAMPLED_LAYERS):
        for delta in edit.deltas:
            (left, right), tensor = delta.blocks[0].factors(), base.tensors[name]
            span, rows = next(row_tiles(tensor, len(left)))
            change, weight = (delta.scaling * left[span] @ right).double(), rows.double()
            overlap += (change * weight).sum().item()
            squares += change.square().sum().item()
            noise += (change.square().sum() * weight.square().mean()).item()
    if overlap > max(0.75 * squares, _SIGMAS * math.sqrt(noise)):
        message = "The weights hold the factors' change already, as loralib's do after eval(). Drop the lora_ tensors."
        findings.refuse("merged_twice", message, "already_merged")


def _segments(location: str) -> list[str]:
    return [segment for segment in re.split(r"[/\\@]|--", location.lower()) if segment.strip(".")]
