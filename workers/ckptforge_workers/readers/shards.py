"""Which files hold a sharded model, and whether they hold all of it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import SHARD
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer
from ckptforge_workers.tensors import LazyTensor

ReadShard = Callable[[File], Checkpoint]


def read_index(index: File) -> dict[str, str]:
    """The shard of each tensor."""
    refuse_lfs_pointer(index)
    homes = index.read_json().get("weight_map")
    if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ConversionError("corrupt_checkpoint", f"{index.uri} has no valid weight_map. Copy it again.")
    limits.require_within(len(homes), limits.TENSORS, f"The number of tensors in {index.uri}")
    homes = {name: home.removeprefix("./") for name, home in homes.items()}
    for home in set(homes.values()):
        if "/" in home or "\\" in home or home == "..":
            message = f"{index.uri} points outside its folder, to {home[:200]!r}. Shards must lie beside their index."
            raise ConversionError("corrupt_checkpoint", message)
    return homes


def read_indexed(folder: Folder, index: File, read_shard: ReadShard) -> Checkpoint:
    homes = read_index(index)
    checkpoint = _joined(folder, sorted(set(homes.values())), read_shard, f"{index.name} lists")
    if missing := [name for name in homes if name not in checkpoint.tensors]:
        message = f"No shard holds {listing(missing)}, which {index.uri} lists. Copy the folder again."
        raise ConversionError("incomplete_checkpoint", message)
    return checkpoint


def numbered_family(names: Iterable[str]) -> list[str] | None:
    """Every name that should be there, if these are shards of one model."""
    shards = [SHARD.fullmatch(name) for name in names]
    families = {shard and (shard["stem"], len(shard["number"]), shard["count"], shard["suffix"]) for shard in shards}
    family = families.pop() if len(families) == 1 else None
    if family is None:
        return None
    stem, width, count, suffix = family
    limits.require_within(int(count), limits.SHARDS, f"The number of shards of {stem}")
    numbers = {int(shard["number"]) for shard in shards if shard} | set(range(1, int(count) + 1))
    return [f"{stem}-{number:0{width}}-of-{count}{suffix}" for number in sorted(numbers)]


def read_numbered(folder: Folder, names: list[str], read_shard: ReadShard) -> Checkpoint:
    """Shards whose index was lost."""
    return _joined(folder, names, read_shard, "the other shards' names imply")


def _joined(folder: Folder, names: list[str], read_shard: ReadShard, reason: str) -> Checkpoint:
    if absent := [name[:200] for name in names if name not in folder.listing.files]:
        message = f"{folder.uri} lacks {listing(absent)}, which {reason}. Copy the folder again."
        raise ConversionError("incomplete_checkpoint", message)
    shards = folder.read_each(read_shard, [file for name in names if (file := folder.file(name))])
    tensors: dict[str, LazyTensor] = {}
    for shard in shards:
        if twice := [name for name in shard.tensors if name in tensors]:
            message = f"Two shards in {folder.uri} hold {listing(twice)}. Copy one save again, into an empty folder."
            raise ConversionError("corrupt_checkpoint", message)
        tensors.update(shard.tensors)
    findings = tuple(finding for shard in shards for finding in shard.origin.findings)
    origin = replace(shards[0].origin, facts={"shards": len(shards)}, findings=findings)
    return replace(shards[0], tensors=tensors, origin=origin)
