"""Takes the weighted mean of several checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import Average
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.meaning import disagreements
from ckptforge_workers.description.ties import stand_ins
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.quantization import quantized_by, require_plain_float
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.norms import require_unfolded
from ckptforge_workers.tensors import LazyTensor, map_rows
from ckptforge_workers.tensors.on_demand import torch


@implements(Average)
def average(checkpoint: Checkpoint, step: Average, context: StepContext) -> Checkpoint:
    floats = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.is_float}
    if not floats:
        raise NothingSelected(f"No tensor holds floats: {listing(checkpoint.tensors)}.")
    if quantized_by(checkpoint):
        message = "The source is quantized, and a mean of scales is not a mean of weights."
        raise ConversionError("unsupported_feature", f"{message} Put a `dequantize` step first.")
    if factors := list(filter(is_adapter_tensor, floats)):
        message = f"{listing(factors, 2)} are averaged one by one, which is not the mean of the adapters' changes."
        advice = "For that, give each adapter a merge_lora step with its share as `scale`."
        context.findings.refuse("averaged_factors", f"{message} {advice}")
    require_unfolded(floats)
    others = []
    for source in step.others:
        other = context.open(source)
        others.append(_counterparts(checkpoint, other, source.uri))
        if differing := disagreements(checkpoint.config, other.config):
            fields = listing((f"{key} ({a!r:.100} and {b!r:.100})" for key, (a, b) in differing.items()), 3)
            message = (
                f"The configs of the source and {source.uri} differ in {fields}, so their weights mean other things."
            )
            context.findings.refuse("other_config", message)
    weights = step.weights or [1.0] * (len(others) + 1)
    shares = tuple(weight / sum(weights) for weight in weights)
    mean_once, means = cache(_mean), {}
    for name, tensor in floats.items():
        terms = (tensor, *(other[name] for other in others))
        for term in terms:
            require_plain_float(name, term)
        means[name] = mean_once(terms, shares)
    return checkpoint.with_tensors({**checkpoint.tensors, **means})


def _mean(terms: Sequence[LazyTensor], shares: Sequence[float]) -> LazyTensor:
    def compute(_: slice, *tiles: torch.Tensor) -> torch.Tensor:
        # In float64 the mean of equal values is that value, and weights of opposite signs lose no digits.
        total = tiles[0].double().mul_(shares[0])
        for tile, share in zip(tiles[1:], shares[1:], strict=True):
            total.add_(tile, alpha=share)
        return total.to(tiles[0].dtype)

    return map_rows(compute, terms, rows=terms[0].numel)


def _counterparts(source: Checkpoint, other: Checkpoint, uri: str) -> dict[str, LazyTensor]:
    """The other checkpoint's tensors under the source's names. One format may leave out a tie that another keeps."""
    found = {**{name: other.tensors[twin] for name, twin in stand_ins(other, source).items()}, **other.tensors}
    if missing := [name for name, tensor in source.tensors.items() if tensor.is_float and name not in found]:
        raise ConversionError("tensor_not_found", f"{uri} has no {listing(missing)}. Average checkpoints of one model.")
    for name, tensor in source.tensors.items():
        if name in found and found[name].shape != tensor.shape:
            message = f"{name} is {list(tensor.shape)} in the source and {list(found[name].shape)} in {uri}."
            raise ConversionError("shape_mismatch", f"{message} Average checkpoints of one model.")
    used = {found[name] for name in source.tensors if name in found}
    if CONFIG in other.files and (again := stand_ins(source, other)):
        claimed = view_of(other)
        tied = {name for names in claimed.claimed_ties for live in names for name in claimed.sources.get(live, [live])}
        used |= {other.tensors[name] for name in again if name in tied}
    if extra := [name for name, tensor in other.tensors.items() if tensor.is_float and tensor not in used]:
        message = f"The source has no {listing(extra)}, which {uri} has."
        raise ConversionError("tensor_not_found", f"{message} Put any `keep` or `drop` after this step.")
    return found
