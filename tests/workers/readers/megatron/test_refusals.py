import json
import shutil
from contextlib import nullcontext

import pytest
import torch

from ckptforge_workers import convert, load
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.readers.megatron.kit import CONFIGS, FIXTURES, run_of, weights_of, with_config


def source_of(tmp_path, family="mistral", edit=lambda state, name: None, config=(), **layout):
    saved = run_of(family, **layout).save_rank_files(tmp_path / "iter_0000020", edit)
    return with_config(saved, CONFIGS[family], **dict(config))


def adding(name, value):
    return lambda state, _: state["model"].update({name: value})


def test_without_a_config(tmp_path):
    with refused("incomplete_checkpoint", "`base`", "a folder with only config.json"):
        convert({"source": FIXTURES / "mixtral-torch-dist/run", "output": tmp_path})


def test_another_family_can_only_be_read_as_plain_tensors(tmp_path):
    saved = run_of("mistral").save_torch_dist(tmp_path / "release")
    with refused("unsupported_feature", "gemma", "qwen3_moe"):
        load(with_config(saved, CONFIGS["mistral"], model_type="gemma"))
    assert load({"uri": saved, "key": "."})["decoder.layers.mlp.linear_fc1.weight"].shape == (4, 48, 10)


@pytest.mark.parametrize("lost", ["mp_rank_00_000_000", "mp_rank_01_001_001", "mp_rank_00_001_002/model_optim_rng.pt"])
def test_a_missing_rank(tmp_path, lost):
    source = source_of(tmp_path, "mixtral", tensor=2, pipeline=2, expert=3)
    path = tmp_path / "iter_0000020" / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with refused("incomplete_checkpoint", lost):
        load(source)


@pytest.mark.parametrize(
    ("sizes", "lost", "code"),
    [
        ({"pipeline": 2}, "mp_rank_00_001", "incomplete_checkpoint"),
        ({"expert": 3}, "mp_rank_00_002", "shape_mismatch"),
        ({"tensor": 2, "expert_tensor": 2}, "mp_rank_01", "shape_mismatch"),
    ],
)
def test_a_base_does_not_fill_in_for_a_last_rank_that_nothing_records(tmp_path, sizes, lost, code):
    source = source_of(tmp_path, "mixtral", options=None, **sizes)
    save_model(tmp_path / "base", weights_of("mixtral"))
    shutil.rmtree(tmp_path / "iter_0000020" / lost)
    with refused(code):
        load(source)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update(iteration=30), "step 30"),
        (lambda state: setattr(state["args"], "tensor_model_parallel_size", 4), "tensor_model_parallel_size 4"),
        (lambda state: state["model"].pop("decoder.final_layernorm.weight"), "other tensors"),
    ],
)
def test_ranks_of_different_saves(tmp_path, change, words):
    source = source_of(tmp_path, edit=lambda state, name: name == "mp_rank_01" and change(state), tensor=2)
    with refused("corrupt_checkpoint", "mp_rank_01", words):
        load(source)


def test_one_rank_file_is_no_model(tmp_path):
    with refused("incomplete_checkpoint", "Give the folder"):
        load(source_of(tmp_path, tensor=2)["uri"] + "/mp_rank_00/model_optim_rng.pt")


def test_heads_that_fit_every_shape_and_are_wrong(tmp_path):
    config = {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 2}
    with refused("shape_mismatch", "12 attention heads", "24"):
        load(source_of(tmp_path, config=config))


@pytest.mark.parametrize(
    "option",
    [
        {"attention_output_gate": True},
        {"multi_latent_attention": True},
        {"moe_shared_expert_intermediate_size": 8},
        {"moe_router_score_function": "sigmoid"},
        {"moe_router_load_balancing_type": "sinkhorn"},
        {"moe_mlp_glu_interleave_size": 32},
        {"attn_logit_softcapping": 30.0},
        {"rotary_percent": 0.5},
        {"normalization": "LayerNorm"},
        {"swiglu": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_changes_what_tensors_mean(tmp_path, option):
    with refused("unsupported_feature", *option):
        load(source_of(tmp_path, options=option))


def test_expert_ranks_that_wrote_over_each_other(tmp_path):
    with refused("unsupported_feature", "expert_tensor_parallel_size"):
        load(source_of(tmp_path, "mixtral", options={"expert_tensor_parallel_size": 2}))


@pytest.mark.parametrize(
    ("option", "words", "allowance"),
    [
        ({"rotary_base": 500000}, "rope_theta", "other_config"),
        ({"norm_epsilon": 1e-3}, "rms_norm_eps", "other_config"),
        ({"use_rope_scaling": True}, "rope scaling", "other_config"),
        ({"activation_func": {"_call_": False, "_target_": "torch._C._nn.gelu"}}, "hidden_act", "other_config"),
        ({"moe_router_topk": 3}, "num_experts_per_tok", "other_config"),
        ({"moe_router_pre_softmax": True}, "norm_topk_prob", "other_config"),
        ({"seq_length": 64, "window_size": (15, 0)}, "sliding_window", "other_config"),
        ({"vocab_size": 39}, "39 tokens", "cut_tokens"),
        ({"make_vocab_size_divisible_by": 2}, "39 tokens", "cut_tokens"),
    ],
)
def test_a_config_that_means_another_model_must_be_allowed(tmp_path, option, words, allowance):
    source = source_of(tmp_path, "mixtral", options=option)
    with refused("ambiguous_input", words, allowance):
        load(source)
    with pytest.warns(UserWarning, match=allowance):
        assert_identical(load(source, allow=[allowance]), weights_of("mixtral"))


YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
WINDOW = {"seq_length": 64, "window_size": (15, 0)}


@pytest.mark.parametrize(
    ("family", "option", "config", "words"),
    [
        ("mixtral", {"moe_router_pre_softmax": True}, {"norm_topk_prob": False}, "no such field"),
        ("qwen3", {"position_embedding_type": "rope"}, YARN, "rope scaling"),
        ("qwen3", {"position_embedding_type": "yarn", "rotary_scaling_factor": 2.0}, YARN, "factor=2.0"),
        ("qwen3", {"position_embedding_type": "yarn", "rotary_scaling_factor": 4.0}, YARN, None),
        ("qwen3", {"position_embedding_type": "yarn", "yarn_beta_fast": 16.0}, YARN, "beta_fast=16.0"),
        ("qwen3", {"activation_func": {"_target_": "torch.nn.functional.silu"}}, {}, None),
        ("qwen3", {"seq_len_interpolation_factor": None}, {"rope_scaling": {"type": "linear", "factor": 2.0}}, "2.0"),
        ("llama", {"scale_factor": 8, "old_context_len": 8192, "rope_scaling": False}, {}, "rope scaling"),
        ("mistral", WINDOW, {"sliding_window": 16}, None),
        ("mistral", WINDOW | {"window_attn_skip_freq": 2}, {"sliding_window": 16}, "other layers"),
        ("qwen3", WINDOW | {"window_size": None}, {"sliding_window": 16, "use_sliding_window": True}, None),
    ],
)
def test_options_are_held_against_what_transformers_would_do(tmp_path, family, option, config, words):
    source = source_of(tmp_path, family, options=option, config=config)
    with refused("ambiguous_input", words) if words else nullcontext():
        assert_identical(load(source), weights_of(family))


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("decoder.layers.0.mlp.shared_experts.linear_fc1.weight", torch.ones(4, 10), "shared_experts"),
        ("decoder.layers.0.mlp.router.expert_bias", torch.ones(6), "expert_bias"),
        ("decoder.layers.0.mlp.linear_fc2.adapter.linear_in.weight", torch.ones(2, 24), "PEFT"),
        ("decoder.layers.0.mlp.linear_fc2.weight", torch.ones(10, 24).to(torch.float8_e4m3fn), "quantized"),
        ("language_model", {"encoder": {}}, "legacy"),
    ],
)
def test_no_tensor_is_passed_over(tmp_path, name, value, words):
    with refused("unsupported_feature", words):
        load(source_of(tmp_path, edit=adding(name, value)))


def test_a_bias_that_the_config_lacks(tmp_path):
    source = source_of(tmp_path, edit=adding("decoder.layers.0.mlp.linear_fc2.bias", torch.ones(10)))
    with refused("ambiguous_input", "down_proj.bias"):
        convert({"source": source, "output": tmp_path / "out"})


def test_layers_that_predict_further_tokens_are_left_out_when_allowed(tmp_path):
    source = source_of(tmp_path, edit=adding("mtp.layers.0.enorm.weight", torch.ones(10)))
    with refused("ambiguous_input", "mtp.layers.0.enorm.weight"):
        load(source)
    convert({"source": source, "output": tmp_path / "out", "allow": ["unused_tensors"]})
    assert_identical(read_model(tmp_path / "out"), weights_of("mistral"))


def test_a_lost_head_is_not_hidden_by_a_config_that_ties_it(tmp_path):
    with refused("incomplete_checkpoint", "output_layer.weight"):
        load(source_of(tmp_path, "qwen2", options={"untie_embeddings_and_output_weights": True}))


def test_a_quantized_models_config(tmp_path):
    quantized = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    with refused("unsupported_feature", "quantiz"):
        load(source_of(tmp_path, config=quantized))


@pytest.mark.parametrize("lost", ["metadata.json", "common.pt", ".metadata", "__1_0.distcp"])
def test_torch_dist_with_a_file_missing(tmp_path, lost):
    saved = run_of("mistral", tensor=2).save_torch_dist(tmp_path / "release")
    (saved / lost).unlink()
    with refused("incomplete_checkpoint", lost):
        load(with_config(saved, CONFIGS["mistral"]))


def test_torch_dist_without_common_pt_lacks_its_backend(tmp_path):
    shutil.copytree(FIXTURES / "mixtral-torch-dist/run/iter_0000007", tmp_path / "save")
    (tmp_path / "save/metadata.json").unlink()
    with refused("incomplete_checkpoint", "metadata.json"):
        load(tmp_path / "save")


def test_the_state_of_verls_data_loader_is_no_model(tmp_path):
    (tmp_path / "actor/optimizer").mkdir(parents=True)
    torch.save({"generator": torch.zeros(8).byte()}, tmp_path / "data.pt")
    with refused("incomplete_checkpoint", "save_contents"):
        load(tmp_path)


def test_another_backend(tmp_path):
    (tmp_path / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    torch.save({}, tmp_path / "common.pt")
    with refused("unsupported_feature", "zarr"):
        load(tmp_path)


@pytest.mark.parametrize("later", ["rank files", "torch_dist"])
def test_a_step_that_was_saved_again_in_another_layout(tmp_path, later):
    source, again = source_of(tmp_path), run_of("mistral", pipeline=2)
    saved = (again.save_torch_dist if later == "torch_dist" else again.save_rank_files)(tmp_path / "again")
    shutil.copytree(saved, source["uri"], dirs_exist_ok=True)
    with refused("corrupt_checkpoint", "mp_rank_00", "two saves"):
        load(source)


def test_rank_folders_with_only_a_dataloaders_state_are_no_second_save(tmp_path):
    """As --dataloader-save writes them, whatever the format."""
    saved = run_of("mistral").save_torch_dist(tmp_path / "iter_0000020")
    source = with_config(saved, CONFIGS["mistral"])
    expected = load(source)
    (saved / "mp_rank_00").mkdir()
    torch.save({"dataloader_state_dict": {}}, saved / "mp_rank_00" / "train_dataloader_dprank000.pt")
    assert_identical(load(source), expected)
