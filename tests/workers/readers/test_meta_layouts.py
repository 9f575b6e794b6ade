"""torchtitan's checkpoints and Meta's. The fixtures were saved by torchtitan 0.4 and from Meta's model class."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from ckptforge_workers import convert, load
from ckptforge_workers.engine.inspection import inspect_source
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.readers.frameworks import FIXTURES, LLAMA, MOE, TIED, staged, weights_of, with_base
from tests.workers.readers.saving import grid, save, save_dcp

_NAMES = {"embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
_NAMES |= {"post_attention_layernorm": "ffn_norm", "mlp.gate.": "moe.router.gate.", "mlp.experts": "moe.experts"}
_NAMES |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "self_attn": "attention"}
_NAMES |= {f"{letter}_proj": f"w{letter}" for letter in "qkvo"}
PARAMS = {"dim": 24, "n_layers": 2, "n_heads": 12, "n_kv_heads": 6, "head_dim": 4, "vocab_size": -1, "norm_eps": 1e-5}


def as_meta(config, seed=0):
    state = {}
    for name, value in weights_of(config, seed).items():
        if config["model_type"] == "llama" and re.search("[qk]_proj", name):
            value = value.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        for theirs, ours in _NAMES.items():
            name = name.removeprefix("model.").replace(theirs, ours)
        state[name] = value
    for name in [name for name in state if ".experts.0." in name]:
        experts = [state.pop(name.replace("experts.0", f"experts.{at}")) for at in range(config["num_experts"])]
        state[name.replace("experts.0", "experts").removesuffix(".weight")] = torch.stack(experts)
    return state


def fused(state):
    """As torchtitan 0.4 keeps it."""
    state = {name.replace("output.", "lm_head.").replace("moe.", "feed_forward."): it for name, it in state.items()}
    for layer in ("layers.0", "layers.1"):
        groups = [state.pop(f"{layer}.attention.w{letter}.weight").unflatten(0, (6, -1)) for letter in "qkv"]
        state[f"{layer}.attention.qkv_linear.wqkv.weight"] = torch.cat(groups, 1).flatten(0, 1)
        block = f"{layer}.feed_forward"
        if f"{block}.w1.weight" in state:
            state[f"{block}.w13.weight"] = torch.stack([state.pop(f"{block}.w{at}.weight") for at in "13"])
        else:
            state[f"{block}.routed_experts.w2.weight"] = state.pop(f"{block}.experts.w2")
            halves = [state.pop(f"{block}.experts.w{at}") for at in "13"]
            state[f"{block}.routed_experts.w13.weight"] = torch.stack(halves, 1)
    return state


def save_titan(folder, state, ranks=1, axis=0):
    def boxes(shape):
        cut = axis % len(shape)
        edges = {*range(0, shape[cut], -(-shape[cut] // ranks)), shape[cut]}
        return grid(*(sorted(edges) if at == cut else [0, size] for at, size in enumerate(shape)))

    training = {"train_state": {"step": 20}, "dataloader": {"buffer": torch.ones(5)}, "ema": {"w": torch.ones(2, 2)}}
    return save_dcp(folder, state | training, {name: boxes(value.shape) for name, value in state.items()})


def save_meta(folder, ranks, embedding_axis=0, seed=0, params=PARAMS):
    for rank in range(ranks):
        part = {"rope.freqs": torch.ones(2)}
        for name, value in as_meta(LLAMA, seed).items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            count = min(ranks, 6) if re.search(r"\.w[kv]\.", name) else ranks
            part[name] = value if value.ndim == 1 else value.chunk(count, axis)[rank * count // ranks].clone()
        save(folder / f"consolidated.{rank:02}.pth", part)
    if params:
        (folder / "params.json").write_text(json.dumps(params))
    return folder


@pytest.mark.parametrize(
    ("name", "format", "facts"),
    [("titan-0.4", "torchtitan", {"ranks": 3, "step": 10}), ("meta-llama3", "meta", {"TP": 2})],
)
def test_what_the_real_tools_saved(tmp_path, name, format, facts):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "in", ignore=shutil.ignore_patterns("expected.*"))
    found = inspect_source({"uri": str(folder)})
    assert (found.format, found.facts) == (format, facts)
    with refused("incomplete_checkpoint", "`base`", "a folder with only config.json"):
        load(folder)
    with pytest.warns(UserWarning, match="no_config"):
        assert "tok_embeddings.weight" in load(folder, allow=["no_config"])
    manifest = convert({"source": {"uri": folder, "base": folder / "base"}, "output": tmp_path / "out"})
    assert_identical(read_model(tmp_path / "out"), load_file(FIXTURES / name / "expected.safetensors"))
    assert (manifest.check.model_class, manifest.warnings) == ("LlamaForCausalLM", [])


@settings(max_examples=12)
@given(config=st.sampled_from([LLAMA, TIED, MOE]), fuse=st.booleans(), ranks=st.integers(1, 7), axis=st.integers(0, 3))
def test_torchtitan_on_any_ranks(tmp_path_factory, config, fuse, ranks, axis):
    folder, state = tmp_path_factory.mktemp("titan"), as_meta(config)
    source = with_base(save_titan(folder / "in", fused(state) if fuse else state, ranks, axis), config)
    convert({"source": source, "output": folder / "out"})
    assert_identical(read_model(folder / "out"), weights_of(config))


def test_an_early_torchtitan_with_its_model_under_a_key(tmp_path):
    save_dcp(tmp_path / "in", {"model": as_meta(LLAMA) | {"freqs_cis": torch.ones(8, 2, dtype=torch.complex64)}})
    assert_identical(load(with_base(tmp_path / "in", LLAMA)), weights_of(LLAMA))


def test_the_step_of_a_folder_that_was_renamed(tmp_path):
    assert inspect_source({"uri": str(save_titan(tmp_path, as_meta(LLAMA)))}).facts["step"] == 20


def test_a_bias_that_steered_the_router(tmp_path):
    def source(bias):
        state = as_meta(MOE) | {"layers.0.moe.expert_bias": torch.full([3], bias)}
        return with_base(save_titan(tmp_path / str(bias), state), MOE)

    assert_identical(load(source(0.0)), weights_of(MOE))
    with refused("ambiguous_input", "expert_bias", "allow: [unused_tensors]"):
        load(source(0.1))


@pytest.mark.parametrize(
    ("added", "changes", "code", "words"),
    [
        ({}, {"num_key_value_heads": 3}, "shape_mismatch", "3 heads"),
        ({}, {"num_hidden_layers": 3}, "incomplete_checkpoint", "model.layers.2"),
        ({}, {"model_type": "deepseek_v3"}, "unsupported_feature", "deepseek_v3"),
        ({"layers.0.attention.wq.lora_a.weight": torch.ones(2, 24)}, {}, "unsupported_feature", "wq.lora_a"),
        ({"norm.weight": torch.ones(24).to(torch.float8_e4m3fn)}, {}, "unsupported_feature", "quantized"),
    ],
)
def test_what_does_not_fit_the_config(tmp_path, added, changes, code, words):
    with refused(code, words):
        load(with_base(save_titan(tmp_path / "in", as_meta(LLAMA) | added), LLAMA, **changes))


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 1), (3, 0), (6, 1), (12, 0)])
def test_meta_on_any_ranks(tmp_path, ranks, embedding_axis):
    assert_identical(load(with_base(save_meta(tmp_path / "in", ranks, embedding_axis), LLAMA)), weights_of(LLAMA))


@pytest.mark.parametrize(("lost", "params"), [(0, PARAMS), (1, PARAMS), (2, PARAMS), (2, None)])
def test_a_missing_part_is_named(tmp_path, lost, params):
    (save_meta(tmp_path / "in", 3, params=params) / f"consolidated.0{lost}.pth").unlink()
    with refused("incomplete_checkpoint", f"consolidated.0{lost}.pth"):
        load(with_base(tmp_path / "in", LLAMA))


def test_parts_of_two_models(tmp_path):
    shutil.copy(save_meta(tmp_path / "other", 2, seed=1) / "consolidated.01.pth", save_meta(tmp_path / "in", 2))
    with refused("corrupt_checkpoint", "consolidated.01.pth", "norm.weight"):
        load(with_base(tmp_path / "in", LLAMA))


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"n_heads": 6, "n_kv_heads": 3, "head_dim": 8}, "shape_mismatch", "n_heads 6"),
        ({"rope_theta": 500000.0}, "ambiguous_input", "rope_theta"),
        ({"use_scaled_rope": True}, "ambiguous_input", "use_scaled_rope"),
    ],
)
def test_params_that_contradict_the_config(tmp_path, changes, code, words):
    with refused(code, words):
        load(with_base(save_meta(tmp_path / "in", 2, params=PARAMS | changes), LLAMA))


def test_a_later_generations_config_does_not_pass_for_one_whose_params_are_silent(tmp_path):
    source = with_base(save_meta(tmp_path / "in", 2, params=PARAMS), LLAMA)
    params, config = tmp_path / "in/params.json", Path(source["base"], "config.json")
    params.write_text(json.dumps({name: value for name, value in PARAMS.items() if "rope" not in name}))
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_parameters": {"rope_theta": 500_000.0}}))
    with refused("ambiguous_input", "rope_theta 10000"):
        load(source)


def test_a_folder_that_has_both_forms_gives_that_of_transformers(tmp_path):
    assert_identical(load(save_model(save_meta(tmp_path, 2), weights_of(LLAMA, 1))), weights_of(LLAMA, 1))


@pytest.mark.parametrize(
    "saver", [lambda run: save_meta(run, 2), lambda run: save_titan(run / "checkpoint/step-20", as_meta(LLAMA))]
)
def test_a_staged_copy_is_whole(tmp_path, bucket, saver):
    saver(tmp_path / "run")
    source, names = staged(with_base(tmp_path / "run", LLAMA), bucket)
    assert names & {"params.json", ".metadata"}
    assert_identical(load(source), weights_of(LLAMA))


def test_a_fused_attention_that_is_not_torchtitans(tmp_path):
    """Meta's own loader, like gpt-fast, takes a bare wqkv for all queries, then all keys, then all values."""
    state = as_meta(LLAMA)
    for layer in ("layers.0.attention", "layers.1.attention"):
        state[f"{layer}.wqkv.weight"] = torch.cat([state.pop(f"{layer}.w{letter}.weight") for letter in "qkv"])
    save(tmp_path / "in" / "consolidated.00.pth", state)
    with refused("unsupported_feature", "attention.wqkv"):
        load(with_base(tmp_path / "in", LLAMA))
