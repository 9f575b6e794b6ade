"""The objects in torch's pickles: tensors become descriptions of where their bytes lie."""

from dataclasses import dataclass
from typing import Any

import torch

from ckptforge import limits
from ckptforge_workers.readers.pickles import Builders, Global, Stub, safe_key, unpickle
from ckptforge_workers.tensors import Shape
from ckptforge_workers.tensors.dtypes import BY_NAME, STORAGE_CLASS

_DTYPE_OF_STORAGE = {name: dtype for dtype, name in STORAGE_CLASS.items()} | {"UntypedStorage": torch.uint8}


@dataclass(frozen=True, slots=True)
class StorageRef:
    key: str
    dtype: torch.dtype
    numel: int


@dataclass(frozen=True, slots=True)
class TensorRef:
    """A view of a storage. Equal ones in one file are tied, unless they are empty."""

    storage: StorageRef
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape


def load_torch_pickle(data: bytes, where: str, start: int = 0) -> tuple[Any, int]:
    return unpickle(data, where, _BUILDERS, _storage, start)


def as_shape(value: Any) -> Shape:
    """Raises ValueError unless `value` is a short run of sizes."""
    if not isinstance(value, tuple | list) or len(value) > limits.DIMENSIONS:
        raise ValueError
    return tuple(map(_count, value))


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return value


def _storage(identity: Any) -> StorageRef | Stub:
    if identity[0] != "storage":  # the legacy format also saves the source code of modules this way
        return Stub("persistent", (identity,))
    _, kind, key, _, numel, *view = identity
    dtype = _DTYPE_OF_STORAGE.get(kind.name.rpartition(".")[2])
    if dtype is None or any(view):
        return Stub(kind.name)
    if not isinstance(key, str):
        raise TypeError
    return StorageRef(key, dtype, _count(numel))


def _view(storage: Any, dtype: torch.dtype | None, offset: Any, shape: Any, strides: Any, flags: Any) -> Any:
    # The flags mark lazily negated or conjugated views, whose stored bytes are not their values.
    if not isinstance(storage, StorageRef) or dtype is None or flags:
        return Stub("torch.Tensor")
    if len(shape) != len(strides):
        raise ValueError
    return TensorRef(storage, dtype, _count(offset), as_shape(shape), as_shape(strides))


def _tensor_v2(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _view(storage, getattr(storage, "dtype", None), offset, shape, strides, any(rest[2:]))


def _tensor_v3(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Any:
    return _view(storage, BY_NAME.get(rest[2].name.removeprefix("torch.")), offset, shape, strides, any(rest[3:]))


def _tensor_with_attributes(function: Any, kind: Any, args: Any, _state: Any) -> Any:
    """Subclasses that change what the bytes mean, such as quantized parameters, stay stubs."""
    plain = isinstance(kind, Global) and kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
    if plain and function.name.startswith("torch._utils.") and function.name in _BUILDERS:
        return _BUILDERS[function.name](*args)
    return Stub("torch.Tensor", (kind,))


def _ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    return {safe_key(key): value for key, value in pairs}


def _first(value: Any, *_: Any) -> Any:
    return value


_BUILDERS: Builders = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": lambda members=None: [] if members is None else members,
    "torch.Size": as_shape,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
}
