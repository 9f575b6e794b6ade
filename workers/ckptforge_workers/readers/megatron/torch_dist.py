"""Megatron's `torch_dist` format: a distributed checkpoint whose tensors have axes for layers and experts."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import Folder
from ckptforge.storage.file_names import BRIDGE_CONFIG, MEGATRON_BACKEND, MEGATRON_COMMON
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.megatron.names import GATE, GATED, UP, Key, Names, Piece, Save, halves, is_weight
from ckptforge_workers.readers.megatron.options import Options, read_run_config
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.tensors import LazyTensor, window

_COMMON_ENTRY = "common_state/shard_0_1"  # in place of common.pt, from release 0.19
_SAVE_AGAIN = "Load it in Megatron, and save it with --ckpt-format torch_dist."


def is_torch_dist(folder: Folder) -> bool:
    """Refuses what Megatron began to save so, or saved with another backend."""
    has_chunks = any(name == ".metadata" or name.endswith(".distcp") for name in folder.file_names)
    has_common = MEGATRON_COMMON in folder.file_names
    file = folder.file(MEGATRON_BACKEND) if has_chunks or has_common else None
    backend = file.read_json().get("sharded_backend") if file else None
    if backend is None and has_chunks and has_common:
        message = f"{folder.uri} lacks {MEGATRON_BACKEND}, which Megatron writes last."
        raise ConversionError("incomplete_checkpoint", f"{message} Wait for the save to finish, or copy it again.")
    if backend not in (None, "torch_dist"):
        message = f"{folder.uri} is in Megatron's format {str(backend)[:40]}."
        raise ConversionError("unsupported_feature", f"{message} {_SAVE_AGAIN}")
    return backend is not None


def read_torch_dist(folder: Folder, given: Options | None = None) -> Save | None:
    """None when it holds no weights of a model. `given` is for a trainer that keeps its options elsewhere."""
    saved = DistributedCheckpoint.find(folder)
    names = Names(folder.uri)
    if saved is None or not any(map(is_weight, saved.entries)):
        return None
    common = _common_state(saved)
    options = Options(common.get("args"), folder.uri) or given or _bridge_options(folder)
    options.require_ordinary()
    keys = names.keys(saved.entries)
    tensors = saved.tensors(keys)
    pieces: list[Piece] = []
    for name, key in keys.items():
        pieces += _unstacked(name, key, tensors[name])
        limits.require_within(len(pieces), limits.TENSORS, f"The number of tensors in {folder.uri}")
    facts = {**options.parallel_sizes, "ranks": saved.ranks}
    return Save(options, facts, common.get("iteration"), pieces, names)


def _common_state(saved: DistributedCheckpoint) -> dict[Any, Any]:
    """What every rank has alike."""
    state = None
    if file := saved.folder.file(MEGATRON_COMMON):
        state = TorchFile(file).root
    elif _COMMON_ENTRY in saved.objects:
        state = saved.load_object(_COMMON_ENTRY)
    state = state[0] if isinstance(state, list) and state else state
    if not isinstance(state, dict):
        message = f"{saved.folder.uri} lacks {MEGATRON_COMMON}, which has the options that its tensors depend on."
        raise ConversionError("incomplete_checkpoint", f"{message} Copy it again.")
    return state


def _bridge_options(folder: Folder) -> Options:
    file = folder.file(BRIDGE_CONFIG)
    return read_run_config(file) if file else Options(None, folder.uri)


def _unstacked(name: str, key: Key, stacked: LazyTensor) -> Iterator[Piece]:
    has_axis = (key.in_layer and key.layer is None, key.in_expert and key.expert is None)
    counts, shape = stacked.shape[: sum(has_axis)], stacked.shape[sum(has_axis) :]
    if not shape or not stacked.numel:
        raise ConversionError("corrupt_checkpoint", f"{name} is {list(stacked.shape)}, which Megatron never saves.")
    limits.require_within(math.prod(counts), limits.TENSORS, f"The number of layers and experts in {name}")
    layers: Sequence[int | None] = range(counts[0]) if has_axis[0] else [key.layer]
    experts: Sequence[int | None] = range(counts[-1]) if has_axis[1] else [key.expert]
    gate_role, up_role = key.role + GATE, key.role + UP
    for number, (layer, expert) in enumerate(product(layers, experts)):
        tensor = window(stacked, number * math.prod(shape), shape) if counts else stacked
        if key.role in GATED:
            gate, up = halves(tensor, name)
            yield from (Piece(gate_role, layer, expert, gate), Piece(up_role, layer, expert, up))
        else:
            yield Piece(key.role, layer, expert, tensor)
