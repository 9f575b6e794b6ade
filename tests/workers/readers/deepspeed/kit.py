"""The fixtures, and ways to damage a copy of one."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file

from ckptforge.recipe.source import Source
from ckptforge.storage import Storage
from ckptforge_workers import load
from ckptforge_workers.readers.opening import open_source

FIXTURES = Path(__file__).with_name("fixtures")
FUNCTION_LAYER = ("missing_layers",)  # the pipeline has a plain function among its layers


def live_weights(name):
    """What the running engine held when it saved, with floats as float32."""
    return widened(load_file(FIXTURES / name / "live.safetensors"))


def widened(tensors):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def read(folder, allow=FUNCTION_LAYER, **source):
    return load({"uri": str(folder), **source}, dtype="float32", allow=allow)


def opened(folder, **source):
    return open_source(Source(uri=str(folder), **source), Storage())


def copy_of(name, tmp_path):
    """Returns the copy, and its tag's folder."""
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    return folder, next(folder.glob("global_step*"))


@contextmanager
def edited(path):
    """The content of one of this project's own fixtures, saved again afterwards."""
    content = torch.load(path, weights_only=False)
    yield content
    torch.save(content, path)


def random_tensors(shapes, seed=0):
    random = torch.Generator().manual_seed(seed)
    return {f"t{index}.weight": torch.randn(shape, generator=random) for index, shape in enumerate(shapes)}
