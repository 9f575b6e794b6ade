"""A file written by torch.save."""

from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge_workers.readers.sniffing import sniff
from ckptforge_workers.readers.torch_pickle import TensorRef, load_torch_pickle
from ckptforge_workers.readers.zips import Zip
from ckptforge_workers.tensors import LazyTensor, Stored, strided
from ckptforge_workers.tensors.layout import span


class TorchFile:
    """`root` is the saved object, with a `TensorRef` in place of each tensor."""

    def __init__(self, file: File) -> None:
        self.file = file
        sniff(file)
        self._zip = Zip(file)
        pickles = [name for name in self._zip.entries if name.partition("/")[2] == "data.pkl"]
        self._top = pickles[0].removesuffix("data.pkl") if len(pickles) == 1 else None
        if self._top is None or f"{self._top}constants.pkl" in self._zip.entries:
            raise ConversionError("unsupported_format", f"{file.uri} is a zip, but not one that torch.save wrote.")
        self.root: Any = load_torch_pickle(self._zip.read(pickles[0], limits.PICKLE_BYTES), file.uri)[0]
        order = self._zip.entries.get(f"{self._top}byteorder")
        if order and order.size != len("little"):
            raise ConversionError("unsupported_format", f"{file.uri} was saved on a big-endian machine.")
        self._bound: dict[TensorRef, LazyTensor] = {}

    def tensor(self, ref: TensorRef) -> LazyTensor:
        """Equal references give one object, which is what a tie is."""
        if 0 in ref.shape:
            return Stored(self.file, 0, ref.shape, ref.dtype)
        if ref not in self._bound:
            self._bound[ref] = self._bind(ref)
        return self._bound[ref]

    def _bind(self, ref: TensorRef) -> LazyTensor:
        name = f"{self._top}data/{ref.storage.key}"
        entry = self._zip.entries.get(name)
        size = ref.storage.numel * ref.storage.dtype.itemsize
        if not entry or entry.size != size or (ref.offset + span(ref.shape, ref.strides)) * ref.dtype.itemsize > size:
            message = f"{self.file.uri} is damaged: storage {ref.storage.key[:40]} is missing or of the wrong size."
            raise ConversionError("corrupt_checkpoint", message)
        storage = Stored(self.file, self._zip.data_offset(name), (size // ref.dtype.itemsize,), ref.dtype)
        return strided(storage, ref.offset, ref.shape, ref.strides)
