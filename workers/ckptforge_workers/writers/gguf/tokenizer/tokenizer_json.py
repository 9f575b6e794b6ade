"""Reads tokenizer.json: byte-level BPE, or a SentencePiece model that transformers has converted."""

import codecs
import re
from collections.abc import Iterator

from gguf import Keys, TokenType
from pydantic_core import from_json

from ckptforge_workers.checkpoint import Json
from ckptforge_workers.findings import Findings
from ckptforge_workers.writers.gguf.architectures import unsupported
from ckptforge_workers.writers.gguf.container import Metadata
from ckptforge_workers.writers.gguf.tokenizer.splitting import adds_space, pre_tokenizer_name, steps_of
from ckptforge_workers.writers.gguf.tokenizer.vocabulary import AddedToken, Vocabulary

_BYTE = re.compile("<0x[0-9A-F]{2}>")


def from_tokenizer_json(data: bytes, findings: Findings) -> Vocabulary:
    document = from_json(data.removeprefix(codecs.BOM_UTF8))  # `json` would first decode it, at four times its size
    model = document["model"]
    kind = model.get("type", "BPE" if "merges" in model else "unnamed")
    if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        marks = " with marks for the parts of words" if kind == "BPE" else ""
        raise unsupported(f"the tokenizer's model, {kind!r:.100}{marks}, is not handled", "BPE is.")
    texts = {number: text for text, number in model["vocab"].items()}
    if model.get("byte_fallback"):
        vocabulary = _sentencepiece(document, texts, findings)
    else:
        rules: Metadata = {Keys.Tokenizer.MODEL: "gpt2", Keys.Tokenizer.PRE: pre_tokenizer_name(document)}
        rules[Keys.Tokenizer.MERGES] = [f"{left} {right}" for left, right in _merges(model)]
        vocabulary = Vocabulary(texts, rules)
    vocabulary.added = {token["id"]: AddedToken.model_validate(token) for token in document.get("added_tokens") or ()}
    vocabulary.texts |= {number: token.content for number, token in vocabulary.added.items()}
    vocabulary.adds = _around_a_text(document)
    if model.get("unk_token") in model["vocab"]:
        vocabulary.roles["unk"] = model["vocab"][model["unk_token"]]
    return vocabulary


def _merges(model: Json) -> Iterator[tuple[str, str]]:
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right


def _sentencepiece(document: Json, texts: dict[int, str], findings: Findings) -> Vocabulary:
    """The scores are gone, but the merges are in their order."""
    model = document["model"]
    rules: Metadata = {Keys.Tokenizer.MODEL: "llama", Keys.Tokenizer.PRE: "default"}
    rules[Keys.Tokenizer.ADD_PREFIX] = adds_space(document)
    scores: dict[int, float] = {}
    for left, right in _merges(model):
        scores.setdefault(model["vocab"][left + right], -len(scores))
    # SentencePiece joins any two tokens that spell a third, so a conversion from it lists every such pair.
    if len(scores) == len(model["merges"]) and any(_pairs_in(texts[number], model) > 1 for number in scores):
        message = (
            "tokenizer.json was not made from a SentencePiece model, so llama.cpp would split some words otherwise."
        )
        findings.refuse("other_tokens", message, "unsupported_feature")
    types = {number: TokenType.BYTE for number, text in texts.items() if _BYTE.fullmatch(text)}
    return Vocabulary(texts, rules, types, scores)


def _pairs_in(text: str, model: Json) -> int:
    return sum(text[:cut] in model["vocab"] and text[cut:] in model["vocab"] for cut in range(1, len(text)))


def _around_a_text(document: Json) -> dict[str, int]:
    adds: dict[str, int] = {}
    for step in steps_of(document.get("post_processor")):
        if step["type"] == "ByteLevel":
            continue
        if step["type"] != "TemplateProcessing":
            raise unsupported(f"the tokenizer's post-processor {step['type']!r:.100} is not handled")
        role = "bos"
        for item in step["single"]:
            if "Sequence" in item:
                role = "eos"
                continue
            first, *more = step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            if more or role in adds:
                raise unsupported("the tokenizer's post-processor puts several tokens at one end of a text")
            adds[role] = first
    return adds
