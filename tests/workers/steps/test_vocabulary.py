import io
import json

import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models

from ckptforge_workers import load
from tests.support.checks import assert_identical, refused, save_model
from tests.workers.steps.kit import DECODER, ENCODER, IDS, SEQ2SEQ, Run, allowed, build, pickled, reloaded, saved


def resize(**options):
    return {"op": "resize_vocab", **options}


@pytest.mark.parametrize(
    ("class_name", "sizes", "save"),
    [
        ("LlamaForCausalLM", DECODER, saved),
        ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2}, pickled),
        ("BertForMaskedLM", ENCODER, saved),
        ("RobertaForMaskedLM", ENCODER, pickled),
        ("ElectraForMaskedLM", ENCODER, saved),
        ("DistilBertForMaskedLM", {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2}, saved),
        ("BartForConditionalGeneration", SEQ2SEQ, pickled),
    ],
)
def test_old_logits_stay_and_new_ones_are_their_mean(tmp_path, class_name, sizes, save):
    model = build(class_name, sizes)
    run = Run(save(model, tmp_path / "in"), resize(multiple_of=64))
    old, new = model(IDS).logits, reloaded(type(model), run.folder)(IDS).logits
    want = torch.cat([old, old.mean(-1, keepdim=True).expand(-1, -1, 14)], -1)
    torch.testing.assert_close(new, want, rtol=1e-4, atol=1e-4)
    assert not run.warnings


def test_only_named_tensors_change_and_the_text_config_follows(tmp_path):
    stored = {"embed_tokens.weight": torch.randn(6, 2).half(), "positions.weight": torch.randn(6, 2).half()}
    config = {"text_config": {"vocab_size": 6}, "vision_config": {"vocab_size": 6}}
    source = save_model(tmp_path / "in", stored, config)
    run = allowed("unresized_tensors", "ambiguous_input", "positions.weight", source, resize(size=8, init="zeros"))
    grown = torch.nn.functional.pad(stored["embed_tokens.weight"], (0, 0, 0, 2))
    assert_identical(run.tensors, {**stored, "embed_tokens.weight": grown})
    assert run.config == {"text_config": {"vocab_size": 8}, "vision_config": {"vocab_size": 6}}
    assert_identical(Run(source, resize(multiple_of=3)).tensors, stored)


def test_the_mean_of_a_long_table_is_rounded_once_and_needs_no_config(tmp_path):
    table = torch.randn(300_000, 8).bfloat16()
    grown = load(save_model(tmp_path, {"wte.weight": table}), [resize(size=300_002)])
    assert_identical(grown, {"wte.weight": torch.cat([table, table.double().mean(0).bfloat16().expand(2, 8)])})


@pytest.mark.parametrize(
    "model", [models.WordLevel({"a": 0, "b": 1, "c": 2}), models.Unigram([("a", 0.0), ("b", 0.0), ("c", 0.0)], 0)]
)
@pytest.mark.parametrize("added", [[], ["<extra>"]])
def test_shrinking_stops_at_the_tokenizers_last_id(tmp_path, model, added):
    table = torch.randn(8, 2)
    source = save_model(tmp_path / "in", {"wte.weight": table}, {"vocab_size": 8, "pad_token_id": 7})
    tokenizer = Tokenizer(model)
    tokenizer.add_tokens(added)
    tokenizer.save(str(source / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    run = allowed("cut_tokens", "shape_mismatch", "pad_token_id", source, resize(size=size))
    assert_identical(run.tensors, {"wte.weight": table[:size]})
    assert json.loads((run.folder / "tokenizer.json").read_text()) == json.loads(tokenizer.to_str())
    with refused("shape_mismatch", "tokenizer", f"at least {size}"):
        Run(source, resize(size=size - 1))


@pytest.mark.parametrize(
    ("tensors", "config", "code", "words"),
    [
        ({"w": torch.ones(4, 2)}, {"vocab_size": 4}, "tensor_not_found", "embedding"),
        ({"wte.weight": torch.ones(4, 2)}, {"vocab_size": 5}, "tensor_not_found", "wte.weight has 4"),
        ({"wte.weight": torch.ones(4, 2), "lm_head.bias": torch.ones(5)}, None, "ambiguous_input", "vocab_size"),
        ({"wte.weight": torch.ones(4, 2)}, {"additional_vocab_size": 1}, "unsupported_feature", "unsplit_frozen"),
        ({"wte.weight": torch.ones(4, 2).to(torch.int8)}, None, "unsupported_feature", "quantized"),
        ({"wte.weight": torch.full((4, 2), torch.nan)}, None, "non_finite", "init: zeros"),
    ],
)
def test_refusals(tmp_path, tensors, config, code, words):
    with refused(code, words):
        load(save_model(tmp_path, tensors, config), [resize(size=8)])


def test_rows_that_the_model_finds_after_the_vocabulary_are_not_displaced(tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 16, "dim_ff": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    with refused("unsupported_feature", "prompt_types"):
        Run(saved(build("CpmAntForCausalLM", sizes), tmp_path / "in"), resize(size=64))


def test_the_head_of_a_layer_that_predicts_ahead_follows(tmp_path):
    model, name = build("LlamaForCausalLM", num_nextn_predict_layers=1), "model.layers.2.shared_head.head.weight"
    source = save_model(tmp_path / "in", model.state_dict() | {name: torch.ones(50, 16)}, model.config.to_dict())
    assert torch.equal(Run(source, resize(size=64)).tensors[name], torch.ones(64, 16))


@pytest.mark.parametrize("field", [{"eos_token_id": [2, 48]}, {"image_token_index": 48}])
def test_a_special_token_in_any_spelling_is_not_cut_off(tmp_path, field):
    source = save_model(tmp_path / "in", {"wte.weight": torch.ones(50, 2)}, {"vocab_size": 50, **field})
    allowed("cut_tokens", "shape_mismatch", next(iter(field)), source, resize(size=40))


def pieces(count):
    options = {"vocab_size": count, "model_type": "char", "minloglevel": 2, "model_writer": (file := io.BytesIO())}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(["abcdefgh"]), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("vocab.txt", lambda: b"a\r\nb\r\nc\r\nd\r\ne\r\nf\r\n"),
        ("tokenizer_config.json", lambda: b'{"added_tokens_decoder": {"5": {"content": "<end>"}}}'),
        ("spiece.model", lambda: pieces(6)),
    ],
)
def test_shrinking_cuts_no_id_of_a_slow_tokenizer(tmp_path, file, content):
    source = save_model(tmp_path / "in", {"wte.weight": torch.randn(8, 2)}, {"vocab_size": 8})
    (source / file).write_bytes(content())
    (source / "tokenizer.model").write_bytes(b"IQ== 0\n")  # tiktoken's
    assert len(Run(source, resize(size=6)).tensors["wte.weight"]) == 6
    with refused("shape_mismatch", file, "at least 6"):
        Run(source, resize(size=5))
