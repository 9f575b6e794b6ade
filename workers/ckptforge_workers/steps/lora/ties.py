"""Tied tensors are treated as copies. They stay tied if the adapter changes them all alike."""

from dataclasses import replace
from typing import NamedTuple

from ckptforge.schemas.messages import listing
from ckptforge_workers.description.model import model_of
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming.adapter_config import AdapterConfig
from ckptforge_workers.steps.lora.base import adapted_class
from ckptforge_workers.steps.lora.edits import Block, Delta, Edit, Rows
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import same_values


class Resolution(NamedTuple):
    edits: dict[str, Edit]  # names that have one Edit object between them stay tied
    untie: bool = False


def resolve_ties(
    edits: dict[str, Edit],
    ties: list[list[str]],
    base: View,
    config: AdapterConfig,
    unmerging: bool,
    findings: Findings,
) -> Resolution:
    edits, untie = dict(edits), False
    for tied in ties:
        if edits.keys().isdisjoint(tied):
            continue
        # A model that was trained without its head had no second copy to leave unchanged.
        absent = base.head in base.implied and base.head not in edits and _is_headless(config, base)
        own = _with_shared_parts({name: edits.get(name, Edit()) for name in tied if name != base.head or not absent})
        first, *others = own.values()
        if all(_same(first, other) for other in others):
            own = dict.fromkeys(own, first)
        elif unmerging:
            text = f"{listing(own)} are tied, so all their changes are taken out of the one matrix that they share."
            findings.warn("tie_followed", text)
            own = dict.fromkeys(own, Edit(deltas=[delta for edit in own.values() for delta in edit.deltas]))
        else:
            edits |= own
            untie |= base.head in tied or base.embedding in tied
            continue
        edits = {name: edit for name, edit in (edits | own).items() if name not in own or name not in base.implied}
    return Resolution(edits, untie)


def _is_headless(config: AdapterConfig, base: View) -> bool:
    if base.model is None:
        return config.task_type not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
    trained = adapted_class(config, base)
    return bool(trained) and model_of(base.model.config, str(trained)).head is None


def _with_shared_parts(edits: dict[str, Edit]) -> dict[str, Edit]:
    """A copy of the frozen matrix is loaded into both, and PEFT gives a tied head the embedding's token rows."""
    copy = next(
        (edit.replacement for edit in edits.values() if edit.replacement and edit.replacement.passes_to_ties), None
    )
    rows = next(iter(edits.values())).token_rows
    # PiSSA and OLoRA on the head took their part out of the shared matrix, so the embedding lacks it too.
    starts = [
        replace(
            delta,
            blocks=[Block(torch.zeros_like(item.left.get()), item.right.get()) for item in delta.blocks],
            magnitude=None,
        )
        for edit in edits.values()
        for delta in edit.deltas
        if delta.correction
    ]
    return {
        name: Edit(
            edit.replacement or copy, edit.token_rows or rows, edit.deltas or ([] if edit.replacement else starts)
        )
        for name, edit in edits.items()
    }


def _same(one: Edit, other: Edit) -> bool:
    if len(one.deltas) != len(other.deltas) or not all(map(_same_delta, one.deltas, other.deltas)):
        return False
    if not _same_rows(one.token_rows, other.token_rows):
        return False
    if one.replacement and other.replacement:
        return same_values(one.replacement.tensor, other.replacement.tensor)
    return one.replacement is other.replacement


def _same_rows(one: Rows | None, other: Rows | None) -> bool:
    return one is other or bool(
        one and other and one.indices == other.indices and torch.equal(one.values, other.values)
    )


def _same_delta(one: Delta, other: Delta) -> bool:
    pairs = zip(one.blocks[0].factors(), other.blocks[0].factors(), strict=True)
    alike = one.is_additive and other.is_additive and one.scaling == other.scaling
    return alike and all(torch.equal(*pair) for pair in pairs)
