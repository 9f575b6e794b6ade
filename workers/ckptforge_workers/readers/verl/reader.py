"""The row of `READERS` for verl's FSDP runs."""

from collections.abc import Iterator
from functools import partial

from ckptforge import limits
from ckptforge.errors import ConversionError, tolerating
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import ADAPTER_CONFIG, CONFIG, FSDP_CONFIG, LORA_TRAIN_META, VERL_RANK
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.assembly import Assembly, Part
from ckptforge_workers.readers.state_dicts import bind_tensors, refuse_key
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.torch_save.torch_pickle import as_distributed
from ckptforge_workers.readers.translation import with_copies_tied
from ckptforge_workers.readers.verl.folders import ACTOR, EXPORT, read_export, step_facts
from ckptforge_workers.readers.verl.placements import parts_of

_ADAPTER = "lora_adapter"


def read_verl(folder: Folder, source: Source) -> Checkpoint | None:
    """From a role's folder, or from a step's, where the actor is meant. None for any other."""
    role = folder if _is_role(folder) else folder.folder(ACTOR)
    if role is None or not _is_role(role):
        return None
    refuse_key(source, role.uri)
    export = role.folder(EXPORT)
    settings = file.read_json() if (file := role.file(FSDP_CONFIG)) else {}
    worlds = {int(found["world"]) for found in map(VERL_RANK.fullmatch, role.file_names) if found}
    if not worlds:
        return read_export(role, export, source, "model_world_size_*.pt files")
    world = _world_size(role, settings.get("world_size"), worlds)
    files = _rank_files(role, world)
    _require_one_step(role, world)
    assembly = Assembly(role.uri)
    assembly.read(files, _parts_in)
    version = {"FSDP": settings["FSDP_version"]} if type(settings.get("FSDP_version")) is int else {}
    origin = Origin(
        source,
        "verl",
        {**version, "ranks": world, **step_facts(role)},
        folders=(export if export and CONFIG not in role.file_names else role,),
        findings=assembly.findings,
        translate=partial(with_copies_tied, are_copies=assembly.have_equal_checksums),
        adapter_config=_adapter_config(role),
    )
    return Checkpoint(assembly.tensors(), origin)


def _is_role(folder: Folder) -> bool:
    is_export_only = FSDP_CONFIG in folder.file_names and EXPORT in folder.folder_names
    return is_export_only or any(map(VERL_RANK.fullmatch, folder.file_names))


def _world_size(role: Folder, stated: object, worlds: set[int]) -> int:
    """A step that was saved again, on another number of ranks, leaves the earlier files behind."""
    if type(stated) is int and stated > 0:
        return stated
    if len(worlds) > 1:
        message = f"{role.uri} holds files of {listing(map(str, sorted(worlds)))} ranks, and no {FSDP_CONFIG} says"
        raise ConversionError("ambiguous_input", f"{message} which were saved last. Move the others away.")
    return max(worlds)


def _rank_files(role: Folder, world: int) -> list[File]:
    limits.require_within(world, limits.SHARDS, f"The number of ranks in {role.uri}")
    files = {name: role.file(name) for name in _names("model", world)}
    if missing := [name for name, file in files.items() if file is None]:
        message = f"{role.uri} lacks {listing(missing, 4)}. Copy every node's files there."
        raise ConversionError("incomplete_checkpoint", message)
    return list(filter(None, files.values()))


def _names(kind: str, world: int) -> Iterator[str]:
    return (f"{kind}_world_size_{world}_rank_{rank}.pt" for rank in range(world))


def _parts_in(file: File) -> list[tuple[str, Part]]:
    saved = TorchFile(file)
    if not isinstance(saved.root, dict) or not saved.root or not all(type(name) is str for name in saved.root):
        raise ConversionError("corrupt_checkpoint", f"{file.uri} does not hold a model's state dict. Copy it again.")
    limits.require_within(max(map(len, saved.root)), limits.NAME_LENGTH, f"The length of a name in {file.uri}")
    shares = {name: share for name, value in saved.root.items() if (share := as_distributed(value))}
    parts = [(name, part) for name, share in shares.items() for part in parts_of(name, share, saved)]
    whole, _ = bind_tensors(saved, {name: value for name, value in saved.root.items() if name not in shares})
    # Buffers are whole on every rank, and some, such as running means, are each rank's own.
    return parts + [(name, Part((0,) * it.ndim, it, it.shape, name.endswith(".weight"))) for name, it in whole.items()]


def _require_one_step(role: Folder, world: int) -> None:
    """The weights' files record no step. Each rank's scheduler does, where it was saved and copied along."""
    files = list(filter(None, map(role.file, _names("extra_state", world))))
    steps = role.store.for_each(_scheduler_step, files)
    by_step = {step: file.name for step, file in zip(steps, files, strict=True) if step is not None}
    if len(by_step) > 1:
        found = listing((f"{name} is of step {step}" for step, name in by_step.items()), 2)
        message = f"{role.uri} holds ranks of different steps: {found}. Copy every node's files of one save again."
        raise ConversionError("corrupt_checkpoint", message)


def _scheduler_step(file: File) -> int | None:
    with tolerating("corrupt_checkpoint", "incomplete_checkpoint", "unsupported_format"):
        root = TorchFile(file).root
        scheduler = root.get("lr_scheduler") if isinstance(root, dict) else None
        step = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
        return step if type(step) is int else None
    return None


def _adapter_config(role: Folder) -> File | None:
    adapter = role.folder(_ADAPTER)
    return (adapter and adapter.file(ADAPTER_CONFIG)) or role.file(LORA_TRAIN_META)
