"""Two small models, and what a loader would find in a folder."""

import json
from itertools import product

import torch
from safetensors.torch import load

from ckptforge import Recipe
from ckptforge.publication.audit import audit
from ckptforge.publication.barriers import BARRIER
from ckptforge.publication.marker import Fence
from ckptforge_workers.engine.conversion import RunOptions
from tests.support.checks import save_model
from tests.support.crew import convert_unshared

OUT = "s3://models/out"
LAYOUTS = {"one file": {}, "shards": {"max_shard_size": 64}, "torch": {"format": "torch"}}
_NO_SIDE_FILES = ("ckptforge", "model.", "model-", "pytorch_model", "diffusion_")


def model(folder, value, config=None):
    """Models differ in every weight and in a side file, but not in a name or a size."""
    save_model(folder, {name: torch.full((16,), float(value)) for name in "ab"}, config)
    (folder / "merges.txt").write_text(str(value))
    return folder


def with_modules(folder, *modules):
    """As sentence-transformers saves them."""
    (folder / "modules.json").write_text(json.dumps(modules))
    for module in modules:
        save_model(folder / module, {"weight": torch.full((2,), float((folder / "merges.txt").read_text()))})
    return folder


def attempt(source, uri=OUT, fence=None, verify=(), **output):
    recipe = {"source": source, "output": {"uri": uri, "if_exists": "replace", **output}, "verify": list(verify)}
    return convert_unshared(Recipe.parse(recipe), RunOptions(2**24, "cpu", fence=fence or Fence()))


def weight_files(files, prefers_index=False, stem="model"):
    """The bytes that a loader would read. transformers prefers a single file to an index, and diffusers the index."""
    index, single = files.get(f"{stem}.safetensors.index.json"), files.get(f"{stem}.safetensors")
    if index and (prefers_index or not single):
        return [files.get(name) for name in sorted(set(json.loads(index)["weight_map"].values()))]
    return [single or files.get("pytorch_model.bin")]


def assert_unmixed(files, *outputs):
    """One output's weights load. Its side files are all in the folder, and no other's can be read."""
    side = {name for output in outputs for name in output if not name.startswith(_NO_SIDE_FILES)}
    stems = ["model", "diffusion_pytorch_model"] if b"diffusers" in outputs[0].get("config.json", b"") else ["model"]
    for prefers_index, stem in product((False, True), stems):
        [own] = [output for output in outputs if weight_files(output) == weight_files(files, prefers_index, stem)]
        for name in side:
            assert files.get(name) in (own.get(name), BARRIER), name
            assert name not in own or own[name] in files.values(), name


def assert_is_all(store, *, errands=False):
    """The output is whole, and nothing else is left. Only a delete that got no answer leaves its errand."""
    files, found = [name for name in store.contents("out") if not (errands and name.endswith(".errand"))], audit(OUT)
    assert (found.intact, len(files), store.uploads) == (True, found.files + 1, {})


def value_in(files):
    [value] = {value for data in weight_files(files) for tensor in load(data).values() for value in tensor.tolist()}
    return value
