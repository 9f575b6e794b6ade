"""What a role's folder has in every verl run, whether it trains with FSDP or with Megatron."""

from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.runs import step_of
from ckptforge.recipe.source import Source
from ckptforge.storage import Folder
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.readers.weight_files import read_folder

ACTOR = "actor"
EXPORT = "huggingface"  # the config and the tokenizer, and perhaps the weights


def step_facts(role: Folder) -> dict[str, int]:
    """An SFT run has no folders for roles."""
    holder = role if step_of(role) is not None else role.storage.folder_above(role.uri)
    step = step_of(holder) if holder else None
    return {} if step is None else {"step": step}


def read_export(role: Folder, export: Folder | None, source: Source, shares: str) -> Checkpoint:
    """A run can be told to save the gathered model instead of its `shares`."""
    checkpoint = export and read_folder(export, source)
    if not (export and checkpoint):
        message = f"{role.uri} has no {shares}, and no weights in {EXPORT}."
        raise ConversionError("incomplete_checkpoint", f"{message} Was `model` among verl's save_contents?")
    return replace(checkpoint, origin=replace(checkpoint.origin, facts=step_facts(role), folders=(export,)))
