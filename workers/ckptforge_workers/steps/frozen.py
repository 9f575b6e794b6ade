"""Joins and cuts embeddings and heads whose first rows were frozen in training."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import SplitFrozen, UnsplitFrozen
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.conventions import token_rows
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.pairing import Rows, require_bias_fits, substitute
from ckptforge_workers.tensors import LazyTensor

# By style and kind of layer: what comes between the layer's name and `weight` in each half.
_INFIXES = {
    ("frozen_trainable", "embedding"): ("embedding_frozen.", "embedding_trainable."),
    ("frozen_trainable", "linear"): ("linear_frozen.", "linear_trainable."),
    ("additional", "embedding"): ("", "additional_embedding."),
    ("additional", "linear"): ("", "additional_fc."),
}
_PAIR_BY_INFIX = {infix: pair for pair in _INFIXES.values() for infix in pair if infix}
_HALF = re.compile(rf"(.*\.|)({'|'.join(map(re.escape, _PAIR_BY_INFIX))})(?:weight|bias)")
_EMBEDDING = re.compile(r"(embed[^.]*|(^|\.)(wte|shared))\.$")
_M4_HEAD = "lm_head."


class _Halves(NamedTuple):
    whole: str
    first: str
    rest: str


@implements(UnsplitFrozen)
def unsplit_frozen(checkpoint: Checkpoint, step: UnsplitFrozen, context: StepContext) -> Checkpoint:
    tensors, rows = checkpoint.tensors, Rows()
    pairs = list(dict.fromkeys(_find_halves(tensors)))
    if not pairs:
        modules = listing(infix.rstrip(".") for infix in _PAIR_BY_INFIX)
        raise NothingSelected(f"No tensor is in a module named {modules}. Names: {listing(tensors)}.")
    successors: dict[str, dict[str, LazyTensor]] = {}
    for whole, first, rest in pairs:
        joined = rows.stack({first: tensors[first], rest: tensors[rest]})
        successors |= {first: {}, rest: {whole: joined}}
    extended = {tensors[first]: successors[rest][whole] for whole, first, rest in pairs if whole == first}
    # A head that is tied to an extended embedding, and has no additional rows of its own, stays tied.
    followers = {name: {name: extended[tensor]} for name, tensor in tensors.items() if tensor in extended}
    checkpoint = substitute(checkpoint, followers | successors)
    if not extended or CONFIG not in checkpoint.files:
        return checkpoint
    return _with_vocab_sizes(checkpoint, _joined_size(checkpoint, extended), 0)


def _find_halves(tensors: Mapping[str, LazyTensor]) -> Iterator[_Halves]:
    for found in filter(None, map(_HALF.fullmatch, tensors)):
        stem, (first, rest) = found[1], _PAIR_BY_INFIX[found[2]]
        # m4 keeps the head's additional rows beside the head, not inside it.
        beside = rest == "additional_fc." and f"{stem}weight" not in tensors
        layer = stem + _M4_HEAD if beside and (not stem or f"{stem}{_M4_HEAD}weight" in tensors) else stem
        for leaf in ("weight", "bias"):
            halves = _Halves(layer + leaf, layer + first + leaf, stem + rest + leaf)
            missing = [name for name in halves[1:] if name not in tensors]
            if not missing:
                yield halves
            elif leaf == "weight" or len(missing) == 1:
                message = f"{missing[0]} is missing, so {halves.whole} cannot be joined."
                advice = "If the frozen tensors were not saved, give a `base` that has them."
                raise ConversionError("incomplete_checkpoint", f"{message} {advice}")


def _joined_size(checkpoint: Checkpoint, extended: Mapping[LazyTensor, LazyTensor]) -> int:
    """The one number of rows that the config can state."""
    joined = set(extended.values())
    sizes = {name: tensor.shape[0] for name, tensor in checkpoint.tensors.items() if tensor in joined}
    if len(set(sizes.values())) > 1:
        described = listing(f"{name} has {size}" for name, size in sizes.items())
        raise ConversionError("shape_mismatch", f"No one vocab_size fits the joined rows: {described}.")
    base_sizes = {base.shape[0] for base in extended} - set(sizes.values())
    if short := [name for name, rows in token_rows(checkpoint.tensors).items() if rows in base_sizes]:
        stem, _, leaf = short[0].rpartition(".")
        missing = f"{stem}.{_infixes('additional', f'{stem}.')[1]}{leaf}"
        raise ConversionError("incomplete_checkpoint", f"{missing} is missing, so {short[0]} would be left too short.")
    return max(sizes.values())


@implements(SplitFrozen)
def split_frozen(checkpoint: Checkpoint, step: SplitFrozen, context: StepContext) -> Checkpoint:
    tensors, rows = checkpoint.tensors, Rows()
    _require_weights(step.tensors, tensors)
    successors: dict[str, dict[str, LazyTensor]] = {}
    for name in step.tensors:
        stem, count = name.removesuffix("weight"), (*tensors[name].shape, 0)[0]
        if not 0 < step.at < count:
            message = f"{name} has {count} rows, so `at` must be above 0 and below {count}, not {step.at}."
            raise ConversionError("shape_mismatch", message)
        leaves = ["weight"]
        if step.style == "additional" and f"{stem}bias" in tensors:
            require_bias_fits(f"{stem}bias", tensors[f"{stem}bias"], count)
            leaves.append("bias")
        for leaf in leaves:
            names = [stem + infix + leaf for infix in _infixes(step.style, stem)]
            halves = rows.cut(tensors[stem + leaf], (step.at, count - step.at))
            successors[stem + leaf] = dict(zip(names, halves, strict=True))
    checkpoint = substitute(checkpoint, successors)
    if step.style != "additional" or CONFIG not in checkpoint.files:
        return checkpoint
    counts = {tensors[name].shape[0] for name in step.tensors}
    if len(counts) > 1:
        message = f"{listing(step.tensors)} differ in their numbers of rows, so no one additional_vocab_size fits."
        raise ConversionError("shape_mismatch", message)
    context.final_checks.append(lambda final: _require_all_cut(final, max(counts), step.at, context))
    return _with_vocab_sizes(checkpoint, step.at, max(counts) - step.at)


def _infixes(style: str, stem: str) -> tuple[str, str]:
    return _INFIXES[style, "embedding" if _EMBEDDING.search(stem) else "linear"]


def _require_weights(names: list[str], tensors: Mapping[str, LazyTensor]) -> None:
    if missing := [name for name in names if name not in tensors]:
        message = f"The source has no {listing(missing)}.{did_you_mean(missing[0], tensors)}"
        raise NothingSelected(message) if missing == names else ConversionError("tensor_not_found", message)
    if others := [name for name in names if name.rpartition(".")[2] != "weight"]:
        message = f"`tensors` takes names that end in .weight, unlike {listing(others)}. A bias follows its weight."
        raise ConversionError("invalid_recipe", message)


def _require_all_cut(checkpoint: Checkpoint, whole_size: int, at: int, context: StepContext) -> None:
    uncut = [name for name, rows in token_rows(checkpoint.tensors).items() if rows == whole_size]
    if uncut and any(section.get("vocab_size") == at for section in text_sections(checkpoint.config)):
        message = f"The vocab_size is now {at}, which does not fit {listing(uncut)}. Name those in `tensors` too."
        context.findings.refuse("unresized_tensors", message, "shape_mismatch")


def _with_vocab_sizes(checkpoint: Checkpoint, base: int, additional: int) -> Checkpoint:
    config = checkpoint.json(CONFIG) or {}
    sizes = {"vocab_size": base, "additional_vocab_size": additional}
    sections = text_sections(config)
    if additional and not any("additional_vocab_size" in section for section in sections):
        config["additional_vocab_size"] = additional  # without it, a loader would not look for the new tensors
    for section in sections:
        section.update({key: size for key, size in sizes.items() if key in section})
    return checkpoint.with_json(CONFIG, config)
