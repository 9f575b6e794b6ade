"""The hook for PyTorch Lightning."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from ckptforge.client import Client, Job
from ckptforge.hooks.faults import log, logged
from ckptforge.hooks.hook import Hook
from ckptforge.hooks.ranks import Ranks
from ckptforge.hooks.saves import Save
from ckptforge.hooks.template import Every, Options

__all__ = ["ConvertCallback"]


class ConvertCallback(Callback):
    """Has the service convert each step that is saved; with `every`, each Nth one or only the model at the end.

    A wrong option raises here. Once training runs, faults are only logged.
    """

    def __init__(self, client: Client | str | None = None, *, every: Every = 1, **options: Unpack[Options]) -> None:
        self._hook = Hook(client, every, options)
        self._listening = False
        self._last: Save | None = None
        self._resumed = False

    @property
    def jobs(self) -> list[Job]:
        """The jobs submitted so far, as last seen. They are on rank 0."""
        return self._hook.jobs

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            log.error("ckptforge: nothing is converted, since AsyncCheckpointIO does not say when a file is whole.")
            return
        self._listening, self._last, self._resumed = True, None, trainer.global_step > 0
        # Lightning has no event for after a save, and by the next event ModelCheckpoint may have deleted it.
        if getattr(trainer.save_checkpoint, "func", None) is not _save_and_tell:
            vars(trainer)["save_checkpoint"] = partial(_save_and_tell, trainer, trainer.save_checkpoint)

    def _saved(self, trainer: Trainer, path: Path) -> None:
        is_tuners = path.name.startswith(".")  # such as .lr_find_*.ckpt
        if self._listening and not is_tuners and not self._has_saved(trainer):  # last.ckpt repeats a step
            self._last = Save(path, trainer.global_step, described_beside=True, resumed=self._resumed)
            self._hook.saved(self._last, _ranks(trainer))

    def _has_saved(self, trainer: Trainer) -> bool:
        return self._last is not None and self._last.step == trainer.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._listening or self._hook.every != "end":
            return
        with logged("the final model is not converted"):
            if not self._has_saved(trainer):
                folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
                trainer.save_checkpoint(f"{folder}/final-step={trainer.global_step}.ckpt")
            if self._last:
                self._hook.convert(self._last, _ranks(trainer))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Comes after ModelCheckpoint's own last save."""
        self._listening = False
        self._hook.finish()


def _save_and_tell(trainer: Trainer, save: Any, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
    save(filepath, *args, **kwargs)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ConvertCallback):
            with logged(f"{filepath} is not converted"):
                callback._saved(trainer, Path(filepath).absolute())


def _ranks(trainer: Trainer) -> Ranks:
    return Ranks.find(trainer.global_rank, trainer.local_rank)
