"""The objects in torch's pickles: tensors become descriptions of where their bytes lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckptforge import limits
from ckptforge_workers.readers.torch_save.pickles import MOST_ARGUMENTS, Builders, Global, Stub, safe_key, unpickle
from ckptforge_workers.tensors import Shape, dtypes
from ckptforge_workers.tensors.dtypes import BY_NAME, DType

_DTYPE_OF_STORAGE = {
    f"{module}.{dtype.storage}": dtype
    for dtype in BY_NAME.values()
    if dtype.storage
    for module in ("torch", "torch.cuda")
} | dict.fromkeys(("torch.storage.UntypedStorage", "torch.UntypedStorage"), dtypes.uint8)
_PLAIN_DTYPES = {f"torch.{name}": dtype for name, dtype in BY_NAME.items() if dtype not in dtypes.QUANTIZED}
_TOO_LARGE = 2**63


# Not frozen, because frozen dataclasses are several times slower to make. Nothing changes them.
@dataclass(slots=True, unsafe_hash=True)
class StorageRef:
    key: str
    dtype: DType
    numel: int

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass(slots=True, unsafe_hash=True)
class TensorRef:
    """A view of a storage. Equal ones in one file are tied, unless they are empty."""

    storage: StorageRef
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape


class Distributed(NamedTuple):
    """One rank's share of a DTensor or a ShardedTensor, as it was pickled."""

    is_dtensor: bool
    arguments: Any  # the class, the dtype, the whole shape, and so on
    state: Any


def load_torch_pickle(
    data: bytes, where: str, start: int = 0, on_storage: Callable[[StorageRef], object] | None = None
) -> tuple[Any, int]:
    def storage_noted(identity: Any) -> Any:
        storage = _storage(identity)
        if on_storage and isinstance(storage, StorageRef):
            on_storage(storage)
        return storage

    return unpickle(data, where, BUILDERS, storage_noted if on_storage else _storage, start)


def why_unreadable(value: Any) -> str | None:
    """For a tensor whose stored bytes are not its values: what it is, and the way out. None for anything else."""
    if not isinstance(value, Stub):
        return None
    if value.name == _UNREADABLE:
        return value.args[0] if value.args and isinstance(value.args[0], str) else _UNKNOWN_KIND
    return _UNKNOWN_KIND if value.name.startswith("torch._utils._rebuild") else None


def as_distributed(value: Any) -> Distributed | None:
    return value.state if isinstance(value, Stub) and isinstance(value.state, Distributed) else None


def as_dtype(value: Any) -> DType | None:
    return _PLAIN_DTYPES.get(value.name) if isinstance(value, Global) else None


def as_shape(value: Any) -> Shape:
    """Raises ValueError unless `value` is a run of sizes."""
    if type(value) is not tuple and type(value) is not list:
        raise ValueError
    if len(value) > limits.DIMENSIONS:
        limits.require_within(len(value), limits.DIMENSIONS, "A tensor's number of dimensions")
    for size in value:
        if type(size) is not int or not 0 <= size < _TOO_LARGE:
            raise ValueError
    return tuple(value)


def as_tensor_shape(value: Any) -> Shape:
    """A shape that torch could allocate, given the memory."""
    shape = as_shape(value)
    if math.prod(filter(None, shape)) >= _TOO_LARGE // 16:
        raise ValueError
    return shape


def _storage(identity: Any) -> StorageRef | Stub:
    if identity[0] != "storage":  # the legacy format also saves the source code of modules this way
        return Stub("persistent", (identity,))
    _, kind, key, _, numel = identity[:5]
    dtype = _DTYPE_OF_STORAGE.get(kind.name)
    if dtype is None or any(identity[5:6]):  # the last: a view of a storage, from before torch 0.4
        return Stub(kind.name)
    if type(key) is not str or len(key) > 100 or type(numel) is not int or not 0 <= numel < _TOO_LARGE:
        raise ValueError
    return StorageRef(key, dtype, numel)


_UNREADABLE = "torch.Tensor"
_UNKNOWN_KIND = "of a kind that only torch can rebuild. Save it as a plain tensor"


def _unreadable(why: str) -> Stub:
    return Stub(_UNREADABLE, (why,))


def _view(storage: Any, dtype: DType | None, offset: Any, shape: Any, strides: Any, flags: Any) -> Any:
    if type(storage) is not StorageRef or dtype is None or dtype in dtypes.QUANTIZED:
        return _unreadable(_UNKNOWN_KIND)
    if flags and (flags.get("conj") or flags.get("neg")):
        return _unreadable("a lazily conjugated or negated view. Save it after resolve_conj() and resolve_neg()")
    if flags:
        return _unreadable(_UNKNOWN_KIND)
    if len(shape) != len(strides) or type(offset) is not int or offset < 0:
        raise ValueError
    return TensorRef(storage, dtype, offset, as_tensor_shape(shape), as_shape(strides))


def _tensor_v2(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any = None, _hooks: Any = None, flags: Any = None
) -> Any:
    return _view(storage, getattr(storage, "dtype", None), offset, shape, strides, flags)


def _tensor_v3(
    storage: Any, offset: Any, shape: Any, strides: Any, _grad: Any, _hooks: Any, dtype: Any, flags: Any = None
) -> Any:
    return _view(storage, as_dtype(dtype), offset, shape, strides, flags)


def _tensor_from_device(tensor: Any, dtype: Any, *_: Any) -> Any:
    same = isinstance(tensor, TensorRef) and tensor.dtype == as_dtype(dtype)
    return tensor if same else _unreadable(_UNKNOWN_KIND)


def _subclass(kind: Any, *_: Any) -> Stub:
    name = kind.name if isinstance(kind, Global) else "subclass"
    return _unreadable(f"a {name}, whose bytes may not be its values. Save it as a plain tensor")


def _tensor_with_attributes(function: Any, kind: Any, args: Any, state: Any) -> Any:
    """Subclasses can change what the bytes mean, as quantized parameters do."""
    plain = isinstance(kind, Global) and kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
    if plain and function.name.startswith("torch._utils.") and len(args) <= MOST_ARGUMENTS:
        return BUILDERS[function.name](*args) if function.name in BUILDERS else _unreadable(_UNKNOWN_KIND)
    if isinstance(kind, Global) and kind.name.endswith((".DTensor", ".ShardedTensor")):
        advice = "Save with torch.distributed.checkpoint; of a verl run, give the folder"
        why = f"one rank's part of a distributed tensor. {advice}"
        return Stub(_UNREADABLE, (why,), Distributed(kind.name.endswith(".DTensor"), args, state))
    return _subclass(kind)


def _parameter(tensor: Any, *_: Any) -> Any:
    return tensor if isinstance(tensor, TensorRef) or why_unreadable(tensor) else _unreadable(_UNKNOWN_KIND)


def _ordered_dict(pairs: Any = None) -> dict[Any, Any]:
    if not pairs:
        return {}
    entries = {safe_key(key): value for key, value in pairs}  # as Python 2 saved it
    pairs.clear()  # so that a pickle cannot have one long list copied again and again
    return entries


def _size(sizes: Any) -> Shape | Stub:
    if type(sizes) is not tuple or len(sizes) <= limits.DIMENSIONS:
        try:
            return as_shape(sizes)
        except ValueError:
            pass
    return Stub("torch.Size", (sizes,))  # such as a -1 among hyperparameters


BUILDERS: Builders = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda *_: {},
    "builtins.set": lambda members=None: [] if members is None else members,
    "torch.Size": _size,
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _tensor_from_device,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_wrapper_subclass": _subclass,
    "torch._utils._rebuild_sparse_tensor": lambda *_: _unreadable("sparse. Save it after to_dense()"),
    "torch._utils._rebuild_qtensor": lambda *_: _unreadable("quantized. Save it after dequantize()"),
    "torch._utils._rebuild_nested_tensor": lambda *_: _unreadable("a nested tensor. Save its parts instead"),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda *_: _unreadable("on the meta device, and has no values"),
}
