"""The ids of a checkpoint's tokenizer, which its tables and its config have to agree with."""

from collections.abc import Iterator
from typing import Any

from ckptforge.storage.file_names import CONFIG, TOKENIZER_CONFIG
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.findings import Finding

_TOKEN_TABLES = ("added_tokens.json", "vocab.json")


def highest_id(checkpoint: Checkpoint) -> tuple[int, str]:
    """And the file that has it; -1 without a tokenizer."""
    files = ("tokenizer.json", *_TOKEN_TABLES)
    ids = (
        (number, file) for file in files for number in _ids(file, checkpoint.json(file) or {}) if type(number) is int
    )
    return max(ids, key=lambda found: found[0], default=(-1, ""))


def _ids(file: str, document: Json) -> Iterator[Any]:
    if file in _TOKEN_TABLES:
        yield from document.values()
        return
    model, added = document.get("model"), document.get("added_tokens")
    vocab = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocab, dict | list):  # a list, in a Unigram model, is in the order of the ids
        yield from vocab.values() if isinstance(vocab, dict) else range(len(vocab))
    if isinstance(added, list):
        yield from (token.get("id") for token in added if isinstance(token, dict))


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
    settings = (checkpoint.json(TOKENIZER_CONFIG) or {}) | (checkpoint.json("special_tokens_map.json") or {})
    token = settings.get("pad_token")
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str):
        return None
    tokenizer = checkpoint.json("tokenizer.json") or {}
    added = {item.get("content"): item.get("id") for item in tokenizer.get("added_tokens") or ()}
    added |= {item.get("content"): int(number) for number, item in (settings.get("added_tokens_decoder") or {}).items()}
    tables = (added, (tokenizer.get("model") or {}).get("vocab"), checkpoint.json("vocab.json"))
    return next((table[token] for table in tables if isinstance(table, dict) and token in table), None)
