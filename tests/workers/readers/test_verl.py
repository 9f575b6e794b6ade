import json
import shutil

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._shard_utils import _create_chunk_sharded_tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from ckptforge_workers import convert, load
from ckptforge_workers.engine.inspection import inspect_source
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.support.ranks import save_like_verl
from tests.workers.readers.frameworks import FIXTURES, LLAMA, TIED, staged, weights_of, with_base

UNKNOWN = {"model_type": "toy"}


def spread(weights, placements=None):
    def on(mesh):
        cuts = placements or [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
        return {name: distribute_tensor(value, mesh, cuts, src_data_rank=None) for name, value in weights.items()}

    return on


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two rows of two ranks. Step 10 was still being written."""
    run = tmp_path_factory.mktemp("verl") / "run"
    for step in (2, 9):
        role = run / f"global_step_{step}/actor"
        save_like_verl(role, (2, 2), spread(weights_of(LLAMA, step)), LLAMA, step)
        (role / "optim_world_size_4_rank_0.pt").write_text("unread")
        torch.save({"order": torch.ones(9)}, role.parent / "data.pt")
    (run / "global_step_10/actor").mkdir(parents=True)
    (run / "latest_checkpointed_iteration.txt").write_text("9")
    return run


@pytest.fixture
def actor(run, tmp_path):
    return shutil.copytree(run / "global_step_9/actor", tmp_path / "actor")


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    mesh=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([None, 0, 0, 1, 2])), min_size=1, max_size=3),
)
def test_any_mesh_and_uneven_shares(tmp_path_factory, shape, mesh):
    weights = {"w.weight": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
    placements = [Replicate() if axis is None else Shard(axis % len(shape)) for _, axis in mesh]
    folder = tmp_path_factory.mktemp("verl")
    save_like_verl(folder, [count for count, _ in mesh], spread(weights, placements), UNKNOWN)
    assert_identical(load(folder), weights)


@pytest.mark.parametrize(("rows", "mesh"), [(12, (2, 3)), (10, (3, 2)), (4, (3, 2))])
def test_fsdp_on_top_of_tensor_parallelism(tmp_path, rows, mesh):
    weights = {"0.weight": torch.randn(rows, 6), "1.weight": torch.randn(rows, 6)}

    def on(mesh):
        model = torch.nn.Sequential(*(torch.nn.Linear(6, rows, bias=False) for _ in weights))
        for axis, layer in enumerate(model):
            share = distribute_tensor(weights[f"{axis}.weight"], mesh["fsdp"], [Shard(axis)], src_data_rank=None)
            layer.weight = torch.nn.Parameter(share)
        return fully_shard(model, mesh=mesh["ddp"]).state_dict()

    assert_identical(load(save_like_verl(tmp_path, mesh, on, UNKNOWN)), weights)


@pytest.mark.parametrize("world", [1, 3, 5])
def test_sharded_tensors_with_a_head_that_is_a_copy(tmp_path, world):
    weights = weights_of(TIED)

    def on(_mesh):
        whole = weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}
        place = dist.get_rank(), world, 1, dist.group.WORLD, torch.device("cpu")
        return {name: _create_chunk_sharded_tensor(value, *place) for name, value in whole.items()}

    manifest = convert({"source": save_like_verl(tmp_path / "in", (world,), on, TIED), "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), weights)
    assert manifest.model.left_out == ["lm_head.weight"]


def test_what_verl_saved_with_an_older_torch():
    folder = FIXTURES / "verl-torch-2.6"
    assert_identical(load(folder / "actor"), load_file(folder / "expected.safetensors"))


@pytest.mark.parametrize(
    ("inner", "checkpoint", "step"),
    [("", None, 9), ("", "latest", 9), ("", 2, 2), ("global_step_2", None, 2), ("global_step_2/actor", None, 2)],
)
def test_any_folder_on_the_way_to_the_actor(run, inner, checkpoint, step):
    source = {"uri": str(run / inner), "checkpoint": checkpoint}
    assert_identical(load(source), weights_of(LLAMA, step))
    found = inspect_source(source)
    assert (found.facts, found.check) == ({"FSDP": 2, "ranks": 4, "step": step}, "loads whole as LlamaForCausalLM")


@pytest.mark.parametrize(("text", "code"), [("7", "incomplete_checkpoint"), ("nine", "corrupt_checkpoint")])
def test_a_tracker_that_names_no_save(tmp_path, text, code):
    (tmp_path / "global_step_9").mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(text)
    with refused(code, "latest_checkpointed_iteration.txt", "global_step_9"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "replacement", "code", "words"),
    [
        ("model_world_size_4_rank_3.pt", None, "incomplete_checkpoint", "model_world_size_4_rank_3.pt"),
        ("model_world_size_4_rank_1.pt", "model_world_size_4_rank_1.pt", "corrupt_checkpoint", "different steps"),
        ("extra_state_world_size_4_rank_1.pt", "extra_state_world_size_4_rank_1.pt", "corrupt_checkpoint", "step 2"),
        ("huggingface/config.json", None, "incomplete_checkpoint", "a folder with only config.json"),
    ],
)
def test_a_file_that_is_missing_or_of_another_step(run, actor, name, replacement, code, words):
    (actor / name).unlink()
    if replacement:
        shutil.copy(run / "global_step_2/actor" / replacement, actor / name)
    with refused(code, words):
        load(actor)


def test_one_rank_under_the_name_of_another(actor):
    for rank in (1, 3):
        shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / f"model_world_size_4_rank_{rank}.pt")
    with refused("incomplete_checkpoint", "gaps"):
        load(actor)


def test_a_flipped_bit_fails_its_checksum(actor):
    file, norm = actor / "model_world_size_4_rank_1.pt", weights_of(LLAMA, 9)["model.norm.weight"]
    values = norm[12:].view(torch.uint8).numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))
    with refused("corrupt_checkpoint", file.name, "checksum"):
        load(actor)


def test_files_left_by_another_number_of_ranks(actor):
    shutil.copy(actor / "model_world_size_4_rank_0.pt", actor / "model_world_size_8_rank_0.pt")
    assert_identical(load(actor), weights_of(LLAMA, 9))
    (actor / "fsdp_config.json").unlink()
    with refused("ambiguous_input", "4, 8 ranks"):
        load(actor)


def test_a_run_that_saved_only_the_gathered_model(actor):
    for file in actor.glob("model_*.pt"):
        file.unlink()
    with refused("incomplete_checkpoint", "save_contents"):
        load(actor)
    assert_identical(load(save_model(actor / "huggingface", weights_of(LLAMA)).parent), weights_of(LLAMA))


def test_pending_sums_are_refused_by_name(tmp_path):
    save_like_verl(tmp_path, (2,), lambda mesh: {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, UNKNOWN)
    with refused("unsupported_feature", "Partial"):
        load(tmp_path)


@pytest.mark.parametrize("factors_only", [False, True])
def test_a_lora_run_merges_and_exports_as_peft_does(tmp_path, factors_only):
    def base():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
        model.load_state_dict(weights_of(LLAMA))
        return model

    lora = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base(), lora)
    state = {name: value for name, value in model.state_dict().items() if "lora_" in name or not factors_only}
    actor = save_like_verl(tmp_path / "actor", (2,), spread(state), LLAMA)
    (actor / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 12, "task_type": "CAUSAL_LM"}))
    convert({"source": actor, "output": {"uri": tmp_path / "adapter", "format": "peft"}})
    merged = model.merge_and_unload().state_dict()
    reloaded = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    torch.testing.assert_close(reloaded.merge_and_unload().state_dict(), merged)

    recipe = {"source": {"uri": actor}, "steps": [{"op": "merge_lora"}], "output": tmp_path / "out"}
    if factors_only:
        with refused("tensor_not_found", "give the source a `base`"):
            convert(recipe)
        recipe["source"]["base"] = save_model(tmp_path / "base", base().state_dict(), LLAMA)
    convert(recipe)
    torch.testing.assert_close(read_model(tmp_path / "out"), dict(merged))


def test_a_base_gives_the_config(actor, tmp_path):
    shutil.rmtree(actor / "huggingface")
    manifest = convert({"source": with_base(actor, LLAMA), "output": tmp_path / "out"})
    assert manifest.check.model_class == "LlamaForCausalLM"


def test_staging_takes_one_step_without_its_optimizer(run, bucket):
    source, names = staged({"uri": str(run)}, bucket)
    ranks = {f"{kind}_world_size_4_rank_{rank}.pt" for kind in ("model", "extra_state") for rank in range(4)}
    assert names == {"latest_checkpointed_iteration.txt", "fsdp_config.json", "config.json", *ranks}
    assert_identical(load(source), weights_of(LLAMA, 9))
