"""Changes the number of rows in embeddings and heads."""

from __future__ import annotations

import math
from collections.abc import Mapping

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import ResizeVocab
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.conventions import is_per_token, token_rows
from ckptforge_workers.description.fields import Path, text_sections
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.model import model_of
from ckptforge_workers.description.tokens import highest_id
from ckptforge_workers.description.view import View
from ckptforge_workers.quantization import require_plain_float
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.tensors import (
    LazyTensor,
    Resident,
    Shape,
    concat,
    map_rows,
    narrow,
    reshape,
    row_tiles,
    window,
    working_dtype,
    zeros,
)
from ckptforge_workers.tensors.on_demand import torch

# Models with these fields find prompts, audio codes or durations in the rows from `vocab_size` on.
_AFTER_THE_TOKENS = ("prompt_types", "codebook_vocab_size", "audio_vocab_size", "durations")


@implements(ResizeVocab)
def resize_vocab(checkpoint: Checkpoint, step: ResizeVocab, context: StepContext) -> Checkpoint:
    view = view_of(checkpoint)
    fields = sizes.vocabulary_fields(view.model) if view.model else {}
    old = next(iter(fields.values())) if fields else _size_by_names(checkpoint)
    new = step.size or old + -old % (step.multiple_of or 1)
    if new == old and not (fields and view.misshapen):
        return checkpoint
    if checkpoint.config.get("additional_vocab_size"):
        message = "The config has an additional_vocab_size, and those tokens' ids would move."
        raise ConversionError("unsupported_feature", f"{message} Put `unsplit_frozen` first.")
    if fields and (fitted := sizes.with_fitted_sizes(view)) is not checkpoint:
        return resize_vocab(fitted, step, context)  # the tensors have outgrown their config
    if new < old:
        _check_cut_tokens(checkpoint, range(new, old), context)
    if fields:
        _require_tokens_last(view, fields)
        return _as_described(view, dict.fromkeys(fields, new), step.init)
    return _by_names(checkpoint, old, new, step.init, context)


def _require_tokens_last(view: View, fields: Mapping[Path, int]) -> None:
    assert view.model
    causes = [path[-1] for path in sizes.filled(view.model) if path[-1] in _AFTER_THE_TOKENS]
    larger = sizes.following(view.model, {path: size + 1 for path, size in fields.items()}) if causes else {}
    if longer := [name for name in larger if view.model.shapes[name][0] > max(fields.values())]:
        message = f"{listing(longer, 2)} would lose the place of the rows after the tokens (see {causes[0]})."
        raise ConversionError("unsupported_feature", f"{message} This model's vocabulary cannot be resized.")


def _as_described(view: View, values: Mapping[Path, int], init: str) -> Checkpoint:
    assert view.model
    config = sizes.changed_config(view.model.config, values)
    try:
        shapes = model_of(config, view.model.class_name).shapes
    except Undescribed as error:
        message = f"transformers cannot build the model with that many tokens. {error.reason}."
        raise ConversionError("shape_mismatch", f"{message} Check the config's token ids.") from None
    old = view.model.shapes
    following = [name for name in view.live if shapes.get(name, old[name]) != old[name]]
    if not following:
        raise NothingSelected(f"No tensor has a row for each token. Names: {listing(view.checkpoint.tensors)}.")
    if odd := [name for name in following if view.shapes[name] != old[name] or view.shapes[name] == shapes[name]]:
        found = f"{odd[0]} is {list(view.shapes[odd[0]])}, where the config makes it {list(old[odd[0]])}."
        raise ConversionError("shape_mismatch", f"{found} Correct that first with `set_config`.")
    made: dict[tuple[LazyTensor, Shape], LazyTensor] = {}
    changes = {
        name: made.setdefault((view.live[name], shapes[name]), resized_to(name, view.live[name], shapes[name], init))
        for name in following
    }
    # A head that the class does without, such as a masked model's beside its encoder, may yet be loaded by another.
    size, new = view.model.shapes[view.embedding or following[0]][0], next(iter(values.values()))
    heads = (name for name in view.leftover if is_per_token(name) or name.endswith(".shared_head.head.weight"))
    spare = [name for name in heads if view.tensors[name].shape[:1] == (size,)]
    twins = {tensor: result for (tensor, _), result in made.items()}
    changes |= {name: twins.get(view.tensors[name]) or _resized(name, view.tensors[name], new, init) for name in spare}
    return view.with_values(changes).with_json(CONFIG, config)


def _size_by_names(checkpoint: Checkpoint) -> int:
    rows = token_rows(checkpoint.tensors)
    if not any(rows.values()):
        raise NothingSelected(f"No tensor is named like an embedding or a head. Names: {listing(checkpoint.tensors)}.")
    described = listing(f"{name} has {count}" for name, count in rows.items())
    counts = (section.get("vocab_size") for section in text_sections(checkpoint.config))
    stated = next((size for size in counts if type(size) is int and size > 0), None)
    if stated is None and len(set(rows.values())) > 1:
        message = f"No config gives the vocab_size, and the numbers of rows differ: {described}."
        raise ConversionError("ambiguous_input", f"{message} Put a {CONFIG} that gives it beside the weights.")
    if stated is not None and stated not in rows.values():
        message = f"No embedding or head has the {stated} rows of the config's vocab_size: {described}."
        raise NothingSelected(f"{message} Correct it first with `set_config`.")
    return stated or max(rows.values())


def _by_names(checkpoint: Checkpoint, old: int, new: int, init: str, context: StepContext) -> Checkpoint:
    tensors, rows = checkpoint.tensors, token_rows(checkpoint.tensors)
    first_names = {tensors[name]: name for name in reversed(rows) if rows[name] == old}
    resized = [name for name, tensor in tensors.items() if tensor in first_names]
    if left := [name for name, tensor in tensors.items() if old in tensor.shape and tensor not in first_names]:
        message = (
            f"These have {old} rows or columns, but no embedding's or head's name, and would stay: {listing(left)}."
        )
        context.findings.refuse("unresized_tensors", message)
    checkpoint = checkpoint.with_changed(resized, lambda tensor: _resized(first_names[tensor], tensor, new, init))
    return with_vocab_size(checkpoint, old, new)


def resized_to(name: str, tensor: LazyTensor, shape: Shape, init: str) -> LazyTensor:
    axis = next(axis for axis, size in enumerate(shape) if size != tensor.shape[axis])
    if shape[axis + 1 :] != tensor.shape[axis + 1 :]:
        raise ConversionError("unsupported_feature", f"{name} follows the vocabulary along several axes.")
    if not tensor.is_float and tensor.dtype.itemsize > 1 and not name.endswith(".weight"):
        raise ConversionError("unsupported_feature", f"{name} assigns each token a number, and new ones have none.")
    if not tensor.numel:
        return zeros(shape, tensor.dtype)
    blocks, rows = math.prod(shape[:axis]), tensor.shape[axis:]
    if blocks == 1:
        return reshape(_resized(name, reshape(tensor, rows), shape[axis], init), shape)
    parts = [window(tensor, block * math.prod(rows), rows) for block in range(blocks)]
    return reshape(concat([_resized(name, part, shape[axis], init) for part in parts]), shape)


def _resized(name: str, tensor: LazyTensor, size: int, init: str) -> LazyTensor:
    require_plain_float(name, tensor)
    if size < tensor.shape[0]:
        return narrow(tensor, 0, 0, size)
    shape = (size - tensor.shape[0], *tensor.shape[1:])
    if init == "zeros":
        return concat([tensor, zeros(shape, tensor.dtype)])
    mean = Resident(lambda: _mean_row(name, tensor))

    def repeat_mean(rows: slice) -> torch.Tensor:
        return mean.get(dtype=working_dtype(tensor.dtype).in_torch).repeat(rows.stop - rows.start, 1)

    return concat([tensor, map_rows(repeat_mean, [], shape=shape, dtype=tensor.dtype)])


def _mean_row(name: str, tensor: LazyTensor) -> torch.Tensor:
    total = torch.zeros(math.prod(tensor.shape[1:]), dtype=torch.float64)
    for _, tile in row_tiles(tensor):
        total += tile.sum(0, dtype=torch.float64)
    if not total.isfinite().all():
        raise ConversionError("non_finite", f"{name} holds NaN or infinity, so it has no mean. Use `init: zeros`.")
    return total / tensor.shape[0]


def _check_cut_tokens(checkpoint: Checkpoint, cut: range, context: StepContext) -> None:
    highest, file = highest_id(checkpoint)
    if highest >= cut.start:
        message = f"The tokenizer ({file}) has ids up to {highest}, which {cut.start} rows would cut off."
        raise ConversionError("shape_mismatch", f"{message} Use a size of at least {highest + 1}.")
    fields = (field for section in text_sections(checkpoint.config) for field in section.items())
    special = ((key, value) for key, value in fields if key.endswith(("_token_id", "_token_index")))
    ids = ((key, item) for key, value in special for item in (value if isinstance(value, list) else [value]))
    if lost := list(dict.fromkeys(key for key, item in ids if type(item) is int and item in cut)):
        message = (
            f"The rows of the config's {listing(lost)} would be cut off. Choose other ids first, with `set_config`."
        )
        context.findings.refuse("cut_tokens", message, "shape_mismatch")


def with_vocab_size(checkpoint: Checkpoint, old: int, new: int) -> Checkpoint:
    config = checkpoint.json(CONFIG)
    if config is None:
        return checkpoint
    sections = text_sections(config)
    for section in sections:
        section.update({key: new for key in ("vocab_size", "decoder_vocab_size") if section.get(key) == old})
    sections[0]["vocab_size"] = new  # also where it was left unsaid, since a loader's default no longer fits
    return checkpoint.with_json(CONFIG, config)
