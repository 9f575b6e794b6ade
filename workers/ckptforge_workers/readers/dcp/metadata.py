"""`.metadata`: which chunks make each tensor, and where in the data files they lie."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.dcp.records import as_text, read_records
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer
from ckptforge_workers.readers.torch_save.pickles import Stub
from ckptforge_workers.readers.torch_save.torch_pickle import StorageRef, TensorRef, as_dtype, as_shape, as_tensor_shape
from ckptforge_workers.tensors import Shape
from ckptforge_workers.tensors.dtypes import DType
from ckptforge_workers.tensors.mosaic import Box

FAULTS = (AttributeError, IndexError, KeyError, TypeError, ValueError)


class TensorEntry(NamedTuple):
    shape: Shape
    dtype: DType


class Place(NamedTuple):
    """A range of a data file, which holds a whole torch.save file."""

    file: int  # among `Metadata.file_names`
    offset: int
    length: int


class Metadata:
    """Methods raise one of `FAULTS` where the pickle is not shaped as torch shapes it."""

    def __init__(self, file: File) -> None:
        self.uri = file.uri
        refuse_lfs_pointer(file)
        saved, self._places = read_records(file)
        self._entries: dict[str, Stub] = saved.state["state_dict_metadata"]
        limits.require_within(len(self._entries), limits.TENSORS, f"The number of entries in {file.uri}")
        self._paths = saved.state.get("planner_data") or {}
        self._transformed: set[str] = set()
        for index, place in saved.state["storage_data"].items():
            name, corner = as_text(index.state["fqn"]), as_shape(index.state.get("offset") or ())
            extent = as_shape((place.state["offset"], place.state["length"]))
            self._places.add(name, corner, as_text(place.state["relative_path"]), *extent)
            if place.state.get("transform_descriptors"):
                self._transformed.add(name)
        self.file_names = list(self._places.files)
        self.objects = [as_text(name) for name, entry in self._entries.items() if _is_object(entry)]
        self.tensors = {as_text(name): _describe(item) for name, item in self._entries.items() if not _is_object(item)}
        self._boxes: dict[Stub, Box] = {}
        self._chunks_read = 0

    def saved_object(self) -> dict[Any, Any]:
        """The nested dict that was saved. A tensor's storage key is its name here, and other objects are None."""
        root: dict[Any, Any] = {}
        for name in self._entries:
            path = self._paths.get(name) or (name,)
            limits.require_within(len(path), limits.NESTING, f"The depth of nesting in {self.uri}")
            *parents, last = (part if type(part) is int else as_text(part) for part in path)
            node = root
            for part in parents:
                node = node.setdefault(part, {})
            if last in node:
                raise ValueError
            entry = self.tensors.get(name)
            node[last] = entry and TensorRef(StorageRef(name, entry.dtype, 0), entry.dtype, 0, entry.shape, ())
        return root

    def chunks(self, name: str) -> dict[Box, Place]:
        """Of a tensor: those that are not empty, each once."""
        listed = self._entries[name].state["chunks"]
        self._chunks_read += len(listed)
        limits.require_within(self._chunks_read, limits.DCP_CHUNKS, f"The number of chunks in {self.uri}")
        places, corners = dict(self._rows(name)), self._places.corners
        return {box: places[corners[box.corner]] for box in map(self._box, listed) if 0 not in box.shape}

    def place_of_object(self, name: str) -> Place:
        return dict(self._rows(name))[self._places.corners[()]]

    def _rows(self, name: str) -> Iterator[tuple[int, Place]]:
        if name in self._transformed:
            message = f"{name} in {self.uri} was saved through an extension, such as compression."
            raise ConversionError("unsupported_feature", f"{message} Save it again without one.")
        rows = self._places.rows.get(name, ())
        return zip(rows[::4], map(Place, rows[1::4], rows[2::4], rows[3::4]), strict=True)

    def _box(self, chunk: Stub) -> Box:
        box = self._boxes.get(chunk) if type(chunk) is Stub else None
        if box is None:
            box = self._boxes[chunk] = Box(as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"]))
        return box


def _is_object(entry: Stub) -> bool:
    return entry.name.endswith(".BytesStorageMetadata")


def _describe(entry: Stub) -> TensorEntry:
    properties = entry.state["properties"].state
    dtype = as_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])  # a dict before torch 2.3
    if dtype is None:
        raise ValueError
    return TensorEntry(as_tensor_shape(entry.state["size"]), dtype)
