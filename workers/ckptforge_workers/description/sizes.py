"""Which tensors follow a config's field: the model is described again with that field changed."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.fields import Path, walk, with_fields
from ckptforge_workers.description.model import Model, family_of, model_of
from ckptforge_workers.description.tokens import highest_id
from ckptforge_workers.description.view import View
from ckptforge_workers.tensors import Shape

_VOCABULARY = re.compile(r"vocab_size|vocab$|n_words")


def filled(model: Model) -> dict[Path, Any]:
    """Every field of its config, stated or not."""
    return dict(walk(family_of(model.config).fields))


def changed_config(config: Mapping[str, Any], values: Mapping[Path, Any]) -> dict[str, Any]:
    try:
        family = family_of(config)
    except Undescribed:
        return with_fields(config, values, {})
    # An alias that the file uses would override the field that it stands for.
    aliases = {(alias,): values[name,] for alias, name in family.aliases.items() if (name,) in values}
    stated: dict[Path, Any] = {path: value for path, value in aliases.items() if path[0] in config}
    return with_fields(config, {**values, **stated}, family.fields)


def following(model: Model, values: Mapping[Path, Any]) -> dict[str, Shape]:
    """The new shape of each tensor that these values would change. None does, if the model cannot be built so."""
    with suppress(Undescribed):
        shapes = model_of(changed_config(model.config, values), model.class_name).shapes
        return {name: shapes[name] for name, shape in model.shapes.items() if shapes.get(name, shape) != shape}
    return {}


def vocabulary_fields(model: Model) -> dict[Path, int]:
    """The fields that count the tokens of the input embedding, or else of the head, and those that repeat them."""
    table = model.embedding or model.head
    counts = {path: size for path, size in filled(model).items() if type(size) is int and _VOCABULARY.search(path[-1])}
    if table is None or not counts:
        return {}

    def with_repeats(own: Path) -> list[Path]:
        above = (path for path in counts if own[: len(path) - 1] == path[:-1] and "audio" not in path[-1])
        return [own, *(path for path in above if counts[path] == counts[own])]

    def sizes(names: set[str | None], own: Path) -> bool:
        return not names.isdisjoint(following(model, dict.fromkeys(with_repeats(own), counts[own] + 1)))

    near = [path for path in counts if counts[path] <= model.shapes[table][0]]
    own = next(
        (path for path in sorted(near, key=lambda path: (-counts[path], len(path))) if sizes({table}, path)), None
    )
    if own is None:  # some configs insist that all their counts agree
        alike = [path for path in near if counts[path] == max(map(counts.__getitem__, near))]
        together = alike and table in following(model, {path: counts[path] + 1 for path in alike})
        return {path: counts[path] for path in alike} if together else {}
    chosen = with_repeats(own)
    tied = {model.head, *(name for pair in model.ties.items() if {table, model.head} & {*pair} for name in pair)}
    # A decoder with a config of its own may share the encoder's tokens.
    chosen += [path for path in counts if counts[path] == counts[own] and path not in chosen and sizes(tied, path)]
    return dict.fromkeys(chosen, counts[own])


def with_fitted_sizes(view: View, *, tokens: bool = True, labels: bool = True) -> Checkpoint:
    """The config says as many tokens and labels as the tensors have, if that makes them fit."""
    checkpoint, model = view.checkpoint, view.model
    if not (model and view.misshapen):
        return checkpoint
    values: dict[Path, Any] = {}
    table = next((name for name in (model.embedding, model.head) if name in view.misshapen), None)
    if tokens and table and len(view.shapes[table]) == 2:
        rows, expected = view.shapes[table][0], model.shapes[table][0]
        if rows > expected or rows > highest_id(checkpoint)[0]:  # else the rows of the run's new tokens were lost
            values |= {path: size + rows - expected for path, size in vocabulary_fields(model).items()}
    old = len(filled(model).get(("id2label",)) or ())
    for_labels = following(model, _labels(model, old + 1)) if labels else {}
    if layer := next((name for name in view.misshapen if name in for_labels and view.shapes[name]), None):
        values |= _labels(model, old + view.shapes[layer][0] - model.shapes[layer][0])
    shapes = following(model, values) if values else {}
    if shapes and all(view.shapes.get(name, shape) == shape or name in view.implied for name, shape in shapes.items()):
        return checkpoint.with_json(CONFIG, changed_config(model.config, values))
    return checkpoint


def _labels(model: Model, count: int) -> dict[Path, Any]:
    """Their names are lost: the old ones would be wrong."""
    names = [f"LABEL_{number}" for number in range(min(count, 2**20))]
    values: dict[Path, Any] = {
        ("id2label",): {str(number): name for number, name in enumerate(names)},
        ("label2id",): {name: number for number, name in enumerate(names)},
    }
    return values | {(key,): count for key in ("num_labels", "_num_labels") if key in model.config}
