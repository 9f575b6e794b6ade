"""The last look at a folder before it is written: it must load whole into the model that its config names."""

from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.manifest import LoadCheck
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.families import traits_of
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.description.fitting import as_loaded, view_of
from ckptforge_workers.description.leftovers import sort_leftovers
from ckptforge_workers.description.model import Placement, family_of, model_of
from ckptforge_workers.description.quantized import as_plain
from ckptforge_workers.description.ties import is_tied_regardless
from ckptforge_workers.description.view import View
from ckptforge_workers.engine.intentions import Intentions
from ckptforge_workers.engine.repairs import best_view, repaired
from ckptforge_workers.engine.reports import folded
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.quantization import is_plain_float, packed_names, quantized_by
from ckptforge_workers.quantization.declaration import KEY, settings_of


class Passed(NamedTuple):
    view: View  # of the checkpoint as it is to be written
    check: LoadCheck


def pass_gate(checkpoint: Checkpoint, intentions: Intentions, findings: Findings) -> Passed:
    view = best_view(checkpoint, intentions)
    if CONFIG in checkpoint.files:
        _require_merged(view, intentions, findings)
        view = repaired(view, intentions, findings)
        if quantized_by(view.checkpoint):
            _require_declared(view.checkpoint, findings)
            return _pass_quantized(view, intentions, findings)
    return _checked(view, intentions, findings)


def _require_declared(checkpoint: Checkpoint, findings: Findings) -> None:
    """Custom code may know without being told."""
    if settings_of(checkpoint):
        return
    packed = packed_names(checkpoint)
    codes = [name for name, tensor in checkpoint.tensors.items() if name in packed and not is_plain_float(tensor)]
    if codes and view_of(checkpoint.without(packed)).model:
        message = f"{CONFIG} has no {KEY}, so a loader would take codes for weights: {listing(codes, 2)}."
        findings.refuse("unloadable", f"{message} Use the quantized model's own config, or a `dequantize` step.")


def _pass_quantized(packed: View, intentions: Intentions, findings: Findings) -> Passed:
    """The plain model that it stands for is checked. Nothing is repaired: quantized tensors cannot be rearranged."""
    checkpoint = packed.checkpoint
    try:
        plain, kinds, _ = as_plain(checkpoint)
    except ConversionError as error:
        if error.code in ("incomplete_checkpoint", "corrupt_checkpoint"):
            findings.refuse("unloadable", error.message, error.code)  # type: ignore[arg-type]
        elif error.code != "unsupported_feature":
            raise
        return Passed(packed, LoadCheck(reason=f"the quantized weights cannot be read: {error.message.split('. ')[0]}"))
    if intentions.moved_packed:  # each layer that is left has all its parts, and no more can be known
        return _checked(packed, intentions, findings)
    if not kinds:
        return Passed(packed, LoadCheck(reason="the config says that it is quantized, but no weight is"))
    view = best_view(plain, intentions)
    if view.model is None:
        return Passed(packed, _checked(view, intentions, findings).check)
    view = as_loaded(plain, model_of(plain.config, family_of(plain.config).named or view.model.class_name))
    if traits_of(text_sections(plain.config)[0].get("model_type")).splits_quantized_experts and view.leftover:
        return Passed(packed, LoadCheck(reason="transformers builds this model in another way when it is quantized"))
    unquantized = {name for name, tensor in checkpoint.tensors.items() if plain.tensors.get(name) is tensor}
    renames = {name: live for name, live in view.placement.renames.items() if name in unquantized}
    return Passed(View(checkpoint, view.model, Placement(renames)), _checked(view, intentions, findings).check)


def _checked(view: View, intentions: Intentions, findings: Findings) -> Passed:
    if view.model is None:
        return Passed(view, LoadCheck(reason=_why_unchecked(view, findings)))
    subject = f"The output would not load as {view.model.class_name}"
    _require_filled(view, intentions, findings, subject)
    _require_fitting(view, intentions, findings, subject)
    unused = _require_used(view, intentions, findings)
    if any(warning.startswith("unloadable:") for warning in findings.warnings):
        return Passed(view, LoadCheck(reason="the recipe allows an output that does not load whole"))
    excused, unused = folded(view.missing + view.misshapen), folded(unused)
    return Passed(view, LoadCheck(model_class=view.model.class_name, excused=excused, unused=unused))


def _why_unchecked(view: View, findings: Findings) -> str:
    assert view.undescribed
    reason = view.undescribed.reason
    if not view.undescribed.invalid:
        return reason
    message = f"transformers cannot build a model from the output's {CONFIG}. {reason}."
    findings.refuse("unloadable", f"{message} Correct it, or use set_config.", "corrupt_checkpoint")
    return f"transformers cannot build the model ({reason})"


def _require_merged(view: View, intentions: Intentions, findings: Findings) -> None:
    factors = [name for name in view.leftover if is_adapter_tensor(name) and name not in intentions.named]
    adapter_alone = intentions.is_part and not any(".base_layer.weight" in name for name in view.checkpoint.tensors)
    if factors and not (adapter_alone and (view.missing or not view.model)):
        message = f"A loader would ignore the adapter's tensors, and give the untrained model: {listing(factors, 2)}."
        findings.refuse("unloadable", f"{message} Add a merge_lora step, or write the adapter with `format: peft`.")


def _require_filled(view: View, intentions: Intentions, findings: Findings, subject: str) -> None:
    tensors = view.checkpoint.tensors
    if empty := [name for live in view.misshapen for name in view.sources[live] if not tensors[name].numel]:
        message = f"{subject}: these were saved empty, as when ZeRO-3 weights are not gathered: {listing(empty, 4)}."
        findings.refuse("unloadable", f"{message} Convert the folder with the rank files.", "incomplete_checkpoint")
    for conversion in view.placement.conversions:
        if conversion.fault and intentions.absent.isdisjoint(conversion.results):
            message = f"{subject}: {listing(conversion.results)} cannot be made of {listing(conversion.sources, 3)}"
            error = "unsupported_feature" if conversion.unmapped else "shape_mismatch"
            findings.refuse("unloadable", f"{message}: {conversion.fault}.", error)  # type: ignore[arg-type]
    if missing := [name for name in (*view.missing, *_lost_head(view)) if name not in intentions.absent]:
        advice = "Give the model that training started from as `base`, or correct the config with set_config."
        if strangers := [name for name in view.leftover if name not in view.placement.ignored]:
            advice = f"It has no place for {listing(strangers, 4)}: if those are meant, use `keep`, `strip_prefix` "
            advice += "or `rename`. Else give a `base`, or correct the config with set_config."
        message = f"{subject}, which would have random values in {listing(missing, 6)}."
        findings.refuse("unloadable", f"{message} {advice}", "incomplete_checkpoint")


def _lost_head(view: View) -> list[str]:
    """A tie that the config does not ask for would hide that a head of its own is gone."""
    return [view.head] if view.head and view.head in view.implied and is_tied_regardless(view) else []


def _require_fitting(view: View, intentions: Intentions, findings: Findings, subject: str) -> None:
    assert view.model
    if misshapen := [name for name in view.misshapen if name not in intentions.reshaped]:
        first = misshapen[0]
        shapes = f"{first} is {list(view.shapes[first])}, where the config makes it {list(view.model.shapes[first])}"
        others = f"; so differ {listing(misshapen[1:], 4)}" if misshapen[1:] else ""
        advice = "Use the config that it was trained with, or bring them into line with set_config or another step."
        findings.refuse("unloadable", f"{subject}: {shapes}{others}. {advice}", "shape_mismatch")
    by_live: dict[str, list[str]] = {
        live: list(item.sources[:1]) for item in view.placement.conversions for live in item.results
    }
    for name, live in view.placement.renames.items():
        by_live.setdefault(live, []).append(name)
    for live, names in by_live.items():
        if len({view.checkpoint.tensors[name] for name in names}) > 1:
            findings.refuse("unloadable", f"{listing(names)} would both be loaded as {live}. Drop one of them.")


def _require_used(view: View, intentions: Intentions, findings: Findings) -> list[str]:
    """Returns those that are not."""
    assert view.model
    within, spare = sort_leftovers(view)
    if view.missing or view.misshapen:  # else the steps gave the model its own layout, and these are beyond its config
        within = [name for name in within if name not in intentions.displaced]
    spare = [name for name in spare if name not in intentions.named]
    if within:
        message = f"{view.model.class_name}, as the config describes it, would run without {listing(within, 4)}."
        findings.refuse("unused_tensors", f"{message} Correct the config with set_config, or `drop` them.")
    if spare:
        findings.warn("spare_tensors", f"{view.model.class_name} has no use for {listing(spare, 4)}.")
    return within + spare
