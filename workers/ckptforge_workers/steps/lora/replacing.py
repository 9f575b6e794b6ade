"""Gives the whole tensors that come with an adapter their places in the base."""

import re
from collections.abc import Mapping

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.conventions import is_per_token
from ckptforge_workers.description.leftovers import COMPUTED
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.steps.lora.adapter import Replacement
from ckptforge_workers.steps.lora.opening import Opened
from ckptforge_workers.steps.lora.values import require_finite_whole, was_trained
from ckptforge_workers.tensors import LazyTensor

_IN_A_LAYER = re.compile(r"\.(layers?|h|blocks?)\.\d+\.")
_TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)\.|.*lm_head\.bias$")


def place_replacements(
    opened: Opened, matches: Mapping[str, str], base: View, findings: Findings
) -> tuple[dict[str, Replacement], list[str]]:
    """By their places; and the names of those that have none."""
    replacements = opened.adapter.replacements
    expected = base.model.as_in_memory({name: name for name in replacements}).renames if base.model else {}
    placed: dict[str, Replacement] = {}
    unknown, differing = [], []
    for name, replacement in replacements.items():
        place = matches.get(name) or expected.get(name)
        old, tensor = base.tensors.get(place or ""), replacement.tensor
        if replacement.kind == "incidental":
            if not _is_news(name, tensor, old, base, place):
                continue
            if old and old.shape == tensor.shape and len(base.checkpoint.lineage) > 1:
                differing.append(name)
                continue
            replacement = replacement._replace(kind="whole")
        if place is None and not _may_add(name, replacement, opened):
            unknown.append(name)
            continue
        require_finite_whole(name, tensor)
        _require_same_role(place or name, old, tensor, base)
        if replacement.kind == "trained" or (place or name) not in placed:
            placed[place or name] = replacement
    if differing:
        message = f"The adapter's model differs from this one in {listing(differing, 3)}: either its run trained those,"
        findings.refuse("dropped_training", f"{message} or an earlier merge changed them. Merge this adapter first.")
    return placed, unknown


def _is_news(name: str, tensor: LazyTensor, old: LazyTensor | None, base: View, place: str | None) -> bool:
    """Of a tensor in a training run's whole state dict, which mostly repeats the base."""
    if old is None:
        return tensor.is_float and (place is not None or not COMPUTED.search(name))
    if old.shape != tensor.shape:
        return True
    per_token = place in (base.embedding, base.head) or is_per_token(name)
    is_table = per_token or bool(base.model and place in base.model.tables)
    return tensor.is_float and was_trained(tensor, old, by_rows=is_table or tensor.ndim == 3)


def _may_add(name: str, replacement: Replacement, opened: Opened) -> bool:
    """A new head may be added. A tensor of a layer that the base lacks means another base."""
    config = opened.config
    saved = (
        config.saves_whole(name)
        or replacement.kind == "whole"
        or (replacement.kind == "trained" and not config.peft_type)
    )
    return bool(_TASK_HEAD.match(name)) or (saved and not _IN_A_LAYER.search(f".{name}"))


def _require_same_role(name: str, old: LazyTensor | None, tensor: LazyTensor, base: View) -> None:
    """Outside the layers, the number of rows may be one of tokens or labels."""
    if old is None or (old.shape, old.is_float) == (tensor.shape, tensor.is_float):
        return
    resizable = not _IN_A_LAYER.search(f".{name}") and old.ndim == tensor.ndim and old.shape[1:] == tensor.shape[1:]
    if not (tensor.is_float and (resizable or (base.model and base.model.shapes.get(name) == tensor.shape))):
        shapes = f"{list(old.shape)} {old.dtype.name}, and the adapter's is {list(tensor.shape)}"
        message = f"{name} is {shapes} {tensor.dtype.name}. Check that this is the adapter's base."
        raise ConversionError("shape_mismatch", message)
