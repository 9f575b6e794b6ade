"""Megatron's distributed checkpoints. In `torch_dist`, tensors have axes for layers and experts."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import Folder
from ckptforge.storage.file_names import MEGATRON_BACKEND, MEGATRON_COMMON
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.megatron.names import (
    EMBEDDING,
    GATE,
    GATED,
    UP,
    Key,
    Names,
    Piece,
    Save,
    halves,
    has_megatron_names,
    is_weight,
)
from ckptforge_workers.readers.megatron.options import Options
from ckptforge_workers.readers.megatron.trainers import options_beside
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.tensors import LazyTensor, window

_COMMON_ENTRY = "common_state/shard_0_1"  # in place of common.pt, from release 0.19
_SAVE_AGAIN = "Load it in Megatron, and save it with --ckpt-format torch_dist."


def require_readable(folder: Folder) -> None:
    """Refuses what Megatron began to save as `torch_dist`, or saved with another backend."""
    if (backend := _backend(folder)) not in (None, "torch_dist"):
        message = f"{folder.uri} is in Megatron's format {str(backend)[:40]}."
        raise ConversionError("unsupported_feature", f"{message} {_SAVE_AGAIN}")
    if backend is None and MEGATRON_COMMON in folder.file_names and _has_chunks(folder):
        raise _unfinished(folder)
    if backend is not None and not _has_chunks(folder):
        raise ConversionError(
            "incomplete_checkpoint", f"{folder.uri} lacks .metadata and every .distcp file. Copy them."
        )


def is_megatrons(saved: DistributedCheckpoint) -> bool:
    """`fsdp_dtensor` and `torch_dcp` have no file of their own, so only their names show them."""
    is_marked = _backend(saved.folder) is not None or _COMMON_ENTRY in saved.objects
    return is_marked or has_megatron_names(saved.entries)


def _has_chunks(folder: Folder) -> bool:
    return any(name == ".metadata" or name.endswith(".distcp") for name in folder.file_names)


def _backend(folder: Folder) -> object:
    file = folder.file(MEGATRON_BACKEND) if _has_chunks(folder) or MEGATRON_COMMON in folder.file_names else None
    return file.read_json().get("sharded_backend") if file else None


def _unfinished(folder: Folder) -> ConversionError:
    message = f"{folder.uri} lacks {MEGATRON_BACKEND}, which Megatron writes last."
    return ConversionError("incomplete_checkpoint", f"{message} Wait for the save to finish, or copy it again.")


def read_distributed(saved: DistributedCheckpoint, given: Options | None = None) -> Save | None:
    """None when it holds no weights of a model. `given` is for a trainer that keeps its options elsewhere."""
    folder, names = saved.folder, Names(saved.folder.uri)
    if not any(map(is_weight, saved.entries)):
        return None
    is_fsdp = _backend(folder) is None
    common = _fsdp_state(saved) if is_fsdp else _common_state(saved)
    options = Options(common.get("args"), folder.uri) or given or options_beside(folder)
    options.require_ordinary()
    if is_fsdp and any(size > 1 for fact, size in options.parallel_sizes.items() if "tensor" in fact):
        message = f"{folder.uri} is in Megatron's format fsdp_dtensor, with tensor parallelism."
        raise ConversionError("unsupported_feature", f"{message} {_SAVE_AGAIN}")
    keys = names.keys(saved.entries)
    tensors = saved.tensors(keys)
    pieces: list[Piece] = []
    for name, key in keys.items():
        pieces += _unstacked(name, key, tensors[name])
        limits.require_within(len(pieces), limits.TENSORS, f"The number of tensors in {folder.uri}")
    facts = {**options.parallel_sizes, "ranks": saved.ranks}
    return Save(options, facts, common.get("iteration", common.get("global_step")), pieces, names)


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


def _fsdp_state(saved: DistributedCheckpoint) -> dict[Any, Any]:
    """These formats keep the weights under `model`, and the rest beside it."""
    if _COMMON_ENTRY in saved.objects or EMBEDDING in saved.entries:
        raise _unfinished(saved.folder)
    return {name: saved.load_object(name) for name in ("args", "iteration") if name in saved.objects}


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
