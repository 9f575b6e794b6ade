"""The two steps. Unmerging is merging with the opposite sign, where that undoes it."""

import math
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.lora import LoraStep, MergeLora, UnmergeLora
from ckptforge.schemas.manifest import LineageEntry
from ckptforge.schemas.messages import listing, significant
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of, with_true_class
from ckptforge_workers.description.ties import has_false_claim, untied
from ckptforge_workers.description.tokens import with_padding
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.steps.context import StepContext, implements
from ckptforge_workers.steps.lora import beside, following, history
from ckptforge_workers.steps.lora.base import base_for
from ckptforge_workers.steps.lora.edits import Edit, apply_edit
from ckptforge_workers.steps.lora.effect import Effect
from ckptforge_workers.steps.lora.opening import Opened, open_adapter
from ckptforge_workers.steps.lora.placing import Placement
from ckptforge_workers.steps.lora.ties import resolve_ties
from ckptforge_workers.steps.lora.values import Values, fingerprint
from ckptforge_workers.steps.norms import require_unfolded
from ckptforge_workers.tensors import LazyTensor

Edits = dict[str, Edit]


@implements(MergeLora)
def merge_lora(checkpoint: Checkpoint, step: MergeLora, context: StepContext) -> Checkpoint:
    opened = open_adapter(checkpoint, step, context)
    if opened.config.base_model_name_or_path and (step.adapter or checkpoint.origin.source.base):
        history.judge_base(checkpoint, opened.config.base_model_name_or_path, context.findings)
    folder = beside.adapter_folder(checkpoint, opened, step)
    if folder and step.adapter:
        checkpoint = beside.with_files_beside(checkpoint, opened.holder, context.findings)
        checkpoint = beside.with_live_config(checkpoint, opened.holder, context.findings)
    if folder:
        view = view_of(checkpoint if step.adapter else checkpoint.with_tensors(opened.adapter.model))
        replacements = opened.adapter.replacements
        for name, item in beside.trained_beside(folder, opened, view, context).items():
            if name not in replacements or replacements[name].kind == "copy":
                replacements[name] = item
    return _applied(checkpoint, opened, step, context, step.scale)


@implements(UnmergeLora)
def unmerge_lora(checkpoint: Checkpoint, step: UnmergeLora, context: StepContext) -> Checkpoint:
    opened = open_adapter(checkpoint, step, context)
    if folder := beside.adapter_folder(checkpoint, opened, step):
        opened.adapter.replacements |= beside.trained_beside(folder, opened, view_of(checkpoint), context)
    _require_reversible(opened)
    # The adapter's copies of frozen tensors went in before its factors did, and stay.
    factors_only = replace(opened, adapter=replace(opened.adapter, replacements={}))
    return _applied(checkpoint, factors_only, step, context, -step.scale)


def _require_reversible(opened: Opened) -> None:
    adapter = opened.adapter
    overwritten = [
        *(name for name, item in adapter.replacements.items() if item.kind in ("trained", "whole")),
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


def _placed(
    checkpoint: Checkpoint, opened: Opened, step: LoraStep, context: StepContext
) -> tuple[View, Edits, list[list[str]]]:
    """The base, what is to change in it, and its ties."""
    values = Values(opened.adapter)
    entry = {"op": step.op, "sha256": fingerprint(opened.adapter, values), "adapter": opened.uri, "scale": step.scale}
    entry["base_model"] = opened.config.base_model_name_or_path
    checkpoint = history.recorded(checkpoint, LineageEntry.model_validate(entry), context.findings)
    base = base_for(checkpoint if step.adapter else checkpoint.with_tensors(opened.adapter.model), opened)
    if not step.adapter and not opened.adapter.replacements:
        _require_no_hidden_replacement(opened, base)
    placement = Placement(opened, values, base, context.findings)
    if untouched := placement.untouched_targets():
        message = f"target_modules covers {listing(untouched, 3)}, but the adapter has no factors there."
        context.findings.refuse("partial_adapter", f"{message} Save it again, whole.", "incomplete_checkpoint")
    return base, placement.edits, placement.ties


def _applied(checkpoint: Checkpoint, opened: Opened, step: LoraStep, context: StepContext, scale: float) -> Checkpoint:
    base, edits, ties = _placed(checkpoint, opened, step, context)
    opened.adapter.updates.clear()  # the edits stand for them now, and need their room
    edits = _effective(edits, scale)
    if opened.dialect == "loralib" and not step.adapter and step.op == "merge_lora":
        history.require_unmerged(edits, base, context.findings)
    touched = set(edits)
    edits, untie = resolve_ties(edits, ties, base, opened.config, step.op == "unmerge_lora", context.findings)
    require_unfolded({name: base.tensors[name] for name in edits if name in base.tensors})
    _report_surprises(edits, base, context.findings)
    _judge_starts(edits, base, scale, context.findings)
    context.details.update(_summary(edits, opened, scale))
    result = base.with_values(_edited(edits, base, scale, Effect(context)))
    replaced = [name for name, edit in edits.items() if edit.replacement]
    if added := [name for name in result.tensors if name not in base.checkpoint.tensors]:
        result = with_true_class(result, base, added)
    # A claim that was false already did no harm only while nothing here depended on it.
    if untie or (touched & {base.embedding, base.head} and has_false_claim(base)):
        result = untied(view_of(result, essential=()))
    if replaced or not step.adapter:
        result, found = with_padding(following.with_sizes(result, base, replaced))
        for finding in found:
            context.findings.add(finding)
    return result


def _require_no_hidden_replacement(opened: Opened, base: View) -> None:
    """A saved adapter as the source: its module has taken the place of the base's, which the tie still needs."""
    tied = [name for names in base.claimed_ties for name in names]
    if opened.holder.origin.source.base and (saved := list(filter(opened.config.saves_whole, tied))):
        message = f"The adapter replaces {listing(saved)}, which is tied in the base."
        raise ConversionError("ambiguous_input", f"{message} Give the base as the source, and this as `adapter`.")


def _effective(edits: Edits, scale: float) -> Edits:
    """Without the factors that add nothing, so that their tensors are copied and their ties kept."""
    for edit in edits.values():
        edit.deltas[:] = [item for item in edit.deltas if (scale and item.norm) or not item.is_additive]
    return {name: edit for name, edit in edits.items() if edit.replacement or edit.token_rows or edit.deltas}


def _edited(edits: Edits, base: View, scale: float, effect: Effect) -> dict[str, LazyTensor]:
    made: dict[tuple[Edit, LazyTensor | None], LazyTensor] = {}
    tensors = {}
    for name, edit in edits.items():
        old = base.tensors.get(name)
        start = edit.replacement.tensor if edit.replacement else base.tensors[name]
        if (edit, old) not in made:
            observer = effect.observer(name, (old or start).dtype, start.numel)
            made[edit, old] = apply_edit(old, edit, scale, observer)
        tensors[name] = made[edit, old]
    return tensors


def _report_surprises(edits: Edits, base: View, findings: Findings) -> None:
    kinds = {name: edit.replacement.kind for name, edit in edits.items() if edit.replacement}
    if set(kinds.values()) <= {"copy"} and not any(edit.deltas or edit.token_rows for edit in edits.values()):
        text = "The adapter changes nothing: its factors multiply to zero, as before training, or the scale is 0."
        findings.warn("no_change", text)
    if added := [name for name in kinds if name not in base.tensors and not (base.model and name in base.model.shapes)]:
        findings.warn("new_tensors", f"The adapter adds tensors that the base does not have: {listing(added)}.")
    if kinds and len(base.checkpoint.lineage) > 1:
        # A stored tensor may be what this adapter was trained from. One that this recipe computed cannot be.
        if computed := [name for name in kinds if name in base.tensors and not base.tensors[name].verbatim]:
            message = f"The adapter holds all of {listing(computed)}, and would undo what an earlier step did there."
            findings.refuse("dropped_training", f"{message} Merge this adapter first.")
        findings.warn("overwritten", f"The adapter holds all of {listing(kinds)}, which it puts in the model's place.")


def _judge_starts(edits: Edits, base: View, scale: float, findings: Findings) -> None:
    """PiSSA and OLoRA took a part out of the weights that training began with. Merged ones have another such part."""
    starts = {name: delta.correction for name, edit in edits.items() for delta in edit.deltas if delta.correction}
    if starts and scale != 1:
        text = f"The factors give back what {min(starts.values())} took from the base, and `scale` scales that too."
        findings.warn("scaled_start", f"{text} To scale only the training, have PEFT save the adapter as plain LoRA.")
    computed = [name for name in starts if not base.tensors[name].verbatim]
    if computed and len(base.checkpoint.lineage) > 1:
        message = f"init_lora_weights {starts[computed[0]]} would undo part of what an earlier step did to"
        advice = "Merge this adapter first, or have PEFT save it as plain LoRA."
        findings.refuse("dropped_training", f"{message} {listing(computed, 3)}. {advice}")


def _summary(edits: Edits, opened: Opened, scale: float) -> dict[str, object]:
    """The figures that need none of the base's values."""
    distinct = dict.fromkeys(edits.values())
    deltas = [delta for edit in distinct for delta in edit.deltas]
    return {
        "dialect": opened.dialect,
        "ranks": sorted({delta.rank for delta in deltas}),
        "tensors_changed": len(distinct),
        "tensors_replaced": sum(bool(edit.replacement) for edit in distinct),
        "token_rows": sum(len(edit.token_rows.indices) for edit in distinct if edit.token_rows),
        "delta_norm": significant(abs(scale) * math.hypot(*(delta.norm for delta in deltas))),
    }
