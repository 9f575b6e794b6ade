"""Our dtypes, and what numpy does with their bits, against torch."""

import numpy as np
import pytest
import torch

from ckptforge_workers.tensors import dtypes
from ckptforge_workers.tensors.bits import are_finite, bits_of, in_torch, numbers, round_to_bfloat16

FLOATS = [dtype for dtype in dtypes.BY_NAME.values() if dtype.is_float]


def test_every_dtype_of_torch_is_known():
    theirs = {item for item in vars(torch).values() if isinstance(item, torch.dtype)}
    assert {dtype.in_torch for dtype in dtypes.BY_NAME.values()} == theirs
    for dtype in dtypes.BY_NAME.values():
        assert dtype.itemsize == dtype.bits.itemsize == dtype.in_torch.itemsize
        assert dtype.is_float == (dtype.in_torch.is_floating_point and dtype is not dtypes.float4_pairs)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_finite_is_what_torch_calls_so(dtype):
    tops = np.arange(2 ** min(16, 8 * dtype.itemsize)).astype(dtype.bits) << max(0, 8 * dtype.itemsize - 16)
    bits = np.concatenate([tops, tops - 1])
    finite = in_torch(bits, dtype).double().isfinite().numpy()
    assert are_finite(bits[finite], dtype)
    assert not any(are_finite(np.array([1, item, tops[-1] // 2 + 2], dtype.bits), dtype) for item in bits[~finite])
    assert np.array_equal(numbers(bits, dtype, dtype)[finite], in_torch(bits, dtype).double().numpy()[finite])


def test_bfloat16_is_rounded_as_torch_rounds_it():
    """Every upper half, with each lower half at which the choice changes."""
    wide = (
        np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    ).ravel()
    wide = wide[np.isfinite(wide.view(np.float32))]
    round_to_bfloat16(wide, narrow := np.empty(len(wide), np.uint16))
    assert np.array_equal(narrow, bits_of(in_torch(wide, dtypes.float32).bfloat16()))
