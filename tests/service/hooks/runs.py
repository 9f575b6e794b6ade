"""Real two-process runs on CPU: `python -m tests.service.hooks.runs '[[NAME, FOLDER, OPTIONS], ...]'`.

The frameworks are slow to import, so that is done once and the ranks are forked.
"""

import gc
import json
import multiprocessing
import os
import sys
from pathlib import Path

import deepspeed
import lightning
import torch
import torch.distributed as dist
from huggingface_hub import constants
from lightning.pytorch.callbacks import ModelCheckpoint
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ckptforge.hooks import convert_checkpoint
from ckptforge.hooks.lightning import ConvertCallback as LightningCallback
from ckptforge.hooks.transformers import ConvertCallback
from tests.service.hooks.kit import Recorder, llama, make_trainer, record, rows
from tests.service.hooks.lit import UNWRAP, Learner
from tests.support.servers import free_port

# An optional speed-up that needs a compiler; gloo does the same work.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
constants.HF_HUB_OFFLINE = True
ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 50_000, "stage3_param_persistence_threshold": 0},
}


def gathered(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def zero3(folder, options, model=None):
    callbacks = [Recorder(folder, gathered), ConvertCallback(**options)]
    make_trainer(model or llama(), folder, callbacks, deepspeed=ZERO3, ddp_backend="gloo", use_cpu=False).train()


def with_lora(folder):
    if dist.get_rank() == 0:
        llama().save_pretrained(folder / "base")
    dist.barrier()
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    model.get_base_model().model.norm.requires_grad_()
    return model


def peft_zero3(folder, options):
    zero3(folder, options, with_lora(folder))


def peft(folder, options):
    callbacks = [Recorder(folder, gathered), ConvertCallback(**options)]
    make_trainer(with_lora(folder), folder, callbacks, ddp_backend="gloo").train()


def lit(folder, options):
    model = Learner(folder)
    saver = ModelCheckpoint(folder / "run", every_n_train_steps=1, save_last=True)
    callback = LightningCallback(steps=UNWRAP, **options)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_steps=3, logger=False, callbacks=[saver, callback]
    )
    trainer.fit(model)


def bare_nodes(folder, options):
    """Each rank is a node with a disk of its own. The process's exit is all that waits for the uploads."""
    model, disk = llama(), folder / f"node{dist.get_rank()}"
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    config = ZERO3 | {"checkpoint": {"use_node_local_storage": True}}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    os.environ["LOCAL_RANK"] = "0"
    disk.mkdir()
    for step, row in enumerate(rows()[:2], 1):
        engine.backward(engine(**{name: ids[None] for name, ids in row.items()}).loss)
        engine.step()
        weights = gathered(model)
        if dist.get_rank() == 0:
            record(folder, step, weights)
        (disk / f"global_step{step}").mkdir()
        engine.save_checkpoint(disk)
        convert_checkpoint(disk, model=engine, **options)


def rank_main(rank, name, folder, options):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_SIZE="2")
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    globals()[name](folder, options)
    dist.barrier()


def launch(name, folder, options):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_main, args=(rank, name, Path(folder), options)) for rank in range(2)]
    for process in ranks:
        process.start()
    while (alive := [process for process in ranks if process.is_alive()]) and not any(p.exitcode for p in ranks):
        alive[0].join(0.1)
    for process in ranks:
        process.kill()
        process.join()
    Path(folder, "exit_codes").write_text(json.dumps([process.exitcode for process in ranks]))


if __name__ == "__main__":
    gc.freeze()  # or each rank copies and walks every object whenever its framework collects garbage
    for run in json.loads(sys.argv[1]):
        launch(*run)
