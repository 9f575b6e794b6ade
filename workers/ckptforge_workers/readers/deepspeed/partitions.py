"""Puts ZeRO's partitions back together."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge_workers.readers.deepspeed.fields import Shapes, Tensors
from ckptforge_workers.readers.deepspeed.files import not_one_save
from ckptforge_workers.tensors import Stored, concat, striped, window


class Partition(NamedTuple):
    """One rank's part of one parameter group."""

    values: Stored
    begins_with: tuple[str, int] | None = None  # by its own record: a tensor, and how many of its elements it has


def share_of(shape: Sequence[int], ranks: int) -> int:
    """How many elements of a tensor each rank holds at stage 3."""
    return -(-math.prod(shape) // ranks)


def cut_flat_group(partitions: Sequence[Partition], shapes: Shapes, paddings: Sequence[int]) -> Tensors:
    """Stages 1 and 2: the partitions, end to end, hold the tensors one after another, each with its padding."""
    spans, position = {}, 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        spans[name] = (position, position + math.prod(shape))
        position += math.prod(shape) + padding
    _check_flat_group(partitions, spans, position)
    group = concat([partition.values for partition in partitions])
    return {name: window(group, spans[name][0], shape) for name, shape in shapes.items()}


def _check_flat_group(partitions: Sequence[Partition], spans: dict[str, tuple[int, int]], padded: int) -> None:
    needed = max((stop for _, stop in spans.values()), default=0)
    # Groups are padded to a multiple of twice the ranks, or in early releases of the ranks. Saved views may omit that.
    exact, even = -(-padded // len(partitions)), -(-padded // (2 * len(partitions))) * 2
    size = exact if partitions[0].values.numel == exact else even
    for rank, (values, begins_with) in enumerate(partitions):
        start, held = rank * size, max(0, min(size, needed - rank * size))
        if not held <= values.numel <= size:
            raise wrong_size(values, held)
        require_alike(values, partitions[0].values)
        if begins_with and begins_with[0] in spans:
            first, stop = spans[begins_with[0]]
            if min(stop, start + size) - max(first, start) != begins_with[1]:
                raise not_one_save(f"{values.file.uri} holds the partition of another rank than its name says.")


def cut_striped_group(partitions: Sequence[Partition], shapes: Shapes) -> Tensors:
    """Stage 3: every rank holds an equal share of every tensor."""
    parts = [partition.values for partition in partitions]
    tensors, offset = {}, 0
    for name, shape in shapes.items():
        tensors[name] = striped(parts, offset, shape)
        offset += share_of(shape, len(parts))
    for part in parts:
        if part.numel != offset:
            raise wrong_size(part, offset)
        require_alike(part, parts[0])
    return tensors


def require_alike(part: Stored, first: Stored) -> None:
    if part.dtype != first.dtype:
        kinds = f"{part.dtype.name}, but {first.file.name} holds {first.dtype.name}"
        raise not_one_save(f"{part.file.uri} holds {kinds}.")


def wrong_size(part: Stored, needed: int) -> ConversionError:
    return not_one_save(f"{part.file.uri} holds {part.numel:,} values where the model states need {needed:,}.")
