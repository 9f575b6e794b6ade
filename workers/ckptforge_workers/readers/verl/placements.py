"""Where one rank's share of a DTensor or a ShardedTensor belongs in the whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge_workers.readers.assembly import Part
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.torch_save.torch_pickle import (
    Distributed,
    TensorRef,
    as_dtype,
    as_shape,
    as_tensor_shape,
    why_unreadable,
)
from ckptforge_workers.tensors import Shape, zeros
from ckptforge_workers.tensors.mosaic import Box


def parts_of(name: str, value: Distributed, saved: TorchFile) -> list[Part]:
    where = f"{name} in {saved.file.uri}"
    try:
        dtype, shape = as_dtype(value.arguments[1]), as_tensor_shape(value.arguments[2])
        shares = _of_dtensor(value.state, shape, where) if value.is_dtensor else _of_sharded_tensor(value.state)
        parts = []
        for box, local in shares:
            if why := why_unreadable(local):
                raise ConversionError("unsupported_feature", f"{where} is {why}.")
            if type(local) is not TensorRef or not _fits(local.shape, box.shape):
                raise ValueError
            parts.append(Part(box.corner, saved.tensor(local), shape))
        if dtype is None:
            raise ValueError
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        message = f"{where} is damaged: it is not the share of a tensor that it says it is. Copy the file again."
        raise ConversionError("corrupt_checkpoint", message) from error
    return parts or [Part((0,) * len(shape), zeros((0,), dtype), shape)]


def _fits(local: Shape, wanted: Shape) -> bool:
    return local == wanted or (0 in local and 0 in wanted)  # an empty share may be saved flat


def _of_sharded_tensor(state: Any) -> Iterator[tuple[Box, Any]]:
    for shard in state[0]:
        fields = _attributes(shard.state)
        place = _attributes(fields["metadata"].state)
        yield Box(as_shape(place["shard_offsets"]), as_shape(place["shard_sizes"])), fields["tensor"]


def _of_dtensor(state: Any, shape: Shape, where: str) -> Iterator[tuple[Box, Any]]:
    fields = _attributes(state)
    spec = _attributes(fields["_spec"].state)
    mesh = _attributes(spec["mesh"].state)
    if mesh["_coordinate_on_dim"] is None:  # this rank is not in the mesh
        return
    coordinate, counts = as_shape(mesh["_coordinate_on_dim"]), _mesh_shape(mesh)
    corner, sizes = [0] * len(shape), list(shape)
    for axis, dimensions in _order_of_cuts(spec, counts, len(shape), where).items():
        for dimension in dimensions:
            share = -(-sizes[axis] // counts[dimension])  # as torch.chunk: the last ones are short or empty
            first = min(sizes[axis], share * coordinate[dimension])
            corner[axis] += first
            sizes[axis] = min(share, sizes[axis] - first)
    yield Box(tuple(corner), tuple(sizes)), fields["_local_tensor"]


def _order_of_cuts(spec: dict[str, Any], counts: Shape, axes: int, where: str) -> dict[int, Sequence[int]]:
    """For each axis of the tensor, the dimensions of the mesh that cut it, the coarsest first."""
    order: dict[int, list[int]] = {}
    is_strided = False
    for dimension, placement in reversed(list(enumerate(spec["placements"]))):
        kind = placement.name.rpartition(".")[2]
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            message = f"{where} is placed as {kind}, which cannot be joined. Use verl's own merger."
            raise ConversionError("unsupported_feature", message)
        fields = _attributes(placement.state)
        cuts = order.setdefault(range(axes)[fields["dim"]], [])
        # FSDP on top of tensor parallelism cuts what was already cut into `split_factor` pieces.
        pieces = 1 if kind == "Shard" else fields["split_factor"]
        before = [math.prod(counts[each] for each in cuts[:count]) for count in range(len(cuts) + 1)]
        if pieces not in before:
            message = f"{where} is a _StridedShard whose rows alternate between ranks, which cannot be joined."
            raise ConversionError("unsupported_feature", f"{message} Use verl's own merger.")
        cuts.insert(before.index(pieces), dimension)
        is_strided |= kind != "Shard"
    stated = {} if is_strided else dict(entry.args for entry in spec.get("shard_order") or ())
    return {axis: as_shape(stated.get(axis, cuts)) for axis, cuts in order.items()}


def _mesh_shape(mesh: dict[str, Any]) -> Shape:
    """Older releases of torch keep a tensor of ranks; newer ones a layout, where a dimension may be made of several."""
    if isinstance(ranks := mesh.get("mesh"), TensorRef):
        return ranks.shape
    layout = _attributes(mesh["_layout"].state)
    sizes = [_attributes(axis.state)["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return as_shape([math.prod(as_shape((size,) if type(size) is int else size)) for size in sizes])


def _attributes(state: Any) -> dict[str, Any]:
    """An object with slots pickles a pair of dicts, or None for the first."""
    return {**(state[0] or {}), **(state[1] or {})} if type(state) is tuple else {**state}
