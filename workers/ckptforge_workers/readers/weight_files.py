"""Plain weights: one file, or the files that a model folder holds."""

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.storage import File, Folder
from ckptforge.text import listing
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.parallel import in_parallel
from ckptforge_workers.readers.safetensors_file import read_safetensors
from ckptforge_workers.readers.sniffing import sniff
from ckptforge_workers.readers.state_dicts import read_state_dict
from ckptforge_workers.readers.torch_file import TorchFile
from ckptforge_workers.tensors import LazyTensor

# In the order that transformers prefers them.
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def read_file(file: File, source: Source) -> Checkpoint:
    if sniff(file) == "safetensors":
        return Checkpoint(read_safetensors(file), Origin(source, "safetensors"))
    found = read_state_dict(TorchFile(file), source.key)
    warnings = (f"Left out of {file.name}, not being tensors: {listing(found.skipped)}.",) if found.skipped else ()
    resolved = source.model_copy(update={"key": found.key or None})
    return Checkpoint(found.tensors, Origin(resolved, "torch", warnings=warnings))


def read_folder(folder: Folder, source: Source) -> Checkpoint:
    names = [name for name in _STANDARD_NAMES if name in folder.file_names][:1]
    names = names or [name for name in folder.file_names if name.endswith(_WEIGHT_SUFFIXES)]
    if len(names) > 1:
        message = f"{folder.uri} holds several weight files: {listing(names)}. Give one of them as the source."
        raise ConversionError("ambiguous_input", message)
    file = folder.file(names[0]) if names else None
    if file is None:
        raise ConversionError("unsupported_format", f"{folder.uri} holds no checkpoint.")
    return _read_shards(folder, file, source) if file.name.endswith(".json") else read_file(file, source)


def _read_shards(folder: Folder, index: File, source: Source) -> Checkpoint:
    homes = index.read_json().get("weight_map")
    if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ConversionError("corrupt_checkpoint", f"{index.uri} has no valid weight_map.")

    def read_shard(name: str) -> Checkpoint:
        file = folder.file(name)
        if file is None:
            raise ConversionError("incomplete_checkpoint", f"{name}, which {index.uri} lists, is not in its folder.")
        return read_file(file, source)

    shards = in_parallel(read_shard, sorted(set(homes.values())), folder)
    tensors: dict[str, LazyTensor] = {}
    for shard in shards:
        if twice := tensors.keys() & shard.tensors.keys():
            raise ConversionError("corrupt_checkpoint", f"Two shards in {folder.uri} hold {listing(sorted(twice))}.")
        tensors.update(shard.tensors)
    if missing := [name for name in homes if name not in tensors]:
        raise ConversionError("incomplete_checkpoint", f"No shard holds {listing(missing)}, which {index.uri} lists.")
    return Checkpoint(tensors, shards[0].origin)
