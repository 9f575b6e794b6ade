"""Names, class, sizes and ties are changed where a folder would else load wrongly, and nowhere else."""

from dataclasses import replace

from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import fitting, sizes, ties
from ckptforge_workers.description.conventions import TIE_FLAG
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.description.meaning import disagreements
from ckptforge_workers.description.model import family_of, model_of
from ckptforge_workers.description.view import View
from ckptforge_workers.engine.intentions import Intentions
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming import without_training_wrappers
from ckptforge_workers.steps.vocabulary import with_vocab_size

_FILE_FIELD = "transformers_weights"  # names the source's weight file, where a loader would then look


def best_view(checkpoint: Checkpoint, intentions: Intentions) -> View:
    view = fitting.view_of(checkpoint, deliberate=intentions.named)
    if view.undescribed and view.undescribed.invalid and view.embedding and "vocab_size" not in intentions.fields:
        # The padding token may be one that training added.
        old, rows = text_sections(checkpoint.config)[0].get("vocab_size"), view.tensors[view.embedding].shape[0]
        grown = fitting.view_of(with_vocab_size(checkpoint, old, rows), deliberate=intentions.named)
        view = grown if grown.model else view
    if view.model and "architectures" in intentions.fields and (named := family_of(checkpoint.config).named):
        return fitting.view_as(checkpoint, model_of(checkpoint.config, named), intentions.named)
    return view


def repaired(view: View, intentions: Intentions, findings: Findings) -> View:
    """As the loader will see it."""
    stated = view.checkpoint.config
    view = _as_described(view, intentions) if view.model else _by_convention(view, intentions)
    fitted = view.checkpoint.config
    changed = list(disagreements(stated, fitted))
    if stated.get("architectures") and stated["architectures"] != fitted["architectures"]:
        changed.append("architectures")
    if changed:
        findings.warn("config_fitted", f"The config did not fit the tensors, and has a new {listing(changed)}.")
    return view


def _by_convention(view: View, intentions: Intentions) -> View:
    tensors = view.checkpoint.tensors
    names = {name: name if name in intentions.named else without_training_wrappers(name) for name in tensors}
    if not all(name.startswith("module.") for name in names):  # then it is an attribute of the model's own
        names |= {name: f"module.{names[name]}" for name in names if name.startswith("module.")}
    view = replace(view, checkpoint=view.checkpoint.with_tensors((names[name], tensors[name]) for name in names))
    if view.checkpoint.config.get(TIE_FLAG) is True and ties.has_false_claim(view):
        return replace(view, checkpoint=ties.untied(view))
    return view


def _as_described(view: View, intentions: Intentions) -> View:
    assert view.model
    class_name, checkpoint = view.model.class_name, view.checkpoint

    def seen(changed: Checkpoint) -> View:
        return fitting.view_as(changed, model_of(changed.config, class_name), intentions.named)

    tokens = not any("vocab_size" in key for key in intentions.fields)
    labels = intentions.fields.isdisjoint(("id2label", "num_labels"))
    if (fitted := sizes.with_fitted_sizes(view, tokens=tokens, labels=labels)) is not checkpoint:
        view = seen(fitted)
    if TIE_FLAG not in intentions.fields and ties.has_false_claim(view):
        view = seen(ties.untied(view))
    assert view.model
    loaded = fitting.as_loaded(view.checkpoint, view.model)
    if not loaded.placement.same_as(view.placement):
        loaded = fitting.as_loaded(view.as_saved(), view.model)
    checkpoint, family = loaded.checkpoint, family_of(view.model.config)
    stated = str(checkpoint.config.get("architectures") or "")
    # A subclass of the user's own may need the tensors that the known class has no use for.
    is_subclass = stated and not family.named and class_name not in stated and loaded.leftover
    if family.named != class_name and "architectures" not in intentions.fields and not is_subclass:
        checkpoint = fitting.with_class(checkpoint, class_name)
    checkpoint = checkpoint.with_json(
        CONFIG, {key: item for key, item in checkpoint.config.items() if key != _FILE_FIELD}
    )
    needed = {name: file for name in family.extra_files if (file := checkpoint.origin.beside(name))}
    return replace(loaded, checkpoint=checkpoint.with_files(needed))
