"""Universal checkpoints, as ds_to_universal.py writes them: a folder for each parameter."""

import math

from ckptforge_workers.readers.deepspeed.fields import Field, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles, not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.tensors import LazyTensor, reshape


class UniversalFiles:
    """Every model-parallel rank is given the same, whole tensors."""

    def __init__(self, files: TagFiles) -> None:
        self._files, self._zero = files, files.folder.folder("zero")
        self._read: Tensors = {}

    def masters(self, states: ModelStates, part: int) -> Tensors:
        if not states.groups:
            raise states.too_old()
        names = [name for name in states.trained if name not in self._read]
        tensors = self._files.folder.read_each(lambda name: self._read_one(name, states), names)
        self._read |= dict(zip(names, tensors, strict=True))
        return {name: self._read[name] for name in states.trained}

    def _read_one(self, name: str, states: ModelStates) -> LazyTensor:
        folder = self._zero.folder(name) if self._zero else None
        file = folder.file("fp32.pt") if folder else None
        if file is None:
            raise self._files.missing([f"zero/{name}/fp32.pt"], "Run ds_to_universal.py again.")
        root = Field.root(TorchFile(file))
        tensor, shape = (root["param"] or root).tensor(), states.trained[name]
        if tensor.numel == math.prod(shape) and (tensor.ndim <= 1 or tensor.shape == shape):
            return reshape(tensor, shape)  # stage 3's are flat
        joined = states.parts > 1 and states.root["module"] and tensor.ndim == len(shape)
        if not joined or tensor.numel < math.prod(shape):
            raise not_one_save(f"{file.uri} is {list(tensor.shape)}, but {states.file.name} lists {list(shape)}.")
        return tensor
