"""candle-lora: `<prefix>.a<id>.weight` and `.b<id>.weight`. Ids are in hash-map order, so `targets` places them."""

import re
from collections.abc import Collection

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.conventions import EMBEDDING_NAME
from ckptforge_workers.steps.lora.adapter import Adapter, Contents, Tensors, Update, pair
from ckptforge_workers.tensors import LazyTensor

_KEY = re.compile(r"\.?(.+\.)?([ab])(\d+)\.weight")


def recognises(names: Collection[str]) -> bool:
    return all(map(_KEY.fullmatch, names))


def ranks(tensors: Tensors) -> dict[str, int]:
    keys = filter(None, map(_KEY.fullmatch, tensors))
    return {key[0]: tensors[key[0]].shape[0] for key in keys if key[2] == "a" and tensors[key[0]].ndim > 1}


def read(contents: Contents) -> Adapter:
    layers: dict[str, dict[str, LazyTensor]] = {}
    for key in filter(None, map(_KEY.fullmatch, contents.tensors)):
        layers.setdefault(f"{key[1] or ''}{key[3]}", {})[key[2]] = contents.tensors[key[0]]
    targets = {_layer(label, layers): name for label, name in (contents.step.targets or {}).items()}
    if unplaced := [layer for layer in layers if layer not in targets]:
        message = f"candle-lora does not save which layer its factors are for. Map {listing(unplaced)} in `targets`."
        raise ConversionError("ambiguous_input", message)
    return Adapter(
        [
            Update(
                layer,
                (targets[layer], f"{targets[layer]}.weight"),
                *pair(f"The layer {layer}", parts, "a", "b"),
                embedding=bool(EMBEDDING_NAME.search(targets[layer])),
            )
            for layer, parts in layers.items()
        ]
    )


def _layer(label: str, layers: Collection[str]) -> str:
    """An id alone will do where only one prefix has it."""
    label = label.lstrip(".")
    found = [label] if label in layers else [layer for layer in layers if layer.endswith(f".{label}")]
    if len(found) > 1:
        raise ConversionError("ambiguous_input", f"{label} in `targets` could be {listing(found)}. Add the prefix.")
    if not found:
        message = f"`targets` has {label}, but the adapter has {listing(layers)}. Correct `targets`."
        raise ConversionError("tensor_not_found", message)
    return found[0]
