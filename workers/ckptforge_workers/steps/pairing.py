"""Checks for steps that put tensors of several checkpoints, or of several modules, together."""

from collections.abc import Mapping

from ckptforge.errors import ConversionError
from ckptforge.text import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.heads import EMBEDDING, HEAD
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.tensors import LazyTensor, concat, dtype_name


def is_plain_float(tensor: LazyTensor) -> bool:
    """Whether the values are the weights themselves. Integers and float8 mean nothing without their scales."""
    return tensor.is_float and tensor.dtype.itemsize > 1


def require_plain_float(name: str, tensor: LazyTensor) -> None:
    if not is_plain_float(tensor):
        message = f"{name} is {dtype_name(tensor.dtype)}, so it is probably quantized. Use an unquantized checkpoint."
        raise ConversionError("unsupported_feature", message)


def stack_rows(parts: Mapping[str, LazyTensor]) -> LazyTensor:
    """The named tensors, one below another. Floats of several dtypes take the narrowest that holds them all."""
    tensors = list(parts.values())
    described = listing(f"{name} ({dtype_name(part.dtype)} {list(part.shape)})" for name, part in parts.items())
    if any(not part.ndim or part.shape[1:] != tensors[0].shape[1:] for part in tensors):
        raise ConversionError("shape_mismatch", f"Only the number of rows may differ between {described}.")
    if len({part.dtype for part in tensors}) > 1 and not all(map(is_plain_float, tensors)):
        raise ConversionError("unsupported_feature", f"No one dtype suits {described}. Use an unquantized checkpoint.")
    return concat(tensors)


def watch_head(name: str, context: StepContext) -> None:
    """For a tensor that may have become a head of its own: warn, unless a later step puts the config right."""

    def check(checkpoint: Checkpoint) -> None:
        embeddings = {tensor for other, tensor in checkpoint.tensors.items() if EMBEDDING.search(other)}
        head = checkpoint.tensors.get(name)
        if checkpoint.config_ties_head and head and embeddings and head not in embeddings:
            context.warn(
                f"{name} is now apart from the embedding, but the config ties them, so a loader may ignore it. "
                "If they differ, set `tie_word_embeddings` to false with `set_config`."
            )

    if HEAD.search(name):
        context.final_checks.append(check)
