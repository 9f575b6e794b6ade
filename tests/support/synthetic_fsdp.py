"""A distributed checkpoint of FSDP on many ranks, with Adam's state, whose `.metadata` is pickled as torch's is.

It takes little disk: every rank's data file is a link to one file, which holds one chunk of each shape.
"""

import io
import pickle
from functools import cache

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)


def chunk_values(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


def shares(rows, ranks):
    """The first row and the number of rows of each rank."""
    share = -(-rows // ranks)
    return [(min(rows, rank * share), max(0, min(share, rows - rank * share))) for rank in range(ranks)]


def save_fsdp(folder, shapes, ranks, protocol=4):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [("model", name) for name in shapes]
    paths += [("optimizer", "state", name, moment) for name in shapes for moment in ("exp_avg", "exp_avg_sq")]
    paths = {".".join(path): path for path in paths}
    entries, data = {}, io.BytesIO()

    @cache
    def place_of(shape):
        chunk = io.BytesIO()
        torch.save(chunk_values(shape), chunk)
        return data.tell(), data.write(chunk.getvalue())

    for name, path in paths.items():
        rows, *rest = shape = shapes[path[1] if path[0] == "model" else path[2]]
        boxes = (([first, *[0] * len(rest)], [count, *rest]) for first, count in shares(rows, ranks))
        chunks = [ChunkStorageMetadata(*map(torch.Size, box)) for box in boxes]
        entries[name] = TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(shape), chunks)
    places = {}
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        for name, entry in entries.items():
            chunk, own_copy = entry.chunks[rank], name.encode().decode()  # each rank sends its own strings
            places[MetadataIndex(own_copy, chunk.offsets, rank)] = _StorageInfo(file, *place_of(tuple(chunk.sizes)))
    entries["optimizer.param_groups.0.lr"] = BytesStorageMetadata()
    paths["optimizer.param_groups.0.lr"] = ("optimizer", "param_groups", 0, "lr")
    (folder / "__0_0.distcp").write_bytes(data.getvalue())
    for rank in range(1, ranks):
        (folder / f"__{rank}_0.distcp").hardlink_to(folder / "__0_0.distcp")
    with (folder / ".metadata").open("wb") as file:
        pickle.dump(Metadata(entries, paths, places), file, protocol)
    return folder
