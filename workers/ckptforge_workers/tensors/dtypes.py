"""Dtypes under torch's names, with all that planning and copying need to know of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np

from ckptforge_workers.tensors.on_demand import torch

BY_NAME: dict[str, DType] = {}


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    itemsize: int
    code: str | None = None  # in safetensors
    storage: str | None = None  # its class in torch's pickles. Others are saved with an untyped one
    infinity: int | None = None  # a float is not finite if its bits, without the sign, are this or more
    nan: int | None = None  # or if they are exactly this

    def __post_init__(self) -> None:
        BY_NAME[self.name] = self

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def is_float(self) -> bool:
        """One real number in each element."""
        return bool(self.infinity or self.nan)

    @cached_property
    def bits(self) -> np.dtype[Any]:
        """What numpy moves its elements as."""
        return np.dtype(f"u{self.itemsize}" if self.itemsize <= 8 else f"c{self.itemsize}")

    @cached_property
    def in_torch(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype


bool_ = DType("bool", 1, "BOOL", "BoolStorage")
uint8 = DType("uint8", 1, "U8", "ByteStorage")
int8 = DType("int8", 1, "I8", "CharStorage")
uint16 = DType("uint16", 2, "U16")
int16 = DType("int16", 2, "I16", "ShortStorage")
uint32 = DType("uint32", 4, "U32")
int32 = DType("int32", 4, "I32", "IntStorage")
uint64 = DType("uint64", 8, "U64")
int64 = DType("int64", 8, "I64", "LongStorage")
float16 = DType("float16", 2, "F16", "HalfStorage", infinity=0x7C00)
bfloat16 = DType("bfloat16", 2, "BF16", "BFloat16Storage", infinity=0x7F80)
float32 = DType("float32", 4, "F32", "FloatStorage", infinity=0x7F80 << 16)
float64 = DType("float64", 8, "F64", "DoubleStorage", infinity=0x7FF0 << 48)
complex32 = DType("complex32", 4)
complex64 = DType("complex64", 8, "C64", "ComplexFloatStorage")
complex128 = DType("complex128", 16, None, "ComplexDoubleStorage")
float8_e4m3fn = DType("float8_e4m3fn", 1, "F8_E4M3", infinity=0x7F)
float8_e4m3fnuz = DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ", nan=0x80)
float8_e5m2 = DType("float8_e5m2", 1, "F8_E5M2", infinity=0x7C)
float8_e5m2fnuz = DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ", nan=0x80)
float8_e8m0fnu = DType("float8_e8m0fnu", 1, "F8_E8M0", nan=0xFF)
# Two values in each element, which torch can only copy. safetensors counts the values, and torch the pairs.
float4_pairs = DType("float4_e2m1fn_x2", 1, "F4")
bits16 = DType("bits16", 2)
for _name in ("bits1x8", "bits2x4", "bits4x2", "bits8", *(f"{u}int{n}" for u in ("", "u") for n in range(1, 8))):
    DType(_name, 1)
# Those of torch.quantization, whose tensors are recognised only to be refused.
QUANTIZED = (
    DType("qint8", 1, None, "QInt8Storage"),
    DType("quint8", 1, None, "QUInt8Storage"),
    DType("qint32", 4, None, "QInt32Storage"),
    DType("quint4x2", 1, None, "QUInt4x2Storage"),
    DType("quint2x4", 1, None, "QUInt2x4Storage"),
)

BY_SAFETENSORS_CODE = {dtype.code: dtype for dtype in BY_NAME.values() if dtype.code}


def dtype_of(value: torch.Tensor) -> DType:
    return _from_torch(value.dtype)


@cache
def _from_torch(dtype: torch.dtype) -> DType:
    return BY_NAME[str(dtype).removeprefix("torch.")]


def working_dtype(*dtypes: DType) -> DType:
    """What arithmetic on values of these dtypes is done in."""
    return float64 if float64 in dtypes else float32


def common_dtype(dtypes: Iterable[DType]) -> DType:
    """The narrowest dtype that holds them all."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    # torch does not promote float8.
    promotable = (float32 if dtype.is_float and dtype.itemsize == 1 else dtype for dtype in distinct)
    return _from_torch(reduce(torch.promote_types, (dtype.in_torch for dtype in promotable)))
