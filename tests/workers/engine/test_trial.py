"""What the forward check does to a model, called here without its own process."""

import json

import pytest
import torch

from ckptforge_workers import convert
from ckptforge_workers.engine.forward.inputs import Sampler
from ckptforge_workers.engine.forward.loading import load_strictly
from ckptforge_workers.engine.forward.trial import try_model
from tests.support.checks import read_model, refused, save_model
from tests.workers.engine.models import CONFIGS, save_tiny

FULL_SIZES = {
    "BertForMaskedLM": {"input_ids": (1, 24)},
    "RobertaModel": {"input_ids": (1, 22)},
    "MPNetModel": {"input_ids": (1, 22)},
    "GPT2LMHeadModel": {"input_ids": (1, 24)},
    "OPTForCausalLM": {"input_ids": (1, 24)},
    "LlamaForCausalLM": {"input_ids": (1, 128)},
    "BartForConditionalGeneration": {"input_ids": (1, 24), "decoder_input_ids": (1, 24)},
    "ViTForImageClassification": {"pixel_values": (1, 3, 16, 16)},
    "CLIPModel": {"input_ids": (1, 24), "pixel_values": (1, 3, 16, 16)},
    "WhisperForConditionalGeneration": {"input_features": (1, 8, 100), "decoder_input_ids": (1, 24)},
    "VisionEncoderDecoderModel": {"pixel_values": (1, 3, 16, 16), "decoder_input_ids": (1, 24)},
    "Idefics3ForConditionalGeneration": {"pixel_values": (1, 1, 3, 16, 16)},
}


def edit_config(folder, **values):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_sound_model_runs_at_its_full_size(name, tmp_path):
    shapes = {key: value.shape for key, value in Sampler(save_tiny(name, tmp_path)).full().items()}
    assert FULL_SIZES.get(name, {}).items() <= shapes.items()
    assert try_model(tmp_path) == ""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_runs_in_its_stored_dtype(dtype, tmp_path):
    save_tiny("LlavaForConditionalGeneration", tmp_path).to(dtype).save_pretrained(tmp_path)
    assert load_strictly(tmp_path).dtype == dtype
    assert try_model(tmp_path) == ""


def test_generation_is_tried_three_ways_with_the_image(tmp_path, monkeypatch):
    kind, calls = type(save_tiny("LlavaForConditionalGeneration", tmp_path)), []
    monkeypatch.setattr(kind, "generate", lambda self, **options: calls.append(options))
    try_model(tmp_path)
    assert [(call["use_cache"], call["num_beams"]) for call in calls] == [(True, 1), (False, 1), (True, 2)]
    assert all(call["pixel_values"].shape == (1, 3, 16, 16) and (call["input_ids"] == 49).sum() == 16 for call in calls)


def test_a_table_that_the_config_does_not_match_fails(tmp_path):
    save_tiny("BertForMaskedLM", tmp_path)
    edit_config(tmp_path, max_position_embeddings=48)
    with refused("verification_failed", "position_embeddings.weight is [24, 16], not [48, 16]"):
        try_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "Missing: model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(2)), "Unexpected: extra"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "`logits` holds NaN"),
    ],
)
def test_bad_weights_fail(change, words, tmp_path):
    save_tiny("LlamaForCausalLM", tmp_path)
    tensors = {name: tensor.clone() for name, tensor in read_model(tmp_path).items()}
    change(tensors)
    with refused("verification_failed", words):
        try_model(save_model(tmp_path, tensors))


def test_a_model_that_loads_but_cannot_run_fails(tmp_path):
    save_tiny("LlavaForConditionalGeneration", tmp_path, vision_feature_layer=7)
    with refused("verification_failed", "LlavaForConditionalGeneration", "IndexError"):
        try_model(tmp_path)


def test_code_and_kernels_that_the_config_names_are_not_loaded(tmp_path):
    save_tiny("LlamaForCausalLM", tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit('this was run')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    edit_config(tmp_path, auto_map=auto_map, attn_implementation="flash_attention_2")
    model = load_strictly(tmp_path)
    assert (type(model).__name__, model.config._attn_implementation) == ("LlamaForCausalLM", "sdpa")


def test_without_architectures_the_base_model_is_loaded(tmp_path):
    save_tiny("RobertaModel", tmp_path)
    edit_config(tmp_path, architectures=None)
    manifest = convert({"source": tmp_path, "output": tmp_path / "out", "verify": "forward"})
    assert manifest.check.model_class == type(load_strictly(tmp_path / "out")).__name__ == "RobertaModel"
