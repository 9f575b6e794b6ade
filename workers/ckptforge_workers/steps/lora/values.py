"""Reads an adapter's values, and checks them."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.steps.lora.adapter import Adapter
from ckptforge_workers.tensors import LazyTensor, Shape, row_tiles, working_dtype
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.passes import all_finite, fetched_together

_BATCH_BYTES = 16 * 2**20
_BATCH_TENSORS = 2048
_SAMPLE = 2**14
_ALIGNMENT = 16  # elements. Each factor is aligned as a tensor of its own is, since a kernel's rounding depends on it


class Values:
    """An adapter's small parts, widened. They lie in one buffer for each dtype: there may be 100,000s of them."""

    def __init__(self, adapter: Adapter) -> None:
        self._offsets: dict[LazyTensor, int] = {}
        sizes: Counter[DType] = Counter()
        for _, tensor in adapter.small_parts():
            if tensor not in self._offsets:
                self._offsets[tensor] = sizes[working_dtype(tensor.dtype)]
                sizes[working_dtype(tensor.dtype)] += -(-tensor.numel // _ALIGNMENT) * _ALIGNMENT
        limits.require_within(4 * sizes.total(), limits.WHOLE_TENSOR_BYTES, "The factors' size")
        self._buffers = {dtype: torch.zeros(size, dtype=dtype.in_torch) for dtype, size in sizes.items()}
        self._arrays = {dtype: buffer.numpy() for dtype, buffer in self._buffers.items()}
        for labels in _batches(adapter.small_parts()):
            for tensor, reading in fetched_together(labels).items():
                if tensor.numel > 1 and not is_plain_float(tensor):
                    message = f"The {labels[tensor]} is {tensor.dtype.name}. Save the adapter in 16 or 32 bits."
                    raise ConversionError("unsupported_feature", message)
                self.flat(tensor)[:] = reading.numbers(tensor.stored_as or working_dtype(tensor.dtype))
        for label, tensor in () if all(map(all_finite, self._buffers.values())) else adapter.small_parts():
            _require_finite(label, self[tensor])

    def flat(self, tensor: LazyTensor) -> npt.NDArray[Any]:
        offset = self._offsets[tensor]
        return self._arrays[working_dtype(tensor.dtype)][offset : offset + tensor.numel]

    def __getitem__(self, tensor: LazyTensor) -> torch.Tensor:
        buffer = self._buffers[working_dtype(tensor.dtype)]
        return buffer.as_strided(tensor.shape, _strides(tensor.shape), self._offsets[tensor])


@lru_cache(maxsize=256)
def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _batches(parts: Iterable[tuple[str, LazyTensor]]) -> Iterator[dict[LazyTensor, str]]:
    batch: dict[LazyTensor, str] = {}
    size = 0
    for label, tensor in parts:
        batch[tensor] = label
        size += tensor.nbytes
        if size >= _BATCH_BYTES or len(batch) >= _BATCH_TENSORS:
            yield batch
            batch, size = {}, 0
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
        digest.update(values.flat(tensor).astype(np.float32, copy=False).data)
    return digest.hexdigest()
