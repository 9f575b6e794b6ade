"""The hook for the transformers Trainer."""

from pathlib import Path
from typing import Any, Unpack

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ckptforge.client import Client, Job
from ckptforge.hooks.hook import Hook
from ckptforge.hooks.ranks import Ranks
from ckptforge.hooks.saves import Save
from ckptforge.hooks.template import Every, Options

__all__ = ["ConvertCallback"]


class ConvertCallback(TrainerCallback):
    """Has the service convert each `checkpoint-N`; with `every`, each Nth one or only the model that training ends on.

    A wrong option raises here. Once training runs, faults are only logged.
    """

    def __init__(self, client: Client | str | None = None, *, every: Every = 1, **options: Unpack[Options]) -> None:
        self._hook = Hook(client, every, options)
        self._resumed = False
        self._saved_step: int | None = None

    @property
    def jobs(self) -> list[Job]:
        """The jobs submitted so far, as last seen. They are on rank 0."""
        return self._hook.jobs

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._resumed = state.global_step > 0
        self._saved_step = None
        self._hook.begin(_run_folder(args), _ranks(args))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._hook.before_step(state.global_step + 1)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # This is also called when training stops within an epoch, and a last chance to save follows it.
        ending = control.should_training_stop or (state.epoch or 0) >= state.num_train_epochs
        if self._hook.every == "end" and ending and self._saved_step != state.global_step:
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._saved_step = state.global_step
        self._hook.saved(self._save(args, state.global_step), _ranks(args))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._hook.every == "end":
            best = state.best_global_step if args.load_best_model_at_end else None
            self._hook.convert(self._save(args, best or self._saved_step or state.global_step), _ranks(args))
        self._hook.finish()

    def _save(self, args: TrainingArguments, step: int) -> Save:
        return Save(_run_folder(args) / f"checkpoint-{step}", step, resumed=self._resumed)


def _run_folder(args: TrainingArguments) -> Path:
    return Path(args.output_dir or ".").absolute()


def _ranks(args: TrainingArguments) -> Ranks:
    return Ranks.find(args.process_index, args.local_process_index)
