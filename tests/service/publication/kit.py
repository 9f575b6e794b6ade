"""Two small models, and what a loader would find in a folder."""

import json

import torch
from safetensors.torch import load

from ckptforge import Recipe
from ckptforge.publication.marker import Fence
from ckptforge_workers.engine import conversion
from ckptforge_workers.engine.conversion import RunOptions
from tests.support.checks import save_model

OUT = "s3://models/out"
LAYOUTS = {"one file": {}, "shards": {"max_shard_size": 64}, "torch": {"format": "torch"}}


def model(folder, value, config=None):
    """Models differ in every weight and in a side file, but not in a name or a size."""
    save_model(folder, {name: torch.full((16,), float(value)) for name in "ab"}, config)
    (folder / "merges.txt").write_text(str(value))
    return folder


def attempt(source, uri=OUT, fence=None, verify=(), **output):
    recipe = {"source": source, "output": {"uri": uri, "if_exists": "replace", **output}, "verify": list(verify)}
    return conversion.convert(Recipe.parse(recipe), RunOptions(2**24, "cpu", fence=fence or Fence()))


def weight_files(files, prefers_index=False, stem="model"):
    """The bytes that a loader would read. transformers prefers a single file to an index, and diffusers the index."""
    index, single = files.get(f"{stem}.safetensors.index.json"), files.get(f"{stem}.safetensors")
    if index and (prefers_index or not single):
        return [files.get(name) for name in sorted(set(json.loads(index)["weight_map"].values()))]
    return [single or files.get("pytorch_model.bin")]


def value_in(files):
    [value] = {value for data in weight_files(files) for tensor in load(data).values() for value in tensor.tolist()}
    return value
