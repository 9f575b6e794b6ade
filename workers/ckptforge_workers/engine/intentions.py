"""What a recipe did on purpose, which the gate neither undoes nor holds against it."""

from dataclasses import dataclass, field

from ckptforge.recipe.steps.base import Step
from ckptforge.recipe.steps.editing import Rename, SetConfig
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import fitting
from ckptforge_workers.description.view import View
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.quantization import quantized_by

_LAYOUT_STEPS = ("keep", "drop", "fuse", "split", "rename", "split_frozen")


@dataclass
class Intentions:
    absent: set[str] = field(default_factory=set)  # names in memory
    reshaped: set[str] = field(default_factory=set)  # names in memory too
    named: set[str] = field(default_factory=set)  # the checkpoint's names
    displaced: set[str] = field(default_factory=set)  # those of them that were made of tensors with a place
    fields: set[str] = field(default_factory=set)  # of the config
    is_part: bool = False
    moved_packed: bool = False  # a step chose or renamed quantized tensors, whose names in memory are not known

    def note_trainable_only(self, checkpoint: Checkpoint) -> None:
        self.absent.update(fitting.view_of(checkpoint).missing)
        self.is_part = True
        self.moved_packed = bool(quantized_by(checkpoint))

    def note(self, step: Step, before: Checkpoint, after: Checkpoint) -> None:
        old, new = before.tensors, after.tensors
        if isinstance(step, SetConfig):
            self.fields.update(key for dotted in step.values for key in dotted.split("."))
        # A prefix is stripped to make a whole model load, or to make a model of its own out of a part.
        if step.op in _LAYOUT_STEPS or (step.op == "strip_prefix" and self.is_part):
            self.moved_packed |= bool(quantized_by(before))
            view = fitting.view_of(before, deliberate=self.named)
            touched = {name for name in old if name not in new or new[name].shape != old[name].shape}
            gone = {live for live, names in view.sources.items() if not touched.isdisjoint(names)}
            self.absent |= gone | {name for names in view.claimed_ties if gone.intersection(names) for name in names}
            wraps = isinstance(step, Rename) and unwrap(f"{step.to}x") != f"{step.to}x"
            named = {
                name for name in new if name not in old and (wraps or unwrap(name) == name or is_adapter_tensor(name))
            }
            self.named |= named
            if gone or not touched.isdisjoint(self.displaced):
                self.displaced |= named
            if gone:
                left = fitting.view_of(after, deliberate=self.named)
                self.reshaped |= {live for live in gone.intersection(left.misshapen) if not _alike(live, view, left)}
            self.is_part |= step.op in ("keep", "drop") and bool(gone or not view.model)


def _alike(live: str, one: View, other: View) -> bool:
    return one.shapes.get(live) == other.shapes.get(live)
