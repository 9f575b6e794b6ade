"""A head may be left out only when from_pretrained ties it again."""

import json

import pytest
import torch

from ckptforge_workers import convert
from tests.support.checks import assert_identical, read_model
from tests.workers.steps.kit import DECODER, ENCODER, SEQ2SEQ, Run, build, pickled, reloaded

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
COMPOSITE = {"text_config": {"model_type": "llama", **DECODER}, "vision_config": VISION}
FAMILIES = {
    "LlamaForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "GPT2LMHeadModel": SMALL,
    "GPTNeoXForCausalLM": ENCODER,
    "BloomForCausalLM": SMALL,
    "OPTForCausalLM": {**SMALL, "ffn_dim": 8},
    "BertForMaskedLM": ENCODER,
    "RobertaForMaskedLM": ENCODER,
    "ElectraForMaskedLM": ENCODER,
    "DistilBertForMaskedLM": SMALL,
    "BartForConditionalGeneration": SEQ2SEQ,
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_ff": 8, "num_layers": 1},
    "WhisperForConditionalGeneration": {**SEQ2SEQ, "pad_token_id": 0},
    "LlavaForConditionalGeneration": COMPOSITE,
    "Idefics3ForConditionalGeneration": COMPOSITE,
}


def set_tying(folder, value):
    config = json.loads((folder / "config.json").read_text())
    for section in (config, config.get("text_config", {})):
        section.pop("tie_word_embeddings", None)
    (folder / "config.json").write_text(json.dumps(config | ({} if value is None else {"tie_word_embeddings": value})))


@pytest.mark.parametrize("class_name", FAMILIES)
def test_the_model_loads_whole_whatever_the_config_says(tmp_path, class_name):
    model = build(class_name, FAMILIES[class_name], tie_word_embeddings=True)
    source = pickled(model, tmp_path / "in")
    for tied in (True, None, False):
        set_tying(source, tied)
        run = Run(source)
        again = reloaded(type(model), run.folder)
        assert_identical(again.state_dict(), model.state_dict())
        is_tied = again.get_output_embeddings().weight is again.get_input_embeddings().weight
        assert bool(run.manifest.model.left_out) == (is_tied and tied is not False)  # T5 ties whatever it is told
        assert (
            run.manifest.model.tensors == len(run.tensors) == len(model.state_dict()) - len(run.manifest.model.left_out)
        )


def test_a_family_that_never_ties_keeps_its_head(tmp_path):
    model = build("RemBertForMaskedLM", ENCODER, input_embedding_size=8, output_embedding_size=8)
    model.cls.predictions.decoder.weight = model.rembert.embeddings.word_embeddings.weight
    source = pickled(model, tmp_path / "in")
    set_tying(source, True)
    assert_identical(reloaded(type(model), Run(source).folder).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("names", "config", "output"),
    [
        (["wte.weight", "lm_head.weight"], None, "out"),
        (["wte.weight", "lm_head.weight"], {"tie_word_embeddings": True}, "out/alone.safetensors"),
        (["wte.weight", "lm_head.weight"], {"text_config": {"tie_word_embeddings": False}}, "out"),
        (["table.weight", "lm_head.weight"], {"tie_word_embeddings": True}, "out"),
        (["wte.weight", "lm_head.weight", "draft.lm_head.weight"], {"tie_word_embeddings": True}, "out"),
    ],
)
def test_every_name_is_written_when_in_doubt(tmp_path, names, config, output):
    tensors = dict.fromkeys(names, torch.randn(3, 2))
    (source := tmp_path / "in").mkdir()
    torch.save(tensors, source / "pytorch_model.bin")
    if config:
        (source / "config.json").write_text(json.dumps(config))
    convert({"source": source, "output": tmp_path / output})
    assert_identical(read_model(tmp_path / "out"), tensors)
