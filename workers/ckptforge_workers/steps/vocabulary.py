"""Changes the number of rows in embeddings and heads."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import ResizeVocab
from ckptforge.text import listing
from ckptforge_workers.checkpoint import CONFIG, Checkpoint, Json
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.pairing import require_plain_float
from ckptforge_workers.tensors import (
    LazyTensor,
    Resident,
    concat,
    map_rows,
    narrow,
    reshape,
    row_tiles,
    working_dtype,
    zeros,
)

_PER_TOKEN = re.compile(
    r"""( (embed_tokens|word_embeddings|tok_embeddings|wte|shared|embed_in|embed_out|backbone\.embeddings)\.weight
        | (lm_head|predictions)(\.decoder)?\.(weight|bias)
        | ^(vocab_projector|proj_out|output_projection|decoder)\.(weight|bias)
        | final_logits_bias
        )$""",
    re.VERBOSE,
)
_TOKEN_TABLES = ("added_tokens.json", "vocab.json")


def per_token_rows(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """The tensors that are named like an embedding or a head, and how many tokens each is for."""
    return {
        name: tensor.numel if name.endswith("final_logits_bias") else tensor.shape[0]
        for name, tensor in tensors.items()
        if tensor.ndim and _PER_TOKEN.search(name)
    }


def config_sections(config: Json) -> list[Json]:
    """Where a config describes its language model, the most specific place first."""
    return [section for section in (config.get("text_config"), config) if isinstance(section, dict)]


@implements(ResizeVocab)
def resize_vocab(checkpoint: Checkpoint, step: ResizeVocab, context: StepContext) -> Checkpoint:
    tensors, rows = checkpoint.tensors, per_token_rows(checkpoint.tensors)
    old = _present_size(checkpoint, rows)
    new = step.size or old + -old % (step.multiple_of or 1)
    if new == old:
        return checkpoint
    if checkpoint.config.get("additional_vocab_size"):
        message = "The config has an additional_vocab_size, and those tokens' ids would move."
        raise ConversionError("unsupported_feature", f"{message} Put `unsplit_frozen` first.")
    if new < old:
        _check_cut_tokens(checkpoint, range(new, old), context)
    first_names = {tensors[name]: name for name in reversed(rows) if rows[name] == old}
    resized = [name for name, tensor in tensors.items() if tensor in first_names]
    if left := [name for name, tensor in tensors.items() if tensor.shape[:1] == (old,) and tensor not in first_names]:
        context.warn(f"Left as they are, having {old} rows but no embedding's or head's name: {listing(left)}.")
    checkpoint = checkpoint.with_changed(
        resized, lambda tensor: resized_tokens(first_names[tensor], tensor, new, step.init)
    )
    return _with_vocab_size(checkpoint, old, new)


def _present_size(checkpoint: Checkpoint, rows: Mapping[str, int]) -> int:
    if not any(rows.values()):
        raise NothingSelected(f"No tensor is named like an embedding or a head. Names: {listing(checkpoint.tensors)}.")
    described = listing(f"{name} has {count}" for name, count in rows.items())
    sizes = (section.get("vocab_size") for section in config_sections(dict(checkpoint.config)))
    stated = next((size for size in sizes if type(size) is int and size > 0), None)
    if stated is None and len(set(rows.values())) > 1:
        message = f"No config gives the vocab_size, and the numbers of rows differ: {described}."
        raise ConversionError("ambiguous_input", f"{message} Put a {CONFIG} that gives it beside the weights.")
    if stated is not None and stated not in rows.values():
        message = f"No embedding or head has the {stated} rows of the config's vocab_size: {described}."
        raise NothingSelected(f"{message} Correct it first with `set_config`.")
    return stated or max(rows.values())


def resized_tokens(name: str, tensor: LazyTensor, size: int, init: str) -> LazyTensor:
    require_plain_float(name, tensor)
    if name.endswith("final_logits_bias") and tensor.ndim > 1:
        return reshape(resized_tokens(name, reshape(tensor, (tensor.numel,)), size, init), (1, size))
    if size < tensor.shape[0]:
        return narrow(tensor, 0, 0, size)
    shape = (size - tensor.shape[0], *tensor.shape[1:])
    if init == "zeros":
        return concat([tensor, zeros(shape, tensor.dtype)])
    mean = Resident(lambda: _mean_row(name, tensor))

    def repeat_mean(rows: slice) -> torch.Tensor:
        return mean.get(dtype=working_dtype(tensor.dtype)).repeat(rows.stop - rows.start, 1)

    return concat([tensor, map_rows(repeat_mean, [], shape=shape, dtype=tensor.dtype)])


def _mean_row(name: str, tensor: LazyTensor) -> torch.Tensor:
    total = torch.zeros(math.prod(tensor.shape[1:]), dtype=torch.float64)
    for _, tile in row_tiles(tensor):
        total += tile.sum(0, dtype=torch.float64)
    if not total.isfinite().all():
        raise ConversionError("non_finite", f"{name} holds NaN or infinity, so it has no mean. Use `init: zeros`.")
    return total / tensor.shape[0]


def _check_cut_tokens(checkpoint: Checkpoint, cut: range, context: StepContext) -> None:
    for file in ("tokenizer.json", *_TOKEN_TABLES):
        ids = _token_ids(file, checkpoint.json(file) or {})
        highest = max((number for number in ids if type(number) is int), default=-1)
        if highest >= cut.start:
            message = f"The tokenizer ({file}) has ids up to {highest}, which {cut.start} rows would cut off."
            raise ConversionError("shape_mismatch", f"{message} Use a size of at least {highest + 1}.")
    fields = (field for section in config_sections(dict(checkpoint.config)) for field in section.items())
    if lost := [key for key, value in fields if key.endswith("_token_id") and type(value) is int and value in cut]:
        context.warn(f"The rows of the config's {listing(lost)} were cut off. Choose other ids with `set_config`.")


def _token_ids(file: str, document: Json) -> Iterator[Any]:
    if file in _TOKEN_TABLES:
        yield from document.values()
        return
    model, added = document.get("model"), document.get("added_tokens")
    vocab = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocab, dict | list):  # a list, in a Unigram model, is in the order of the ids
        yield from vocab.values() if isinstance(vocab, dict) else range(len(vocab))
    if isinstance(added, list):
        yield from (token.get("id") for token in added if isinstance(token, dict))


def _with_vocab_size(checkpoint: Checkpoint, old: int, new: int) -> Checkpoint:
    config = checkpoint.json(CONFIG)
    if config is None:
        return checkpoint
    sections = config_sections(config)
    for section in sections:
        section.update({key: new for key in ("vocab_size", "decoder_vocab_size") if section.get(key) == old})
    sections[0]["vocab_size"] = new  # also where it was left unsaid, since a loader's default no longer fits
    return checkpoint.with_json(CONFIG, config)
