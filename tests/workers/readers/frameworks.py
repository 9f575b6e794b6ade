"""Tiny decoders for the readers of training frameworks. Few configs, since each is described once."""

import json
from functools import cache
from pathlib import Path

from ckptforge import Recipe
from ckptforge.cli.staging import StagedInputs
from tests.support.synthetic_megatron import random_weights

FIXTURES = Path(__file__).parent / "fixtures"
_SIZES = {"num_hidden_layers": 2, "hidden_size": 24, "num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 4}
_SIZES |= {"intermediate_size": 36, "vocab_size": 48, "tie_word_embeddings": False, "rms_norm_eps": 1e-5}
LLAMA = _SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
TIED = _SIZES | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": True}
MOE = _SIZES | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
MOE |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 5}


@cache
def _weights(text, seed):
    return random_weights(json.loads(text), seed)


def weights_of(config, seed=0):
    return _weights(json.dumps(config), seed)


def with_base(saved, config, **changes):
    """The source for a save, with a base that holds only a config."""
    base = saved.with_name(f"{saved.name}-base")
    base.mkdir(exist_ok=True)
    (base / "config.json").write_text(json.dumps(config | changes))
    return {"uri": str(saved), "base": str(base)}


def staged(source, bucket):
    """The source as `submit --stage` leaves it, and the names of the files that were uploaded."""
    inputs = StagedInputs(Recipe.parse({"source": source}), f"{bucket.uri}/stage", None)
    with inputs.uploaded():
        names = {name.rpartition("/")[2] for name in bucket.names("stage")}
        return inputs.recipe.source.model_dump(mode="json"), names
