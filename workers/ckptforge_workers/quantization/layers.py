"""One quantized weight's stored parts, as a scheme's decoder asks for them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.tensors.transposing import Transposer


class Decoded(NamedTuple):
    weight: LazyTensor  # in float32, with a linear layer's outputs first
    kind: str


@dataclass
class Layer:
    """Parts go by the names that they have in a linear layer: `weight`, `weight_scale`, `qzeros`."""

    weight: str  # the plain weight's name. That of fused experts does not end in .weight
    tensors: Mapping[str, LazyTensor]
    notes: Mapping[LazyTensor, torch.Tensor]  # the values of the parts that say how to read the others
    transposed: Transposer
    used: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.weight.removesuffix(".weight")

    def find(self, *parts: str) -> LazyTensor | None:
        """The first of these that is stored."""
        for part in parts:
            names = [self.weight + part.removeprefix("weight")] if part.startswith("weight") else []
            for name in (*names, f"{self.name}{'_' if self.name == self.weight else '.'}{part}"):
                if name in self.tensors:
                    self.used.add(name)
                    return self.tensors[name]
        return None

    def part(self, *parts: str) -> LazyTensor:
        found = self.find(*parts)
        if found is None:
            message = f"{self.name} is quantized, but its {parts[0]} is missing. Check that every shard is there."
            raise ConversionError("incomplete_checkpoint", message)
        return found

    def matrix(self, part: str, *allowed: DType) -> LazyTensor:
        found = self.part(part)
        if found.ndim != 2 or not found.numel or (allowed and found.dtype not in allowed):
            raise self.unsupported(f"a {part} that is {found.dtype.name} {list(found.shape)}")
        return found

    def require(self, holds: bool, fault: str) -> None:
        if not holds:
            message = f"{self.name} cannot be dequantized: {fault}. Check that the config is this model's."
            raise ConversionError("corrupt_checkpoint", message)

    def require_shape(self, part: str, tensor: LazyTensor, *shape: int) -> None:
        self.require(tensor.shape == shape, f"its {part} is {list(tensor.shape)}, where {list(shape)} would fit")

    def unsupported(self, variant: str) -> ConversionError:
        return unsupported(f"{self.name}, with {variant},")


def unsupported(subject: str) -> ConversionError:
    message = f"{subject} cannot be dequantized here. Use the unquantized model, or the tool that quantized it."
    return ConversionError("unsupported_feature", message)
