"""Tables with one position after another: text, and Whisper's audio frames."""

import math
import re
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.positions import InterpolatePositions, ShiftPositions
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.fields import Path
from ckptforge_workers.description.model import Model, family_of
from ckptforge_workers.description.sections import as_count, section_at, section_of
from ckptforge_workers.description.view import View
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.positions.processors import with_audio_length, with_token_limit
from ckptforge_workers.steps.positions.resampling import resample
from ckptforge_workers.steps.positions.tables import (
    LENGTH_FIELDS,
    Table,
    candidates,
    described_as,
    followers,
    tables_of,
)
from ckptforge_workers.tensors import zeros

_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attn\.attention|crossattention)\.bias$")
_NAMES_WITH_RESERVED_ROWS = ("roberta.", "mpnet.", "embed_positions")
_USUAL_OFFSETS = (1, 2)
_MOST_UNCOUNTED = 4


class _Length:
    """What the config says about one table."""

    def __init__(self, view: View, table: Table) -> None:
        self.table = table
        self.section = section_of(view.checkpoint.config, table.name, "text_config")
        self.fields = [field for field in LENGTH_FIELDS if field in self.section.fields]
        self.uncounted = 0  # rows beyond the config's number
        self.reserved: int | None = None  # rows before position 0, if the description tells
        self.sized_alike: list[str] = []  # in memory, the tensors that follow the same field
        live = described_as(view, table)
        if view.model and live and (found := _length_field(view.model, live)):
            path, self.uncounted, self.sized_alike = found
            self.section = section_at(family_of(view.model.config).fields, path[:-1])
            size = self.section.fields[path[-1]]
            self.fields = [
                path[-1],
                *(key for key in self.fields if key != path[-1] and self.section.fields.get(key) == size),
            ]
            padding = view.model.tables.get(live)
            skips = padding is not None and not self.section.traits.counts_from_padding_row
            self.reserved = self.uncounted or ((padding or 0) + 1 if skips else 0)
        elif self.fields:
            excess = table.rows - (as_count(self.section.fields[self.fields[0]]) or table.rows)
            self.uncounted = excess if excess in _USUAL_OFFSETS else 0

    def reserved_rows(self) -> int:
        name = self.table.name
        if self.reserved is not None:
            return self.reserved
        if self.uncounted:
            doubt = f"it is longer than the config's {self.fields[0]}"
        elif any(part in f"{self.section.model_type}.{name}" for part in _NAMES_WITH_RESERVED_ROWS):
            doubt = "no config of a known model says how many"
        else:
            return 0
        message = f"{name} may have reserved rows before position 0, and {doubt}."
        raise ConversionError("ambiguous_input", f"{message} Set `prefix_rows`: 2 for RoBERTa, MPNet, BART and OPT.")


def _length_field(model: Model, live: str) -> tuple[Path, int, list[str]] | None:
    """The field that adds a row to the table, the rows that it leaves uncounted, and all that it sizes."""
    shape = model.shapes[live]
    rows = math.prod(shape[:-1])
    near = {
        path: size
        for path, size in sizes.filled(model).items()
        if type(size) is int and 0 <= rows - size <= _MOST_UNCOUNTED
    }
    for path in sorted(near, key=lambda path: (not re.search("pos|len|ctx", path[-1]), rows - near[path])):
        longer = sizes.following(model, {path: near[path] + 1})
        if live in longer and (math.prod(longer[live][:-1]), longer[live][-1]) == (rows + 1, shape[-1]):
            return path, rows - near[path], list(longer)
    return None


def resize_length(
    source: View, result: Checkpoint, table: Table, step: InterpolatePositions, context: StepContext
) -> Checkpoint:
    assert step.length
    described, length, method = _Length(source, table), step.length, step.method or "tile"
    if described.section.describes_images and not described.fields:
        message = f"{table.name} holds an image's patches. Give `image_size` or `grid` instead of `length`."
        raise ConversionError("shape_mismatch", message)
    reserved = described.reserved_rows() if step.prefix_rows is None else step.prefix_rows
    old = table.rows - reserved
    if old < 1:
        message = f"{table.name} has {table.rows:,} rows, so {reserved:,} reserved ones leave no position."
        raise ConversionError("shape_mismatch", f"{message} Check `prefix_rows`.")
    table.require_room_for(reserved + length)
    context.details[table.name] = {"from": old, "to": length, "prefix_rows": reserved, "method": method}
    tables = (table, *followers(source, table, described.sized_alike)) if length != old else ()
    # CANINE looks its tokens up by a hash modulo the same number, which only whole repeats leave as it was.
    others = [each.name for each in tables[1:] if "pos" not in each.name.lower()]
    if others and (method != "tile" or length < old):
        message = f"{described.fields[0]} also sizes {listing(others, 2)}, and those rows are not positions."
        raise ConversionError("unsupported_feature", f"{message} Use `method: tile` and a multiple of {old:,}.")
    for each in tables:
        prefix, positions = each.cut(reserved)
        positions = resample(each.name, positions, (old,), (length,), method, step.align_corners)
        result = _without_masks(each.replaced(result, prefix, positions), old)
    if length > old or (length < old and method != "tile"):
        text = f"{table.name} went from {old:,} to {length:,} positions. The new positions need fine-tuning."
        context.findings.warn("new_positions", text)
    result = _with_config_length(result, described, reserved + length - described.uncounted, context)
    _keep_twins_equal(source, described, context)
    if described.fields[:1] == ["max_source_positions"]:
        return with_audio_length(result, length, context.findings)
    return with_token_limit(result, old, length)


def shift_rows(
    source: View, result: Checkpoint, table: Table, step: ShiftPositions, context: StepContext
) -> Checkpoint:
    described, rows = _Length(source, table), table.rows - step.from_offset + step.to_offset
    table.require_room_for(rows)
    _keep_twins_equal(source, described, context)
    prefix = zeros((step.to_offset, table.width), table.tensor.dtype)
    shifted = table.replaced(result, prefix, table.cut(step.from_offset)[1])
    return _with_config_length(shifted, described, rows, context)


def _without_masks(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Loaders build their own causal masks, and a stored one has the old size."""
    square = (name for name, tensor in checkpoint.tensors.items() if tensor.shape == (1, 1, size, size))
    return checkpoint.without(filter(_CAUSAL_MASK.search, square))


def _with_config_length(checkpoint: Checkpoint, described: _Length, size: int, context: StepContext) -> Checkpoint:
    if CONFIG in checkpoint.files and not described.fields:
        message = f"{CONFIG} has no known field for the length of {described.table.name}. Set it with set_config."
        context.findings.refuse("stale_settings", message)
    fields, values = described.section.fields, dict.fromkeys(described.fields, size)
    # DeBERTa's relative positions go by the same field until they have one of their own.
    span = as_count(fields.get("max_position_embeddings"))
    if span and fields.get("relative_attention") and not as_count(fields.get("max_relative_positions")):
        values["max_relative_positions"] = span
    return described.section.updated(checkpoint, values)


def _keep_twins_equal(source: View, described: _Length, context: StepContext) -> None:
    """The check waits for the last step, since a later one may resize or drop the other table."""
    table = described.table
    if described.sized_alike:
        twins = tables_of(source, described.sized_alike)
    else:
        alike = (other for other in candidates(source.checkpoint) if other.tensor.shape == table.tensor.shape)
        twins = [other for other in alike if _Length(source, other).section == described.section and described.fields]
    if len(names := [twin.name for twin in twins if twin.rows == table.rows]) > 1:
        context.final_checks.append(partial(_require_equal_lengths, names, described.fields[0]))


def _require_equal_lengths(names: list[str], field: str, final: Checkpoint) -> None:
    tables = [Table(name, final.tensors[name]) for name in names if name in final.tensors]
    if len({table.rows for table in tables}) > 1:
        lengths = " and ".join(f"{table.name} with {table.rows:,} rows" for table in tables)
        message = f"The recipe leaves {lengths}, but {field} sets the length of each."
        raise ConversionError("shape_mismatch", f"{message} List them all in `tensors`.")
