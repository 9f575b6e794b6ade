import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptforge_workers import convert, load
from ckptforge_workers.engine.inspection import inspect_source
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.readers.frameworks import LLAMA, MOE, TIED, staged, weights_of, with_base
from tests.workers.readers.saving import save_rank_safetensors


def save_shards(folder, config, mesh=(3, 1), files=2):
    """The mesh cuts rows and columns. Where nothing is left for a rank, its part is empty."""
    state = weights_of(config)
    homes = {name: 1 + number * files // len(state) for number, name in enumerate(state)}
    for rank in range(mesh[0] * mesh[1]):
        place = divmod(rank, mesh[1])
        boxes = {
            name: [tuple(_share(*each) for each in zip(value.shape, mesh, place, strict=False))]
            for name, value in state.items()
            if value.ndim == 2 or place[1] == 0
        }
        save_rank_safetensors(folder, {name: state[name] for name in boxes}, boxes, rank, homes)
    return folder


def _share(size, count, index):
    length = -(-size // count)
    return slice(min(size, index * length), min(size, (index + 1) * length))


@pytest.fixture
def automodel(tmp_path):
    model = save_shards(tmp_path / "run/epoch_0_step_19/model", LLAMA)
    (model / ".hf_metadata").mkdir()
    (model / ".hf_metadata/config.json").write_text(json.dumps(LLAMA))
    (model / ".hf_metadata/tokenizer_config.json").write_text("{}")
    torch.save({"step": 19}, model.parent / "step_scheduler.pt")
    return model


@settings(max_examples=10)
@given(
    config=st.sampled_from([LLAMA, TIED, MOE]),
    mesh=st.tuples(st.integers(1, 5), st.integers(1, 3)),
    files=st.integers(1, 3),
)
def test_any_mesh_and_number_of_files(tmp_path_factory, config, mesh, files):
    folder = tmp_path_factory.mktemp("shards")
    save_shards(folder / "step-5/sharded", config, mesh, files)
    convert({"source": with_base(folder / "step-5", config), "output": folder / "out"})
    assert_identical(read_model(folder / "out"), weights_of(config))


def test_a_run_of_automodel_brings_its_config_and_tokenizer(automodel, bucket):
    source, _ = staged({"uri": str(automodel.parents[1]), "checkpoint": "latest"}, bucket)
    found = inspect_source(source)
    assert (found.facts, found.files) == ({"ranks": 3, "step": 19}, ["config.json", "tokenizer_config.json"])
    assert_identical(load(source), weights_of(LLAMA))


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("shard-00001-*", "gaps"),
        ("shard-00002-model-00002-*", "gaps"),
        ("shard-00003-*", "last ranks"),
        ("shard-00003-model-00002-*", "last ranks"),
        ("shard-*-model-00002-*", "lacks model.layers"),
        (".hf_metadata/config.json", "a folder with only config.json"),
    ],
)
def test_lost_files_are_never_made_up_for(automodel, tmp_path, lost, words):
    for file in automodel.glob(lost):
        file.unlink()
    base = None if "config" in lost else save_model(tmp_path / "base", weights_of(LLAMA, 1), LLAMA)
    with refused("incomplete_checkpoint", words):
        load({"uri": automodel, "base": base})


def test_a_model_that_transformers_cannot_check(tmp_path):
    source = with_base(save_shards(tmp_path / "in", LLAMA), {"model_type": "toy"})
    with refused("incomplete_checkpoint", "all ranks", "allow: [no_config]"):
        load(source)


def test_a_save_that_has_not_ended(automodel):
    (automodel.parent / ".incomplete").touch()
    with refused("incomplete_checkpoint", ".incomplete"):
        load(automodel)


def test_files_of_an_earlier_save(automodel, tmp_path):
    shutil.copytree(save_shards(tmp_path / "earlier", LLAMA, files=1), automodel, dirs_exist_ok=True)
    with refused("corrupt_checkpoint", "of-00001, of-00002"):
        load(automodel)


def test_a_part_that_lost_its_offsets(automodel, tmp_path):
    part = next(automodel.glob("shard-00002-*"))
    (save_model(tmp_path / "plain", weights_of(LLAMA)) / "model.safetensors").replace(part)
    with refused("corrupt_checkpoint", part.name, "DCP_SHARDING_INFO"):
        load(automodel)
