"""The sizes of a decoder like Llama, and the two ways in which trainers lay out its attention otherwise."""

from collections.abc import Mapping
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge_workers.description.meaning import with_defaults
from ckptforge_workers.description.sections import as_count
from ckptforge_workers.tensors import LazyTensor, concat, narrow, reshape, strided


class Decoder:
    """The model that a config asks for."""

    def __init__(self, config: Mapping[str, Any], where: str) -> None:
        self.fields = with_defaults(config)
        self._where = where
        self.layers = self._count("num_hidden_layers")
        self.width = self._count("hidden_size")
        self.tokens = self._count("vocab_size")
        self.heads = self._count("num_attention_heads")
        self.groups = self._count("num_key_value_heads", self.heads)
        self.head_size = self._count("head_dim", self.width // self.heads)
        if self.heads % self.groups:
            message = f"The config for {where} has {self.heads} heads, which do not make {self.groups} equal groups."
            raise ConversionError("shape_mismatch", f"{message} Correct it.")

    def _count(self, name: str, default: int | None = None) -> int:
        if count := as_count(self.fields.get(name) or default):
            return count
        raise ConversionError("corrupt_checkpoint", f"The config for {self._where} has no valid {name}. Correct it.")


def split_qkv(fused: LazyTensor, decoder: Decoder) -> list[LazyTensor]:
    """Of rows that go group after group: its queries, its key, its value. The caller has checked their number."""
    size = decoder.head_size
    queries = decoder.heads // decoder.groups * size
    starts = range(0, fused.shape[0], queries + 2 * size)
    spans = (0, queries), (queries, size), (queries + size, size)
    return [concat([narrow(fused, 0, start + first, rows) for start in starts]) for first, rows in spans]


def in_rotary_halves(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """Each head's even rows, then its odd rows: transformers rotates halves, where Meta rotates adjacent pairs."""
    width = tensor.numel // tensor.shape[0]
    shape = (tensor.shape[0] // head_size, 2, head_size // 2, width)
    return reshape(strided(tensor, 0, shape, (head_size * width, width, 2 * width, 1)), tensor.shape)
