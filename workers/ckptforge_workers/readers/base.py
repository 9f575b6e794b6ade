"""The source field `base`: it gives what a checkpoint left out, and never overrides."""

from collections.abc import Mapping
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CHAT_TEMPLATE, TOKENIZER_CONFIG
from ckptforge_workers.checkpoint import Checkpoint, SideFile
from ckptforge_workers.description.fitting import view_of, with_true_class
from ckptforge_workers.description.ties import ties_of
from ckptforge_workers.description.tokens import with_padding
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Finding, doubt, ungathered
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.tensors import LazyTensor

Tensors = Mapping[str, LazyTensor]


def require_whole(checkpoint: Checkpoint, *, adapter_will_do: bool) -> None:
    """Refuse a checkpoint that has placeholders for weights, or lacks frozen tensors that are wanted."""
    origin = checkpoint.origin
    _refuse_placeholders(checkpoint)
    if not origin.frozen_excluded or origin.source.trainable_only:
        return
    if not (adapter_will_do and any(map(is_adapter_tensor, checkpoint.tensors))):
        message = f"{origin.source.uri} was saved without its frozen tensors (exclude_frozen_parameters)."
        advice = "Give the model that training started from as `base`, or set `trainable_only` to do without them."
        raise ConversionError("incomplete_checkpoint", f"{message} {advice}")


def _refuse_placeholders(checkpoint: Checkpoint) -> None:
    """ZeRO-3 and FSDP leave shape [0] where a parameter was. One such weight may be a model's own marker."""
    empty = [name for name, tensor in checkpoint.tensors.items() if tensor.shape == (0,) and name.endswith(".weight")]
    if len(empty) > 1 and checkpoint.origin.format != "deepspeed":  # which records the true shapes
        raise ungathered(checkpoint.origin.source.uri, empty)


def with_base(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    files = _joined_files(checkpoint, base)
    trained = view_of(replace(checkpoint, files=files))
    joined, found = (
        _filled(trained, view_of(replace(base, files=files | dict(base.files)))) if base.tensors else (None, [])
    )
    if joined is None:
        _require_unsaved(checkpoint, None)
        joined = trained.as_saved() if trained.model and not trained.leftover else trained.checkpoint
    lacking = base.origin if base.tensors else checkpoint.origin
    origin = replace(
        checkpoint.origin,
        source=checkpoint.origin.source.model_copy(update={"base": base.origin.source}),
        folders=(*checkpoint.origin.folders, *base.origin.folders),
        frozen_excluded=lacking.frozen_excluded,
        unsaved=lacking.unsaved,
        findings=(*checkpoint.origin.findings, *base.origin.findings, *found),
    )
    lineage = (*base.lineage, *(entry for entry in checkpoint.lineage if entry not in base.lineage))
    return replace(joined, origin=origin, lineage=lineage)


def _joined_files(checkpoint: Checkpoint, base: Checkpoint) -> dict[str, SideFile]:
    given = dict(base.files)
    # Loaders prefer a template file to one in tokenizer_config.json, so the base's would hide the checkpoint's.
    if CHAT_TEMPLATE in given and (checkpoint.json(TOKENIZER_CONFIG) or {}).get("chat_template"):
        del given[CHAT_TEMPLATE]
    return {**given, **checkpoint.files}


def _filled(trained: View, base: View) -> tuple[Checkpoint, list[Finding]]:
    """The base, in its own spelling, with every tensor of the checkpoint in its place or beside them."""
    own = trained.pieces
    weights = [name for name in own if not is_adapter_tensor(name) or name in trained.live]
    places = base.locate(weights)
    matched = _placed_once(own, places)
    extra = _spelled_like_the_matched([name for name in weights if name not in places], places, base)
    placed = set(matched.values())
    strangers = [extra[name] for name in extra if own[name] not in placed]
    _require_unsaved(trained.checkpoint, base)

    followers, found = _follow_ties(trained, base, matched)
    taken = [name for name in (base.live or base.tensors) if name not in matched and name not in followers]
    _require_same_model(matched, base, bool(taken))
    # A tie that the base leaves to its loader stays so, unless the run stored other values there.
    given = matched | followers
    given = {name: item for name, item in given.items() if given.get(base.implied.get(name, "")) is not item}
    added = {extra.get(name, name): tensor for name, tensor in own.items() if name not in places}
    joined = replace(base.with_values(given | added), files=trained.checkpoint.files)
    trained_names = {*added, *(name for live in matched for name in base.sources.get(live, [live]))}
    reclassed = with_true_class(joined, base, trained_names, trained)
    if reclassed is not joined:
        joined, padding = with_padding(reclassed)
        found += padding
    leftover = set(view_of(joined, essential=()).leftover if strangers else ())
    if strangers and not matched and leftover.issuperset(strangers):
        uri = base.checkpoint.origin.source.uri
        message = f"The base {uri} has none of the checkpoint's tensors: {listing(strangers, 4)}."
        advice = f"It has {listing(base.checkpoint.tensors, 4)}. Give the model that was trained as `base`."
        raise ConversionError("ambiguous_input", f"{message} {advice}")
    return joined, found + _judge_strangers(strangers, leftover, taken, joined, base)


def _placed_once(own: Tensors, places: Mapping[str, str]) -> dict[str, LazyTensor]:
    givers: dict[str, str] = {}
    for name, place in places.items():
        if own[givers.setdefault(place, name)] is not own[name]:
            message = f"{givers[place]} and {name} are both the base's {place}. Drop one of them."
            raise ConversionError("ambiguous_input", message)
    return {place: own[name] for place, name in givers.items()}


def _spelled_like_the_matched(names: list[str], places: Mapping[str, str], base: View) -> dict[str, str]:
    """What the base lacks, such as a new head, loses the wrappers that the rest lost. No loader would find it else."""
    if any(unwrap(place) != place for place in places.values()):
        return {name: name for name in names}
    dropped = {unwrap(name).removesuffix(place) for name, place in places.items() if unwrap(name).endswith(place)}
    prefix = dropped.pop() if len(dropped) == 1 else ""
    bare = {name: unwrap(name).removeprefix(prefix) for name in names}
    return {name: name if short in base.tensors else short for name, short in bare.items()}


def _follow_ties(trained: View, base: View, matched: Tensors) -> tuple[dict[str, LazyTensor], list[Finding]]:
    """Checkpoints often hold a tied tensor under one name. The base's value under the others would be stale."""
    followers: dict[str, LazyTensor] = {}
    found = []
    partly_given = {name for names in base.claimed_ties if not matched.keys() >= set(names) for name in names}
    for names in ties_of(base, partly_given & matched.keys()):
        given, others = [name for name in names if name in matched], [name for name in names if name not in matched]
        stored = [name for name in others if name not in base.implied]
        # DeepSpeed lists every name of a trained tensor, so there the run had cut this tie.
        cut = trained.checkpoint.origin.format == "deepspeed" or len({matched[name] for name in given}) > 1
        if trained.model and trained.model.head is None:  # it had no head to leave unchanged
            cut = False
        elif trained.model and base.model and base.model.ties and not trained.model.ties:
            cut = True
        if cut:
            followers |= {name: base.tensors[name] for name in others}
            text = f"The base ties {listing(others)} to {given[0]}, but the run did not. It stays the base's."
            found += [Finding("tie_cut", text)] if others else []
        else:
            followers |= dict.fromkeys(others, matched[given[0]])
            text = f"{listing(stored)} is tied to {given[0]}, so it takes the checkpoint's values too."
            found += [Finding("tie_followed", text)] if stored else []
    return followers, found


def _judge_strangers(
    strangers: list[str], leftover: set[str], taken: list[str], joined: Checkpoint, base: View
) -> list[Finding]:
    """A matrix that neither the base nor the model has a place for may be one of the base's under another name."""
    placeless = [name for name in strangers if name in leftover and joined.tensors[name].ndim > 1]
    shapes = {(joined.tensors[name].shape, name.rpartition(".")[2]) for name in placeless}
    if alike := [name for name in taken if (base.tensors[name].shape, name.rpartition(".")[2]) in shapes]:
        message = f"The base lacks {listing(placeless, 4)}. If those are other names for {listing(alike, 4)},"
        return [doubt("unmatched_tensors", f"{message} the output would have the base's untrained values there.")]
    return (
        [Finding("new_tensors", f"The base lacks {listing(strangers)}, kept from the checkpoint.")] if strangers else []
    )


def _require_unsaved(checkpoint: Checkpoint, base: View | None) -> None:
    unsaved = checkpoint.origin.unsaved
    found = base.locate([*checkpoint.tensors, *unsaved]) if unsaved and base else {}
    if lost := [name for name in unsaved if name not in found]:
        message = f"Neither {checkpoint.origin.source.uri} nor its base stores values for {listing(lost)}."
        raise ConversionError("incomplete_checkpoint", f"{message} Give a base that has them.")


def _require_same_model(matched: Tensors, base: View, mixed: bool) -> None:
    """A few new shapes are a resized vocabulary or head. When most widths differ, the base is another model."""
    matrices = [name for name, tensor in matched.items() if tensor.ndim > 1]
    misfits = [name for name in matrices if matched[name].shape[-1:] != base.tensors[name].shape[-1:]]
    if mixed and 2 * len(misfits) > len(matrices):
        name = misfits[0]
        shapes = f"{list(matched[name].shape)} in the checkpoint, and {list(base.tensors[name].shape)} in the base"
        raise ConversionError("shape_mismatch", f"{name} is {shapes}. Check that it is the model that was trained.")
