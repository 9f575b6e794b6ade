"""Puts ZeRO's partitions back together."""

import math
from collections.abc import Sequence

from ckptforge.errors import ConversionError
from ckptforge_workers.tensors import LazyTensor, Shape, concat, striped, window

Shapes = dict[str, Shape]


def cut_flat_group(partitions: Sequence[LazyTensor], shapes: Shapes, paddings: Sequence[int]) -> dict[str, LazyTensor]:
    """Stages 1 and 2: the ranks' partitions, end to end, hold the tensors one after another."""
    group = concat(partitions)
    needed = sum(map(math.prod, shapes.values())) + sum(paddings[:-1])
    if not needed <= group.numel <= needed + sum(paddings[-1:]) + 2 * len(partitions):
        raise _wrong_size(group.numel, needed)
    tensors, offset = {}, 0
    for index, (name, shape) in enumerate(shapes.items()):
        tensors[name] = window(group, offset, shape)
        offset += math.prod(shape) + (paddings[index] if paddings else 0)
    return tensors


def cut_striped_group(partitions: Sequence[LazyTensor], shapes: Shapes) -> dict[str, LazyTensor]:
    """Stage 3: every rank holds an equal share of every tensor."""
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        tensors[name] = striped(partitions, offset, shape)
        offset += -(-math.prod(shape) // len(partitions))
    for partition in partitions:
        if partition.numel != offset or partition.dtype != partitions[0].dtype or not partition.verbatim:
            raise _wrong_size(partition.numel, offset)
    return tensors


def _wrong_size(found: int, needed: int) -> ConversionError:
    message = f"The rank files hold {found:,} values where the model states need {needed:,}."
    return ConversionError("corrupt_checkpoint", f"{message} They do not come from one save.")
