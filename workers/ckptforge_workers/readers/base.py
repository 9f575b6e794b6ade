"""The source field `base`: it gives what a checkpoint left out, and never overrides."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.text import listing
from ckptforge_workers.checkpoint import Checkpoint, SideFile
from ckptforge_workers.heads import EMBEDDING_NAME, HEAD_NAME
from ckptforge_workers.naming import is_adapter_tensor, match_names, respell, unwrap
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
        uri, names = checkpoint.origin.source.uri, listing(empty, 2)
        message = f"{uri} has empty tensors, as when ZeRO-3 weights are saved without gathering: {names}."
        advice = "Convert the DeepSpeed checkpoint, which is the folder with `latest` and the rank files."
        raise ConversionError("incomplete_checkpoint", f"{message} {advice}")


def with_base(checkpoint: Checkpoint, base: Checkpoint) -> Checkpoint:
    uri, config = base.origin.source.uri, base.config or checkpoint.config
    respelled, unmatched = respell(checkpoint.tensors, base.tensors, config)
    matched = {name: tensor for name, tensor in respelled.items() if name in base.tensors}
    own = _spelled_like_the_matched(respelled, unmatched, checkpoint.tensors, matched)
    lineage = (*base.lineage, *(entry for entry in checkpoint.lineage if entry not in base.lineage))
    joined = Checkpoint({**base.tensors, **own}, checkpoint.origin, _joined_files(checkpoint, base), lineage)

    ties = [*base.ties(), *_ties_in_config(joined)]
    known = {name for names in ties for name in names} | base.tensors.keys()
    placed = {tensor for name, tensor in own.items() if name in known}
    extra = [name for name, tensor in own.items() if tensor not in placed and not is_adapter_tensor(name)]
    if extra and not any(name in known and not is_adapter_tensor(name) for name in own):
        message = f"The base {uri} has none of the checkpoint's tensors: {listing(unmatched, 4)}."
        advice = f"It has {listing(base.tensors, 4)}. Check that it is the model that was trained."
        raise ConversionError("ambiguous_input", f"{message} {advice}")
    _require_unsaved(checkpoint, base)

    followers, warnings = _follow_ties(ties, own, joined)
    taken = [name for name in base.tensors if name not in own and name not in followers]
    warnings += _compare_shapes(matched, base, bool(taken))
    if extra:
        warnings.append(f"The base lacks {listing(extra)}, kept from the checkpoint.")
    if extra and taken:
        warnings[-1] += f" If those are other names for {listing(taken)}, the output has the base's untrained values."
    origin = replace(
        checkpoint.origin,
        source=checkpoint.origin.source.model_copy(update={"base": base.origin.source}),
        folders=(*checkpoint.origin.folders, *base.origin.folders),
        frozen_excluded=base.origin.frozen_excluded,
        unsaved=base.origin.unsaved,
        warnings=(*checkpoint.origin.warnings, *base.origin.warnings, *warnings),
    )
    return replace(joined, tensors={**joined.tensors, **followers}, origin=origin)


def _joined_files(checkpoint: Checkpoint, base: Checkpoint) -> dict[str, SideFile]:
    given = dict(base.files)
    # Loaders prefer a template file to one in tokenizer_config.json, so the base's would hide the checkpoint's.
    if "chat_template.jinja" in given and (checkpoint.json("tokenizer_config.json") or {}).get("chat_template"):
        del given["chat_template.jinja"]
    return {**given, **checkpoint.files}


def _spelled_like_the_matched(own: Tensors, unmatched: list[str], stored: Tensors, matched: Tensors) -> Tensors:
    """What the base lacks, such as a new head, loses the wrappers that the rest lost. No loader would find it else."""
    if any(unwrap(name) != name for name in matched):
        return own
    was = {tensor: unwrap(name) for name, tensor in reversed(list(stored.items()))}
    dropped = {was[item].removesuffix(name) for name, item in matched.items() if was.get(item, "").endswith(name)}
    prefix = dropped.pop() if len(dropped) == 1 else ""
    renamed = dict(own)
    for name in unmatched:
        if (bare := unwrap(name).removeprefix(prefix)) not in renamed:
            renamed[bare] = renamed.pop(name)
    return renamed


def _ties_in_config(model: Checkpoint) -> Iterator[list[str]]:
    """safetensors cannot mark a tie, so a loader makes this one from the config."""
    heads = [name for name in model.tensors if HEAD_NAME.search(name) and not is_adapter_tensor(name)]
    embeddings = [name for name in model.tensors if EMBEDDING_NAME.search(name) and not is_adapter_tensor(name)]
    if model.config_ties_head and len(heads) == len(embeddings) == 1:
        head, embedding = model.tensors[heads[0]], model.tensors[embeddings[0]]
        if head.shape[1:] == embedding.shape[1:]:
            yield [*embeddings, *heads]


def _follow_ties(ties: list[list[str]], own: Tensors, model: Checkpoint) -> tuple[dict[str, LazyTensor], list[str]]:
    """Checkpoints often hold a tied tensor under one name. The base's value under the others would be stale."""
    followers: dict[str, LazyTensor] = {}
    warnings = []
    for names in ties:
        given, others = [name for name in names if name in own], [name for name in names if name not in own]
        if not given or not others:
            continue
        # DeepSpeed lists every name of a trained tensor, so there the run had cut this tie.
        if model.origin.format == "deepspeed" or len({own[name] for name in given}) > 1:
            warnings.append(f"The base ties {listing(others)} to {given[0]}, but the run did not. It stays the base's.")
        else:
            followers |= dict.fromkeys(others, own[given[0]])
            warnings.append(f"{listing(others)} is tied to {given[0]}, so it takes the checkpoint's values too.")
    return followers, warnings


def _require_unsaved(checkpoint: Checkpoint, base: Checkpoint) -> None:
    unsaved = checkpoint.origin.unsaved
    found = match_names([*checkpoint.tensors, *unsaved], base.tensors, base.config) if unsaved else {}
    if lost := [name for name in unsaved if name not in found]:
        message = f"Neither {checkpoint.origin.source.uri} nor its base stores values for {listing(lost)}."
        raise ConversionError("incomplete_checkpoint", message)


def _compare_shapes(matched: Tensors, base: Checkpoint, mixed: bool) -> list[str]:
    """A few new shapes are a resized vocabulary or head. When most widths differ, the base is another model."""
    changed = [name for name, tensor in matched.items() if tensor.shape != base.tensors[name].shape]
    if not changed:
        return []
    matrices = [name for name, tensor in matched.items() if tensor.ndim > 1]
    misfits = [name for name in matrices if matched[name].shape[-1:] != base.tensors[name].shape[-1:]]
    name = (misfits or changed)[0]
    example = (
        f"{name} is {list(matched[name].shape)} in the checkpoint, and {list(base.tensors[name].shape)} in the base"
    )
    if mixed and 2 * len(misfits) > len(matrices):
        raise ConversionError("shape_mismatch", f"{example}. Check that it is the model that was trained.")
    others = f"; so differ {listing(item for item in changed if item != name)}" if changed[1:] else ""
    return [f"{example}{others}. The checkpoint's shapes are kept: check that the config agrees with them."]
