"""One rank of a real DeepSpeed run on CPU: a Llama takes one Adam step, and is saved.

RANK=0 WORLD_SIZE=2 python -m benchmarks.make_zero FOLDER STAGE WIDTH LAYERS
"""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from transformers import AutoModelForCausalLM, LlamaConfig


def main(folder, stage, width, layers):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # an optional speed-up that needs a compiler
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", **place)
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": width * 8 // 3 + 1, "num_attention_heads": width // 32}
    config = LlamaConfig(vocab_size=16 * width + 1, num_hidden_layers=layers, use_cache=False, **shape)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    zero = {"stage": stage, "reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    if stage == 3:  # small sub-groups keep four ranks within 20 GB
        zero |= {"sub_group_size": 2 * 10**7, "stage3_max_live_parameters": 2 * 10**7}
        zero |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    matrices, vectors = ([item for item in model.parameters() if item.ndim == ndim] for ndim in (2, 1))
    adam = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}])
    settings = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=adam, config=settings)[0]
    tokens = torch.randint(config.vocab_size, (1, 8))
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(str(folder))
    if engine.global_rank == 0:
        config.save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
