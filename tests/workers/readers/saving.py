"""Inputs made by the real tools."""

import io
import itertools
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "embed.weight": torch.randn(7, 5, generator=generator),
        "layers.0.weight": torch.randn(5, 5, generator=generator).bfloat16(),
        "steps": torch.tensor(3 + seed),
    }


def saved(value, legacy=False, **options):
    stream = io.BytesIO()
    torch.save(value, stream, _use_new_zipfile_serialization=not legacy, **options)
    return stream.getvalue()


def save(path, value, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(value, **options))
    return path


def grid(*edges):
    """Boxes, as tuples of slices, from the edges along each axis."""
    return list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(axis)] for axis in edges)))


class _BoxPlanner(dcp.DefaultSavePlanner):
    """Has one process write the chunks that many ranks would."""

    def __init__(self, boxes, prepare):
        super().__init__()
        self._boxes, self._prepare = boxes, prepare

    def create_local_plan(self):
        plan = super().create_local_plan()
        items = [item for item in plan.items if item.index.fqn not in self._boxes]
        for name, boxes in self._boxes.items():
            tensor = self.state_dict[name]
            for box in boxes:
                corner = torch.Size(edge.start for edge in box)
                chunk = ChunkStorageMetadata(corner, tensor[box].shape)
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
                items.append(WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items, planner_data=plan.planner_data)

    def resolve_data(self, item):
        if item.type != WriteItemType.SHARD:
            return super().resolve_data(item)
        chunk = item.tensor_data.chunk
        box = tuple(slice(first, first + size) for first, size in zip(chunk.offsets, chunk.sizes, strict=True))
        return self._prepare(self.state_dict[item.index.fqn][box].contiguous().clone(), chunk.offsets)


def save_dcp(folder, state, boxes=None, prepare=lambda chunk, _corner: chunk, **options):
    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, planner=_BoxPlanner(boxes or {}, prepare), no_dist=True)
    return folder


def save_rank_safetensors(folder, state, boxes, rank, homes):
    """One rank's files, by torch's writer. `homes` has the number of each tensor's file."""
    folder.mkdir(parents=True, exist_ok=True)
    planner = _BoxPlanner(boxes, lambda chunk, _corner: chunk)
    planner.set_up_planner(state)
    writer = dcp.HuggingFaceStorageWriter(str(folder), homes, save_distributed=True)
    writer.sync_files = False
    writer.write_data(writer.prepare_global_plan([planner.create_local_plan()] * (rank + 1))[rank], planner).wait()
