"""A distributed checkpoint's folder as one state dict."""

import math
import re

import torch

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import ACCELERATE_FOLDER
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.readers.dcp.chunks import ChunkTensor, Layout, assemble, read_layout
from ckptforge_workers.readers.dcp.metadata import FAULTS, Chunk, Metadata
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer
from ckptforge_workers.readers.state_dicts import TOP_LEVEL, find_state_dict
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef
from ckptforge_workers.tensors import LazyTensor, Shape, zeros

_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_LayoutKey = tuple[torch.dtype, Shape, int]


def read_dcp(folder: Folder, source: Source) -> Checkpoint | None:
    """None when `folder` is not such a checkpoint."""
    file = _find_metadata(folder)
    if file is None:
        return None
    try:
        metadata = Metadata(file)
        found = find_state_dict(metadata.saved_object(), source.key, folder.uri)
        chunks = {name: metadata.chunks(ref) for name, ref in found.refs.items()}
        ranks = {named[1] for name in metadata.file_names() if (named := _DATA_FILE.fullmatch(name))}
    except FAULTS as error:
        message = f"{file.uri} is damaged: it does not describe a distributed checkpoint. Copy it again."
        raise ConversionError("corrupt_checkpoint", message) from error
    files = _data_files(folder, {chunk.file_name for listed in chunks.values() for chunk in listed})
    samples = {_key(ref, chunk): chunk for name, ref in found.refs.items() for chunk in chunks[name]}

    def layout(key: _LayoutKey) -> Layout:
        return _layout(files[samples[key].file_name], samples[key], key[0])

    layouts = dict(zip(samples, folder.store.for_each(layout, list(samples)), strict=True))

    def whole(name: str, ref: TensorRef) -> LazyTensor:
        if 0 in ref.shape:
            return zeros(ref.shape, ref.dtype)
        parts = [(c.corner, ChunkTensor(files[c.file_name], c, layouts[_key(ref, c)])) for c in chunks[name]]
        tensor = assemble(parts, (0,) * len(ref.shape), ref.shape)
        if tensor is None:
            message = f"The chunks of {name} in {folder.uri} leave gaps or overlap. Were all ranks saved?"
            raise ConversionError("incomplete_checkpoint", message)
        return tensor

    resolved = source if found.key == TOP_LEVEL else source.model_copy(update={"key": found.key})
    origin = Origin(resolved, "dcp", {"ranks": len(ranks)}, findings=found.findings(folder.name))
    return Checkpoint({name: whole(name, ref) for name, ref in found.refs.items()}, origin)


def read_accelerate(folder: Folder, source: Source) -> Checkpoint | None:
    inner = folder.folder(ACCELERATE_FOLDER)
    return read_dcp(inner, source) if inner else None


def _find_metadata(folder: Folder) -> File | None:
    names = folder.file_names
    has_data = any(name.endswith(".distcp") for name in names)
    only_metadata = ".metadata" in names and all(name.startswith(".") for name in names)
    if not (has_data or only_metadata):
        return None
    if file := folder.file(".metadata"):
        return file
    if any(re.fullmatch(r"__\d+\.metadata", name) for name in names):
        message = f"{folder.uri} has metadata for each rank, as saved with use_collectives=False. Save it without that."
        raise ConversionError("unsupported_feature", message)
    message = f"{folder.uri} lacks .metadata. The save did not finish, or a copy skipped the file for being hidden."
    raise ConversionError("incomplete_checkpoint", message)


def _data_files(folder: Folder, names: set[str]) -> dict[str, File]:
    if outside := sorted(name[:200] for name in names if "/" in name):
        raise ConversionError("corrupt_checkpoint", f"{folder.uri}/.metadata points outside its folder: {outside[0]}.")
    files = {name: file for name in names if (file := folder.file(name))}
    if missing := sorted(names - files.keys()):
        message = f"{folder.uri} lacks {listing(missing)}, which .metadata lists. Copy the files of every node."
        raise ConversionError("incomplete_checkpoint", message)
    for file in files.values():
        refuse_lfs_pointer(file)
    return files


def _key(ref: TensorRef, chunk: Chunk) -> _LayoutKey:
    return ref.dtype, chunk.shape, chunk.length


def _layout(file: File, chunk: Chunk, dtype: torch.dtype) -> Layout:
    if chunk.length == math.prod(chunk.shape) * dtype.itemsize:
        message = f"{file.uri} was saved with SerializationFormat.SAFETENSORS. Save it in the default format."
        raise ConversionError("unsupported_feature", message)
    return read_layout(file, chunk, dtype)
