"""llama.cpp makes the tokenizer's own tokens."""

import json

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.support import llama_cpp
from tests.support.checks import refused
from tests.workers.writers.gguf.kit import ROWS, bpe, edit, keys, sentencepiece_model, split_by, to_gguf

TEXT = "In 2024 the objects paid 1234567, it's   TRUE/false, don'T camelCase\n\n\t café 日本 🦙  \r\n     values."
LLAMA3 = TikTokenConverter().pattern
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
RULES = {
    "gpt-2": (GPT2, False, "$A"),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]), False, "$A"),
    "llama-bpe": (split_by(LLAMA3), True, "<bos> $A"),
    "smaug-bpe": (split_by(LLAMA3), False, "<bos> $A <eos>"),
    "qwen2": (split_by(PRETOKENIZE_REGEX), False, "$A"),
    "tekken": (split_by(TEKKEN), True, "$A"),
}


def with_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def with_pieces(folder, **options):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    return folder


@pytest.mark.parametrize("name", RULES)
def test_byte_level_bpe(llama, name):
    tokenizer = bpe()
    tokenizer.pre_tokenizer, tokenizer.model.ignore_merges, template = RULES[name]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<bos>", 1), ("<eos>", 2)])
    tokenizer.add_tokens(["<think>", "two wörds"])
    tokenizer.add_special_tokens(["<|turn|>"])
    path, _ = to_gguf(with_tokenizer(llama, tokenizer))
    text = f"<|turn|>{TEXT}<think> two wörds<eos>"
    assert llama_cpp.tokens(path, text) == tokenizer.encode(text).ids
    found = keys(path)
    assert found["tokenizer.ggml.pre"] == name
    added = [TokenType.USER_DEFINED, TokenType.USER_DEFINED, TokenType.CONTROL]
    assert found["tokenizer.ggml.token_type"][430:] == added + [TokenType.UNUSED] * (ROWS - 433)


@pytest.mark.parametrize("like_gemma", [False, True])
def test_sentencepiece_from_either_file(llama, like_gemma):
    gemma = {"add_dummy_prefix": False, "user_defined_symbols": ["▁▁", "▁▁▁", "\n\n"]}
    with_pieces(llama, **gemma if like_gemma else {})
    edit(llama / "added_tokens.json", **{"<tool>": 430})
    edit(llama / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", pad_token="<unk>", mask_token=None)
    original = sentencepiece.SentencePieceProcessor(str(llama / "tokenizer.model"))
    assert llama_cpp.tokens(to_gguf(llama)[0], f"{TEXT}<tool>") == [1, *original.encode(TEXT), 430]

    converted = (GemmaTokenizer if like_gemma else LlamaTokenizer).from_pretrained(llama, add_bos_token=True)
    converted.save_pretrained(llama)
    text = f"{TEXT}<tool>" + " and on</s>more" * like_gemma
    assert llama_cpp.tokens(to_gguf(llama)[0], text) == converted.encode(text)


def test_roles_stops_and_templates(llama):
    tokenizer = bpe()
    tokenizer.add_special_tokens(["<|done|>", "<|im_end|>", "<|call|>"])
    edit(llama / "tokenizer_config.json", eos_token={"content": "<|done|>"}, pad_token="<pad>", chat_template="old")
    edit(llama / "generation_config.json", eos_token_id=[430, 431, 432])
    found = keys(to_gguf(with_tokenizer(llama, tokenizer))[0])
    ids = {key.split(".")[2]: value for key, value in found.items() if key.endswith("_token_id")}
    assert ids == {
        "bos_token_id": 1,
        "eos_token_id": 430,
        "padding_token_id": 0,
        "eot_token_id": 432,
        "eom_token_id": 2,
    }
    assert found["tokenizer.chat_template"] == "old"

    (llama / "chat_template.jinja").write_text("{{ 'né' }}")
    (llama / "additional_chat_templates").mkdir()
    (llama / "additional_chat_templates/tool_use.jinja").write_text("tools")
    found = keys(to_gguf(llama)[0])
    assert (found["tokenizer.chat_template"], found["tokenizer.chat_template.tool_use"]) == ("{{ 'né' }}", "tools")


@pytest.mark.parametrize("listing", [{}, {"added_tokens_decoder": {}}])
def test_files_that_disagree_on_a_role_are_read_as_transformers_reads_them(llama, listing):
    edit(llama / "tokenizer_config.json", eos_token="<eos>", **listing)
    edit(llama / "special_tokens_map.json", eos_token="<pad>")
    want = PreTrainedTokenizerFast.from_pretrained(llama).eos_token_id
    assert keys(to_gguf(llama)[0])["tokenizer.ggml.eos_token_id"] == want


def test_needed_tokens_that_only_the_settings_name_are_refused_until_they_are_saved(llama):
    settings = {"eos_token": "<|end|>", "additional_special_tokens": ["<|turn|>", "<|idle|>"]}
    edit(llama / "tokenizer_config.json", **settings, chat_template="<|turn|>")
    with refused("unsupported_feature", "name <|end|>, <|turn|>, but", "allow: [other_tokens]"):
        to_gguf(llama)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(llama)
    tokenizer.save_pretrained(llama)
    assert llama_cpp.tokens(to_gguf(llama)[0], "<|turn|>The<|end|>") == tokenizer.encode("<|turn|>The<|end|>")


def test_an_ordinary_token_that_ends_a_text_is_named(llama):
    edit(llama / "generation_config.json", eos_token_id=[2, 300])
    (warning,) = to_gguf(llama)[1].warnings
    assert warning.startswith("stops_left_out:")
    assert warning.endswith(f" {bpe().id_to_token(300)}.")


def test_a_token_without_a_row_is_left_out_unless_it_is_needed(llama):
    tokenizer = bpe()
    tokenizer.add_special_tokens([f"<extra{number}>" for number in range(430, ROWS + 1)])
    _, manifest = to_gguf(with_tokenizer(llama, tokenizer))
    assert manifest.warnings == [f"tokens_left_out: The embedding has no rows for <extra{ROWS}>."]
    (llama / "chat_template.jinja").write_text(f"<extra{ROWS}>")
    with refused("shape_mismatch", f"<extra{ROWS}>", "resize_vocab"):
        to_gguf(llama)


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("pre_tokenizer", split_by(LLAMA3.replace("{1,3}", "{1,2}")), "{1,2}"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), '"add_prefix_space": true'),
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("post_processor", processors.RobertaProcessing(("<eos>", 2), ("<bos>", 1)), "RobertaProcessing"),
        ("model", models.WordLevel({"a": 0}, "a"), "WordLevel"),
    ],
)
def test_other_rules_are_refused_by_name(llama, part, value, named):
    tokenizer = bpe()
    setattr(tokenizer, part, value)
    with refused("unsupported_feature", named):
        to_gguf(with_tokenizer(llama, tokenizer))


def test_another_kind_of_sentencepiece_is_refused(llama):
    with refused("unsupported_feature", "UNIGRAM", "nmt_nfkc"):
        to_gguf(with_pieces(llama, model_type="unigram", normalization_rule_name="nmt_nfkc"))


def test_other_tokens_need_leave(llama):
    stripping = bpe()
    stripping.add_tokens([AddedToken("<greedy>", rstrip=True)])
    vocabulary = {text: number for number, text in enumerate(["a", "b", "c", "bc", "ab", "abc"])}
    own_merges = Tokenizer(models.BPE(vocabulary, [("b", "c"), ("a", "b"), ("ab", "c")], byte_fallback=True))
    own_merges.normalizer = normalizers.Replace(" ", "▁")
    for tokenizer in (stripping, own_merges):
        with refused("unsupported_feature", "allow: [other_tokens]"):
            to_gguf(with_tokenizer(llama, tokenizer))
    assert to_gguf(llama, allow=["other_tokens"])[1].warnings[0].startswith("other_tokens:")


def test_a_missing_or_damaged_tokenizer_is_named(llama):
    file = llama / "tokenizer.json"
    whole = json.loads(file.read_text())
    twice = whole | {"added_tokens": [{"id": 440, "content": "a"}]}
    for text in ("{", "[]", json.dumps(whole | {"model": {"type": "BPE"}}), json.dumps(twice)):
        file.write_text(text)
        with refused("corrupt_checkpoint", "tokenizer"):
            to_gguf(llama)
    file.unlink()
    with refused("incomplete_checkpoint", "tokenizer.json", "`base`"):
        to_gguf(llama)
