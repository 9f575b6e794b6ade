"""Missing, mixed-up and unknown files give an error that names them, never a part of a model."""

import shutil

import pytest
import torch

from tests.support.checks import assert_identical, refused, save_model
from tests.support.synthetic_zero import write_zero
from tests.workers.readers.deepspeed.kit import copy_of, edited, live_weights, opened, random_tensors, read

TENSORS = random_tensors([(5, 3), (7,), (2, 9)])
FROZEN = {"frozen.weight": torch.ones(4, 3, dtype=torch.bfloat16)}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("stage2", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("stage2", "mp_rank_00_model_states.pt"),
        ("stage3", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("stage3", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("stage3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("moe", "layer_0_expert_3_mp_rank_00_model_states.pt"),
        ("pipeline", "layer_04-model_states.pt"),
        ("pipeline", "mp_rank_01_model_states.pt"),
        ("autotp", "mp_rank_01_model_states.pt"),
        ("autotp", "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        ("universal-stage3", "zero/gain/fp32.pt"),
    ],
)
def test_a_missing_file_is_named(name, file, tmp_path):
    folder, tag = copy_of(name, tmp_path)
    (tag / file).unlink()
    with refused("incomplete_checkpoint", file):
        read(folder)


@pytest.mark.parametrize("name", ["stage1-bf16-optimizer", "stage2", "moe", "pipeline", "autotp"])
def test_deleted_rank_files_point_to_the_module(name, tmp_path):
    folder, tag = copy_of(name, tmp_path)
    for path in tag.glob("*optim_states.pt"):
        path.unlink()
    with refused("incomplete_checkpoint", "weights: module"):
        read(folder)
    assert read(folder, weights="module").keys() == live_weights(name).keys()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("stage", "ending"), [(1, "optim"), (2, "optim"), (3, "optim"), (3, "model")])
@pytest.mark.parametrize(("other", "mention"), [({"ranks": 2, "step": 7}, "step 7"), ({"ranks": 3}, "ranks")])
def test_a_file_from_another_save(stage, ending, rank, other, mention, tmp_path):
    tag = write_zero(tmp_path / "run", TENSORS, stage, 2, frozen=FROZEN)
    stray = write_zero(tmp_path / "other", TENSORS, stage, frozen=FROZEN, **other)
    shutil.copy(next(stray.glob(f"*pp_rank_{rank}_*{ending}*")), tag)
    with refused("corrupt_checkpoint", mention, f"pp_rank_{rank}_"):
        read(tag)


@pytest.mark.parametrize("place", ["state", "param_groups", "elastic"])
def test_steps_are_found_where_other_optimizers_count_them(place, tmp_path):
    tag = write_zero(tmp_path, TENSORS, 2, 2)
    for step, path in enumerate(sorted(tag.glob("*optim*")), 40):
        layouts = {"state": {"state": {0: {"step": step}}}, "param_groups": {"param_groups": [{"step": step}]}}
        with edited(path) as content:
            content["optimizer_state_dict"]["base_optimizer_state"] = layouts.get(place, [{"step": step}])
    with refused("corrupt_checkpoint", "step 41", "step 40"):
        read(tag)


def test_pipeline_stages_from_different_steps(tmp_path):
    folder, tag = copy_of("pipeline", tmp_path)
    with edited(tag / "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt") as content:
        content["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1
    with refused("corrupt_checkpoint", "mp_rank_01", "step 4"):
        read(folder)


def test_swapped_rank_files(tmp_path):
    folder, tag = copy_of("stage2", tmp_path)
    first, second = sorted(tag.glob("*optim*"))[:2]
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    with refused("corrupt_checkpoint", "another rank"):
        read(folder)


@pytest.mark.parametrize(
    ("copy", "code"),
    [
        ("bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt", "corrupt_checkpoint"),
        ("zero_pp_rank_1_mp_rank_00_optim_states.pt", "corrupt_checkpoint"),
        ("bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt", "corrupt_checkpoint"),
        ("mp_rank_00_000_model_states.pt", "unsupported_feature"),
    ],
)
def test_a_file_too_many(copy, code, tmp_path):
    tag = write_zero(tmp_path, TENSORS, 2, 2)
    shutil.copy(next(tag.glob("*optim*")), tag / copy)
    with refused(code, copy):
        read(tag)


@pytest.mark.parametrize(
    ("name", "changes", "mention"),
    [
        ("stage3", {"ds_config": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}}, "NVMe"),
        ("stage3", {"ds_config": {"zero_optimization": {"mics_shard_size": 1}}}, "MiCS"),
        ("moe", {"ds_autoep_layers": [{"num_experts": 4}]}, "AutoEP"),
        ("moe", {"mp_world_size": 2}, "MoE"),
        ("autotp", {"universal_checkpoint_info": None}, "Megatron"),
        ("pipeline", {"checkpoint_parallel_dimensions": {"tp_degree": 2}}, "Megatron"),
        ("stage0", {"module": {"language_model": {"weight": torch.ones(1)}}}, "Megatron"),
        ("stage2", {"param_shapes": None}, "earliest releases"),
    ],
)
def test_unknown_layouts_are_refused_by_name(name, changes, mention, tmp_path):
    folder, tag = copy_of(name, tmp_path)
    with edited(min(tag.glob("[mz]*_model_states.pt"))) as states:
        states.update(changes)
    with refused("unsupported_feature", mention):
        read(folder)


def test_marks_of_nvme_and_autoep_outside_the_model_states(tmp_path):
    tag = write_zero(tmp_path, TENSORS, 3, 1)
    with edited(next(tag.glob("*optim*"))) as content:
        content["optimizer_state_dict"]["ds_zero_partition_groups"] = [{}]
    with refused("unsupported_feature", "AutoEP"):
        read(tag)
    (tag / "offloaded_tensors").mkdir()
    with refused("unsupported_feature", "NVMe"):
        read(tag)


@pytest.mark.parametrize(
    ("changes", "mention"),
    [
        ({"parameter_with_sub_params": [{"patterns": ["qkv"]}]}, "fused"),
        ({"autotp_unsupported_parameter_patterns": {"qkv": "why"}}, "does not record"),
        ({"tp_replicated_parameter_patterns": []}, "embed_tokens"),
    ],
)
def test_autotp_cuts_that_are_not_plain(changes, mention, tmp_path):
    folder, tag = copy_of("autotp", tmp_path)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states["universal_checkpoint_info"].update(changes)
    with refused("unsupported_feature", mention):
        read(folder)


def test_autotp_with_general_patterns_and_no_map(tmp_path):
    folder, tag = copy_of("autotp", tmp_path)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states["universal_checkpoint_info"] = {
            "tp_replicated_parameter_patterns": [".*norm", r"model\.embed"],
            "parameter_with_row_parallelism_patterns": [r".*\.(o|down)_proj\.weight"],
        }
    assert_identical(read(folder), live_weights("autotp"))


def test_exclusion_can_be_inspected_but_not_converted(tmp_path):
    tag = write_zero(tmp_path, TENSORS, 2, 2)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states["frozen_param_shapes"] = None
    assert opened(tag).origin.frozen_excluded
    with refused("incomplete_checkpoint", "`base`", "`trainable_only`"):
        read(tag)
    assert_identical(read(tag, trainable_only=True), TENSORS)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        del states["frozen_param_shapes"]  # as in releases that could not exclude
    assert_identical(read(tag), TENSORS)


def test_lora_factors_alone_betray_exclusion_at_stage_1(tmp_path):
    factors = {"fc.lora_A.default.weight": torch.ones(1, 3), "fc.lora_B.default.weight": torch.ones(4, 1)}
    with refused("incomplete_checkpoint", "`base`"):
        read(write_zero(tmp_path / "excluded", factors, 1, 2))
    layer = {"fc.base_layer.weight": FROZEN["frozen.weight"]}
    assert len(read(write_zero(tmp_path / "whole", factors, 1, 2, frozen=layer))) == 3


@pytest.mark.parametrize(("name", "stage"), [("stage2", 2), ("stage1-bf16-optimizer", 1)])
def test_exclusion_is_noticed_when_only_the_configs_path_was_saved(name, stage, tmp_path):
    folder, tag = copy_of(name, tmp_path)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states.update(ds_config="configs/zero.json", frozen_param_shapes=None)
    origin = opened(folder).origin
    assert (origin.facts["stage"], origin.frozen_excluded) == (stage, stage == 2)


def test_model_states_that_are_not_the_masters_rounded(tmp_path):
    tag = write_zero(tmp_path / "run", TENSORS, 2, 2, step=3)
    for step in (3, 1):
        write_zero(tmp_path / str(step), {name: -item for name, item in TENSORS.items()}, 2, 2, step=step)
    shutil.copy(tmp_path / "3/global_step3/mp_rank_00_model_states.pt", tag)  # as if an EMA had been swapped in
    with refused("ambiguous_input", "weights: module"):
        read(tag)
    assert_identical(read(tag, allow=["masters_differ"]), TENSORS)
    shutil.copy(tmp_path / "1/global_step1/mp_rank_00_model_states.pt", tag)
    with refused("corrupt_checkpoint", "mp_rank_00_model_states.pt is from step 1", "step 3"):
        read(tag)


def test_stage_3_model_states_from_before_their_optimizer(tmp_path):
    late, early = (write_zero(tmp_path / str(step), TENSORS, 3, 1, step=step) for step in (3, 1))
    shutil.copy(next(early.glob("*model_states.pt")), late)
    with refused("corrupt_checkpoint", "step 1", "step 3"):
        read(late)


def test_a_trainers_folder_that_another_run_saved_into(tmp_path):
    tag = write_zero(tmp_path, TENSORS, 2, 2)
    (tmp_path / "trainer_state.json").write_text("{}")
    save_model(tmp_path, {name: tensor.bfloat16() for name, tensor in TENSORS.items()})
    assert_identical(read(tmp_path), TENSORS)
    save_model(tmp_path, {name: -tensor for name, tensor in TENSORS.items()})
    with refused("ambiguous_input", "two runs"):
        read(tmp_path)
    assert_identical(read(tag), TENSORS)


def test_a_fresh_optimizer_may_count_fewer_steps(tmp_path):
    tag = write_zero(tmp_path, TENSORS, 2, 2)
    with edited(tag / "mp_rank_00_model_states.pt") as states:
        states["global_steps"] = 500
    assert opened(tag).origin.findings == ()


def test_a_key_is_not_passed_over(tmp_path):
    with refused("tensor_not_found", "'ema'"):
        read(write_zero(tmp_path, TENSORS, 2, 2), key="ema")


def test_weights_that_were_exported_without_gathering(tmp_path):
    placeholders = {"a.weight": torch.empty(0), "b.weight": torch.empty(0), "norm.weight": torch.ones(2)}
    with refused("incomplete_checkpoint", "empty", "a.weight"):
        read(save_model(tmp_path / "exported", placeholders))
    assert_identical(read(write_zero(tmp_path / "truly empty", placeholders, 2, 2)), placeholders)
