import pickle
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ckptforge.storage.s3 import S3Store
from ckptforge_workers import convert, load
from tests.support.checks import assert_identical, read_model, refused
from tests.workers.readers.saving import grid, save_dcp, weights

FSDP = Path(__file__).parent / "fixtures/fsdp2-two-ranks"
TABLE = torch.arange(48.0).view(8, 6)


def test_fsdp_with_an_optimizer_matches_torchs_own_converter(tmp_path):
    dcp_to_torch_save(FSDP, tmp_path / "oracle.pt")
    manifest = convert({"source": FSDP, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), torch.load(tmp_path / "oracle.pt")["model"])
    assert (manifest.source_format, manifest.recipe["source"]["key"]) == ("dcp", "model")


@given(
    edges=st.lists(st.sets(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.bool]),
    files=st.integers(1, 3),
)
def test_any_grid_of_chunks(tmp_path_factory, edges, dtype, files):
    tensor = (torch.randn([max(axis) for axis in edges], generator=torch.Generator().manual_seed(0)) * 50).to(dtype)
    state = {"w": tensor, "scalar": torch.tensor(2.5), "empty": torch.empty(0, 3)}
    boxes = {"w": grid(*([0, *sorted(axis)] for axis in edges))}
    assert_identical(load(save_dcp(tmp_path_factory.mktemp("dcp"), state, boxes, thread_count=files)), state)


def test_row_blocks_that_are_cut_at_different_columns(tmp_path):
    boxes = grid([0, 3], [0, 2, 6]) + grid([3, 8], [0, 1, 5, 6]) + grid([8, 8], [0, 6])
    assert_identical(load(save_dcp(tmp_path, {"w": TABLE}, {"w": boxes})), {"w": TABLE})


@pytest.mark.parametrize("odd_row", [0, 4])
def test_chunks_alike_in_all_but_their_strides(tmp_path, odd_row):
    def prepare(chunk, corner):
        return chunk.T.contiguous().T if corner[0] == odd_row else chunk

    assert_identical(load(save_dcp(tmp_path, {"w": TABLE}, {"w": grid([0, 4, 8], [0, 6])}, prepare)), {"w": TABLE})


def test_chunks_larger_than_the_memory_budget(tmp_path):
    state = {"rows": torch.randn(2000, 1000), "columns": torch.randn(1000, 2000)}
    boxes = {"rows": grid([0, 1001, 2000], [0, 1000]), "columns": grid([0, 1000], [0, 999, 2000])}
    convert({"source": save_dcp(tmp_path / "in", state, boxes), "output": tmp_path / "out"}, memory_budget="4MiB")
    assert_identical(read_model(tmp_path / "out"), state)


def test_two_models_need_a_key(tmp_path):
    save_dcp(tmp_path, {"app": {"model": weights(1), "ema": weights(2), "epoch": 3}})
    with refused("ambiguous_input", "app.model", "app.ema"):
        load(tmp_path)
    assert_identical(load({"uri": tmp_path, "key": "app.ema"}), weights(2))


def test_a_model_at_the_top_level_beside_a_flattened_optimizer(tmp_path):
    optimizer = {"state.embed.weight.exp_avg": torch.ones(7, 5), "param_groups.embed.weight.lr": 0.1}
    save_dcp(tmp_path, weights() | {"optimizer": optimizer, "train_state": {"step": torch.tensor(4)}})
    with pytest.warns(UserWarning, match="optimizer, train_state"):
        assert_identical(load(tmp_path), weights())


def test_a_trainer_checkpoint_with_a_sharded_state_dict(tmp_path):
    save_dcp(tmp_path / "checkpoint-3/pytorch_model_fsdp_0", {"model": weights()})
    (tmp_path / "checkpoint-3/config.json").write_text("{}")
    (tmp_path / "checkpoint-3/scheduler.pt").write_bytes(b"")
    convert({"source": tmp_path, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), weights())
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda folder: (folder / ".metadata").unlink(), "incomplete_checkpoint", "hidden"),
        (lambda folder: (folder / "__1_0.distcp").unlink(), "incomplete_checkpoint", "__1_0.distcp"),
        (lambda folder: (folder / "__1_0.distcp").write_bytes(b"x" * 999), "corrupt_checkpoint", "__1_0.distcp"),
        (lambda folder: (folder / ".metadata").rename(folder / "__0.metadata"), "unsupported_feature", "each rank"),
    ],
)
def test_a_damaged_folder(tmp_path, damage, code, words):
    damage(shutil.copytree(FSDP, tmp_path / "in"))
    with refused(code, words):
        load(tmp_path / "in")


def test_a_chunk_that_was_not_the_sample_is_still_checked(tmp_path):
    save_dcp(tmp_path, {"w": TABLE}, {"w": grid([0, 4, 8], [0, 6])})
    data = tmp_path / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"FloatStorage", b"FloatStorace", 1))
    with refused("corrupt_checkpoint", "__0_0.distcp"):
        load(tmp_path)


def _each_place(**values):
    return lambda metadata: [vars(place).update(values) for place in metadata.storage_data.values()]


@pytest.mark.parametrize(
    ("edit", "code", "words"),
    [
        (lambda metadata: metadata.state_dict_metadata["w"].chunks.pop(0), "incomplete_checkpoint", "gaps"),
        (lambda metadata: metadata.state_dict_metadata["w"].chunks.pop(1), "incomplete_checkpoint", "gaps"),
        (lambda metadata: metadata.state_dict_metadata["w"].chunks.pop(2), "incomplete_checkpoint", "gaps"),
        (_each_place(relative_path="../__0_0.distcp"), "corrupt_checkpoint", "outside"),
        (_each_place(transform_descriptors=["stream.zstd/1"]), "unsupported_feature", "compression"),
    ],
)
def test_metadata_that_does_not_give_a_whole_tensor(tmp_path, edit, code, words):
    file = save_dcp(tmp_path, {"w": TABLE}, {"w": grid([0, 2, 4, 8], [0, 6])}) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    edit(metadata)
    file.write_bytes(pickle.dumps(metadata))
    with refused(code, words):
        load(tmp_path)


def test_the_safetensors_serialization_is_refused_by_name(tmp_path):
    with refused("unsupported_feature", "SAFETENSORS"):
        load(save_dcp(tmp_path, weights(), serialization_format=SerializationFormat.SAFETENSORS))


def test_requests_do_not_grow_with_chunks(tmp_path, bucket, monkeypatch):
    state = {f"layers.{layer}.w": torch.randn(32, 4) for layer in range(20)}
    uri = bucket.upload(save_dcp(tmp_path / "in", state, dict.fromkeys(state, grid(range(33), [0, 4]))), "run")
    requests, read_into = [], S3Store.read_into
    monkeypatch.setattr(S3Store, "read_into", lambda *arguments: requests.append(read_into(*arguments)))
    convert({"source": uri, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), state)
    assert len(requests) < 20  # for 640 chunks
