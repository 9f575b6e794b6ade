"""Finds one checkpoint's tensors in another. Shapes never decide: the towers of one model share them."""

from collections.abc import Collection, Iterable, Mapping
from itertools import count, takewhile
from typing import Any, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.text import listing
from ckptforge_workers.naming.experts import expert_names, split_experts
from ckptforge_workers.naming.families import EXPERT_LAYOUTS, Spelling
from ckptforge_workers.naming.peft_keys import is_adapter_tensor
from ckptforge_workers.naming.wrappers import unwrap
from ckptforge_workers.tensors import LazyTensor, concat, reshape

Matches = dict[str, tuple[str, ...]]
_MOST_ROOTS = 32  # first segments that are tried as a missing prefix


class _Index:
    def __init__(self, names: Collection[str], spelling: Spelling) -> None:
        self._names, self._spelling = names, spelling
        self._by_canonical: dict[str, list[str]] = {}
        for name in names:
            self._by_canonical.setdefault(spelling.canonical(unwrap(name)), []).append(name)

    def find(self, name: str) -> tuple[str, ...]:
        if name in self._names:
            return (name,)
        canonical = self._spelling.canonical(unwrap(name))
        if canonical in self._by_canonical:
            return (self._only(canonical),)
        for layout in EXPERT_LAYOUTS:
            each = (expert_names(canonical, layout, expert) for expert in count())
            present = takewhile(lambda parts: parts and all(part in self._by_canonical for part in parts), each)
            if found := tuple(self._only(part) for parts in present for part in parts):
                return found
        return ()

    def _only(self, canonical: str) -> str:
        names = self._by_canonical[canonical]
        if len(names) > 1:
            raise ConversionError("ambiguous_input", f"{listing(names)} all spell one tensor. Drop all but one.")
        return names[0]


def match_names(names: Iterable[str], base_names: Collection[str], config: Mapping[str, Any]) -> Matches:
    """Map each name that the base has, under any spelling, to the base's name. The others are left out.

    The value has one name, except for fused experts that the base stores apart: then it names their matrices in
    the order of the fused rows. Tried in turn: the exact name; both sides without wrappers and with the renames of
    the config's `model_type`; and, for the names still left, the one first segment whose adding or removing finds
    the most. If two segments do equally well and disagree, the result is `ambiguous_input`.
    """
    names, index = list(names), _Index(base_names, Spelling(config))
    matches = {name: found for name in names if (found := index.find(name))}
    left = {name: unwrap(name) for name in names if name not in matches}
    taken = {target for targets in matches.values() for target in targets}
    roots = [root for name in base_names if (root := _root(unwrap(name)))]
    shifts: list[dict[str, str]] = [
        {name: root + bare for name, bare in left.items()}
        for root in [*dict.fromkeys(["model.", *roots])][:_MOST_ROOTS]
    ]
    removals: dict[str, dict[str, str]] = {}
    for name, bare in left.items():
        removals.setdefault(_root(bare), {})[name] = bare.removeprefix(_root(bare))
    options = [
        {name: found for name, shifted in shift.items() if (found := index.find(shifted)) and taken.isdisjoint(found)}
        for shift in (*shifts, *removals.values())
    ]
    best = max(options, key=len)
    if rival := next((option for option in options if len(option) == len(best) and option != best), None):
        readings = " or ".join(f"{name} as {found[0]}" for name, found in (min(best.items()), min(rival.items())))
        raise ConversionError("ambiguous_input", f"The names match the base's in two ways: {readings}. Rename them.")
    return matches | best


def _root(name: str) -> str:
    """The first segment with its dot, if a module's name follows it."""
    return name.partition(".")[0] + "." if name.count(".") > 1 or name.startswith("model.") else ""


class Respelled(NamedTuple):
    tensors: dict[str, LazyTensor]  # every tensor given: under the base's name where it has one, else under its own
    unmatched: list[str]  # the names that the base lacks, not counting an adapter's tensors


def respell(tensors: Mapping[str, LazyTensor], base: Mapping[str, LazyTensor], config: Mapping[str, Any]) -> Respelled:
    """Give tensors the base's names, so that `{**base, **result.tensors}` holds none of them twice.

    Experts are split or fused as the base has them. An adapter's tensors keep their names, by which `merge_lora`
    and the `peft` format know them. No shapes are compared, except those of experts.
    """
    own = [name for name in tensors if not is_adapter_tensor(name)]
    matches = match_names(own, base, config)
    fused = [name for name, tensor in base.items() if tensor.ndim == 3 and ".experts." in name]
    apart = match_names(fused, {name for name in own if name not in matches}, config) if fused else {}
    consumed = {part for parts in apart.values() for part in parts}
    result = {name: _fuse(name, base[name], [tensors[part] for part in parts]) for name, parts in apart.items()}
    givers: dict[str, str] = {}
    for name, tensor in tensors.items():
        if name in consumed:
            continue
        targets = matches.get(name, (name,))
        for target, value in (split_experts(name, tensor, targets) if targets[1:] else {targets[0]: tensor}).items():
            if result.setdefault(target, value) is not value:
                message = f"{givers.get(target, target)} and {name} are both the base's {target}. Drop one of them."
                raise ConversionError("ambiguous_input", message)
            givers[target] = name
    return Respelled(result, [name for name in own if name not in matches and name not in consumed])


def _fuse(name: str, like: LazyTensor, parts: list[LazyTensor]) -> LazyTensor:
    if any(part.shape[1:] != like.shape[2:] for part in parts) or sum(part.numel for part in parts) != like.numel:
        message = f"The checkpoint's experts do not add up to the base's {name}, which is {list(like.shape)}."
        raise ConversionError("shape_mismatch", f"{message} Check that this is its base.")
    return reshape(concat(parts), like.shape)
