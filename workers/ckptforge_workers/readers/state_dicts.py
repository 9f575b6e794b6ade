"""Finds the state dict inside whatever was saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.text import listing
from ckptforge_workers.readers.pickles import Stub
from ckptforge_workers.readers.torch_file import TorchFile
from ckptforge_workers.readers.torch_pickle import TensorRef
from ckptforge_workers.tensors import LazyTensor


@dataclass(frozen=True)
class StateDict:
    key: str
    tensors: dict[str, LazyTensor]
    skipped: list[str]  # entries that are not tensors


def read_state_dict(saved: TorchFile, key: str | None) -> StateDict:
    uri = saved.file.uri
    candidates = dict(_candidates(saved.root, "", set()))
    if not candidates:
        raise ConversionError("unsupported_format", f"{uri} holds no state dict. Save model.state_dict().")
    keys = listing(name or "(the top level)" for name in candidates)
    if key is None and "state_dict" not in candidates and len(candidates) > 1:
        raise ConversionError("ambiguous_input", f"{uri} holds several state dicts: {keys}. Choose one with `key`.")
    key = key or ("state_dict" if "state_dict" in candidates else next(iter(candidates)))
    if key not in candidates:
        raise ConversionError("tensor_not_found", f"{uri} has no state dict under the key {key!r}. It has: {keys}.")
    return StateDict(key, *bind_tensors(saved, candidates[key]))


def bind_tensors(saved: TorchFile, entries: dict[Any, Any]) -> tuple[dict[str, LazyTensor], list[str]]:
    """A state dict's tensors, and the names of its other entries."""
    tensors, skipped = {}, []
    for name, value in entries.items():
        if isinstance(value, TensorRef) and isinstance(name, str):
            tensors[name] = saved.tensor(value)
        elif _is_tensor(value):
            message = f"{name} in {saved.file.uri} is not a plain tensor (sparse, quantized, distributed or meta)."
            raise ConversionError("unsupported_feature", message)
        else:
            skipped.append(str(name))
    return tensors, skipped


def _is_tensor(value: Any) -> bool:
    rebuilt = isinstance(value, Stub) and value.name.startswith(("torch.Tensor", "torch._utils._rebuild"))
    return rebuilt or isinstance(value, TensorRef)


def _candidates(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, dict[Any, Any]]]:
    entries = value.entries if isinstance(value, Stub) else value
    if not isinstance(entries, dict) or id(entries) in seen or "param_groups" in entries:  # the last: an optimizer
        return
    seen.add(id(entries))
    limits.require_within(path.count("."), limits.NESTING, "The depth of nesting in a checkpoint")
    if any(map(_is_tensor, entries.values())):
        yield path, entries
    for name, item in entries.items():
        yield from _candidates(item, f"{path}.{name}" if path else str(name), seen)
