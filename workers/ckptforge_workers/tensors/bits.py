"""Elements as unsigned integers in numpy, which is all that moving, checking and the commonest rounding take."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from ckptforge_workers.tensors import dtypes
from ckptforge_workers.tensors.dtypes import DType, dtype_of
from ckptforge_workers.tensors.on_demand import torch

Bytes = npt.NDArray[np.uint8]
Bits = npt.NDArray[Any]  # flat and contiguous, in a dtype's `bits`
ALIGNMENT = 64
_CACHED_ELEMENTS = 2**17
_IN_NUMPY = {np.dtype(code).name for code in "?bBhHiIqQefdFD"}


def new_buffer(size: int) -> Bytes:
    data = np.empty(size + ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % ALIGNMENT :][:size]


def in_torch(bits: Bits, dtype: DType) -> torch.Tensor:
    """Shares their memory, as `bits_of` does."""
    return torch.frombuffer(bits, dtype=dtype.in_torch) if bits.size else torch.empty(0, dtype=dtype.in_torch)


def bits_of(value: torch.Tensor) -> Bits:
    if not value.numel():
        return np.empty(0, dtype_of(value).bits)
    flat = value.contiguous().as_strided((value.numel(),), (1,))  # a lone element may have any stride
    return flat.view(torch.uint8).numpy().view(dtype_of(value).bits)


def are_finite(bits: Bits, dtype: DType) -> bool:
    if dtype.nan:
        return not (bits == dtype.nan).any()
    if dtype.infinity and bits.size:
        # Signed, the largest positive number has the highest bits. Unsigned, the largest negative one has.
        signed, sign = bits.view(f"i{dtype.itemsize}"), 1 << 8 * dtype.itemsize - 1
        return int(signed.max()) < dtype.infinity and int(bits.max()) < sign + dtype.infinity
    return True


def round_to_bfloat16(wide: Bits, target: Bits) -> None:
    """From float32, to the nearest and ties to even, as torch does. A NaN may come out as anything."""
    for start in range(0, len(wide), _CACHED_ELEMENTS):
        part = wide[start : start + _CACHED_ELEMENTS]
        sums = part >> 16
        sums &= 1
        sums += 0x7FFF
        sums += part
        sums >>= 16
        target[start : start + _CACHED_ELEMENTS] = sums


def numbers(bits: Bits, dtype: DType, rounded_to: DType) -> npt.NDArray[Any]:
    """The values, in a dtype that numpy has and that holds them."""
    if dtype is rounded_to and dtype.name in _IN_NUMPY:
        return bits.view(dtype.name)
    if dtype is rounded_to is dtypes.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if (dtype, rounded_to) == (dtypes.float32, dtypes.bfloat16) and are_finite(bits, dtype):
        round_to_bfloat16(bits, narrow := np.empty(len(bits), np.uint16))
        return numbers(narrow, rounded_to, rounded_to)
    if dtype.name in _IN_NUMPY and rounded_to.name in _IN_NUMPY:
        with np.errstate(over="ignore", invalid="ignore"):
            return bits.view(dtype.name).astype(rounded_to.name, copy=False)
    return in_torch(bits, dtype).to(rounded_to.in_torch).double().numpy() if rounded_to.is_float else bits
