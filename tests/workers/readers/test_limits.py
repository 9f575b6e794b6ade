"""Where reaching a limit would take too long, the test lowers it."""

import json
import pickle
import struct

import pytest
import torch

from ckptforge import limits
from ckptforge_workers import load, plan
from ckptforge_workers.readers.torch_save.torch_pickle import load_torch_pickle
from tests.support.checks import refused, save_model
from tests.workers.readers.saving import grid, save, save_dcp, weights

INPUTS = {
    "zip": lambda folder: save(folder / "m.pt", weights()),
    "legacy": lambda folder: save(folder / "m.pt", weights(), legacy=True),
    "safetensors": lambda folder: save_model(folder, weights(), {"model_type": "toy"}),
    "dcp": lambda folder: save_dcp(folder, weights(), {"embed.weight": grid([0, 3, 7], [0, 5])}),
}


@pytest.mark.parametrize(
    ("limit", "value", "kinds"),
    [
        ("HEADER_BYTES", 100, "zip safetensors"),
        ("PICKLE_BYTES", 100, "zip legacy"),
        ("DCP_METADATA_BYTES", 100, "dcp"),
        ("CORNERS", 3, "dcp"),
        ("PICKLE_OBJECTS", 50, "legacy"),
        ("DCP_PICKLE_OBJECTS", 50, "dcp"),
        ("DCP_CHUNKS", 3, "dcp"),
        ("TENSORS", 2, "zip legacy safetensors dcp"),
        ("NAME_LENGTH", 10, "zip safetensors"),
        ("OUTPUT_BYTES", 100, "safetensors"),
    ],
)
def test_a_lowered_limit(tmp_path, monkeypatch, limit, value, kinds):
    sources = [INPUTS[kind](tmp_path / kind) for kind in kinds.split()]
    monkeypatch.setattr(limits, limit, value)
    for source in sources:
        with refused("limit_exceeded", str(value)):
            plan({"source": source})


def test_the_number_of_output_files(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "OUTPUT_FILES", 2)
    with refused("limit_exceeded"):
        plan({"source": save_model(tmp_path, weights()), "output": {"max_shard_size": 1}})


def test_the_number_of_shards(tmp_path):
    save(tmp_path / "m-000001-of-999999.bin", weights())
    with refused("limit_exceeded", "shards"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "head", "size"),
    [("model.safetensors", struct.pack("<Qc", 2**31, b"{"), 2**32), ("config.json", b"{", limits.JSON_BYTES + 1)],
)
def test_huge_metadata_is_refused_unread(tmp_path, name, head, size):
    with (save_model(tmp_path, weights()) / name).open("wb") as file:
        file.write(head)
        file.truncate(size)
    with refused("limit_exceeded", name):
        plan({"source": tmp_path})


def test_a_tiny_file_that_expands_without_bound(tmp_path):
    with refused("limit_exceeded"):
        plan({"source": save(tmp_path / "m.pt", {"w": torch.ones(1).expand(2**25, 2**25)})})


def test_one_piece_too_large_for_memory(tmp_path):
    with refused("limit_exceeded", "memory"):
        plan({"source": save(tmp_path / "m.pt", {"w": torch.ones(2, 1).expand(2, 2**36)})})


def test_dimensions(tmp_path):
    assert load(save(tmp_path / "m.pt", {"w": torch.ones([1] * 16)}))["w"].ndim == 16
    with refused("limit_exceeded", "m.pt", "dimensions"):
        load(save(tmp_path / "m.pt", {"w": torch.ones([1] * 17)}))


@pytest.mark.parametrize("key", ["inner", ""])
def test_nesting_in_a_pickle(tmp_path, key):
    value = weights()
    for _ in range(70):
        value = {key: value}
    with refused("limit_exceeded", "nested"):
        load(save(tmp_path / "m.pt", value))


@pytest.mark.parametrize("depth", [70, 100_000])
def test_nesting_in_json(tmp_path, depth):
    (save_model(tmp_path, weights()) / "config.json").write_text('{"a":' * depth + "1" + "}" * depth)
    with refused("limit_exceeded", "config.json", "nested"):
        plan({"source": tmp_path})


def test_shared_containers_that_multiply(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 1000)
    harmless, multiplied = [0], [torch.ones(2)]
    for _ in range(50):
        harmless, multiplied = [harmless, harmless], [multiplied, multiplied]
    harmless.append(harmless)
    assert load(save(tmp_path / "m.pt", {"state_dict": weights(), "log": harmless})).keys() == weights().keys()
    with refused("limit_exceeded"):
        load(save(tmp_path / "m.pt", weights() | {"many": multiplied}))


def test_a_key_nested_deeply_enough_to_overflow_the_stack_if_hashed():
    root, _ = load_torch_pickle(b"})" + pickle.TUPLE1 * 300_000 + b"K\7s.", "m.pt")
    assert list(root.values()) == [7]


@pytest.mark.parametrize("claim", [b"Nr\xff\xff\xff\x7f.", b"\x8e" + b"\xff" * 7 + b"\x7f.", b"X\xff\xff\xff\xff."])
def test_sizes_that_a_pickle_only_claims(claim):
    with refused("corrupt_checkpoint", "m.pt"):
        load_torch_pickle(claim, "m.pt")


@pytest.mark.parametrize("offsets", [[[0, 4], [0, 4]], [[0, 4], [8, 12]], [[0, 4], [4, 12]], [[4, 0], [4, 8]]])
def test_safetensors_offsets_must_tile_the_file(tmp_path, offsets):
    entries = [{"dtype": "F32", "shape": [1], "data_offsets": pair} for pair in offsets]
    header = json.dumps(dict(zip("ab", entries, strict=True))).encode()
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(12))
    with refused("corrupt_checkpoint", "m.safetensors"):
        load(tmp_path)
