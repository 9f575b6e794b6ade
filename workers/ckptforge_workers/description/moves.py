"""A conversion that transformers makes as it loads, replayed on lazy tensors, and undone."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from ckptforge_workers.tensors import LazyTensor, Shape, concat, narrow, reshape, strided, window, zeros
from ckptforge_workers.tensors.dtypes import DType

Tensors = Mapping[str, LazyTensor]
_LEAST_RUN = 2**14  # elements. Longer runs are joined by reference, so that they can be copied without a look at them.
_FEW_RUNS = 1024


class Move(NamedTuple):
    kind: str  # source, zeros, reshape, permute, narrow, concat or stack
    inputs: Sequence[int]  # earlier moves
    detail: Any
    shape: Shape


@dataclass(frozen=True, eq=False)
class Conversion:
    """Stored tensors that become others in memory. One with a `fault` cannot be made from them."""

    sources: Sequence[str]
    results: Mapping[str, int]
    moves: Sequence[Move] = ()
    fault: str | None = None
    unmapped: bool = False  # the fault is that it does more than move values

    @classmethod
    def parse(cls, answer: Mapping[str, Any], names: Mapping[str, str]) -> "Conversion":
        """`names` gives the checkpoint's name for each that the helper was told."""
        if "fault" in answer:
            sources = [names[name] for name in answer["sources"]]
            return cls(sources, {answer["target"]: 0}, (), answer["fault"], answer["unmapped"])
        shapes = {shape: shape for shape in (tuple(move[3]) for move in answer["moves"])}  # experts share theirs
        moves = [
            Move(sys.intern(kind), tuple(inputs), names[detail] if kind == "source" else detail, shapes[tuple(shape)])
            for kind, inputs, detail, shape in answer["moves"]
        ]
        return cls([move.detail for move in moves if move.kind == "source"], answer["results"], moves)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {} if self.fault else {name: self.moves[number].shape for name, number in self.results.items()}

    def forward(self, stored: Tensors) -> dict[str, LazyTensor]:
        dtype = stored[self.sources[0]].dtype
        values: list[LazyTensor] = []
        for move in self.moves:
            inputs = [values[number] for number in move.inputs]
            values.append(stored[move.detail] if move.kind == "source" else _made(move, inputs, dtype))
        return {name: values[self.results[name]] for name in self.shapes}

    def backward(self, live: Tensors) -> dict[str, LazyTensor]:
        """The stored tensors from which `forward` gives these, which must have the results' shapes."""
        values = {number: live[name] for name, number in self.results.items()}
        cuts: dict[int, list[tuple[int, int, LazyTensor]]] = {}
        stored = {}
        for number, move in reversed(list(enumerate(self.moves))):
            value = values.get(number) or _rejoined(cuts[number], move.shape)
            if move.kind == "source":
                stored[move.detail] = value
            elif move.kind == "narrow":
                cuts.setdefault(move.inputs[0], []).append((move.detail[0], move.detail[1], value))
            else:
                shapes = [self.moves[earlier].shape for earlier in move.inputs]
                values.update(zip(move.inputs, _undone(move, value, shapes), strict=False))
        return {name: stored[name] for name in self.sources}


def _made(move: Move, inputs: list[LazyTensor], dtype: DType) -> LazyTensor:
    match move.kind:
        case "zeros":
            return zeros(move.shape, dtype)
        case "permute":
            return _permuted(inputs[0], move.detail)
        case "narrow":
            axis, start = move.detail
            return _cut(inputs[0], axis, start, move.shape[axis])
        case "concat":
            return _joined(inputs, move.detail)
        case "stack":
            shape = [1 if axis == move.detail else size for axis, size in enumerate(move.shape)]
            return _joined([reshape(item, shape) for item in inputs], move.detail)
    return reshape(inputs[0], move.shape)


def _undone(move: Move, value: LazyTensor, shapes: list[Shape]) -> Iterator[LazyTensor]:
    if move.kind == "permute":
        yield _permuted(value, [move.detail.index(axis) for axis in range(value.ndim)])
    elif move.kind in ("concat", "stack"):
        sizes = [shape[move.detail] if move.kind == "concat" else 1 for shape in shapes]
        for shape, size, end in zip(shapes, sizes, accumulate(sizes), strict=True):
            yield reshape(_cut(value, move.detail, end - size, size), shape)
    elif move.kind == "reshape":
        yield reshape(value, shapes[0])


def _rejoined(cuts: list[tuple[int, int, LazyTensor]], shape: Shape) -> LazyTensor:
    """What the loader cuts off and throws away is padding."""
    axis, dtype = cuts[0][0], cuts[0][2].dtype
    parts, position = [], 0
    for _, start, part in (*sorted(cuts, key=lambda cut: cut[1]), (axis, shape[axis], None)):
        if start > position:
            parts.append(zeros([*shape[:axis], start - position, *shape[axis + 1 :]], dtype))
        if part:
            parts.append(part)
            position = start + part.shape[axis]
    return _joined(parts, axis)


def _permuted(tensor: LazyTensor, order: Sequence[int]) -> LazyTensor:
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in order]
    return strided(tensor, 0, [tensor.shape[axis] for axis in order], strides)


def _runs(shape: Sequence[int], axis: int) -> int:
    """Into how many runs to take a tensor apart, such as one for each expert. 1 where that would not pay."""
    runs = math.prod(shape[:axis])
    by_expert = axis == 1 and len(shape) > 2
    return runs if by_expert and (runs <= _FEW_RUNS or math.prod(shape[axis:]) >= _LEAST_RUN) else 1


def _cut(tensor: LazyTensor, axis: int, start: int, length: int) -> LazyTensor:
    runs = _runs(tensor.shape, axis)
    if runs < 2:
        return narrow(tensor, axis, start, length)
    inner, run = tensor.shape[2:], tensor.numel // runs
    return concat([window(tensor, n * run + start * math.prod(inner), (1, length, *inner)) for n in range(runs)])


def _joined(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    runs = _runs(parts[0].shape, axis)
    if runs < 2:
        return concat(parts, axis)
    pieces = [window(part, n * (part.numel // runs), part.shape[1:]) for n in range(runs) for part in parts]
    return reshape(concat(pieces), (runs, sum(part.shape[1] for part in parts), *parts[0].shape[2:]))
