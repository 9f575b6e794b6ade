"""Hundreds of ranks cost neither open files, memory nor a request for each rank's share of each tensor."""

import subprocess
import tracemalloc

import pytest
import torch

from ckptforge.storage.s3 import S3Store
from ckptforge_workers import convert
from tests.support.checks import CKPTFORGE, read_model
from tests.support.synthetic_zero import digest, layer_shapes, write_random_zero3, write_zero
from tests.workers.readers.deepspeed.kit import opened, random_tensors

RANKS, TENSORS = 256, 1000


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return folder, write_random_zero3(folder, layer_shapes(TENSORS, 1e6), RANKS)


def hashes(folder):
    return {name: digest(tensor) for name, tensor in read_model(folder).items()}


def test_256_ranks_convert_with_256_open_files(wide, tmp_path):
    command = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", CKPTFORGE, "convert", wide[0], tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert hashes(tmp_path / "out") == wide[1]


def test_s3_requests_follow_ranks_and_bytes(wide, bucket, tmp_path, monkeypatch):
    requests, read_into = [], S3Store.read_into

    def counted(store, entry, offset, buffers):
        requests.append(entry.uri)
        read_into(store, entry, offset, buffers)

    monkeypatch.setattr(S3Store, "read_into", counted)
    for path in wide[0].glob("*/*.pt"):
        bucket.put(f"run/{path.parent.name}/{path.name}", path.read_bytes())
    convert({"source": f"{bucket.uri}/run", "output": {"uri": tmp_path / "out"}})
    assert hashes(tmp_path / "out") == wide[1]
    assert sum("model_states" in uri for uri in requests) <= 3 * RANKS
    assert len(requests) <= 12 * RANKS  # one for each share would be 1,000 x RANKS


@pytest.mark.parametrize("stage", [2, 3])
def test_adams_moments_are_never_read(stage, tmp_path):
    write_zero(tmp_path / "run", random_tensors([(500, 500)] * 4), stage, 4, groups=2)
    recipe = {"source": tmp_path / "run", "output": {"uri": tmp_path / "out"}}
    assert 4_000_000 <= convert(recipe).stats.bytes_read < 4_050_000


def test_frozen_fragments_take_no_object_for_each_rank(tmp_path):
    frozen = {f"frozen.{index}": torch.ones(40, dtype=torch.bfloat16) for index in range(100)}
    write_zero(tmp_path, random_tensors([(40,)]), 3, 40, frozen=frozen)
    opened(tmp_path)  # fills the cache of pickles, whose size is fixed
    tracemalloc.start()
    try:
        checkpoint = opened(tmp_path)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(checkpoint.tensors) == 101
    assert held < 40 * 100 * 100  # bytes; an object takes several hundred
