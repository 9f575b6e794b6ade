"""The models that Megatron's GPT model can stand for, and the sizes that their configs give."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.sections import as_count
from ckptforge_workers.readers.decoders import Decoder

DENSE_LAYERS = ("gate_proj", "up_proj", "down_proj")


class Family(NamedTuple):
    """Where transformers' names differ from Llama's. Biases and further norms show in the tensors."""

    sparse_block: str = "mlp"  # holds the router and the experts
    expert_layers: tuple[str, str, str] = DENSE_LAYERS
    ignored: tuple[str, ...] = ()  # fields that other families' models heed


FAMILIES = {
    "llama": Family(ignored=("sliding_window",)),
    "mistral": Family(),
    "mixtral": Family("block_sparse_moe", ("w1", "w3", "w2"), ignored=("norm_topk_prob",)),
    "qwen2": Family(),
    "qwen3": Family(),
    "qwen3_moe": Family(),
}


class Architecture(Decoder):
    """A decoder of one of the families."""

    def __init__(self, config: Mapping[str, Any], where: str) -> None:
        model_type = str(config.get("model_type"))[:100]
        if model_type not in FAMILIES:
            message = f"The config for {where} is of a {model_type}. From Megatron, ckptforge converts"
            raise ConversionError("unsupported_feature", f"{message} {listing(FAMILIES)}. Use Megatron-Bridge.")
        super().__init__(config, where)
        self.family = FAMILIES[model_type]
        self.fields = {name: value for name, value in self.fields.items() if name not in self.family.ignored}
        self.experts = as_count(self.fields.get("num_local_experts") or self.fields.get("num_experts"))

    @property
    def windows(self) -> list[int | None]:
        """How far back each layer looks."""
        window, kinds = as_count(self.fields.get("sliding_window")), self.fields.get("layer_types")
        if not isinstance(kinds, list):
            return [window] * self.layers
        return [window if kind == "sliding_attention" else None for kind in kinds]
