"""Takes the weighted mean of several checkpoints."""

from collections.abc import Sequence
from functools import cache

import torch

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import Average
from ckptforge.text import listing
from ckptforge_workers.checkpoint import CONFIG, Checkpoint
from ckptforge_workers.heads import EMBEDDING_NAME, HEAD_NAME
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.pairing import require_plain_float, watch_head
from ckptforge_workers.tensors import LazyTensor, map_rows


@implements(Average)
def average(checkpoint: Checkpoint, step: Average, context: StepContext) -> Checkpoint:
    floats = {name: tensor for name, tensor in checkpoint.tensors.items() if tensor.is_float}
    if not floats:
        raise NothingSelected(f"No tensor holds floats: {listing(checkpoint.tensors)}.")
    if checkpoint.config.get("quantization_config"):
        message = "The source is quantized, and a mean of scales is not a mean of weights."
        raise ConversionError("unsupported_feature", f"{message} Average the unquantized checkpoints.")
    if factors := list(filter(is_adapter_tensor, floats)):
        message = f"{listing(factors, 2)} are averaged one by one, which is not the mean of the adapters' changes."
        context.warn(f"{message} For that, give each adapter a merge_lora step with its share as `scale`.")
    others = [_counterparts(checkpoint, context.open(other), other.uri) for other in step.others]
    weights = step.weights or [1.0] * (len(others) + 1)
    shares = tuple(weight / sum(weights) for weight in weights)
    mean_once, means = cache(_mean), {}
    for name, tensor in floats.items():
        terms = (tensor, *(other[name] for other in others))
        for term in terms:
            require_plain_float(name, term)
        means[name] = mean_once(terms, shares)
    for names in checkpoint.ties():
        for name in names:
            watch_head(name, context)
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
    found = {**_implied(other, source), **other.tensors}
    if missing := [name for name, tensor in source.tensors.items() if tensor.is_float and name not in found]:
        raise ConversionError("tensor_not_found", f"{uri} has no {listing(missing)}. Average checkpoints of one model.")
    for name, tensor in source.tensors.items():
        if name in found and found[name].shape != tensor.shape:
            message = f"{name} is {list(tensor.shape)} in the source and {list(found[name].shape)} in {uri}."
            raise ConversionError("shape_mismatch", f"{message} Average checkpoints of one model.")
    used = {found[name] for name in source.tensors if name in found}
    if other.config_ties_head:
        used |= {other.tensors[name] for name in _implied(source, other)}
    if extra := [name for name, tensor in other.tensors.items() if tensor.is_float and tensor not in used]:
        message = f"The source has no {listing(extra)}, which {uri} has."
        raise ConversionError("tensor_not_found", f"{message} Put any `keep` or `drop` after this step.")
    return found


def _implied(checkpoint: Checkpoint, fuller: Checkpoint) -> dict[str, LazyTensor]:
    """The tensors that a checkpoint has in effect, under names that only the fuller one stores."""
    if CONFIG in checkpoint.files and not checkpoint.config_ties_head:
        return {}
    stored = checkpoint.tensors
    implied: dict[str, LazyTensor] = {}
    for names in fuller.ties():
        if kept := next((stored[name] for name in names if name in stored), None):
            implied |= {name: kept for name in names if name not in stored}
    embeddings = {tensor for name, tensor in stored.items() if EMBEDDING_NAME.search(name)}
    if checkpoint.config_ties_head and len(embeddings) == 1:
        implied |= dict.fromkeys(filter(HEAD_NAME.search, fuller.tensors.keys() - stored.keys()), embeddings.pop())
    return implied
