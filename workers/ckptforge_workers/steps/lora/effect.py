"""How much a merge changed the weights, and how much of that survives rounding. Measured on samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptforge.schemas.messages import significant
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization.encoding import Encoded
from ckptforge_workers.quantization.schemes.table import SCHEMES
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.lora.edits import Change
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.on_demand import torch

_SAMPLE_SIZE = 4096
_MOST_IS_LOST = 0.5


class _Squares(NamedTuple):
    """Sums of squares, scaled up from the sample to the tensor."""

    weight: float
    change: float
    rounding: float


@dataclass(eq=False, slots=True)
class _Sampled:
    """A change that measures itself on part of the tile with the middle row, so alike whenever that is computed."""

    change: Change
    name: str
    numel: int
    dtype: DType  # that the result is rounded to
    samples: dict[str, tuple[float, ...]]
    key: str

    def __call__(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        if not rows.start <= self.numel // tile.shape[1] // 2 < rows.stop:
            return self.change(rows, tile)
        stride = tile.numel() // _SAMPLE_SIZE | 1  # odd, so that it does not stay in a few columns
        before = tile.view(-1)[::stride].clone()
        tile = self.change(rows, tile)
        after = tile.view(-1)[::stride]
        parts = torch.stack((before, after - before, after.to(self.dtype.in_torch) - after))
        squares = tuple((parts.double().square().mean(1) * self.numel).tolist())
        if math.isfinite(sum(squares)):
            self.samples[self.key] = squares
        return tile


class Effect:
    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._changes: list[_Sampled] = []
        self._requantized: str | None = None
        context.final_checks.append(self._learn_dtypes)
        context.after_write.append(self._report)

    def observer(self, name: str, dtype: DType, numel: int) -> Callable[[Change], Change]:
        earlier = len(self._changes)

        def observed(change: Change) -> Change:
            context, number = self._context, len(self._changes) - earlier
            key = f"{name} {number}" if number else name
            self._changes.append(_Sampled(change, name, numel, context.output_dtype or dtype, context.samples, key))
            return self._changes[-1]

        return observed

    def _learn_dtypes(self, final: Checkpoint) -> None:
        """A later cast decides what the result is rounded to."""
        encoded = (tensor for tensor in final.tensors.values() if isinstance(tensor, Encoded))
        self._requantized = next((item.scheme for item in encoded if item.scheme in final.dequantized_from), None)
        for change in self._changes:
            if (tensor := final.tensors.get(change.name)) and tensor.pinned:
                change.dtype = tensor.dtype

    def _report(self) -> None:
        found = self._context.samples
        changes = sorted((change for change in self._changes if change.key in found), key=lambda change: change.name)

        def squares(change: _Sampled) -> _Squares:
            return _Squares(*found[change.key])

        def ratio(change: _Sampled) -> float:
            return math.sqrt(squares(change).change / squares(change).weight)

        largest = max((change for change in changes if squares(change).weight), key=ratio, default=None)
        if largest is None:
            return
        total = _Squares(*(math.fsum(found[change.key][part] for change in changes) for part in range(3)))
        lost = math.sqrt(total.rounding / total.change) if total.change else 0.0
        figures: dict[str, Any] = {
            "relative_change": significant(math.sqrt(total.change / total.weight)),
            "largest_relative_change": significant(ratio(largest)),
            "most_changed": largest.name,
            "rounding_error": significant(lost),
        }
        self._context.details.update(figures)
        if lost > _MOST_IS_LOST:
            dtype = max(changes, key=lambda change: squares(change).rounding).dtype.name
            message = f"Rounding to {dtype} loses most of the adapter's effect: its error is {lost:.0%} of the change."
            advice = "Use `dtype: float32`, or serve the adapter unmerged."
            self._context.findings.refuse("lost_in_rounding", f"{message} {advice}", "verification_failed")
        # Quantizing any other weights adds noise and keeps the change on average. These fall back to where they were.
        if (scheme := self._requantized) and figures["relative_change"] < SCHEMES[scheme].least_kept_change:
            message = f"The base was {scheme}, and the adapter changes it by only {figures['relative_change']:.1%}, "
            message += f"so quantizing to {scheme} again undoes most of that."
            advice = "Use another scheme, or serve the adapter unmerged."
            self._context.findings.refuse("lost_in_rounding", f"{message} {advice}", "verification_failed")
