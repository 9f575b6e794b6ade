"""Puts a tokenizer's files together, into one token for each row of the embedding."""

from collections import Counter

import numpy as np
from gguf import Keys, TokenType

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.tokens import tokenizer_settings
from ckptforge_workers.findings import Findings
from ckptforge_workers.writers.gguf.container import Metadata
from ckptforge_workers.writers.gguf.tokenizer import special
from ckptforge_workers.writers.gguf.tokenizer.templates import templates_of
from ckptforge_workers.writers.gguf.tokenizer.tokenizer_json import from_tokenizer_json
from ckptforge_workers.writers.gguf.tokenizer.tokenizer_model import from_tokenizer_model
from ckptforge_workers.writers.gguf.tokenizer.vocabulary import SPACE, AddedToken, Vocabulary, reading

_JSON, _MODEL = "tokenizer.json", "tokenizer.model"
_LOWEST_SCORE = -1e9


def tokenizer_of(checkpoint: Checkpoint, rows: int, findings: Findings) -> Metadata:
    vocabulary = _read(checkpoint, findings)
    with reading("One of the tokenizer's files"):
        settings = tokenizer_settings(checkpoint)
        _add_tokens(vocabulary, checkpoint, settings)
        _mark_added(vocabulary, special.named_roles(vocabulary, settings), findings)
        roles, templates = special.roles_of(checkpoint, vocabulary, settings), templates_of(checkpoint)
        special.require_listed(vocabulary, settings, str(templates), findings)
        _cut_to(rows, vocabulary, {roles["bos"], roles["eos"]}, str(templates), findings)
        return {
            **vocabulary.rules,
            **_tables(vocabulary, rows),
            **{special.ROLE_KEYS[role]: number for role, number in roles.items() if number < rows},
            **special.added_to_texts(vocabulary, settings),
            **special.further_stops(checkpoint, vocabulary, roles["eos"], findings),
            **templates,
        }


def _read(checkpoint: Checkpoint, findings: Findings) -> Vocabulary:
    if _JSON in checkpoint.files:
        with reading(_JSON):
            return from_tokenizer_json(checkpoint.read(_JSON), findings)
    if _MODEL in checkpoint.files:
        return from_tokenizer_model(checkpoint.read(_MODEL))
    message = f"A GGUF file holds the tokenizer, and the source has neither {_JSON} nor {_MODEL}."
    advice = "Save the tokenizer beside it with `save_pretrained`, or give a `base` that has one."
    raise ConversionError("incomplete_checkpoint", f"{message} {advice}")


def _add_tokens(vocabulary: Vocabulary, checkpoint: Checkpoint, settings: Json) -> None:
    """Those of the other files. They may rename a piece of tokenizer.model, which cannot be edited."""
    listed = {number: AddedToken(content=text) for text, number in (checkpoint.json("added_tokens.json") or {}).items()}
    listed |= {int(n): AddedToken.model_validate(t) for n, t in (settings.get("added_tokens_decoder") or {}).items()}
    for number, token in listed.items():
        is_same = vocabulary.texts.get(number, token.content) == token.content
        if number not in vocabulary.added and (is_same or _JSON not in checkpoint.files):
            vocabulary.added[number], vocabulary.texts[number] = token, token.content


def _mark_added(vocabulary: Vocabulary, roles: dict[str, int], findings: Findings) -> None:
    """llama.cpp finds these in a text before it splits the rest."""
    texts, types, scores = vocabulary.texts, vocabulary.types, vocabulary.scores
    for number, token in vocabulary.added.items():
        if token.special:
            types[number] = TokenType.CONTROL
        elif scores is None or SPACE not in token.content:
            types[number] = TokenType.USER_DEFINED
        elif number in types or number not in scores:  # else merging makes it out of spaces, as in Gemma
            types[number], texts[number] = TokenType.USER_DEFINED, token.content.replace(SPACE, " ")
    types |= dict.fromkeys(roles.values(), TokenType.CONTROL)
    if scores is not None and "unk" in roles:
        types[roles["unk"]] = TokenType.UNKNOWN
    if picky := [item.content for item in vocabulary.added.values() if item.lstrip or item.rstrip or item.single_word]:
        message = f"llama.cpp would not strip spaces or look for a word's ends at {listing(picky, 4)}"
        findings.refuse("other_tokens", f"{message}, as the tokenizer does.", "unsupported_feature")


def _cut_to(rows: int, vocabulary: Vocabulary, needed: set[int], templates: str, findings: Findings) -> None:
    """Some models come with a tokenizer that has an extra token, such as Gemma 3's for images."""
    beyond = {number: vocabulary.texts.pop(number) for number in sorted(vocabulary.texts) if number >= rows}
    if lost := [text for n, text in beyond.items() if n not in vocabulary.added or n in needed or text in templates]:
        message = f"The embedding has {rows:,} rows, and none for the tokenizer's {listing(lost, 4)}."
        raise ConversionError("shape_mismatch", f"{message} Use the model's own tokenizer, or `resize_vocab`.")
    if beyond:
        findings.warn("tokens_left_out", f"The embedding has no rows for {listing(list(beyond.values()), 4)}.")


def _tables(vocabulary: Vocabulary, rows: int) -> Metadata:
    texts = [vocabulary.texts.get(number, f"[PAD{number}]") for number in range(rows)]
    if len(set(texts)) < rows:
        twice = [repr(text) for text, count in Counter(texts).items() if count > 1]
        raise ConversionError("corrupt_checkpoint", f"The tokenizer's files give several ids to {listing(twice, 4)}.")
    types = np.full(rows, TokenType.UNUSED, np.int32)
    types[list(vocabulary.texts)] = [vocabulary.types.get(number, TokenType.NORMAL) for number in vocabulary.texts]
    tables: Metadata = {Keys.Tokenizer.LIST: texts, Keys.Tokenizer.TOKEN_TYPE: types}
    if (scores := vocabulary.scores) is not None:
        tables[Keys.Tokenizer.SCORES] = np.array([scores.get(n, _LOWEST_SCORE) for n in range(rows)], np.float32)
    return tables
