"""Dtypes and their names in torch and in safetensors."""

from collections.abc import Iterable
from functools import reduce

import torch

BY_NAME: dict[str, torch.dtype] = {name: item for name, item in vars(torch).items() if isinstance(item, torch.dtype)}

_SAFETENSORS_CODES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # safetensors counts values along the last axis; torch counts pairs
}
BY_SAFETENSORS_CODE = {code: BY_NAME[name] for code, name in _SAFETENSORS_CODES.items() if name in BY_NAME}
SAFETENSORS_CODE = {dtype: code for code, dtype in BY_SAFETENSORS_CODE.items()}

# Other dtypes are saved with an untyped storage.
STORAGE_CLASS = {
    torch.bool: "BoolStorage",
    torch.uint8: "ByteStorage",
    torch.int8: "CharStorage",
    torch.int16: "ShortStorage",
    torch.int32: "IntStorage",
    torch.int64: "LongStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.float32: "FloatStorage",
    torch.float64: "DoubleStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_packed(dtype: torch.dtype) -> bool:
    """Whether an element holds two values. torch can only copy those."""
    return SAFETENSORS_CODE.get(dtype) == "F4"


def working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """What arithmetic on values of these dtypes is done in."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def common_dtype(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The narrowest dtype that holds them all."""
    distinct = set(dtypes)
    if len(distinct) > 1:  # torch does not promote float8
        distinct = {torch.float32 if dtype.is_floating_point and dtype.itemsize == 1 else dtype for dtype in distinct}
    return reduce(torch.promote_types, distinct) if len(distinct) > 1 else distinct.pop()
