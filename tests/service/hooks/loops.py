"""The same small run with each hook: it saves every step into `folder/run`, keeps one save, and records its weights.

`resume` is the step to go on from, and `spoil` the one at which the weights turn to NaN.
"""

import shutil

import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import TrainerCallback

from ckptforge.hooks import convert_checkpoint
from ckptforge.hooks.lightning import ConvertCallback as LightningCallback
from ckptforge.hooks.transformers import ConvertCallback
from tests.service.hooks.kit import Recorder, llama, make_trainer, record, recorded, rows
from tests.service.hooks.lit import UNWRAP, Learner, fit


def _spoil(model, step, spoil):
    if step == spoil:
        next(model.parameters()).data.fill_(torch.nan)


def with_trainer(folder, steps, resume, spoil, options, model=None):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            _spoil(model, state.global_step, spoil)

    callbacks = [Spoil(), Recorder(folder), ConvertCallback(**options)]
    trainer = make_trainer(model or llama(), folder, callbacks, max_steps=steps)
    trainer.train(resume and str(folder / f"run/checkpoint-{resume}"))


def with_lightning(folder, steps, resume, spoil, options, model=None):
    spoiler = LambdaCallback(on_train_batch_end=lambda trainer, module, *_: _spoil(module, trainer.global_step, spoil))
    saver = ModelCheckpoint(folder / "run", "{step}", every_n_train_steps=1)
    callbacks = [spoiler, saver, LightningCallback(steps=UNWRAP, **options)]
    fit(Learner(folder, model), callbacks, resume and folder / f"run/step={resume}.ckpt", max_steps=steps)


def with_own_loop(folder, steps, resume, spoil, options, model=None):
    """A real engine needs processes of its own, so this loop writes what one without ZeRO would."""
    model, run = model or llama(), folder / "run"
    if resume:
        model.load_state_dict(recorded(folder, resume))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range((resume or 0) + 1, steps + 1):
        model(**{name: ids[None] for name, ids in rows()[step].items()}).loss.backward()
        optimizer.step()
        _spoil(model, step, spoil)
        record(folder, step, model.state_dict())
        for earlier in run.glob("global_step*"):
            shutil.rmtree(earlier)
        (run / f"global_step{step}").mkdir(parents=True)
        state = {"module": model.state_dict(), "ds_version": "0.20.3", "ds_config": {}, "global_steps": step}
        state |= {"buffer_names": [], "shared_params": {}, "dp_world_size": 1, "mp_world_size": 1}
        torch.save(state, run / f"global_step{step}/mp_rank_00_model_states.pt")
        wait = options.get("wait") and step == steps
        convert_checkpoint(run, f"global_step{step}", model=model, **options | {"wait": wait})


LOOPS = {"trainer": with_trainer, "lightning": with_lightning, "function": with_own_loop}
