"""Which model an output holds once runs have diverged, started afresh, resumed, or been told of too late."""

import json
import os
import shutil
import signal
import time

import pytest
from transformers import EarlyStoppingCallback, TrainerCallback

from ckptforge.hooks.transformers import ConvertCallback
from ckptforge.storage.copies import HELD
from tests.service.hooks.kit import Recorder, Switch, flush, held_steps, llama, loaded, make_trainer, recorded, steps_of
from tests.service.hooks.loops import LOOPS
from tests.support.checks import EXAMPLE, assert_identical, contents
from tests.support.servers import ROOT, wait_until


@pytest.fixture(params=LOOPS)
def train(request, service):
    def run(folder, output, *, steps=2, resume=None, spoil=None, **options):
        folder.mkdir(exist_ok=True)
        options = {"client": service.url, "output": output, "wait": True} | options
        LOOPS[request.param](folder, steps, resume, spoil, options)

    return run


def training(output):
    return json.loads((output / "ckptforge.json").read_text())["training"]


@pytest.mark.parametrize("is_up", [True, False])
def test_a_run_that_diverges_leaves_its_last_good_save(train, service, folder, caplog, is_up):
    """With the service down, the good save is overtaken before it has been tried."""
    switch = Switch(service, is_up)
    train(folder, folder / "prod", steps=3, spoil=3, client=switch.client, wait_seconds=60 * is_up)
    switch.reconnect(folder / "run")
    assert_identical(loaded(folder / "prod"), recorded(folder, 2))
    assert "step 3 is not converted (non_finite)" in caplog.text
    assert held_steps(folder / "run") == [3]


@pytest.mark.parametrize("name", ["another", "same"])
def test_a_fresh_run_replaces_nothing_unless_told_to(train, folder, caplog, name):
    train(folder / "same", folder / "prod")
    before = contents(folder / "prod")
    train(folder / name, folder / "prod", steps=1)
    assert "output_exists" in caplog.text
    assert contents(folder / "prod") == before
    train(folder / name, {"uri": folder / "prod", "if_exists": "replace"}, steps=1)
    assert_identical(loaded(folder / "prod"), recorded(folder / name, 1))


def test_runs_with_one_name_are_one_run(train, folder):
    for name, steps in (("a", 2), ("b", 1)):
        train(folder / name, folder / "prod", steps=steps, run="nightly")
    assert (training(folder / "prod")["run"], training(folder / "prod")["step"]) == ("nightly", 1)


def test_a_resumed_run_replaces_its_own_output_and_not_another_runs_steps(train, service, folder, caplog):
    train(folder / "other", folder / "out/{step}", steps=3)
    before = contents(folder / "out")
    train(folder / "mine", folder / "prod", steps=1)
    run = training(folder / "prod")["run"]
    train(folder / "mine", folder / "prod", steps=2, resume=1)
    assert_identical(loaded(folder / "prod"), recorded(folder / "mine", 2))
    train(folder / "mine", folder / "out/{step}", steps=3, resume=2)
    assert "step 3 is not converted (output_exists)" in caplog.text
    assert contents(folder / "out") == before
    assert [job["metadata"]["step"] for job in service.get("/v1/jobs", **{"metadata.run": run})["data"]] == [3, 2, 1]


def test_neither_a_retry_nor_a_flush_brings_an_older_save_back(train, service, folder):
    switch = Switch(service, up=False)
    train(folder, folder / "prod", steps=1, client=switch.client, wait_seconds=0)
    spare = shutil.copytree(folder / "run" / HELD, folder / "spare")
    switch.up = True
    train(folder, folder / "prod", steps=2, resume=1, client=switch.client)
    before = contents(folder / "prod")
    assert training(folder / "prod")["step"] == 2

    def restore_hold():
        service.run({"source": str(EXAMPLE)}, dry_run=True)  # after which the one worker has cleaned up
        shutil.copytree(spare, folder / "run" / HELD, dirs_exist_ok=True)

    restore_hold()
    job_id = flush(service, folder / "run").split()[0]
    restore_hold()
    retry = service.finished(switch.client.job(job_id).retry().id)
    assert (retry["error"]["code"], contents(folder / "prod")) == ("superseded", before)


def test_a_save_held_by_the_first_release_is_flushed_but_not_over_a_later_one(service, folder):
    text = (ROOT / "tests/fixtures/released/53ddcaf/ticket.json").read_text().replace("/tmp/release", str(folder))

    def flush_it(key, status):
        ticket = json.loads(text.replace(json.loads(text)["key"], key)) | {"created": time.time() - 3600}
        hold = folder / f"run/{HELD}/3-{key}-rank0"
        shutil.copytree(EXAMPLE, hold / "files")
        for name, (modified, _) in ticket["stamps"].items():
            os.utime(hold / "files" / name, ns=(modified, modified))
        (hold / "ticket.json").write_text(json.dumps(ticket))
        return flush(service, folder / "run", status)

    assert "succeeded" in flush_it("first", 0)
    callback = ConvertCallback(service.url, output={"uri": folder / "prod", "if_exists": "replace"}, wait=True)
    make_trainer(llama(), folder, [Recorder(folder), callback], max_steps=1).train()
    assert "output_exists" in flush_it("second", 1)
    assert_identical(loaded(folder / "prod"), recorded(folder, 1))


@pytest.mark.parametrize("loop", ["trainer", "lightning"])
def test_a_branch_replaces_only_what_it_descends_from(service, folder, loop, caplog):
    def train(name, steps, parent=None, resume=None):
        if parent:
            shutil.copytree(folder / parent, folder / name)
        (folder / name).mkdir(exist_ok=True)
        options = {"client": service.url, "output": folder / "prod", "wait": True}
        LOOPS[loop](folder / name, steps, resume, None, options)

    train("a", 1)
    train("b", 2, "a", 1)
    train("c", 3, "a", 1)
    assert "step 3 is not converted (output_exists)" in caplog.text
    assert_identical(loaded(folder / "prod"), recorded(folder / "b", 2))


def test_copies_go_though_nobody_waits(service, folder, bucket):
    """The hooks lose sight of the service as soon as their runs have ended."""
    switch = Switch(service, up=True)
    held = ConvertCallback(switch.client, output=folder / "held")
    staged = ConvertCallback(switch.client, output=folder / "staged", stage=f"{bucket.uri}/stage")
    make_trainer(llama(), folder, [Recorder(folder), held, staged], max_steps=4).train()
    switch.up = False
    wait_until(lambda: not bucket.names("stage"), "the staged copies to go")
    wait_until(lambda: not list(folder.glob(f"run/{HELD}/**/*.safetensors")), "room", ignoring=[FileNotFoundError])
    for output in ("held", "staged"):
        assert_identical(loaded(folder / output), recorded(folder, 4))
    flush(service, folder / "run")
    assert held_steps(folder / "run") == []
    switch.reconnect(folder / "run")
    assert [steps_of(callback)[-1] for callback in (held, staged)] == [(4, "succeeded")] * 2


def evaluated(folder, callbacks, scores, **changes):
    metric = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "max_steps": len(scores)}
    trainer = make_trainer(llama(), folder, [Recorder(folder), *callbacks], **metric | changes)
    trainer.compute_metrics = lambda _: {"score": scores[trainer.state.global_step - 1]}
    return trainer


def test_the_best_step_is_published_if_the_trainer_ends_on_it(service, folder):
    callbacks = [
        ConvertCallback(service.url, every=every, output=folder / f"{every}", wait=True) for every in (1, 2, 9, "end")
    ]
    callbacks.append(ConvertCallback(service.url, every=2, output=folder / "out/{step}", wait=True))
    trainer = evaluated(folder, callbacks, [1, 2, 9, 3, 4], load_best_model_at_end=True)
    trainer.train()
    assert_identical(trainer.model.state_dict(), recorded(folder, 3))
    for output in ("1", "2", "9", "end", "out/3"):
        assert_identical(loaded(folder / output), recorded(folder, 3))
    assert [step for step, _ in steps_of(callbacks[-1])] == [2, 4, 3]


def test_a_run_that_went_back_publishes_the_best_of_its_new_course(service, folder):
    def train(scores, resume):
        callback = ConvertCallback(service.url, output=folder / "best", wait=True)
        evaluated(folder, [callback], scores, load_best_model_at_end=True, save_total_limit=None).train(resume)

    train([5, 9], None)
    train([5, 1], str(folder / "run/checkpoint-1"))
    assert_identical(loaded(folder / "best"), recorded(folder, 1))


def test_the_last_save_is_converted_though_the_trainer_keeps_only_the_best(service, folder):
    callback = ConvertCallback(service.url, every=2, output=folder / "last", wait=True)
    evaluated(folder, [callback], [9, 2, 1]).train()
    assert_identical(loaded(folder / "last"), recorded(folder, 3))


class Preempt(TrainerCallback):
    def __init__(self, trainer):
        self.manager = next(filter(None, (getattr(c, "jit_manager", None) for c in trainer.callback_handler.callbacks)))
        self.manager.kill_wait = 0

    def on_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            signal.raise_signal(signal.SIGTERM)
            wait_until(lambda: self.manager.is_checkpoint_requested, "the Trainer to take note")


@pytest.mark.parametrize("strategy", ["no", "steps", "epoch"])
def test_a_preempted_run_has_no_final_model_until_it_is_resumed(service, folder, strategy, caplog):
    def trainer_and_callback():
        callback = ConvertCallback(service.url, every="end", output=folder / "final", wait=True)
        return make_trainer(llama(), folder, [callback], enable_jit_checkpoint=True, save_strategy=strategy), callback

    handler = signal.getsignal(signal.SIGTERM)
    trainer, callback = trainer_and_callback()
    trainer.add_callback(Preempt(trainer))
    trainer.train()
    assert (trainer.state.global_step, callback.jobs, signal.getsignal(signal.SIGTERM)) == (2, [], handler)
    assert "stopped at step 2" in caplog.text
    trainer, callback = trainer_and_callback()
    trainer.train(resume_from_checkpoint=True)
    assert_identical(loaded(folder / "final"), trainer.model.state_dict())


def test_a_run_that_stops_early_by_itself_has_finished(service, folder):
    callback = ConvertCallback(service.url, every="end", output=folder / "final", wait=True)
    evaluated(folder, [EarlyStoppingCallback(), callback], [2, 1, 3], enable_jit_checkpoint=True).train()
    assert steps_of(callback) == [(2, "succeeded")]
    assert_identical(loaded(folder / "final"), recorded(folder, 2))
