"""Finds the state dict inside whatever was saved."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge_workers.findings import Finding
from ckptforge_workers.readers.torch_save.pickles import Stub
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef, why_unreadable
from ckptforge_workers.tensors import LazyTensor, dtypes

TOP_LEVEL = "."
_DEFAULT_KEY = "state_dict"
_MOST_ALIASES = 100  # keys under which one dict is found again
_CONTAINERS = (dict, list, tuple, Stub)


@dataclass
class StateDict:
    key: str
    refs: dict[str, TensorRef] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # entries that are not weights

    def findings(self, where: str) -> tuple[Finding, ...]:
        text = f"Left out of {where}, not being weights: {listing(self.skipped)}."
        return (Finding("not_weights", text),) if self.skipped else ()


def find_state_dict(root: Any, key: str | None, where: str) -> StateDict:
    search = _Search(where)
    candidates = search.candidates(root)
    if not candidates:
        raise ConversionError("unsupported_format", f"{where} holds no state dict. Save model.state_dict().")
    likely = [path for path, value in candidates.items() if _is_model(value)] or list(candidates)
    guessed = key is None and _DEFAULT_KEY not in candidates
    key = key or _default_key(root, candidates, likely, where)
    if key not in candidates:
        message = f"{where} has no state dict under the key {key!r}. It has: {_keys(likely)}."
        raise ConversionError("tensor_not_found", message)
    if _is_module(candidates[key]):
        message = f"{where} holds a whole pickled {candidates[key].name}, which only its own code can read."
        raise ConversionError("unsupported_format", f"{message} Save model.state_dict().")
    found = StateDict(key)
    search.collect(candidates[key], "", found, 0)
    if guessed and key != TOP_LEVEL:  # what was taken for bookkeeping might be a learned scalar
        found.skipped += [_text(name) for name, value in _items(root) if _is_tensor(value)]
        found.skipped += [path for path in candidates if path != TOP_LEVEL and not f"{path}.".startswith(f"{key}.")]
        # Lists and numbered dicts of tensors are no candidates, and could be weights all the same.
        met = {path.partition(".")[0] for path in (key, *found.skipped)}
        found.skipped += [name for name in search.holders_of_weights(root) if name.partition(".")[0] not in met]
    return found


def bind_tensors(saved: TorchFile, entries: dict[Any, Any]) -> tuple[dict[str, LazyTensor], list[str]]:
    """A state dict's tensors, and the names of its other entries."""
    found = StateDict(TOP_LEVEL)
    _Search(saved.file.uri).collect(entries, "", found, 0)
    return {name: saved.tensor(ref) for name, ref in found.refs.items()}, found.skipped


def refuse_key(source: Source, where: str) -> None:
    """For a format that is one flat state dict."""
    if source.key not in (None, TOP_LEVEL):
        message = f"{where} has no key {source.key!r}: it is flat. Use `keep` and `strip_prefix` steps."
        raise ConversionError("tensor_not_found", message)


def _default_key(root: Any, candidates: dict[str, Any], likely: list[str], where: str) -> str:
    if _DEFAULT_KEY in candidates:
        return _DEFAULT_KEY
    if isinstance(root, dict) and _DEFAULT_KEY in root:
        inside = [path for path in likely if path.startswith(f"{_DEFAULT_KEY}.")]
        if not inside:
            message = f"The state_dict in {where} holds no tensors. Others can be chosen with `key`: {_keys(likely)}."
            raise ConversionError("incomplete_checkpoint", message)
        likely = inside
    if len(likely) > 1:
        message = f"{where} holds several state dicts: {_keys(likely)}. Choose one with `key`."
        raise ConversionError("ambiguous_input", message)
    return likely[0]


def _keys(paths: list[str]) -> str:
    return listing(f"{TOP_LEVEL} (the top level)" if path == TOP_LEVEL else path for path in paths)


class _Search:
    """A pickle can share one container any number of times, or make a ring of them. Each is looked into once."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._holds_weights: dict[int, bool] = {}
        self._entries_collected = 0

    def candidates(self, root: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        has_tensors: dict[int, bool] = {}

        def visit(value: Any, path: str, depth: int) -> None:
            first_visit = id(value) not in has_tensors
            if first_visit:
                named = (item for name, item in _items(value) if isinstance(name, str))
                has_tensors[id(value)] = _is_module(value) or any(map(_is_tensor, named))
            if has_tensors[id(value)] and (first_visit or len(found) < _MOST_ALIASES):
                found.setdefault(path or TOP_LEVEL, value)
                limits.require_within(len(found), limits.TENSORS, f"The number of state dicts in {self._where}")
            for name, item in _items(value) if first_visit else ():
                if isinstance(item, _CONTAINERS) and not _is_extra_state(name):
                    self._require_shallow(depth)
                    visit(item, f"{path}.{_text(name)}"[:1000] if path else _text(name), depth + 1)

        visit(root, "", 0)
        return found

    def collect(self, container: Any, prefix: str, found: StateDict, depth: int) -> None:
        """Weights in nested dicts and lists get dotted names, so that none is lost."""
        self._require_shallow(depth)
        for key, value in _items(container):
            name = prefix + (key if isinstance(key, str) else _text(key))
            self._entries_collected += 1
            if self._entries_collected > limits.TENSORS or len(name) > limits.NAME_LENGTH:
                limits.require_within(len(name), limits.NAME_LENGTH, f"The length of a name in {self._where}")
                raise ConversionError("limit_exceeded", f"{self._where} holds over {limits.TENSORS:,} tensors.")
            if isinstance(value, TensorRef):
                if found.refs.setdefault(name, value) is not value:
                    raise ConversionError("corrupt_checkpoint", f"{self._where} holds two tensors named {name}.")
            elif why := why_unreadable(value):
                raise ConversionError("unsupported_feature", f"{name} in {self._where} is {why}.")
            elif _is_extra_state(key) or not self._has_weights(value, depth + 1):
                found.skipped.append(name)
            elif isinstance(value, Stub) and not (value.entries or value.elements):
                message = f"{name} in {self._where} keeps tensors inside a {value.name}, which only its code can read."
                raise ConversionError("unsupported_feature", f"{message} Save them as plain tensors.")
            else:
                self.collect(value, f"{name}.", found, depth + 1)

    def holders_of_weights(self, container: Any) -> list[str]:
        plain = {id(item): (name, item) for name, item in _items(container) if isinstance(item, dict | list | tuple)}
        return [_text(name) for name, item in plain.values() if _is_model(item)]

    def _has_weights(self, value: Any, depth: int) -> bool:
        if _is_tensor(value) or not isinstance(value, _CONTAINERS):
            return _is_weight(value)
        if id(value) not in self._holds_weights:
            self._require_shallow(depth)
            self._holds_weights[id(value)] = False
            parts = [item for _, item in _items(value)] + ([value.args, value.state] if isinstance(value, Stub) else [])
            self._holds_weights[id(value)] = any(self._has_weights(part, depth + 1) for part in parts)
        return self._holds_weights[id(value)]

    def _require_shallow(self, depth: int) -> None:
        if depth > limits.NESTING:
            raise ConversionError("limit_exceeded", f"{self._where} is nested over {limits.NESTING} levels deep.")


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container holds. An optimizer's state counts as nothing."""
    if isinstance(value, Stub):
        value = value.entries or value.elements
    if isinstance(value, dict):
        return () if any(_optimizer_marks(value)) else value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def _optimizer_marks(entries: dict[Any, Any]) -> Iterator[bool]:
    for name, value in entries.items():
        if isinstance(name, str) and name.startswith("param_groups"):
            yield name.startswith("param_groups.") or (name == "param_groups" and not _is_tensor(value))


def _text(name: Any) -> str:
    return name[:1000] if isinstance(name, str) else str(name) if isinstance(name, int) else type(name).__name__


def _is_extra_state(name: Any) -> bool:
    return isinstance(name, str) and name.endswith("_extra_state")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, TensorRef) or why_unreadable(value) is not None


def _is_weight(value: Any) -> bool:
    """Trainers also save scalars, such as a loss or a step, and random generators' states, which are bytes."""
    if not isinstance(value, TensorRef):
        return _is_tensor(value)
    return bool(value.shape) and math.prod(value.shape) != 1 and (value.dtype != dtypes.uint8 or len(value.shape) > 1)


def _is_module(value: Any) -> bool:
    return isinstance(value, Stub) and isinstance(value.state, dict) and "_parameters" in value.state


def _is_model(value: Any) -> bool:
    return _is_module(value) or any(_is_weight(item) for _, item in _items(value))
