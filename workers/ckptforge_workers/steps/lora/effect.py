"""How much a merge changed the weights, and how much of that survives rounding. Measured on samples."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ckptforge.schemas.messages import significant
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization.encoding import Encoded
from ckptforge_workers.quantization.schemes.table import SCHEMES
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.steps.lora.edits import Change
from ckptforge_workers.tensors import dtype_name

_SAMPLE_SIZE = 4096
_MOST_IS_LOST = 0.5


class _Squares(NamedTuple):
    """Sums of squares, scaled up from the sample to the tensor."""

    weight: float
    change: float
    rounding: float


class Effect:
    """A tensor's sample is part of the tile with its middle row, so it is the same whenever that is computed."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._dtypes: dict[str, torch.dtype] = {}
        self._samples: dict[tuple[str, int], _Squares] = {}
        self._observers = 0
        self._requantized: str | None = None
        context.final_checks.append(self._learn_dtypes)
        context.after_write.append(self._report)

    def observer(self, name: str, dtype: torch.dtype, numel: int) -> Callable[[Change], Change]:
        self._dtypes[name] = self._context.output_dtype or dtype

        def observed(change: Change) -> Change:
            self._observers += 1
            key = (name, self._observers)

            def sampled(rows: slice, tile: torch.Tensor) -> torch.Tensor:
                if not rows.start <= numel // tile.shape[1] // 2 < rows.stop:
                    return change(rows, tile)
                stride = tile.numel() // _SAMPLE_SIZE | 1  # odd, so that it does not stay in a few columns
                before = tile.view(-1)[::stride].clone()
                tile = change(rows, tile)
                after = tile.view(-1)[::stride]
                parts = torch.stack((before, after - before, after.to(self._dtypes[name]) - after))
                self._samples[key] = _Squares(*(parts.double().square().mean(1) * numel).tolist())
                return tile

            return sampled

        return observed

    def _learn_dtypes(self, final: Checkpoint) -> None:
        """A later cast decides what the result is rounded to."""
        encoded = (tensor for tensor in final.tensors.values() if isinstance(tensor, Encoded))
        self._requantized = next((item.scheme for item in encoded if item.scheme in final.dequantized_from), None)
        for name in self._dtypes.keys() & final.tensors.keys():
            if final.tensors[name].pinned:
                self._dtypes[name] = final.tensors[name].dtype

    def _report(self) -> None:
        samples = {key: squares for key, squares in sorted(self._samples.items()) if math.isfinite(sum(squares))}
        ratios = {name: math.sqrt(item.change / item.weight) for (name, _), item in samples.items() if item.weight}
        if not ratios:
            return
        total = _Squares(*map(math.fsum, zip(*samples.values(), strict=True)))
        lost = math.sqrt(total.rounding / total.change) if total.change else 0.0
        largest = max(ratios, key=ratios.__getitem__)
        figures: dict[str, Any] = {
            "relative_change": significant(math.sqrt(total.change / total.weight)),
            "largest_relative_change": significant(ratios[largest]),
            "most_changed": largest,
            "rounding_error": significant(lost),
        }
        self._context.details.update(figures)
        if lost > _MOST_IS_LOST:
            dtype = dtype_name(self._dtypes[max(samples, key=lambda key: samples[key].rounding)[0]])
            message = f"Rounding to {dtype} loses most of the adapter's effect: its error is {lost:.0%} of the change."
            advice = "Use `dtype: float32`, or serve the adapter unmerged."
            self._context.findings.refuse("lost_in_rounding", f"{message} {advice}", "verification_failed")
        # Quantizing any other weights adds noise and keeps the change on average. These fall back to where they were.
        if (scheme := self._requantized) and figures["relative_change"] < SCHEMES[scheme].least_kept_change:
            message = f"The base was {scheme}, and the adapter changes it by only {figures['relative_change']:.1%}, "
            message += f"so quantizing to {scheme} again undoes most of that."
            advice = "Use another scheme, or serve the adapter unmerged."
            self._context.findings.refuse("lost_in_rounding", f"{message} {advice}", "verification_failed")
