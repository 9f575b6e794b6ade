"""A folder with a whole model, and the shards of that or of another."""

import pytest
import torch

from ckptforge_workers import load
from tests.support.checks import assert_identical, refused, save_model
from tests.workers.readers.saving import save_dcp
from tests.workers.steps.kit import build

SHARDED = {"fc.weight": torch.arange(1.0, 13.0).view(4, 3) / 7}


@pytest.fixture
def folder(tmp_path):
    save_dcp(tmp_path / "pytorch_model_fsdp_0", {"model": SHARDED})
    (tmp_path / "trainer_state.json").write_text("{}")
    return tmp_path


def test_a_model_that_was_merged_from_the_shards_is_taken(folder):
    merged = {"fc.weight": SHARDED["fc.weight"].bfloat16()}
    assert_identical(load(save_model(folder, merged)), merged)


@pytest.mark.parametrize(
    "other", [{"fc.weight": -SHARDED["fc.weight"]}, {"fc.weight": torch.ones(2, 3)}, {"conv.weight": torch.ones(2)}]
)
def test_another_runs_model_is_refused_until_one_is_named(folder, other):
    with refused("ambiguous_input", "two runs", "pytorch_model_fsdp_0"):
        load(save_model(folder, other))
    assert_identical(load(folder / "model.safetensors"), other)
    assert_identical(load(folder / "pytorch_model_fsdp_0"), SHARDED)


def test_shards_that_transformers_saved_beside_an_earlier_single_file(tmp_path):
    model = build("LlamaForCausalLM")
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    assert_identical(load(tmp_path), model.state_dict())
    later = build("LlamaForCausalLM", seed=1)
    later.save_pretrained(tmp_path, max_shard_size="10KB")
    with refused("ambiguous_input", "two runs", "model.safetensors.index.json"):
        load(tmp_path)
    assert_identical(load(tmp_path / "model.safetensors.index.json"), later.state_dict())
    model.save_pretrained(tmp_path)  # which deletes the shards, and leaves their index
    assert_identical(load(tmp_path), model.state_dict())
