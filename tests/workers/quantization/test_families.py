"""What `quantize` has to know of other models than Llama."""

import pytest
import torch
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.support.checks import save_model
from tests.sweep import tiny
from tests.workers.quantization.kit import WIDE, assert_loads_as_it_dequantizes, llama, loaded, quantize
from tests.workers.steps.kit import IDS, Run, allowed, build, saved

T5 = {"d_model": 64, "d_ff": 64, "d_kv": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 50}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}


def quantized_layers(run):
    codes = (name for name, tensor in run.tensors.items() if tensor.itemsize == 1 and name.endswith(".weight"))
    return {name.split(".")[-2] for name in codes}


def test_nf4_stores_plain_weights_in_the_dtypes_that_they_are_loaded_in(tmp_path):
    mixed = llama(WIDE)
    mixed.model.norm.float()
    t5 = build("T5ForConditionalGeneration", T5)
    for model, dtype in ((mixed, None), (t5, "float16")):
        source = saved(model, tmp_path / type(model).__name__)
        got = loaded(Run(source, quantize("nf4"), output={"dtype": dtype}).folder, type(model))
        want = loaded(source, type(model), dtype=dtype or "bfloat16").state_dict()
        plain = {name: item.dtype for name, item in got.named_parameters() if item.is_floating_point()}
        assert plain == {name: want[name].dtype for name in plain}
    assert set(plain.values()) == {torch.float16, torch.float32}


def test_a_layer_whose_weight_the_model_reads_stays_plain(tmp_path):
    sizes = T5 | {"num_decoder_layers": 1, "num_experts": 2, "num_sparse_encoder_layers": 1}
    model = build("SwitchTransformersForConditionalGeneration", sizes, num_sparse_decoder_layers=1)
    run = Run(saved(model, tmp_path / "in"), quantize("nf4"))
    assert quantized_layers(run) == {"q", "k", "v", "o", "wi"}
    loaded(run.folder, type(model))


def test_a_layer_with_weight_in_its_name_stays_plain(tmp_path):
    model = tiny.build("qwen4_text")
    run = Run(saved(model, tmp_path / "in"), quantize("nf4"))
    assert any("block_inject_weight" in name for name in run.tensors)
    loaded(run.folder, type(model))


def test_weights_that_are_cut_up_on_loading_stay_plain_with_a_warning(tmp_path):
    model = tiny.build("hrm_text")
    source = saved(model, tmp_path / "in")
    run = Run(source, quantize("nf4"))
    assert "out of other tensors" in run.warnings
    loaded(run.folder, type(model))
    forced = allowed("unloadable", "unsupported_feature", "Use nf4", source, quantize("fp8_dynamic"))
    with pytest.raises(ValueError, match="one to many"):
        loaded(forced.folder, type(model))


@pytest.mark.parametrize("scheme", ["fp8_dynamic", "fp8_block"])
def test_a_rule_that_cuts_weights_keeps_fp8_from_loading_even_unused(tmp_path, scheme, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    model = build("Dinov2Model", {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1})
    forced = allowed("unloadable", "unsupported_feature", "Use nf4", saved(model, tmp_path / "in"), quantize(scheme))
    with pytest.raises(ValueError, match="one to many"):
        loaded(forced.folder, type(model))


def test_experts_that_transformers_cannot_build_in_fp8_need_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on a GPU
    model = build("Lfm2MoeForCausalLM", **WIDE, **EXPERTS, layer_types=["full_attention"], num_dense_layers=0)
    source = saved(model, tmp_path / "in")
    forced = allowed("unloadable", "unsupported_feature", "in fp8_block", source, quantize("fp8_block"))
    with pytest.raises(AttributeError, match="hidden_act"):
        loaded(forced.folder)
    loaded(Run(source, quantize("fp8_block", ignore="experts")).folder)


def test_falcons_own_linear_layers_are_taken_where_a_loader_does(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50, "bias": True}
    run = Run(saved(build("FalconForCausalLM", sizes), tmp_path / "in"), quantize("fp8_dynamic"))
    assert quantized_layers(run) == {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}
    assert_loads_as_it_dequantizes(run)


def test_linear_attention_keeps_its_gates_and_its_fused_pair_whole(tmp_path):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 32}
    model = build("Qwen3_5ForCausalLM", **WIDE, **heads, linear_value_head_dim=32, layer_types=["linear_attention"])
    source, others = saved(model, tmp_path / "in"), {"out_proj", "gate_proj", "up_proj", "down_proj"}
    run = Run(source, quantize("nf4"))
    assert quantized_layers(run) == {"in_proj_qkv", "in_proj_z", *others}
    assert loaded(run.folder).train()(IDS, use_cache=False).logits.isfinite().all()
    assert quantized_layers(Run(source, quantize("nf4", ignore="in_proj_z"))) == others


def test_experts_of_any_layout_are_listed_as_plain_by_the_names_that_vllm_asks_for(tmp_path):
    attention, experts = {"kv_n_heads": 2, "rope_theta": 1e4}, {"ffn_hidden_size": 32, "hidden_size": 32}
    sizes = {"d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
    model = build("DbrxForCausalLM", sizes, attn_config=attention, ffn_config=experts)
    ignored = Run(saved(model, tmp_path / "in"), quantize("fp8_dynamic")).config["quantization_config"]["ignore"]
    assert {f"transformer.blocks.0.ffn.experts.0.{part}_proj" for part in ("gate", "up", "down")} <= set(ignored)


def test_one_ignored_expert_of_a_model_with_custom_code_leaves_the_others_plain(tmp_path):
    names = ("h.0.mlp.experts.0.down_proj.weight", "h.0.mlp.experts.1.down_proj.weight", "h.0.o_proj.weight")
    source = save_model(tmp_path / "in", {name: torch.ones(4, 4) for name in names}, {"model_type": "own"})
    assert quantized_layers(Run(source, quantize("fp8_dynamic", ignore=r"experts\.1"))) == {"o_proj"}


def test_a_quantized_model_states_the_dtype_that_it_computes_in_and_keeps_its_wide_weights(tmp_path):
    source = saved(build("T5ForConditionalGeneration", T5), tmp_path / "in")
    in_one_job = Run(source, quantize("nf4"), output={"dtype": "float16"})
    in_two_jobs = Run(Run(source, quantize("nf4")).folder, output={"dtype": "float16"})
    for run in (in_one_job, in_two_jobs):
        assert run.config["dtype"] == "float16"
        assert run.tensors["shared.weight"].dtype == torch.float16
        assert run.tensors["encoder.block.0.layer.1.DenseReluDense.wo.weight"].dtype == torch.float32
