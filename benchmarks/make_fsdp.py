"""FSDP's checkpoints, with random values: python -m benchmarks.make_fsdp FOLDER verl|columns|scale"""

import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.ranks import save_like_verl
from tests.support.synthetic_fsdp import save_fsdp, shares
from tests.workers.readers.saving import grid, save_dcp

RANKS = 4
SMALL = {"hidden_size": 1280, "intermediate_size": 3456, "num_hidden_layers": 21, "num_attention_heads": 20}
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LARGE |= {"num_key_value_heads": 8, "vocab_size": 128256}


def described(sizes):
    config = LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        return config, {name: tuple(value.shape) for name, value in LlamaForCausalLM(config).state_dict().items()}


def random_weights(shapes):
    torch.manual_seed(0)
    return {name: torch.rand(shape) for name, shape in shapes.items()}


def verl(folder):
    config, shapes = described(SMALL)
    weights = random_weights(shapes)

    def state_dict_on(mesh):
        return {name: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None) for name, value in weights.items()}

    actor = save_like_verl(folder / "global_step_10/actor", (RANKS,), state_dict_on, config.to_diff_dict(), step=10)
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, "<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(actor / "huggingface")
    (folder / "latest_checkpointed_iteration.txt").write_text("10")


def columns(folder):
    config, shapes = described(SMALL)
    cuts = {name: [*(first for first, _ in shares(shape[-1], RANKS)), shape[-1]] for name, shape in shapes.items()}
    boxes = {name: grid(*([0, size] for size in shape[:-1]), cuts[name]) for name, shape in shapes.items()}
    config.save_pretrained(save_dcp(folder, random_weights(shapes), boxes, thread_count=RANKS))


def scale(folder):
    config, shapes = described(LARGE)
    config.save_pretrained(save_fsdp(folder, shapes, 640))


if __name__ == "__main__":
    {"verl": verl, "columns": columns, "scale": scale}[sys.argv[2]](Path(sys.argv[1]))
