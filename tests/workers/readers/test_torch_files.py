import argparse
import io
import os
import pickle
import warnings
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptforge_workers import convert, load
from tests.support.checks import assert_identical, read_model, refused
from tests.workers.readers.saving import save, saved, weights

both_formats = pytest.mark.parametrize("legacy", [False, True], ids=["zip", "legacy"])
SAVED_DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex32 complex64 "
    "complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 bits8 bits16"
)


@both_formats
@pytest.mark.parametrize("name", [name for name in SAVED_DTYPES.split() if hasattr(torch, name)])
def test_every_dtype_keeps_its_bits(tmp_path, legacy, name):
    dtype = getattr(torch, name)
    raw = (torch.arange(24 * dtype.itemsize) % (2 if dtype == torch.bool else 59)).to(torch.uint8)
    tensor = raw.view(dtype).view(4, 6)
    got = load(save(tmp_path / "m.pt", {"whole": tensor, "transposed": tensor.T}, legacy=legacy))
    assert got["whole"].dtype == got["transposed"].dtype == dtype
    assert torch.equal(got["whole"].view(torch.uint8).flatten(), raw)
    assert torch.equal(got["transposed"].view(torch.uint8).view(6, 4, -1), raw.view(4, 6, -1).transpose(0, 1))


@given(
    axes=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12)), max_size=4),
    offset=st.integers(0, 9),
    legacy=st.booleans(),
)
def test_any_view_reads_as_torch_reads_it(tmp_path_factory, axes, offset, legacy):
    storage = torch.arange(256.0)
    view = storage.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
    path = save(tmp_path_factory.mktemp("view") / "m.pt", {"view": view, "all": storage}, legacy=legacy)
    assert_identical(load(path), torch.load(path))


@both_formats
def test_only_identical_views_are_tied(tmp_path, legacy):
    table = torch.randn(4, 4)
    got = load(save(tmp_path / "m.pt", {"a": table, "b": table.detach(), "c": table.T}, legacy=legacy))
    assert got["a"] is got["b"]
    assert torch.equal(got["c"], table.T)


@both_formats
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_binary_pickle_protocol(tmp_path, legacy, protocol):
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    parameter.note = "an attribute"
    state = weights() | {"größe": parameter}
    wrapper = {"state_dict": state, "args": argparse.Namespace(shape=torch.Size([-1, 3]), seen={1, 2}, big=10**200)}
    assert_identical(load(save(tmp_path / "m.pt", wrapper, legacy=legacy, pickle_protocol=protocol)), state)


def test_a_legacy_pickle_longer_than_the_first_read(tmp_path):
    path = save(tmp_path / "m.pt", {"log": "x" * 3_000_000, "state_dict": weights()}, legacy=True)
    assert_identical(load(path), weights())


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (lambda: torch.eye(3).to_sparse(), "sparse"),
        (lambda: torch.eye(3).to_sparse_csr(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint8), "quantized"),
        (lambda: (torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.quint8), None), "quantized"),
        (lambda: torch.ones(3, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(3)._neg_view(), "negated"),
        (lambda: torch.empty(3, device="meta"), "meta"),
        (lambda: torch.ones(3).as_subclass(Scaled), "Scaled"),
        (lambda: argparse.Namespace(table=torch.ones(3)), "Namespace"),
    ],
)
@both_formats
def test_tensors_whose_bytes_are_not_their_values_are_refused_by_name(tmp_path, make, word, legacy, monkeypatch):
    monkeypatch.setattr(Scaled, "__module__", "argparse")
    monkeypatch.setattr(argparse, "Scaled", Scaled, raising=False)
    with warnings.catch_warnings(action="ignore"):
        path = save(tmp_path / "m.pt", weights() | {"odd.one": make()}, legacy=legacy)
    with refused("unsupported_feature", "odd.one", word):
        load(path)


class Scaled(torch.Tensor):
    pass


def test_offsets_and_sizes_past_4_gib(tmp_path):
    path, size = tmp_path / "huge.pt", 2**32 + 4096
    backing = torch.from_file(str(tmp_path / "backing"), shared=True, size=size, dtype=torch.uint8)
    with torch.serialization.skip_data():  # leaves holes in place of the values
        torch.save({"end": backing[-8:], "after": torch.empty(3, dtype=torch.uint8)}, path)
    reader = torch._C.PyTorchFileReader(str(path))
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"12345678", reader.get_record_offset("data/0") + size - 8)
        os.pwrite(file.fileno(), b"abc", reader.get_record_offset("data/1"))
    assert {name: bytes(tensor.tolist()) for name, tensor in load(path).items()} == {
        "end": b"12345678",
        "after": b"abc",
    }


def _zipped_again(data, compression):
    stream = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(stream, "w", compression) as new:
        new.comment = b"a comment" * 100
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return stream.getvalue()


def test_a_zip_from_another_writer(tmp_path):
    (tmp_path / "m.pt").write_bytes(_zipped_again(saved(weights()), zipfile.ZIP_STORED))
    assert_identical(load(tmp_path / "m.pt"), weights())


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"", "corrupt_checkpoint", "empty"),
        (bytes(500), "corrupt_checkpoint", "zeros"),
        (saved(weights())[:-30], "corrupt_checkpoint", "cut short"),
        (saved(weights()).replace(b"embed", b"embad"), "corrupt_checkpoint", "checksum"),
        (saved(weights(), legacy=True)[:-1], "corrupt_checkpoint", "bytes where"),
        (saved(weights(), legacy=True)[:200], "corrupt_checkpoint", "cut short"),
        (_zipped_again(saved(weights()), zipfile.ZIP_DEFLATED), "unsupported_format", "compression"),
        (b"<!DOCTYPE html><html>Sign in</html>", "unsupported_format", "web page"),
        (b"GGUF" + bytes(100), "unsupported_format", "GGUF"),
        (pickle.dumps(list(range(30))), "unsupported_format", "plain pickle"),
        (saved(torch.ones(3)), "unsupported_format", "no state dict"),
        (saved(torch.nn.Linear(2, 2)), "unsupported_format", "whole pickled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_a_checkpoint_is_named_for_what_it_is(tmp_path, data, code, words):
    (tmp_path / "model.pt").write_bytes(data)
    with refused(code, "model.pt", words):
        load(tmp_path / "model.pt")


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both_formats
def test_a_pickle_is_never_run(tmp_path, legacy):
    trap = tmp_path / "made-by-the-pickle"
    path = save(tmp_path / "m.pt", {"state_dict": weights(), "hook": Payload(trap)}, legacy=legacy)
    convert({"source": path, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), weights())
    assert not trap.exists()
    torch.load(path, weights_only=False)
    assert trap.exists()  # so the payload was a real one


def test_a_pickle_in_distributed_metadata_is_never_run(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "trap")))
    with refused("corrupt_checkpoint", ".metadata"):
        load(tmp_path)
    assert not (tmp_path / "trap").exists()
