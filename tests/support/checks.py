"""Assertions and small helpers that many tests share."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptforge import ConversionError
from tests.support.servers import ROOT

EXAMPLE = ROOT / "examples/zero3-llama"
EXAMPLE_WEIGHTS = ROOT / "examples/zero3-llama-trained-weights.safetensors"
CKPTFORGE = str(Path(sys.executable).with_name("ckptforge"))


@contextmanager
def refused(code, *mentions):
    with pytest.raises(ConversionError) as caught:
        yield caught
    assert caught.value.code == code, caught.value.message
    for words in mentions:
        assert words in caught.value.message


def save_model(folder, tensors, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_model(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_identical(got, want):
    """The same names, dtypes, shapes and bits."""
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(_bytes(got[name]), _bytes(tensor)), name


def _bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def run_cli(*arguments, **options):
    return subprocess.run([CKPTFORGE, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
