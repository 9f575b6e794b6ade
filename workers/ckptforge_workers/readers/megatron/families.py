"""The models that Megatron's GPT model can stand for, and the sizes that their configs give."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.meaning import with_defaults
from ckptforge_workers.description.sections import as_count

DENSE_LAYERS = ("gate_proj", "up_proj", "down_proj")


class Family(NamedTuple):
    """Where transformers' names differ from Llama's. Biases and further norms show in the tensors."""

    sparse_block: str = "mlp"  # holds the router and the experts
    expert_layers: tuple[str, str, str] = DENSE_LAYERS


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "mixtral": Family("block_sparse_moe", ("w1", "w3", "w2")),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
}


class Architecture:
    """The model that a config asks for."""

    def __init__(self, config: Mapping[str, Any], where: str) -> None:
        model_type = str(config.get("model_type"))[:100]
        if model_type not in FAMILIES:
            message = f"The config for {where} is of a {model_type}. From Megatron, ckptforge converts"
            raise ConversionError("unsupported_feature", f"{message} {listing(FAMILIES)}. Use Megatron-Bridge.")
        self.family = FAMILIES[model_type]
        self.fields = with_defaults(config)
        self._where = where
        self.layers = self._count("num_hidden_layers")
        self.width = self._count("hidden_size")
        self.tokens = self._count("vocab_size")
        self.heads = self._count("num_attention_heads")
        self.groups = self._count("num_key_value_heads", self.heads)
        self.head_size = self._count("head_dim", self.width // self.heads)
        self.experts = as_count(self.fields.get("num_local_experts") or self.fields.get("num_experts"))

    def _count(self, name: str, default: int | None = None) -> int:
        if count := as_count(self.fields.get(name) or default):
            return count
        raise ConversionError("corrupt_checkpoint", f"The config for {self._where} has no valid {name}. Correct it.")
