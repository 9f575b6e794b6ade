"""`.metadata`: which chunks make each tensor, and where in the data files they lie."""

from dataclasses import dataclass
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.sniffing import refuse_lfs_pointer
from ckptforge_workers.readers.torch_save.pickles import Stub, unpickle
from ckptforge_workers.readers.torch_save.torch_pickle import (
    BUILDERS,
    StorageRef,
    TensorRef,
    as_dtype,
    as_shape,
    as_tensor_shape,
)
from ckptforge_workers.tensors import Shape

FAULTS = (AttributeError, IndexError, KeyError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A box of a tensor, stored as a whole torch.save file in a range of a data file."""

    corner: Shape
    shape: Shape
    file_name: str
    offset: int
    length: int


class Metadata:
    """Methods raise one of `FAULTS` where the pickle is not shaped as torch shapes it."""

    def __init__(self, file: File) -> None:
        self.uri = file.uri
        refuse_lfs_pointer(file)
        data = file.read_all(limits.PICKLE_BYTES)
        state = unpickle(data, file.uri, BUILDERS, _no_storages, 0, limits.DCP_PICKLE_OBJECTS)[0].state
        self._entries: dict[str, Stub] = state["state_dict_metadata"]
        limits.require_within(len(self._entries), limits.TENSORS, f"The number of entries in {file.uri}")
        self._paths = state.get("planner_data") or {}
        self._places: dict[tuple[str, Shape], dict[str, Any]] = {}
        for index, place in state["storage_data"].items():
            self._places[_text(index.state["fqn"]), as_shape(index.state.get("offset") or ())] = place.state
        self._chunks_read = 0

    def file_names(self) -> set[str]:
        return {_text(place["relative_path"]) for place in self._places.values()}

    def saved_object(self) -> dict[Any, Any]:
        """The nested dict that was saved. A tensor's storage key is its name here."""
        root: dict[Any, Any] = {}
        for name, entry in self._entries.items():
            path = self._paths.get(_text(name)) or (name,)
            limits.require_within(len(path), limits.NESTING, f"The depth of nesting in {self.uri}")
            *parents, last = (part if type(part) is int else _text(part) for part in path)
            node = root
            for part in parents:
                node = node.setdefault(part, {})
            if last in node:
                raise ValueError
            node[last] = None if entry.name.endswith(".BytesStorageMetadata") else _describe(name, entry.state)
        return root

    def chunks(self, ref: TensorRef) -> list[Chunk]:
        """Those that are not empty, each once."""
        name, found = ref.storage.key, {}
        listed = self._entries[name].state["chunks"]
        self._chunks_read += len(listed)
        limits.require_within(self._chunks_read, limits.DCP_CHUNKS, f"The number of chunks in {self.uri}")
        for chunk in listed:
            corner, shape = as_shape(chunk.state["offsets"]), as_shape(chunk.state["sizes"])
            if 0 in shape:
                continue
            if any(first + size > end for first, size, end in zip(corner, shape, ref.shape, strict=True)):
                raise ValueError
            place = self._places[name, corner]
            if place.get("transform_descriptors"):
                message = f"{name} in {self.uri} was saved through an extension, such as compression."
                raise ConversionError("unsupported_feature", f"{message} Save it again without one.")
            offset, length = as_shape((place["offset"], place["length"]))
            found[corner, shape] = Chunk(corner, shape, _text(place["relative_path"]), offset, length)
        return list(found.values())


def _describe(name: str, state: dict[str, Any]) -> TensorRef:
    properties = state["properties"].state
    dtype = as_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])  # a dict before torch 2.3
    if dtype is None:
        raise ValueError
    return TensorRef(StorageRef(name, dtype, 0), dtype, 0, as_tensor_shape(state["size"]), ())


def _text(value: Any) -> str:
    if not isinstance(value, str) or len(value) > limits.NAME_LENGTH:
        raise TypeError
    return value


def _no_storages(_identity: Any) -> None:
    raise ValueError
