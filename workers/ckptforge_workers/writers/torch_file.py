"""Lays a state dict out as torch.save would: a stored zip, with a pickle that `weights_only=True` accepts."""

import math
import pickle
import struct
from collections.abc import Iterable, Mapping

from ckptforge.recipe.output import Output
from ckptforge.storage.file_names import weights_stem
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.streaming.files import Crc32, Deferred, OutputFile, Piece, Values, storage_order
from ckptforge_workers.tensors import LazyTensor

_ALIGNMENT = 64
_ZIP64_VERSION = 45
_SIZES_FOLLOW_DATA = 0x08
_FIRST_DOS_DATE = 0x21
_SEE_ZIP64 = 0xFFFFFFFF


def torch_weights(checkpoint: Checkpoint, output: Output, tag: str | None) -> list[OutputFile]:
    return [torch_file(f"{weights_stem(checkpoint.config, 'pytorch_model')}.bin", checkpoint.tensors)]


def torch_file(name: str, tensors: Mapping[str, LazyTensor]) -> OutputFile:
    first_names = {tensor: tensor_name for tensor_name, tensor in reversed(list(tensors.items()))}
    keys = {tensor: str(key) for key, tensor in enumerate(sorted(dict.fromkeys(tensors.values()), key=storage_order))}
    archive = _StoredZip()
    archive.add("data.pkl", _state_dict_pickle(tensors, keys))
    archive.add("byteorder", b"little")
    for tensor, key in keys.items():
        archive.add(f"data/{key}", Values(first_names[tensor], tensor, Crc32()))
    archive.add("version", b"3\n")
    return OutputFile(name, archive.close())


def _state_dict_pickle(tensors: Mapping[str, LazyTensor], keys: Mapping[LazyTensor, str]) -> bytes:
    items = b"".join(_text(name) + _tensor(tensor, keys[tensor]) for name, tensor in tensors.items())
    return pickle.PROTO + b"\x02" + pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS + pickle.STOP


def _tensor(tensor: LazyTensor, key: str) -> bytes:
    typed = tensor.dtype.storage
    kind = _global("torch", typed) if typed else _global("torch.storage", "UntypedStorage")
    length = _integer(tensor.numel if typed else tensor.nbytes)
    storage = _tuple([_text("storage"), kind, _text(key), _text("cpu"), length]) + pickle.BINPERSID
    strides = [math.prod(max(1, size) for size in tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    layout = [_integer(0), _tuple(map(_integer, tensor.shape)), _tuple(map(_integer, strides))]
    dtype = [] if typed else [_global("torch", tensor.dtype.name)]
    rebuild = _global("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3")
    return rebuild + _tuple([storage, *layout, pickle.NEWFALSE, no_hooks, *dtype]) + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    encoded = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _integer(number: int) -> bytes:
    if number < 2**31:
        return pickle.BININT + struct.pack("<i", number)
    return pickle.LONG1 + struct.pack("<Bq", 8, number)


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


class _StoredZip:
    """Each checksum follows its data, so nothing is written twice. Always Zip64, so that size changes no layout."""

    def __init__(self) -> None:
        self._pieces: list[Piece] = []
        self._directory: list[Deferred] = []
        self._offset = 0

    def add(self, name: str, content: bytes | Values) -> None:
        path, size, offset = f"archive/{name}".encode(), len(content), self._offset
        crc = content.crc if isinstance(content, Values) and content.crc else Crc32()
        if isinstance(content, bytes):
            crc.update(memoryview(content))
        common = struct.pack("<HHHHH", _ZIP64_VERSION, _SIZES_FOLLOW_DATA, 0, 0, _FIRST_DOS_DATE)
        extra = struct.pack("<HHQQ", 1, 16, 0, 0)
        padding = -(offset + 30 + len(path) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        lengths = struct.pack("<IIIHH", 0, _SEE_ZIP64, _SEE_ZIP64, len(path), len(extra))
        self._append(b"PK\3\4" + common + lengths + path + extra)
        self._append(content)
        self._append(Deferred(24, lambda: b"PK\7\10" + struct.pack("<IQQ", crc.value, size, size)))

        def directory_entry() -> bytes:
            zip64 = struct.pack("<HHQQQ", 1, 24, size, size, offset)
            sizes = struct.pack("<IIIHH", crc.value, _SEE_ZIP64, _SEE_ZIP64, len(path), len(zip64))
            place = struct.pack("<HHHII", 0, 0, 0, 0, _SEE_ZIP64)
            return b"PK\1\2" + struct.pack("<H", _ZIP64_VERSION) + common + sizes + place + path + zip64

        self._directory.append(Deferred(len(directory_entry()), directory_entry))

    def close(self) -> list[Piece]:
        start, count = self._offset, len(self._directory)
        for entry in self._directory:
            self._append(entry)
        end, size = self._offset, self._offset - start
        record = struct.pack("<QHHIIQQQQ", 44, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, start)
        few, short, near = min(count, 0xFFFF), min(size, _SEE_ZIP64), min(start, _SEE_ZIP64)
        self._append(b"PK\6\6" + record + b"PK\6\7" + struct.pack("<IQI", 0, end, 1))
        self._append(b"PK\5\6" + struct.pack("<HHHHIIH", 0, 0, few, few, short, near, 0))
        return self._pieces

    def _append(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self._offset += len(piece)
