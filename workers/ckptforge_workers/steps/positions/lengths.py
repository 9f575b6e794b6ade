"""Tables with one position after another: text, and Whisper's audio frames."""

import re
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.positions import InterpolatePositions, ShiftPositions
from ckptforge_workers.checkpoint import CONFIG, Checkpoint
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.positions import families
from ckptforge_workers.steps.positions.processors import with_audio_length, with_token_limit
from ckptforge_workers.steps.positions.resampling import resample
from ckptforge_workers.steps.positions.sections import as_count, section_of
from ckptforge_workers.steps.positions.tables import Table, candidates
from ckptforge_workers.tensors import zeros

_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attn\.attention|crossattention)\.bias$")
_USUAL_OFFSETS = (1, 2)


class _Description:
    """What the config says about one table."""

    def __init__(self, checkpoint: Checkpoint, table: Table) -> None:
        self.table = table
        self.section = section_of(checkpoint.config, table.name, "text_config")
        self.family = families.text_family(self.section.model_type, table.name)
        self.fields = [field for field in self.family.fields if field in self.section.fields]
        if not (self.fields or self.family is families.OTHER_TEXT or self.section.describes_images):
            self.fields = [self.family.fields[0]]  # left out for being the default, which it no longer is

    @property
    def uncounted(self) -> int:
        """Rows beyond the config's number."""
        if self.family is not families.OTHER_TEXT or not self.fields:
            return self.family.uncounted
        excess = self.table.rows - (as_count(self.section.fields[self.fields[0]]) or self.table.rows)
        return excess if excess in _USUAL_OFFSETS else 0

    def reserved_rows(self) -> int:
        name, family = self.table.name, self.family
        if self.section.model_type is None and any(part in name for part in families.NAMES_WITH_RESERVED_ROWS):
            doubt = "no config says how many"
        elif family is families.OTHER_TEXT and self.uncounted:
            doubt = f"it is longer than the config's {self.fields[0]}"
        elif family.reserved is not None:
            return family.reserved
        elif type(pad := self.section.fields.get("pad_token_id", families.DEFAULT_PAD_TOKEN_ID)) is int and pad >= 0:
            return pad + 1
        else:
            doubt = "the config has no usable pad_token_id"
        message = f"{name} may have reserved rows before position 0, and {doubt}."
        raise ConversionError("ambiguous_input", f"{message} Set `prefix_rows`: 2 for RoBERTa, MPNet, BART and OPT.")

    def shares_field_with(self, other: "_Description") -> bool:
        alike = self.table.tensor.ndim == other.table.tensor.ndim and self.table.width == other.table.width
        return alike and bool(self.fields) and (self.section.key, self.fields) == (other.section.key, other.fields)


def resize_length(
    source: Checkpoint, result: Checkpoint, table: Table, step: InterpolatePositions, context: StepContext
) -> Checkpoint:
    assert step.length
    described, length, method = _Description(source, table), step.length, step.method or "tile"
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
    if length != old:
        prefix, positions = table.cut(reserved)
        positions = resample(table.name, positions, (old,), (length,), method, step.align_corners)
        result = _without_masks(table.replaced(result, prefix, positions), old)
    if length > old or (length < old and method != "tile"):
        context.warn(f"{table.name} went from {old:,} to {length:,} positions. The new positions need fine-tuning.")
    result = _with_config_length(result, described, reserved + length - described.uncounted, context)
    _keep_twins_equal(source, described, context)
    if described.family.holds_audio:
        result = with_audio_length(result, length, context.warn)
    return with_token_limit(result, old, length)


def shift_rows(checkpoint: Checkpoint, table: Table, step: ShiftPositions, context: StepContext) -> Checkpoint:
    described, rows = _Description(checkpoint, table), table.rows - step.from_offset + step.to_offset
    table.require_room_for(rows)
    _keep_twins_equal(checkpoint, described, context)
    prefix = zeros((step.to_offset, table.width), table.tensor.dtype)
    shifted = table.replaced(checkpoint, prefix, table.cut(step.from_offset)[1])
    return _with_config_length(shifted, described, rows, context)


def _without_masks(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Loaders build their own causal masks, and a stored one has the old size."""
    return checkpoint.with_tensors(
        (name, tensor)
        for name, tensor in checkpoint.tensors.items()
        if not (tensor.shape == (1, 1, size, size) and _CAUSAL_MASK.search(name))
    )


def _with_config_length(checkpoint: Checkpoint, described: _Description, size: int, context: StepContext) -> Checkpoint:
    if CONFIG in checkpoint.files and not described.fields:
        context.warn(f"{CONFIG} has no known field for the length of {described.table.name}. Set it with set_config.")
    return described.section.updated(checkpoint, dict.fromkeys(described.fields, size))


def _sharing_field(checkpoint: Checkpoint, described: _Description) -> list[Table]:
    tables = [table for table in candidates(checkpoint) if table.is_laid_out_in_rows]
    return [table for table in tables if described.shares_field_with(_Description(checkpoint, table))]


def _keep_twins_equal(source: Checkpoint, described: _Description, context: StepContext) -> None:
    """The check waits for the last step, since a later one may resize or drop the other table."""
    twins = [table for table in _sharing_field(source, described) if table.rows == described.table.rows]
    if len(twins) > 1:
        context.final_checks.append(partial(_require_equal_lengths, described))


def _require_equal_lengths(described: _Description, final: Checkpoint) -> None:
    tables = _sharing_field(final, described)
    if len({table.rows for table in tables}) > 1:
        sizes = " and ".join(f"{table.name} with {table.rows:,} rows" for table in tables)
        message = f"The recipe leaves {sizes}, but {described.fields[0]} sets the length of each."
        raise ConversionError("shape_mismatch", f"{message} List them all in `tensors`.")
