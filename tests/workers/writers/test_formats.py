"""Both writers against the libraries that read their files."""

import json
import math
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from ckptforge_workers import convert, load
from ckptforge_workers.tensors.dtypes import BY_SAFETENSORS_CODE, float4_pairs
from tests.support.checks import assert_identical, read_model, refused, save_model

DTYPES = [dtype.in_torch for dtype in BY_SAFETENSORS_CODE.values() if dtype is not float4_pairs]
NAMES = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1, max_size=8)
RANDOM_BITS = ["non_finite"]
pytestmark = pytest.mark.filterwarnings("ignore:non_finite")
BUDGETS = st.sampled_from([4096, 10_001, 2**27])


@st.composite
def state_dicts(draw, dtypes):
    """Random bits, NaN among them, in any shape; some names tied, and some tensors transposed."""
    tensors = {}
    for name in draw(st.lists(NAMES, min_size=1, max_size=6, unique=True)):
        if tensors and draw(st.integers(0, 3)) == 0:
            tensors[name] = draw(st.sampled_from(list(tensors.values())))
            continue
        dtype, shape = draw(st.sampled_from(dtypes)), draw(st.lists(st.sampled_from([3, 1, 0, 2, 17]), max_size=3))
        seeded = torch.Generator().manual_seed(len(tensors))
        size = (math.prod(shape) + 1) * dtype.itemsize
        bits = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8, generator=seeded)
        tensor = bits.view(dtype)[1:].view(shape)
        tensors[name] = tensor.transpose(0, -1) if draw(st.booleans()) else tensor
    return tensors


def converted(tmp_path_factory, tensors, name, budget):
    folder = tmp_path_factory.mktemp("formats")
    torch.save(tensors, folder / "in.pt")
    convert(
        {"source": folder / "in.pt", "output": folder / name, "allow": RANDOM_BITS}, device="cpu", memory_budget=budget
    )
    return folder / name


def ties(tensors):
    filled = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    return {(a, b) for a in filled for b in filled if filled[a].data_ptr() == filled[b].data_ptr()}


@settings(max_examples=120)
@given(tensors=state_dicts([*DTYPES, torch.complex128]), budget=BUDGETS)
def test_torch_and_zipfile_read_the_torch_output(tmp_path_factory, tensors, budget):
    path = converted(tmp_path_factory, tensors, "out.pt", budget)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for loaded in (
        torch.load(path, weights_only=True),
        torch.load(path, weights_only=True, mmap=True),
        load(path, allow=RANDOM_BITS),
    ):
        assert_identical(loaded, tensors)
        assert list(loaded) == list(tensors)
        assert ties(loaded) == ties(tensors)


@settings(max_examples=120)
@given(tensors=state_dicts(DTYPES), budget=BUDGETS)
def test_the_library_reads_the_safetensors_output(tmp_path_factory, tensors, budget):
    path = converted(tmp_path_factory, tensors, "out.safetensors", budget)
    assert_identical(load_file(path), tensors)
    assert_identical(load(path, allow=RANDOM_BITS), tensors)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize(("name", "read"), [("out.safetensors", load_file), ("out.pt", torch.load)])
def test_packed_floats_keep_their_shape(tmp_path, name, read):
    bits = torch.arange(6, dtype=torch.uint8).view(2, 3)
    source = save_model(tmp_path / "in", {"w": bits.view(torch.float4_e2m1fn_x2)})
    convert({"source": source, "output": {"uri": tmp_path / name, "dtype": "float16"}})
    assert torch.equal(read(tmp_path / name)["w"].view(torch.uint8), bits)


@pytest.mark.parametrize(
    ("tensors", "code", "words"),
    [
        ({"w": torch.ones(2, dtype=torch.complex128)}, "unsupported_feature", "format: torch"),
        ({"__metadata__": torch.ones(2)}, "invalid_recipe", "__metadata__"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path_factory, tensors, code, words):
    with refused(code, words):
        converted(tmp_path_factory, tensors, "out", 4096)


@given(sizes=st.lists(st.integers(0, 50), min_size=1, max_size=8), most=st.integers(1, 300))
def test_shards_keep_to_their_size_and_the_index_finds_every_tensor(tmp_path_factory, sizes, most):
    tensors = {f"t{number}": torch.randn(size) for number, size in enumerate(sizes)}
    folder = tmp_path_factory.mktemp("shards")
    output = {"uri": folder / "out", "max_shard_size": most}
    convert({"source": save_model(folder / "in", tensors), "output": output})
    assert_identical(read_model(folder / "out"), tensors)
    shards = {path.name: load_file(path) for path in sorted((folder / "out").glob("*.safetensors"))}
    for shard in shards.values():
        filled = [tensor.nbytes for tensor in shard.values() if tensor.nbytes]
        assert sum(filled) <= most or len(filled) == 1
    index = folder / "out/model.safetensors.index.json"
    if len(shards) == 1:
        assert (list(shards), index.exists()) == (["model.safetensors"], False)
        return
    assert list(shards) == [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    homes = {name: file for file, shard in shards.items() for name in shard}
    assert json.loads(index.read_text()) == {"metadata": {"total_size": 4 * sum(sizes)}, "weight_map": homes}
