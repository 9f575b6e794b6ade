"""Reads an adapter's values, and checks them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import torch

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.steps.lora.adapter import Adapter
from ckptforge_workers.tensors import LazyTensor, dtype_name, row_tiles, working_dtype
from ckptforge_workers.tensors.passes import all_finite, loaded_together

Values = Mapping[LazyTensor, torch.Tensor]
_BATCH_BYTES = 16 * 2**20
_SAMPLE = 2**14


def load_small_parts(adapter: Adapter) -> Values:
    """The factors, widened."""
    labels = {tensor: label for label, tensor in adapter.small_parts()}
    limits.require_within(4 * sum(tensor.numel for tensor in labels), limits.WHOLE_TENSOR_BYTES, "The factors' size")
    values = {}
    for batch in _batches(labels):
        for tensor, value in loaded_together(batch).items():
            if tensor.numel > 1 and not is_plain_float(tensor):
                message = f"The {labels[tensor]} is {dtype_name(tensor.dtype)}. Save the adapter in 16 or 32 bits."
                raise ConversionError("unsupported_feature", message)
            values[tensor] = value.to(working_dtype(tensor.dtype))
            _require_finite(labels[tensor], values[tensor])
    return values


def _batches(tensors: Iterable[LazyTensor]) -> Iterator[list[LazyTensor]]:
    batch: list[LazyTensor] = []
    size = 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _require_finite(label: str, values: torch.Tensor) -> None:
    if not all_finite(values):
        message = f"The adapter has NaN or infinity in the {label}. Use a checkpoint from before the run diverged."
        raise ConversionError("corrupt_checkpoint", message)


def require_finite_whole(name: str, tensor: LazyTensor) -> None:
    for _, tile in row_tiles(tensor, tensor.numel) if tensor.is_float else ():
        _require_finite(f"tensor {name}", tile)


def was_trained(theirs: LazyTensor, base: LazyTensor, *, by_rows: bool) -> bool:
    """Whether they differ by more than rounding to 16 bits does. Training moves all values, but `by_rows` only some."""
    step = _SAMPLE if not by_rows else _BATCH_BYTES // 16
    starts = range(0, base.numel, step if by_rows else max(step, base.numel // 4))
    for start in starts:
        new, old = (tensor.read(start, min(base.numel, start + step)).double() for tensor in (theirs, base))
        spellings = (old.to(dtype).double() for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16))
        if not any(torch.equal(new, rounded) for rounded in spellings):
            return True
    return False


def fingerprint(adapter: Adapter, values: Values) -> str:
    """Of the factors and their layers' names. The file format, the order of keys and any wrappers do not count."""
    digest = hashlib.sha256()
    for label, tensor in adapter.small_parts():
        digest.update(f"{label} {tensor.shape}\n".encode(errors="backslashreplace"))
        digest.update(values[tensor].float().reshape(-1).numpy().data)
    return digest.hexdigest()
