"""llama.cpp computes from our file what transformers computes from the source."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support import llama_cpp
from tests.support.checks import EXAMPLE, refused
from tests.workers.steps.kit import build, saved
from tests.workers.writers.gguf.kit import PROMPT, SIZES, bpe, edit, keys, stored, tiny, to_gguf

ROPE = {"rope_theta": 500.0, "factor": 4.0}
LINEAR = {**ROPE, "rope_type": "linear"}
YARN = {**ROPE, "rope_type": "yarn", "original_max_position_embeddings": 128}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 8.0}
GEMMA = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 40}
GEMMA3 = {**GEMMA, "num_hidden_layers": 6}
SLIDING = {"rope_type": "default", "rope_theta": 30.0}
MODELS = {
    "LlamaForCausalLM": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "MistralForCausalLM": {"rope_parameters": LINEAR, "sliding_window": None},
    "Qwen2ForCausalLM": {"rope_parameters": YARN, "tie_word_embeddings": True},
    "Qwen3ForCausalLM": {"head_dim": 16},
    "GemmaForCausalLM": {"head_dim": 16, "rope_parameters": SLIDING},
    "Gemma2ForCausalLM": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3ForCausalLM": {**GEMMA3, "rope_parameters": {"full_attention": LINEAR, "sliding_attention": SLIDING}},
}


def assert_agrees(path, model):
    ids, logits = llama_cpp.next_logits(path, PROMPT)
    assert ids.tolist() == bpe().encode(PROMPT).ids
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's cap
    torch.testing.assert_close(logits, model(input_ids=ids[None]).logits[0, -1], atol=5e-3, rtol=0)


@pytest.mark.parametrize("class_name", MODELS)
def test_logits_agree(tmp_path, class_name):
    model = tiny(tmp_path / "in", class_name, **MODELS[class_name])
    path, manifest = to_gguf(tmp_path / "in")
    assert (manifest.warnings, manifest.check.model_class) == ([], class_name)
    assert ("output.weight" in stored(path)) != model.config.tie_word_embeddings
    assert_agrees(path, model)


@pytest.mark.parametrize("rope", [YARN, LLAMA3])
def test_an_original_length_beside_the_rope_settings_wins(llama, rope):
    edit(llama / "config.json", rope_parameters=rope, original_max_position_embeddings=16)
    assert_agrees(to_gguf(llama)[0], AutoModelForCausalLM.from_pretrained(llama))


def test_the_text_model_is_taken_out_of_gemma_3(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes = {"text_config": SIZES | GEMMA3, "vision_config": vision | {"image_size": 8, "patch_size": 4}}
    model = tiny(tmp_path / "in", "Gemma3ForConditionalGeneration", sizes, mm_tokens_per_image=4)
    path, manifest = to_gguf(tmp_path / "in")
    assert [warning.partition(":")[0] for warning in manifest.warnings] == ["text_only"]
    assert_agrees(path, model)


def test_an_adapter_with_a_head_of_its_own_is_merged_on_the_way(tmp_path):
    model = tiny(tmp_path / "in", "Qwen2ForCausalLM", **MODELS["Qwen2ForCausalLM"])
    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="tie"):
        tuned = get_peft_model(model, lora).requires_grad_(False)
    tuned.base_model.model.lm_head.modules_to_save["default"].weight.mul_(-0.5)
    step = {"op": "merge_lora", "adapter": str(saved(tuned, tmp_path / "adapter"))}
    assert_agrees(to_gguf(tmp_path / "in", step)[0], tuned)


def test_zero_shards_become_a_file_that_runs(tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    for path in EXAMPLE.iterdir():
        (source / path.name).symlink_to(path)
    bpe().save(str(source / "tokenizer.json"))
    grow = {"op": "resize_vocab", "size": SIZES["vocab_size"]}
    to_gguf(source, grow, uri=str(tmp_path / "folder"))
    assert_agrees(to_gguf(source, grow)[0], AutoModelForCausalLM.from_pretrained(tmp_path / "folder"))


def test_a_quantized_source_is_dequantized_on_the_way(llama, tmp_path):
    to_gguf(llama, {"op": "quantize", "scheme": "fp8_dynamic"}, uri=str(tmp_path / "fp8"))
    with refused("unsupported_feature", "`dequantize`"):
        to_gguf(tmp_path / "fp8")
    to_gguf(tmp_path / "fp8", {"op": "dequantize"}, uri=str(tmp_path / "plain"))
    path, _ = to_gguf(tmp_path / "fp8", {"op": "dequantize"})
    assert_agrees(path, AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))


def test_the_context_ends_with_a_window_that_llama_cpp_does_not_have(llama):
    edit(llama / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=256)
    path, manifest = to_gguf(llama)
    assert keys(path)["llama.context_length"] == 256
    assert manifest.warnings[0].startswith("context_shortened:")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "granite", "architectures": ["GraniteForCausalLM"]}, "GraniteForCausalLM is not handled"),
        ({"model_type": "own", "architectures": ["OwnForCausalLM"]}, "OwnForCausalLM"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"rope_parameters": {**ROPE, "rope_type": "dynamic"}}, "'dynamic' is not handled"),
        ({"rope_parameters": {**YARN, "attention_factor": 1.0}}, "attention_factor"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_by_name(llama, changes, named):
    edit(llama / "config.json", **changes)
    with refused("unsupported_feature", named):
        to_gguf(llama)
    assert [path.name for path in llama.parent.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"tie_word_embeddings": False}, "a head that differs"),
        ({"layer_types": ["full_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 1}, "fewer than 2 layers"),
        ({"final_logit_softcapping": None}, "no final_logit_softcapping"),
    ],
)
def test_an_unusual_gemma_is_refused(tmp_path, changes, named):
    with refused("unsupported_feature", named):
        to_gguf(saved(build("Gemma2ForCausalLM", SIZES, **GEMMA, **changes), tmp_path / "in"))


def test_a_gap_is_refused_though_the_gate_excuses_it(llama):
    with refused("incomplete_checkpoint", "whole model", "model.norm.weight"):
        to_gguf(llama, {"op": "drop", "match": r"model\.norm"})
