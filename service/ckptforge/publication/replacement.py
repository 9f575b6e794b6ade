"""Whether an earlier output may give way to a new one."""

from dataclasses import dataclass

from ckptforge.errors import ConversionError
from ckptforge.recipe.output import IfExists
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.training import Training


@dataclass(frozen=True)
class Replacement:
    """Must be asked while the in-progress marker is held, or another job could publish after the answer."""

    if_exists: IfExists = "error"
    training: Training | None = None

    @property
    def takes_over(self) -> bool:
        """Whether a writer that may still be alive on another machine is pushed aside."""
        return self.if_exists == "replace"

    def require_allowed(self, earlier: Manifest, uri: str) -> None:
        new, old = self.training, earlier.training
        held = f"step {old.step} of the run {old.run}" if old else "an output"
        is_own = bool(new and old and _continues(new, old))
        if new and old and self.if_exists != "error" and _is_stale(new, old):
            message = f"{uri} holds {held}, which was saved after this step {new.step}, and stays."
            advice = "To go back to an older save, convert its checkpoint yourself with `if_exists: replace`."
            raise ConversionError("superseded" if is_own else "output_exists", f"{message} {advice}")
        if self.if_exists == "replace" or (self.if_exists == "own_run" and is_own):
            return
        if new and self.if_exists == "own_run":
            held += f", which the run {new.run} did not write"
        message = f"{uri} already holds {held}. Choose a new location, or set `if_exists: replace`."
        raise ConversionError("output_exists", message)


def _continues(new: Training, old: Training) -> bool:
    """What a run trained after the step that `new` was resumed from is another model, and not its to replace."""
    return old.run == new.run or (isinstance(old.step, int) and old.step <= new.resumed_from.get(old.run, -1))


def _is_stale(new: Training, old: Training) -> bool:
    if new.saved_at == old.saved_at and isinstance(new.step, int) and isinstance(old.step, int):
        return new.step < old.step  # some file systems keep only whole seconds
    return new.saved_at < old.saved_at
