"""A tied embedding and head are treated as two copies. They stay tied if the adapter changes both alike."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ckptforge.errors import ConversionError
from ckptforge.text import listing
from ckptforge_workers.naming.adapter_config import AdapterConfig
from ckptforge_workers.steps.lora.base import HEAD_BY_TYPE, UNTIED_BY_CONFIG, Base
from ckptforge_workers.steps.lora.edits import Block, Delta, Edit, Rows
from ckptforge_workers.steps.lora.following import adapted_class
from ckptforge_workers.steps.lora.values import same_values

_WITHOUT_HEAD = re.compile(r"Classification$|ForQuestionAnswering$|ForMultipleChoice$|(?<!Head)(?<!Heads)Model(With|$)")


class Resolution(NamedTuple):
    edits: dict[str, Edit]  # names that have one Edit object between them stay tied
    untie: bool = False


def resolve_ties(
    edits: dict[str, Edit], base: Base, config: AdapterConfig, unmerging: bool, warn: Callable[[str], None]
) -> Resolution:
    stored = base.checkpoint.tensors
    if edits.keys().isdisjoint(base.tied):
        # A default that ties them does no harm only while they are equal.
        apart = not base.tied and base.head in stored and not edits.keys().isdisjoint({base.embedding, base.head})
        return Resolution(edits, untie=apart and base.checkpoint.config_ties_head)
    has_head = base.head in stored or base.head in edits or not _WITHOUT_HEAD.search(adapted_class(config, base) or "")
    own = _with_shared_parts({name: edits.get(name, Edit()) for name in base.tied if name != base.head or has_head})
    first, *others = own.values()
    rest = {name: edit for name, edit in edits.items() if name not in base.tied}
    if all(_same(first, other) for other in others):
        return Resolution(rest | {name: first for name in own if name in stored})
    if unmerging:
        warn(
            "The embedding and head are tied, so both of their changes are taken out of the one matrix that they share."
        )
        both = Edit(deltas=[delta for edit in own.values() for delta in edit.deltas])
        return Resolution(rest | {name: both for name in own if name in stored})
    masked = (adapted_class(config, base) or "").endswith(("ForMaskedLM", "ForPreTraining"))
    head_is_a_guess = masked and base.head not in {*stored, *edits} and base.types.isdisjoint(HEAD_BY_TYPE)
    if (base.config.get("is_encoder_decoder") and base.types.isdisjoint(UNTIED_BY_CONFIG)) or head_is_a_guess:
        message = f"The adapter changes {listing(own)} differently, and there is no known way to untie this model."
        raise ConversionError("unsupported_feature", f"{message} Serve it unmerged, with PEFT.")
    return Resolution(rest | own, untie=True)


def _with_shared_parts(edits: dict[str, Edit]) -> dict[str, Edit]:
    """A copy of the frozen matrix is loaded into both, and PEFT gives a tied head the embedding's token rows."""
    copy = next(
        (edit.replacement for edit in edits.values() if edit.replacement and edit.replacement.kind == "copy"), None
    )
    rows = next(iter(edits.values())).token_rows
    # PiSSA and OLoRA on the head took their part out of the shared matrix, so the embedding lacks it too.
    starts = [
        replace(delta, blocks=[Block(torch.zeros_like(left), right) for left, right in delta.blocks], magnitude=None)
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
    pairs = zip(one.blocks[0], other.blocks[0], strict=True)
    alike = one.is_additive and other.is_additive and one.scaling == other.scaling
    return alike and all(torch.equal(*pair) for pair in pairs)
