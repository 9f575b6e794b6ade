import json
from functools import partial

import pytest
import torch
import transformers as hf

from tests.support.checks import read_model, refused, save_model
from tests.workers.steps.lora.models import (
    PROMPT,
    QV,
    SIZES,
    TOKENS,
    Run,
    assert_same_logits,
    causal,
    gpt2,
    image_and_prompt,
    llama,
    llava,
    load_strictly,
    logits,
)

NO_COPIES = {"save_embedding_layers": False}
TIED = {  # the adapter, and whether the tie survives it
    "embedding": ({"targets": ["embed_tokens"]}, False),
    "embedding, no copy": ({"targets": ["embed_tokens"], "saving": NO_COPIES}, False),
    "head": ({"targets": ["lm_head"], "saving": NO_COPIES}, False),
    "both": ({"targets": ["embed_tokens", "lm_head"]}, False),
    "shared factors": ({"targets": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "saved embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved head": ({"modules_to_save": ["lm_head"]}, False),
    "saved together": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "token list": ({"trainable_token_indices": [40, 7, 19]}, True),
    "token mapping": ({"trainable_token_indices": {"embed_tokens": [40, 7]}}, True),
    "other tokens": ({"trainable_token_indices": {"embed_tokens": [40, 7], "lm_head": [8]}}, False),
    "head's tokens": ({"trainable_token_indices": {"lm_head": [8]}}, False),
    "PiSSA on the head": ({"targets": ["lm_head"], "init_lora_weights": "pissa"}, False),
    "OLoRA on the head, no copy": ({"targets": ["lm_head"], "init_lora_weights": "olora", "saving": NO_COPIES}, False),
    "grown": ({"vocab": 100}, True),
    "shrunk": ({"vocab": 92}, True),
    "grown, with tokens": ({"vocab": 100, "trainable_token_indices": [97, 98]}, True),
    "grown, with factors": ({"vocab": 100, "targets": ["embed_tokens"]}, False),
}


def bart():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 8}
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    return hf.BartForConditionalGeneration(hf.BartConfig(d_model=32, **halves, **TOKENS))


@pytest.mark.parametrize("case", TIED)
def test_tied_model(tmp_path, case):
    options, stays_tied = TIED[case]
    run = Run.of(tmp_path, llama(tie_word_embeddings=True), **options)
    run.check()
    assert run.config["tie_word_embeddings"] is stays_tied
    assert ("lm_head.weight" in read_model(run.output)) is not stays_tied
    assert run.config["vocab_size"] == options.get("vocab", 96)
    run.check({"op": "merge_lora"}, source=run.save_state_dict())
    assert run.config["tie_word_embeddings"] is stays_tied


@pytest.mark.parametrize(
    ("build", "target", "inputs"),
    [
        (gpt2, "wte", PROMPT),
        (lambda: causal("gpt_neox", tie_word_embeddings=True), "embed_in", PROMPT),
        (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TOKENS)), "word_embeddings", PROMPT),
        (lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**SIZES, **TOKENS)), "word_embeddings", PROMPT),
        (lambda: llava(tie_word_embeddings=True), "embed_tokens", image_and_prompt()),
        (lambda: hf.OpenAIGPTLMHeadModel(hf.OpenAIGPTConfig(**SIZES, **TOKENS)), "tokens_embed", PROMPT),
        (bart, "embed_tokens", PROMPT),
    ],
    ids=["gpt2", "gpt_neox", "bert", "roberta", "llava", "openai-gpt", "bart"],
)
def test_the_untied_head_gets_its_familys_name(tmp_path, build, target, inputs):
    Run.of(tmp_path, build(), [target]).check(inputs=inputs)


def test_a_model_without_a_head_is_not_given_one(tmp_path):
    run = Run.of(tmp_path, hf.BertModel(hf.BertConfig(**SIZES, **TOKENS)), ["word_embeddings"])
    run.check()
    assert read_model(run.output).keys() == read_model(run.base).keys()


def test_a_tied_head_that_is_also_stored_follows_the_embedding(tmp_path):
    run = Run.of(tmp_path, llama(tie_word_embeddings=True), trainable_token_indices=[40, 7])
    tensors = read_model(run.base)
    both = {**tensors, "lm_head.weight": tensors["model.embed_tokens.weight"]}
    run.check(source=save_model(tmp_path / "both", both, json.loads((run.base / "config.json").read_text())))


def test_token_rows_of_a_shared_table_are_found_in_a_state_dict(tmp_path):
    run = Run.of(tmp_path, bart(), trainable_token_indices={"shared": [40, 7]})
    run.check({"op": "merge_lora"}, source=run.save_state_dict())
    assert run.config["tie_word_embeddings"] is True


def test_any_masked_model_can_be_untied(tmp_path):
    run = Run.of(tmp_path, hf.ConvBertForMaskedLM(hf.ConvBertConfig(**SIZES, **TOKENS)), ["word_embeddings"])
    run.check()
    assert run.config["tie_word_embeddings"] is False


def test_t5_gets_a_head_of_its_own_and_keeps_its_scaling(tmp_path):
    model = hf.T5ForConditionalGeneration(hf.T5Config(d_model=32, d_kv=8, d_ff=40, num_layers=1, **TOKENS))
    ids = torch.arange(3, 20)[None]
    Run.of(tmp_path, model, ["lm_head"]).check(inputs={"input_ids": ids, "decoder_input_ids": ids})


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"targets": ["embed_tokens", "lm_head"]}, {}]
)
def test_grown_vocabulary(tmp_path, options):
    run = Run.of(tmp_path, llama(), vocab=104, **options)
    run.check()
    assert run.config["vocab_size"] == 104


@pytest.mark.parametrize("options", [{"vocab": 100}, {"bias": "all"}])
def test_berts_head_bias_stays_under_its_stored_name(tmp_path, options):
    run = Run.of(tmp_path, hf.BertForMaskedLM(hf.BertConfig(**SIZES, **TOKENS)), ["query"], **options)
    run.check()
    assert read_model(run.output).keys() == read_model(run.base).keys()


def test_barts_constant_bias_grows_with_the_vocabulary(tmp_path):
    Run.of(tmp_path, bart(), vocab=100).check()


def test_a_grown_embedding_without_its_head_needs_resize_vocab(tmp_path):
    run = Run.of(tmp_path, llama(), [*QV, "embed_tokens"], vocab=104)
    with refused("shape_mismatch", "lm_head.weight", "resize_vocab with size 104"):
        run.convert()
    run.convert({"op": "resize_vocab", "size": 104}, run.step())
    merged = load_strictly(hf.LlamaForCausalLM, run.output)
    assert_same_logits(logits(merged)[..., :96], logits(run.wrapped)[..., :96])


@pytest.mark.parametrize(
    ("build", "task", "model_class"),
    [
        (llama, "SEQ_CLS", hf.LlamaForSequenceClassification),
        (lambda: llama(tie_word_embeddings=True), "TOKEN_CLS", hf.LlamaForTokenClassification),
        (lambda: hf.LlamaForSequenceClassification(llama().config), "SEQ_CLS", hf.LlamaForSequenceClassification),
    ],
    ids=["new", "for tokens", "other labels"],
)
def test_classifier_head(tmp_path, build, task, model_class):
    load = partial(model_class.from_pretrained, num_labels=3, ignore_mismatched_sizes=True)
    run = Run.of(tmp_path, build(), load=load, task_type=task)
    assert run.check().warnings == []
    assert (run.config["architectures"], len(run.config["id2label"])) == ([model_class.__name__], 3)


def test_the_adapters_tokenizer_wins(run):
    for folder, files in {
        run.base: {
            "tokenizer.json": "{}",
            "merges.txt": "a b",
            "chat_template.jinja": "old",
            "special_tokens_map.json": "{}",
        },
        run.adapter: {
            "tokenizer.json": '{"a": 1}',
            "merges.txt": "a b",
            "tokenizer_config.json": '{"chat_template": ""}',
        },
    }.items():
        for name, text in files.items():
            (folder / name).write_text(text)
    (warning,) = run.convert().warnings
    assert warning.endswith("chat_template.jinja, special_tokens_map.json, tokenizer.json.")
    assert (run.output / "tokenizer.json").read_text() == '{"a": 1}'
    assert not (run.output / "chat_template.jinja").exists()
    assert not (run.output / "special_tokens_map.json").exists()


@pytest.mark.parametrize("case", ["embedding", "head", "shared factors", "head's tokens"])
def test_tied_model_with_a_whole_state_dict_as_the_adapter(tmp_path, case):
    options, stays_tied = TIED[case]
    run = Run.of(tmp_path, llama(tie_word_embeddings=True), **options)
    run.check(run.step(adapter=run.save_state_dict()))
    assert run.config["tie_word_embeddings"] is stays_tied
