"""loralib: `M.lora_A` and `M.lora_B`, beside `M.weight` or alone as `lora_state_dict()` gives them."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.steps.lora.adapter import Adapter, Contents, Product, Replacement, Tensors, Update, pair
from ckptforge_workers.tensors import LazyTensor, Shape
from ckptforge_workers.tensors.on_demand import torch

_KEY = re.compile(r"(.+)\.(lora_[AB])")
_INNER_CONVOLUTION = re.compile(r"(.+)\.conv\.(weight|bias)")


def recognises(names: Collection[str]) -> bool:
    return any(map(_KEY.fullmatch, names))


def ranks(tensors: Tensors) -> dict[str, int]:
    """By B, since A may be a stack. A convolution's is a multiple of its kernel's size, which only its weight tells."""
    found = {}
    for key in filter(None, map(_KEY.fullmatch, tensors)):
        if key[2] == "lora_B" and tensors[key[0]].ndim == 2:
            weight = tensors.get(f"{key[1]}.conv.weight")
            kernel = weight.shape[-1] if weight is not None and weight.numel and weight.ndim > 2 else 1
            found[key[1]] = tensors[key[0]].shape[1] // kernel
    return found


def read(contents: Contents) -> Adapter:
    layers: dict[str, dict[str, LazyTensor]] = {}
    for key in filter(None, map(_KEY.fullmatch, contents.tensors)):
        layers.setdefault(key[1], {})[key[2]] = contents.tensors[key[0]]
    model = {_plain(name, layers): tensor for name, tensor in contents.tensors.items() if not _KEY.fullmatch(name)}
    if unknown := [name for name in model if is_adapter_tensor(name)]:
        message = f"These are not tensors of loralib: {listing(unknown, 3)}. Merge with the library that trained it."
        raise ConversionError("unsupported_feature", message)
    updates = [
        Update(
            module,
            (f"{module}.weight", f"{module}.conv.weight"),
            *pair(module, parts, "lora_A", "lora_B"),
            arrange=partial(_arrange, module, contents.config.enable_lora),
        )
        for module, parts in layers.items()
    ]
    if contents.inside:
        return Adapter(updates, model=model)
    has_frozen = any(f"{module}.weight" in model for module in layers)
    replacements = {
        name: Replacement(tensor, "incidental" if has_frozen and not name.endswith("bias") else "trained")
        for name, tensor in model.items()
    }
    return Adapter(updates, replacements)


def _plain(name: str, adapted: Collection[str]) -> str:
    inner = _INNER_CONVOLUTION.fullmatch(name)
    return f"{inner[1]}.{inner[2]}" if inner and inner[1] in adapted else name


def _arrange(module: str, enabled: list[bool], a: torch.Tensor, b: torch.Tensor, weight: Shape) -> Product | None:
    if a.ndim != 2 or b.ndim != 2:
        return None
    if len(weight) > 2:  # every axis of both factors is multiplied by the kernel's size
        kernel = weight[-1]
        fits = len(a) == b.shape[1] and len(b) * a.shape[1] == math.prod(weight) and len(a) % kernel == 0
        return Product(a, b, len(a) // kernel, flat=True) if fits and a.shape[1] % (weight[1] * kernel) == 0 else None
    if len(weight) != 2 or a.shape[1] not in weight or len(a) % b.shape[1]:
        return None
    return _merged_linear(module, enabled, a, b, outputs=math.prod(weight) // a.shape[1])


def _merged_linear(module: str, enabled: list[bool], a: torch.Tensor, b: torch.Tensor, outputs: int) -> Product | None:
    """Each adapted slice of the outputs has its own factors, stacked. As one product, B is block-diagonal."""
    rank = b.shape[1]
    groups = len(a) // rank
    size = len(b) // groups
    if len(b) % groups or outputs % size or len(b) > outputs:
        return None
    if len(b) == outputs:
        enabled = [True] * groups
    if (len(enabled), sum(enabled)) != (outputs // size, groups):
        message = f"The factors of {module} cover {groups} of its {outputs // size} slices, and nothing says which."
        raise ConversionError("ambiguous_input", f"{message} List them as enable_lora in an `adapter_config`.")
    blocks = iter(b.chunk(groups))
    return Product(a, torch.block_diag(*(next(blocks) if on else b.new_empty(size, 0) for on in enabled)), rank)  # type: ignore[no-untyped-call]
