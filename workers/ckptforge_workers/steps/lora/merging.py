"""The two steps. Unmerging is merging with the opposite sign, where that undoes it."""

import math
from collections.abc import Callable
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.manifest import LineageEntry
from ckptforge.recipe.steps.lora import LoraStep, MergeLora, UnmergeLora
from ckptforge.text import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.steps.context import StepContext, implements
from ckptforge_workers.steps.lora import following, history
from ckptforge_workers.steps.lora.base import Base
from ckptforge_workers.steps.lora.edits import Edit, apply_edit
from ckptforge_workers.steps.lora.effect import Effect, significant
from ckptforge_workers.steps.lora.opening import Opened, open_adapter
from ckptforge_workers.steps.lora.placing import Placement
from ckptforge_workers.steps.lora.ties import resolve_ties
from ckptforge_workers.steps.lora.values import fingerprint, load_small_parts
from ckptforge_workers.tensors import LazyTensor

Edits = dict[str, Edit]


@implements(MergeLora)
def merge_lora(checkpoint: Checkpoint, step: MergeLora, context: StepContext) -> Checkpoint:
    opened = open_adapter(checkpoint, step, context)
    if opened.config.base_model_name_or_path and (step.adapter or checkpoint.origin.source.base):
        history.warn_of_other_base(checkpoint, opened.config.base_model_name_or_path, context.warn)
    merged = _applied(checkpoint, opened, step, context, step.scale)
    return following.with_tokenizer(merged, opened.holder, context.warn) if step.adapter else merged


@implements(UnmergeLora)
def unmerge_lora(checkpoint: Checkpoint, step: UnmergeLora, context: StepContext) -> Checkpoint:
    opened = open_adapter(checkpoint, step, context)
    _require_reversible(opened)
    # The adapter's copies of frozen tensors went in before its factors did, and stay.
    factors_only = replace(opened, adapter=replace(opened.adapter, replacements={}))
    return _applied(checkpoint, factors_only, step, context, -step.scale)


def _require_reversible(opened: Opened) -> None:
    adapter = opened.adapter
    overwritten = [
        *(name for name, item in adapter.replacements.items() if item.kind == "trained"),
        *adapter.token_rows,
    ]
    if any(update.magnitude for update in adapter.updates):
        lost = "DoRA discards the norms of the base's weights"
    elif opened.correction:
        lost = f"init_lora_weights {opened.correction} takes a part out of the base's weights"
    elif overwritten:
        lost = f"it overwrites {listing(overwritten, 3)}"
    else:
        return
    raise ConversionError("unsupported_feature", f"This adapter cannot be unmerged: {lost}. Use the original base.")


def _applied(checkpoint: Checkpoint, opened: Opened, step: LoraStep, context: StepContext, scale: float) -> Checkpoint:
    values = load_small_parts(opened.adapter)
    entry = {"op": step.op, "sha256": fingerprint(opened.adapter, values), "adapter": opened.uri, "scale": step.scale}
    entry["base_model"] = opened.config.base_model_name_or_path
    checkpoint = history.recorded(checkpoint, LineageEntry.model_validate(entry), context.warn)
    base = Base(checkpoint if step.adapter else checkpoint.with_tensors(opened.adapter.model))
    if not step.adapter and not opened.adapter.replacements:
        _require_no_hidden_replacement(opened, base)
    placement = Placement(opened, values, base, context.warn)
    if untouched := list(placement.untouched_targets()):
        context.warn(
            f"target_modules covers {listing(untouched, 3)}, but the adapter has no factors there. Is it whole?"
        )
    edits = _effective(placement.edits, scale)
    edits, untie = resolve_ties(edits, base, opened.config, step.op == "unmerge_lora", context.warn)
    _warn_of_surprises(edits, base, context.warn)
    context.details.update(_summary(edits, opened, scale))
    result = base.checkpoint.with_tensors({**base.checkpoint.tensors, **_edited(edits, base, scale, Effect(context))})
    if untie:
        result = following.untied(result)
    result = following.with_head_biases(result, base, edits)
    replaced = [name for name, edit in edits.items() if edit.replacement]
    result = following.with_task_head(result, base, opened.config, replaced, context.warn)
    return following.with_vocabulary(result, base)


def _require_no_hidden_replacement(opened: Opened, base: Base) -> None:
    """A saved adapter as the source: its module has taken the place of the base's, which the tie still needs."""
    if opened.holder.origin.source.base and (saved := list(filter(opened.config.saves_whole, base.tied))):
        message = f"The adapter replaces {listing(saved)}, which is tied in the base."
        raise ConversionError("ambiguous_input", f"{message} Give the base as the source, and this as `adapter`.")


def _effective(edits: Edits, scale: float) -> Edits:
    """Without the factors that add nothing, so that their tensors are copied and their ties kept."""
    pruned = {
        name: replace(edit, deltas=[item for item in edit.deltas if (scale and item.norm) or not item.is_additive])
        for name, edit in edits.items()
    }
    return {name: edit for name, edit in pruned.items() if edit.replacement or edit.token_rows or edit.deltas}


def _edited(edits: Edits, base: Base, scale: float, effect: Effect) -> dict[str, LazyTensor]:
    made: dict[tuple[int, LazyTensor | None], LazyTensor] = {}
    tensors = {}
    for name, edit in edits.items():
        old = base.tensors.get(name)
        start = edit.replacement.tensor if edit.replacement else base.tensors[name]
        if (id(edit), old) not in made:
            observer = effect.observer(name, (old or start).dtype, start.numel)
            made[id(edit), old] = apply_edit(old, edit, scale, observer)
        tensors[name] = made[id(edit), old]
    return tensors


def _warn_of_surprises(edits: Edits, base: Base, warn: Callable[[str], None]) -> None:
    kinds = {name: edit.replacement.kind for name, edit in edits.items() if edit.replacement}
    if "trained" not in kinds.values() and not any(edit.deltas or edit.token_rows for edit in edits.values()):
        warn("The adapter changes nothing: its factors multiply to zero, as before training, or the scale is 0.")
    if added := [name for name in kinds if name not in base.tensors and not following.TASK_HEAD.match(name)]:
        warn(f"The adapter adds tensors that the base does not have: {listing(added)}.")
    if kinds and len(base.checkpoint.lineage) > 1:
        warn(f"The adapter holds all of {listing(kinds)}, so whatever an earlier adapter did there is overwritten.")


def _summary(edits: Edits, opened: Opened, scale: float) -> dict[str, object]:
    """The figures that need none of the base's values."""
    distinct = {id(edit): edit for edit in edits.values()}.values()
    deltas = [delta for edit in distinct for delta in edit.deltas]
    return {
        "dialect": opened.dialect,
        "ranks": sorted({delta.rank for delta in deltas}),
        "tensors_changed": len(distinct),
        "tensors_replaced": sum(bool(edit.replacement) for edit in distinct),
        "token_rows": sum(len(edit.token_rows.indices) for edit in distinct if edit.token_rows),
        "delta_norm": significant(abs(scale) * math.hypot(*(delta.norm for delta in deltas))),
    }
