"""`ckptforge inspect`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ckptforge.cli import recipes
from ckptforge.cli.terminal import JsonFlag, at_most, note, reporting_errors, say, say_json
from ckptforge.schemas.messages import format_size, group_by_layer, listing

if TYPE_CHECKING:
    from ckptforge_workers.engine.inspection import Inspection, TensorSummary

_MOST_TIES = 8


def inspect(
    source: Annotated[str, typer.Argument(help="A checkpoint: a path, s3:// or hf://.")],
    base: recipes.Base = None,
    checkpoint: recipes.CheckpointNumber = None,
    tag: recipes.Tag = None,
    key: recipes.Key = None,
    weights: recipes.Weights = None,
    trainable_only: recipes.TrainableOnly = False,
    as_json: JsonFlag = False,
) -> None:
    """Describe a checkpoint from its metadata, without reading its weights.

    \b
    ckptforge inspect runs/exp7 --checkpoint latest
    ckptforge inspect hf://openai-community/gpt2 --json
    """
    options = {"base": base, "checkpoint": checkpoint, "tag": tag, "key": key, "weights": weights}
    given = {name: value for name, value in options.items() if value}
    with reporting_errors(as_json):
        from ckptforge_workers.engine.inspection import inspect_source

        found = inspect_source({"uri": source, "trainable_only": trainable_only, **given})
    if as_json:
        say_json(asdict(found))
    else:
        _show(found)


def _show(found: "Inspection") -> None:
    chosen = [f"{name} {found.source[name]}" for name in ("checkpoint", "tag", "key") if name in found.source]
    say(f"Source  {', '.join([found.source['uri'], *chosen])}")
    say(f"Format  {', '.join([found.format, *(f'{name} {value}' for name, value in found.facts.items())])}")
    kind = f"{found.model_type}, " if found.model_type else ""
    say(f"Model   {kind}{len(found.tensors):,} tensors, {found.parameters:,} parameters")
    for adapter in found.adapters:
        say(f"Adapter {adapter}")
    say(f"Check   {found.check}")
    say(f"Dtypes  {', '.join(f'{name} {format_size(size)}' for name, size in found.bytes_by_dtype.items())}")
    for line in at_most(list(map(listing, found.ties)), _MOST_TIES):
        say(f"Tied    {line}")
    for entry in found.lineage:
        say(f"Lineage {entry['op']} {entry['adapter']}")
    if found.files:
        say(f"Files   {', '.join(found.files)}")
    say()
    rows = [("Tensor", "Count", "Shape", "Dtype", "Parameters"), *_rows(found.tensors)]
    widths = [min(100, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<><<>", widths, strict=True)))
    for warning in found.warnings:
        note(f"warning: {warning}")


def _rows(tensors: Mapping[str, "TensorSummary"]) -> list[tuple[str, ...]]:
    """Layers fold into one row only where their shapes and dtypes agree."""
    rows: list[tuple[str, ...]] = []
    for family in group_by_layer(tensors).values():
        alike: dict[TensorSummary, list[str]] = {}
        for name in family:
            alike.setdefault(tensors[name], []).append(name)
        for tensor, names in alike.items():
            [label] = group_by_layer(names)
            parameters = math.prod(tensor.shape) * len(names)
            rows.append((label, f"{len(names):,}", str(list(tensor.shape)), tensor.dtype, f"{parameters:,}"))
    return rows
