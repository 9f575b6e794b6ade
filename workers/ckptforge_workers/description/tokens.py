"""The ids of a checkpoint's tokenizer, which its tables and its config have to agree with."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ckptforge.storage.file_names import CONFIG, TOKENIZER_CONFIG
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.findings import Finding


def highest_id(checkpoint: Checkpoint) -> tuple[int, str]:
    """And the file that has it; -1 without a tokenizer."""
    files = (file for file in _READERS if file in checkpoint.files)
    ids = ((number, file) for file in files for number in _READERS[file](checkpoint, file) if type(number) is int)
    return max(ids, key=lambda found: found[0], default=(-1, ""))


def _in_table(checkpoint: Checkpoint, file: str) -> Iterator[Any]:
    yield from (checkpoint.json(file) or {}).values()


def _in_lines(checkpoint: Checkpoint, file: str) -> Iterator[int]:
    yield len(checkpoint.read(file).splitlines()) - 1


def _in_settings(checkpoint: Checkpoint, file: str) -> Iterator[int]:
    added = (checkpoint.json(file) or {}).get("added_tokens_decoder")
    yield from map(int, filter(str.isdecimal, added if isinstance(added, dict) else ()))


def _in_sentencepiece(checkpoint: Checkpoint, file: str) -> Iterator[int]:
    from sentencepiece import SentencePieceProcessor

    with suppress(RuntimeError):  # tiktoken's files have the same name
        yield SentencePieceProcessor(model_proto=checkpoint.read(file)).vocab_size() - 1


def _in_tokenizer(checkpoint: Checkpoint, file: str) -> Iterator[Any]:
    document = checkpoint.json(file) or {}
    model, added = document.get("model"), document.get("added_tokens")
    vocab = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocab, dict | list):  # a list, in a Unigram model, is in the order of the ids
        yield from vocab.values() if isinstance(vocab, dict) else range(len(vocab))
    if isinstance(added, list):
        yield from (token.get("id") for token in added if isinstance(token, dict))


_READERS = {
    "tokenizer.json": _in_tokenizer,
    "added_tokens.json": _in_table,
    "vocab.json": _in_table,
    "vocab.txt": _in_lines,
    TOKENIZER_CONFIG: _in_settings,
    **dict.fromkeys(("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"), _in_sentencepiece),
}


def tokenizer_settings(checkpoint: Checkpoint) -> Json:
    """As in transformers, special_tokens_map.json wins unless the tokenizer's config lists the added tokens."""
    settings, roles = checkpoint.json(TOKENIZER_CONFIG) or {}, checkpoint.json("special_tokens_map.json") or {}
    return roles | settings if "added_tokens_decoder" in settings else settings | roles


def with_padding(checkpoint: Checkpoint) -> tuple[Checkpoint, list[Finding]]:
    """A language model as a classifier finds each text's last token by its padding, and else takes no batch."""
    config = checkpoint.json(CONFIG) or {}
    if "score.weight" not in checkpoint.tensors or "ForSequenceClassification" not in str(config.get("architectures")):
        return checkpoint, []
    section, found = text_sections(config)[0], []
    ends = section.get("eos_token_id")
    choices = (_padding_of_tokenizer(checkpoint), section.get("pad_token_id"), config.get("pad_token_id"))
    padding = next((choice for choice in choices if choice is not None), None)
    if padding is None and (padding := next(iter(ends), None) if isinstance(ends, list) else ends) is not None:
        text = f"No tokenizer names a padding token, so pad_token_id is {padding}, the end of a text. Pad with that."
        found.append(Finding("padding_chosen", text))
    section["pad_token_id"] = padding
    return checkpoint.with_json(CONFIG, config) if padding is not None else checkpoint, found


def _padding_of_tokenizer(checkpoint: Checkpoint) -> int | None:
    settings = tokenizer_settings(checkpoint)
    token = settings.get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str):
        return None
    tokenizer = checkpoint.json("tokenizer.json") or {}
    added = {item.get("content"): item.get("id") for item in tokenizer.get("added_tokens") or ()}
    added |= {item.get("content"): int(number) for number, item in (settings.get("added_tokens_decoder") or {}).items()}
    tables = (added, (tokenizer.get("model") or {}).get("vocab"), checkpoint.json("vocab.json"))
    return next((table[token] for table in tables if isinstance(table, dict) and token in table), None)
