import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ckptforge_workers import load
from tests.support.checks import assert_identical, read_model, refused, save_model
from tests.workers.steps.kit import GATE_UP, QKV, Run, assert_same_logits, build, reloaded, saved

FUSE = {"op": "fuse", "parts": QKV, "into": "qkv_proj"}
SPLIT = {"op": "split", "fused": "qkv_proj", "parts": QKV}


def test_llama_runs_as_phi3_and_comes_back_bit_for_bit(tmp_path):
    model = build("LlamaForCausalLM", head_dim=6)
    source = saved(model, tmp_path / "in")
    relabel = {"op": "set_config", "values": {"model_type": "phi3"}}
    fused = Run(source, FUSE, {"op": "fuse", "parts": GATE_UP, "into": "gate_up_proj"}, relabel)
    assert_same_logits(reloaded(transformers.Phi3ForCausalLM, fused.folder), model)
    apart = Run(fused.folder, SPLIT, {"op": "split", "fused": "gate_up_proj", "parts": GATE_UP})
    assert_identical(apart.tensors, read_model(source))


@given(
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=4),
    parents=st.sets(st.sampled_from(["", "a.", "layers.0.attn.", "part0x."]), min_size=1),
    leaves=st.sampled_from([{"weight": (3,)}, {"weight": (2, 2), "bias": ()}]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.int8, torch.float8_e4m3fn]),
)
def test_split_undoes_fuse(tmp_path_factory, sizes, parents, leaves, dtype):
    parts = [f"part{number}" for number in range(len(sizes))]
    tensors = {
        f"{parent}{part}.{leaf}": (9 * torch.randn(size, *rest)).to(dtype)
        for parent in sorted(parents)
        for part, size in zip(parts, sizes, strict=True)
        for leaf, rest in leaves.items()
    }
    fused = Run(save_model(tmp_path_factory.mktemp("fuse") / "in", tensors), {**FUSE, "parts": parts})
    assert len(fused.tensors) == len(parents) * len(leaves)
    assert_identical(load(fused.folder, [{**SPLIT, "parts": parts, "sizes": sizes}]), tensors)


def test_a_missing_bias_is_zeros(tmp_path):
    weights = {f"{part}.weight": torch.randn(2, 3) for part in QKV}
    source = save_model(tmp_path, {**weights, "q_proj.bias": torch.ones(2), "v_proj.bias": torch.full((2,), 3.0)})
    want = {"qkv_proj.weight": torch.cat([*weights.values()]), "qkv_proj.bias": torch.tensor([1.0, 1, 0, 0, 3, 3])}
    assert_identical(load(source, [FUSE]), want)


def test_each_tower_is_split_by_its_own_head_counts(tmp_path):
    text = {"num_attention_heads": 4, "num_key_value_heads": 1, "hidden_size": 8}
    tensors = {f"{tower}.qkv_proj.weight": torch.randn(12, 8) for tower in ("language_model", "vision_tower")}
    apart = load(save_model(tmp_path, tensors, {"text_config": text, "vision_config": {}}), [SPLIT])
    assert [len(apart[f"language_model.{part}.weight"]) for part in QKV] == [8, 2, 2]
    assert [len(apart[f"vision_tower.{part}.weight"]) for part in QKV] == [4, 4, 4]


def test_head_counts_are_found_under_their_older_keys(tmp_path):
    config = {"model_type": "gpt_bigcode", "multi_query": True, "num_key_value_heads": 1, "n_head": 4, "n_embd": 8}
    apart = load(save_model(tmp_path, {"qkv_proj.weight": torch.randn(12, 8)}, config), [SPLIT])
    assert [len(apart[f"{part}.weight"]) for part in QKV] == [8, 2, 2]


APART = {f"a.{part}.weight": (2, 2) for part in QKV}
FUSED = {"a.qkv_proj.weight": (6, 2)}


@pytest.mark.parametrize(
    ("shapes", "config", "step", "code", "words"),
    [
        (APART | {"b.q_proj.weight": (2, 2)}, {}, FUSE, "tensor_not_found", "b.k_proj.weight"),
        (APART | {"a.k_proj.weight_scale": (1,)}, {}, FUSE, "unsupported_feature", "a.k_proj.weight_scale"),
        (APART | {"a.q_proj.lora_A.weight": (1, 2)}, {}, FUSE, "unsupported_feature", "lora_A"),
        (APART | {"a.v_proj.weight": (2, 3)}, {}, FUSE, "shape_mismatch", "a.v_proj.weight"),
        (APART | {"a.v_proj.bias": (3,)}, {}, FUSE, "shape_mismatch", "a.v_proj.bias"),
        (APART | FUSED, {}, FUSE, "invalid_recipe", "a.qkv_proj.weight"),
        ({"a.my_q_proj.weight": (2, 2)}, {}, FUSE, "tensor_not_found", "q_proj"),
        (FUSED, {}, {**SPLIT, "sizes": [2, 2, 1]}, "shape_mismatch", "a.qkv_proj.weight"),
        ({"qkv_proj.weight": (7, 2)}, {}, SPLIT, "shape_mismatch", "equal shares"),
        (FUSED, {"num_key_value_heads": 1}, SPLIT, "ambiguous_input", "num_attention_heads"),
        (FUSED, {"multi_query": True}, SPLIT, "ambiguous_input", "`sizes`"),
        (FUSED, {"model_type": "gpt_bigcode", "multi_query": False}, SPLIT, "unsupported_feature", "interleaved"),
        *[
            (FUSED, {"model_type": kind}, SPLIT, "unsupported_feature", kind)
            for kind in ("gpt2", "bloom", "falcon", "deberta")
        ],
    ],
)
def test_refusals(tmp_path, shapes, config, step, code, words):
    with refused(code, words):
        load(save_model(tmp_path, {name: torch.ones(shape) for name, shape in shapes.items()}, config), [step])


def test_key_heads_that_a_config_counts_under_another_name(tmp_path):
    attention = {"kv_n_heads": 1, "rope_theta": 1e4}
    config = transformers.DbrxConfig(d_model=16, n_heads=4, attn_config=attention).to_dict()
    source = save_model(tmp_path, {"attn.qkv_proj.weight": torch.randn(24, 16)}, config)
    with refused("ambiguous_input", "`sizes`"):
        load(source, [SPLIT])
