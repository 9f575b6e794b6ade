"""Files that look like a whole model and are a part of one."""

import re
from collections.abc import Callable
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.publication.records import require_no_commit
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import (
    CONSOLIDATED,
    DEEPSPEED_POINTERS,
    RANK_SAFETENSORS,
    SHARD,
    VERL_RANK,
    manifest_name,
    marker_name,
)
from ckptforge_workers.readers.sniffing import is_checkpoint

_GIVE_FOLDER = "Give the folder that holds all of them as the source"
_JOIN_FIRST = "Join the parts with the tool that saved them, then convert the result"
_ONE_RANKS = re.compile(
    r"__\d+_\d+\.distcp|.*_optim_states\.pt|(layer_\d+.*|zero_pp_rank_\d+_mp_rank_\d+_)model_states\.pt"
    r"|(optim|extra_state)_world_size_\d+_rank_\d+\.pt"
)
_ONE_OF_ACCELERATES = re.compile(r"pytorch_model_fsdp(_\d+)?_rank\d+\.bin")


def refuse_part(file: File, folder: Folder | None) -> None:
    """By its name, and those of its neighbours."""
    if _is_one_ranks(file.name, folder.file_names if folder else []):
        raise _part("incomplete_checkpoint", file, _GIVE_FOLDER)
    if _ONE_OF_ACCELERATES.fullmatch(file.name):
        raise _part("unsupported_feature", file, _JOIN_FIRST)
    if file.name in (".metadata", *DEEPSPEED_POINTERS) and not is_checkpoint(file):
        raise _part("unsupported_format", file, _GIVE_FOLDER)
    shard = SHARD.fullmatch(file.name)
    if shard and (int(shard["number"]), int(shard["count"])) != (1, 1):
        message = f"{file.uri} is one shard of {int(shard['count'])}, so it holds only part of a model."
        raise ConversionError("incomplete_checkpoint", f"{message} {_GIVE_FOLDER}.")


def _is_one_ranks(name: str, neighbours: list[str]) -> bool:
    if found := VERL_RANK.fullmatch(name):
        return int(found["world"]) > 1
    if found := CONSOLIDATED.fullmatch(name):
        return int(found["rank"]) > 0 or len(list(filter(CONSOLIDATED.fullmatch, neighbours))) > 1
    return bool(_ONE_RANKS.fullmatch(name) or RANK_SAFETENSORS.fullmatch(name))


def refuse_saved_part(file: File, root: Any, source: Source) -> None:
    """By what a trainer wrote beside the weights."""
    if not isinstance(root, dict):
        return
    arguments = getattr(root.get("args"), "state", None)  # Megatron's
    if any(_above(arguments, f"{kind}_model_parallel_size", 1) for kind in ("tensor", "pipeline", "expert")):
        raise _part("incomplete_checkpoint", file, _GIVE_FOLDER)
    if "ds_version" not in root and "ds_config" not in root:
        return
    config = root.get("ds_config")
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    split = _above(root, "mp_world_size", 1) or root.get("num_experts") or _above(zero, "stage", 2)
    excluded = _above(zero, "stage", 1) and root.get("frozen_param_shapes", {}) is None
    if split or not root.get("module") or (excluded and not (source.base or source.trainable_only)):
        raise _part("incomplete_checkpoint", file, _GIVE_FOLDER)


def refuse_unfinished(folder: Folder, single_file: str | None = None) -> None:
    manifest = manifest_name(single_file)
    if marker_name(manifest) in folder.listing.files and manifest not in folder.listing.files:
        message = f"{folder.uri} holds an unfinished ckptforge output: {manifest} is not there yet."
        raise ConversionError("incomplete_checkpoint", f"{message} Wait for that conversion, or run it again.")
    require_no_commit(folder, manifest)


def refuse_broken_links(folder: Folder, wanted: Callable[[str], object]) -> None:
    if broken := [name for name in folder.listing.broken_links if wanted(name)]:
        message = f"{folder.uri} has links that lead nowhere: {listing(broken)}."
        raise ConversionError("incomplete_checkpoint", f"{message} Copy the files behind them, as `cp -rL` does.")


def _above(settings: Any, name: str, most: int) -> bool:
    value = settings.get(name) if isinstance(settings, dict) else None
    return isinstance(value, int) and value > most


def _part(code: str, file: File, advice: str) -> ConversionError:
    return ConversionError(code, f"{file.uri} is one of several files that make up a checkpoint. {advice}.")
