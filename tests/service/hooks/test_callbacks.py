"""The callbacks' options, in real runs of one process."""

import pickle

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from ckptforge.hooks.lightning import ConvertCallback as LightningCallback
from ckptforge.hooks.transformers import ConvertCallback
from tests.service.hooks.kit import Recorder, Switch, held_steps, llama, loaded, make_trainer, recorded, steps_of
from tests.service.hooks.lit import UNWRAP, Learner, fit
from tests.support.checks import assert_identical, read_model, refused
from tests.support.synthetic_zero import write_zero


def test_every_second_save_and_the_end(service, folder):
    second = ConvertCallback(service.url, every=2, output=folder / "out/{step}", wait=True)
    last = ConvertCallback(service.url, every="end", output=folder / "final", wait=True)
    make_trainer(llama(), folder, [Recorder(folder), second, last], max_steps=5).train()
    assert steps_of(second) == [(2, "succeeded"), (4, "succeeded"), (5, "succeeded")]
    assert steps_of(last) == [(5, "succeeded")]
    assert_identical(loaded(folder / "out/2"), recorded(folder, 2))
    assert_identical(loaded(folder / "final"), recorded(folder, 5))


def test_the_end_of_a_run_that_never_saves(service, folder):
    model, callback = llama(), ConvertCallback(service.url, every="end", output=folder / "final", wait=True)
    make_trainer(model, folder, [callback], save_strategy="no").train()
    assert_identical(loaded(folder / "final"), model.state_dict())


def test_what_an_earlier_run_left_in_a_checkpoints_folder_is_not_published(service, folder):
    left = folder / "run/checkpoint-1"
    write_zero(left, llama().state_dict(), stage=2, ranks=2)
    (left / "chat_template.jinja").write_text("the earlier run's")
    model, callback = llama(), ConvertCallback(service.url, output=folder / "out", wait=True)
    make_trainer(model, folder, [callback], max_steps=1).train()
    assert_identical(loaded(folder / "out"), model.state_dict())
    assert not (folder / "out/chat_template.jinja").exists()


def test_a_resumed_run_saves_a_step_again(service, folder):
    """The first run's step 2 is still held when the second rewrites checkpoint-2 in place."""
    switch, options = Switch(service, up=False), {"output": folder / "out/{step}"}
    first = ConvertCallback(switch.client, wait_seconds=0, **options)
    make_trainer(llama(), folder, [first], max_steps=2, save_total_limit=None).train()

    class Reconnect(Recorder):
        def on_save(self, *arguments, **options):
            super().on_save(*arguments, **options)
            switch.up = True

    second = ConvertCallback(switch.client, wait=True, **options)
    trainer = make_trainer(llama(), folder, [second, Reconnect(folder)], max_steps=2, save_total_limit=None)
    trainer.train(resume_from_checkpoint=str(folder / "run/checkpoint-1"))
    assert (steps_of(first)[0], steps_of(second)) == ((1, "succeeded"), [(2, "succeeded")])
    assert_identical(loaded(folder / "out/2"), recorded(folder, 2))
    assert held_steps(folder / "run") == []


def test_lightning_converts_every_second_save_and_the_last(service, folder):
    callback = LightningCallback(service.url, every=2, steps=UNWRAP, output=folder / "out/{step}", wait=True)
    fit(Learner(folder), [ModelCheckpoint(folder / "run", every_n_train_steps=1), callback])
    assert steps_of(callback) == [(2, "succeeded"), (3, "succeeded")]
    assert_identical(loaded(folder / "out/3"), recorded(folder, 3))


def test_lightning_saves_its_final_model_if_nothing_else_has(service, folder):
    callback = pickle.loads(pickle.dumps(LightningCallback(service.url, every="end", output=folder / "out", wait=True)))
    model = fit(Learner(folder), [ModelCheckpoint(folder / "run", every_n_train_steps=2), callback])
    assert steps_of(callback) == [(3, "succeeded")]
    assert_identical(read_model(folder / "out"), model.state_dict())


def test_lightning_with_saves_in_the_background_converts_nothing(service, folder, caplog):
    callback = LightningCallback(service.url)
    fit(
        Learner(folder),
        [ModelCheckpoint(folder / "run", every_n_train_steps=1), callback],
        plugins=[AsyncCheckpointIO()],
    )
    assert "AsyncCheckpointIO" in caplog.text
    assert held_steps(folder / "run") == callback.jobs == []


@pytest.mark.parametrize(
    ("options", "mention"),
    [
        ({"output": {"dtpye": "bf16"}}, "dtype"),
        ({"ouput": "out"}, "Did you mean 'output'"),
        ({"source": "run"}, "base"),
        ({"every": 0}, "every"),
        ({"stage": "staging"}, "s3://"),
        ({"run": 7}, "run"),
        ({"tokenizer": "gpt2"}, "tokenizer"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_a_wrong_option_shows_before_training(service, options, mention):
    with refused("invalid_recipe", mention):
        ConvertCallback(service.url, **options)
