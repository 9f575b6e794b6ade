"""The two steps."""

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.positions import InterpolatePositions, ShiftPositions
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.steps.context import StepContext, implements
from ckptforge_workers.steps.positions.grids import resize_grid
from ckptforge_workers.steps.positions.lengths import resize_length, shift_rows
from ckptforge_workers.steps.positions.tables import find_tables


@implements(InterpolatePositions)
def interpolate_positions(checkpoint: Checkpoint, step: InterpolatePositions, context: StepContext) -> Checkpoint:
    resize = resize_length if step.length else resize_grid
    result = checkpoint
    # Each table is measured against the source's config, which the one before it may already have changed.
    source = view_of(checkpoint)
    for table in find_tables(source, step.tensors):
        result = resize(source, result, table, step, context)
    return result


@implements(ShiftPositions)
def shift_positions(checkpoint: Checkpoint, step: ShiftPositions, context: StepContext) -> Checkpoint:
    source = view_of(checkpoint)
    for table in find_tables(source, step.tensors):
        if step.from_offset >= table.rows:
            message = f"{table.name} has {table.rows:,} rows, so from_offset {step.from_offset:,} leaves none."
            raise ConversionError("shape_mismatch", f"{message} Lower it.")
        checkpoint = shift_rows(source, checkpoint, table, step, context)
    return checkpoint
