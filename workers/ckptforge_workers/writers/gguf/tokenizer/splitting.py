"""How tokenizer.json cuts a text up before it merges. llama.cpp has its rules built in, and is told only a name."""

import json
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge_workers.checkpoint import Json
from ckptforge_workers.writers.gguf.architectures import unsupported
from ckptforge_workers.writers.gguf.tokenizer.vocabulary import SPACE

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_GPT2 = {**_BYTES, "use_regex": True}
_DEFAULTS = {"ByteLevel": {"use_regex": True}, "Metaspace": {"split": True}}


def _by(regex: str) -> list[Json]:
    return [{"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}, _BYTES]


# With each, whether a word that is a token is taken whole, whatever the merges would make of it.
_PRE_TOKENIZERS: dict[str, tuple[list[Json], bool]] = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _GPT2], False),
    "llama-bpe": (_by(_LLAMA3), True),
    "smaug-bpe": (_by(_LLAMA3), False),
    "qwen2": (_by(_QWEN2), False),
    "tekken": (_by(_TEKKEN), True),
}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_METASPACE = {"type": "Metaspace", "replacement": SPACE, "split": False}
# With each, whether a text gets a space in front.
_SENTENCEPIECE: list[tuple[list[Json], bool]] = [
    ([{"type": "Prepend", "prepend": SPACE}, _REPLACE], True),
    ([_REPLACE], False),
    ([_REPLACE, {"type": "Split", "pattern": {"String": " "}}], False),  # which finds no space to split at
    ([{**_METASPACE, "prepend_scheme": "first"}], True),
    ([{**_METASPACE, "prepend_scheme": "always"}], True),
    ([{**_METASPACE, "prepend_scheme": "never"}], False),
]


def steps_of(part: Json | None) -> list[Json]:
    """Of a normalizer, a pre-tokenizer or a post-processor."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [_DEFAULTS.get(part["type"], {}) | part]
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or []
    return [step for item in inner for step in steps_of(item)]


def pre_tokenizer_name(document: Json) -> str:
    # llama.cpp leaves NFC out, as for Qwen. Nearly all text is in that form already.
    steps = [step for step in _steps(document) if step["type"] != "NFC"]
    takes_whole = bool(document["model"].get("ignore_merges"))
    for name, (known, whole) in _PRE_TOKENIZERS.items():
        if _match(steps, known) and whole == takes_whole:
            return name
    raise _unknown([*steps, {"ignore_merges": takes_whole}])


def adds_space(document: Json) -> bool:
    steps = _steps(document)
    for known, prefix in _SENTENCEPIECE:
        if _match(steps, known):
            return prefix
    raise _unknown(steps)


def _steps(document: Json) -> list[Json]:
    return steps_of(document.get("normalizer")) + steps_of(document.get("pre_tokenizer"))


def _match(steps: list[Json], known: list[Json]) -> bool:
    pairs = zip(steps, known, strict=False)
    return len(steps) == len(known) and all(step.get(key) == want[key] for step, want in pairs for key in want)


def _unknown(steps: Any) -> ConversionError:
    reason = f"the pre-tokenizer in tokenizer.json is not handled: {json.dumps(steps, ensure_ascii=False):.600}"
    return unsupported(reason, f"These are: {', '.join(_PRE_TOKENIZERS)}, and SentencePiece as in Llama 2 and Gemma.")
