"""An adapter in terms that no dialect has: low-rank updates, whole tensors and token rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.lora import LoraStep
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming.adapter_config import AdapterConfig
from ckptforge_workers.tensors import LazyTensor, Shape
from ckptforge_workers.tensors.on_demand import torch

Tensors = Mapping[str, LazyTensor]


class Product(NamedTuple):
    """The change is `b @ a`, and `rank` is what alpha is divided by."""

    a: torch.Tensor
    b: torch.Tensor
    rank: int
    flat: bool = False  # the product has the weight's values in order, in some other shape


@dataclass(frozen=True, slots=True)
class Update:
    """The factors of one layer."""

    module: str  # as the adapter names it
    spellings: tuple[str, ...]  # of the weight, where those are not PEFT's
    a: LazyTensor
    b: LazyTensor
    bias: LazyTensor | None = None
    magnitude: LazyTensor | None = None
    alpha: LazyTensor | float | None = None  # where the dialect has one for each layer
    embedding: bool = False
    depth: int = 0  # how many other updates of the same module PEFT wrapped around this one
    # For factors that are not shaped as PEFT's: given them and the weight's shape, their product.
    arrange: Callable[[torch.Tensor, torch.Tensor, Shape], Product | None] = lambda a, b, shape: None

    @property
    def weights(self) -> tuple[str, ...]:
        """What the base may call the weight, the likeliest first."""
        return self.spellings or (f"{self.module}.weight", f"{self.module}.in_proj_weight")

    def parts(self) -> Iterator[tuple[str, LazyTensor]]:
        named = {
            "lora_A": self.a,
            "lora_B": self.b,
            "bias": self.bias,
            "magnitude": self.magnitude,
            "alpha": self.alpha,
        }
        return ((f"{role} of {self.module}", part) for role, part in named.items() if isinstance(part, LazyTensor))


class Replacement(NamedTuple):
    """A whole tensor. It is one of four kinds.

    trained: it took the place of the base's, and of no tensor tied to that.
    copy: the base's tensor as training saw it, saved because a vocabulary may have been resized.
    whole: trained outside the adapter, so that what is tied to it changed too.
    incidental: the adapter came in a whole model's state dict. It is used only if the base's differs.
    """

    tensor: LazyTensor
    kind: Literal["trained", "copy", "whole", "incidental"]

    @property
    def passes_to_ties(self) -> bool:
        return self.kind in ("copy", "whole")


class TokenRows(NamedTuple):
    values: LazyTensor
    indices: list[int]


@dataclass
class Adapter:
    updates: list[Update]
    replacements: dict[str, Replacement] = field(default_factory=dict)
    token_rows: dict[str, TokenRows] = field(default_factory=dict)
    model: dict[str, LazyTensor] = field(default_factory=dict)  # for factors inside the source: all else, plainly named

    def small_parts(self) -> Iterator[tuple[str, LazyTensor]]:
        """Everything that is held in memory, in an order that does not depend on how it was stored."""
        for update in sorted(self.updates, key=lambda update: (update.module, update.depth)):
            yield from update.parts()
        for name in sorted(self.token_rows):
            yield f"token rows of {name}", self.token_rows[name].values


@dataclass(frozen=True)
class Contents:
    """What a dialect is given."""

    tensors: Tensors
    config: AdapterConfig
    step: LoraStep
    base: Tensors
    findings: Findings

    @property
    def inside(self) -> bool:
        """Whether the tensors are the source's own."""
        return self.step.adapter is None


def pair(module: str, parts: Tensors, a: str, b: str) -> tuple[LazyTensor, LazyTensor]:
    """Both factors, by the dialect's names for them."""
    if missing := [name for name in (a, b) if name not in parts]:
        message = f"{module} has {' and '.join(parts)} but no {' or '.join(missing)}. Save the adapter again, whole."
        raise ConversionError("incomplete_checkpoint", message)
    return parts[a], parts[b]
