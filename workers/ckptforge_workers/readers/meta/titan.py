"""torchtitan saves a distributed checkpoint under Meta's names."""

from dataclasses import replace

from ckptforge.recipe.runs import step_of
from ckptforge.recipe.source import Source
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.dcp.reader import read_state_dict
from ckptforge_workers.readers.meta.layout import as_transformers, has_meta_names
from ckptforge_workers.readers.state_dicts import TOP_LEVEL

_TRAINING_STATE = ("optimizer", "lr_scheduler", "dataloader", "train_state", "ema")
_STEP = "train_state.step"


def read_titan_or_dcp(saved: DistributedCheckpoint, source: Source) -> Checkpoint:
    root = saved.saved_object()
    if has_meta_names(root) and source.key in (None, TOP_LEVEL):
        root = {name: value for name, value in root.items() if name not in _TRAINING_STATE}
    checkpoint = read_state_dict(saved, root, source)
    if not has_meta_names(checkpoint.tensors):
        return checkpoint
    step = step_of(saved.folder)
    if step is None and _STEP in saved.objects:
        step = saved.load_object(_STEP)
    facts = {**checkpoint.origin.facts, **({"step": step} if type(step) is int else {})}
    origin = replace(checkpoint.origin, format="torchtitan", facts=facts, translate=as_transformers)
    return replace(checkpoint, origin=origin)
