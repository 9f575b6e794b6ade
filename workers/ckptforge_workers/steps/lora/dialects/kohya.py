"""kohya and LyCORIS: one file, in which a module's name has its dots turned into underscores."""

import re
from collections.abc import Collection, Iterable

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.naming import unwrap
from ckptforge_workers.steps.lora.adapter import Adapter, Contents, Update, pair
from ckptforge_workers.tensors import LazyTensor

_DOWN, _UP = "lora_down.weight", "lora_up.weight"
_KEY = re.compile(r"(.+)\.(lora_down\.weight|lora_up\.weight|alpha)")
_COMPONENT = re.compile(r"^(lora_(te\d?|unet|transformer)|lycoris)_")
_OLD_ROOT = "text_model_"  # which transformers no longer puts before the names of a lone text encoder


def recognises(names: Collection[str]) -> bool:
    return any(name.endswith((_DOWN, _UP)) for name in names)


def read(contents: Contents) -> Adapter:
    if unknown := [name for name in contents.tensors if not _KEY.fullmatch(name)]:
        message = f"Only lora_down, lora_up and alpha can be merged, and the adapter also has {listing(unknown, 3)}."
        raise ConversionError("unsupported_feature", f"{message} Merge it with the library that trained it.")
    layers: dict[str, dict[str, LazyTensor]] = {}
    for key in filter(None, map(_KEY.fullmatch, contents.tensors)):
        layers.setdefault(key[1], {})[key[2]] = contents.tensors[key[0]]
    weights = _by_flat_name(contents.base)
    found = {module: weights.get(_flat(_COMPONENT.sub("", module)), []) for module in layers}
    _require_one_each(found)
    updates = []
    for module, parts in layers.items():
        a, b = pair(module, parts, _DOWN, _UP)
        alpha: LazyTensor | float | None = parts.get("alpha", contents.step.alpha)
        if alpha is None and a.shape:
            message = "Some layers have no alpha. Give the run's `alpha`; kohya would take their rank for it."
            contents.findings.refuse("guessed_alpha", message)
            alpha = a.shape[0]
        updates.append(Update(module, tuple(found[module]), a, b, alpha=alpha))
    return Adapter(updates)


def _flat(module: str) -> str:
    return module.replace(".", "_").removeprefix(_OLD_ROOT)


def _by_flat_name(names: Iterable[str]) -> dict[str, list[str]]:
    weights: dict[str, list[str]] = {}
    for name in names:
        if name.endswith(".weight"):
            weights.setdefault(_flat(unwrap(name).removesuffix(".weight")), []).append(name)
    return weights


def _require_one_each(found: dict[str, list[str]]) -> None:
    components = sorted({component[0] for module in found if (component := _COMPONENT.match(module))})
    advice = "Check that this is the adapter's base."
    if len(components) > 1:
        advice = f"It adapts several models ({listing(components)}): first `keep` one's tensors in a file of their own."
    if missing := [module for module, names in found.items() if not names]:
        raise ConversionError("tensor_not_found", f"The base has no weight for {listing(missing, 3)}. {advice}")
    if len(components) > 1:
        raise ConversionError("ambiguous_input", f"Which part of the adapter is for this model? {advice}")
    for module, names in found.items():
        if len(names) > 1:
            raise ConversionError("ambiguous_input", f"{module} could be {' or '.join(names)}. Rename one of them.")
