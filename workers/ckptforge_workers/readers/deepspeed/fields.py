"""Checked access to pickled states, which may hold anything under any key."""

from typing import Any, TypeVar

from ckptforge.errors import ConversionError
from ckptforge_workers.readers.torch_save.pickles import Stub
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef, as_shape
from ckptforge_workers.tensors import LazyTensor, Shape, Stored

T = TypeVar("T")
Shapes = dict[str, Shape]
Tensors = dict[str, LazyTensor]


class Field:
    """A value in a saved file. Asking for it as what it is not gives `corrupt_checkpoint`, with its path."""

    def __init__(self, saved: TorchFile, value: Any, path: str = "") -> None:
        self.saved, self._path = saved, path
        self.value = value.entries if isinstance(value, Stub) and value.entries else value

    @classmethod
    def root(cls, saved: TorchFile) -> "Field":
        return cls(saved, saved.root)

    def __getitem__(self, key: str | int) -> "Field":
        """An entry of a dict. It is absent if this is not a dict, or lacks the key."""
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return Field(self.saved, value, f"{self._path}.{key}" if self._path else str(key))

    def __bool__(self) -> bool:
        """Whether it is present."""
        return self.value is not None

    def damaged(self, expected: str) -> ConversionError:
        what = f"`{self._path[:200]}`" if self._path else "its content"
        message = f"{self.saved.file.uri} is not as DeepSpeed writes it: {what} should be {expected}."
        return ConversionError("corrupt_checkpoint", f"{message} Copy the file again.")

    def _as(self, kind: type[T], expected: str) -> T:
        if not isinstance(self.value, kind):
            raise self.damaged(expected)
        return self.value

    def text(self) -> str:
        return self._as(str, "a name")

    def count(self, least: int = 0) -> int:
        if type(self.value) is not int or not least <= self.value < 2**63:
            raise self.damaged(f"a whole number of at least {least}")
        return self.value

    def shape(self) -> Shape:
        try:
            return as_shape(self.value)
        except ValueError:
            raise self.damaged("a shape") from None

    def tensor(self) -> LazyTensor:
        return self.saved.tensor(self._as(TensorRef, "a tensor"))

    def flat(self) -> Stored:
        """One rank's contiguous part of something."""
        tensor = self.tensor()
        if not isinstance(tensor, Stored):
            raise self.damaged("a contiguous tensor")
        return Stored(tensor.file, tensor.offset, (tensor.numel,), tensor.dtype, tensor.checksum)

    def elements(self) -> list["Field"]:
        """The items of a list; none if it is absent."""
        if not isinstance(self.value, list | tuple | None):
            raise self.damaged("a list")
        return [Field(self.saved, item, f"{self._path}[{index}]") for index, item in enumerate(self.value or ())]

    def named(self) -> dict[str, "Field"]:
        """The entries of a dict with names for keys; none if it is absent."""
        names = self._as(dict, "a dict") if self else {}
        if not all(isinstance(name, str) for name in names):
            raise self.damaged("keyed by names")
        return {name: self[name] for name in names}

    def shapes(self) -> Shapes:
        return {name: field.shape() for name, field in self.named().items()}
