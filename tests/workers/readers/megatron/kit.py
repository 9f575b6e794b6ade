"""Few configs, since each is described once. Their sizes divide by every number of ranks that the tests use."""

import json
from functools import cache
from pathlib import Path

from tests.support.synthetic_megatron import Run, random_weights

FIXTURES = Path(__file__).parent / "fixtures"
_SIZES = {"num_hidden_layers": 4, "hidden_size": 10, "num_attention_heads": 12, "num_key_value_heads": 3, "head_dim": 4}
_SIZES |= {"intermediate_size": 24, "vocab_size": 37, "tie_word_embeddings": False, "eos_token_id": 2}
CONFIGS = {
    name: _SIZES | {"model_type": name, "architectures": [f"{class_name}ForCausalLM"]} | fields
    for name, (class_name, fields) in {
        "llama": ("Llama", {"hidden_size": 12}),
        "mistral": ("Mistral", {}),
        "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
        "qwen3": ("Qwen3", {}),
        "qwen3_moe": ("Qwen3Moe", {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}),
        "mixtral": ("Mixtral", {"num_local_experts": 6}),
    }.items()
}


@cache
def weights_of(family):
    return random_weights(CONFIGS[family])


def run_of(family, **layout):
    return Run(CONFIGS[family], layout.pop("weights", None) or weights_of(family), **layout)


def with_config(saved, config, **changes):
    """The source for a save, with a base that holds only a config."""
    base = saved.parent / "base"
    base.mkdir(exist_ok=True)
    (base / "config.json").write_text(json.dumps(config | changes))
    return {"uri": str(saved), "base": str(base)}
