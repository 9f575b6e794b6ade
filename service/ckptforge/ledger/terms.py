"""The terms that a job is found by, and those that a filter asks for.

They are stored, so a change here needs a migration that empties `bitmaps` and each job's `indexed_as`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from typing import Any
from unicodedata import normalize

from ckptforge.ledger.records import label_text, run_of
from ckptforge.ledger.tables import JobRow
from ckptforge.recipe.recipe import LOCATION_FIELDS

# A hash, a number, or letters up to the next capital: TinyLlama2 is three words.
_WORD = re.compile(r"(?<![^\W_])[0-9a-f]{12,}(?![^\W_])|\d+|[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LONGEST_START = 24
_SEARCHED_LENGTH = 512  # of each text
_MOST_INPUTS = _DEEPEST = 32


def of_request(row: JobRow) -> set[str]:
    """Those that a job has from the start."""
    recipe, labels, run = row.recipe, row.request.get("metadata", {}), run_of(row)
    inputs = list(islice(_inputs(recipe), _MOST_INPUTS))
    output = recipe["output"]
    terms = {named("owner", row.owner)}
    terms.update(named(kind, name) for kind, name in (("batch", row.batch), ("run", run)) if name is not None)
    terms.update(_label(key, value) for key, value in labels.items())
    terms.update(named("source", folder) for uri in inputs for folder in _folders(uri))
    terms.update(named("output", folder) for folder in _folders(output["uri"]))
    texts = [row.owner, row.batch, run, *inputs, output["uri"].replace(row.id, "")]
    texts += [step["op"] for step in recipe["steps"]]
    texts += [output.get(name) for name in ("format", "dtype", "quantization")]
    texts += [f"{key}={spelling}" for key, value in labels.items() for spelling in _spellings(value)]
    return terms.union(*map(_of_text, filter(None, texts)))


def of_state(row: JobRow) -> set[str]:
    texts = (row.error["code"], row.error["message"]) if row.error else ()
    return {named("status", row.status)}.union(*map(_of_text, texts))


def named(kind: str, name: str) -> str:
    return f"{kind}:{name}"


def for_label(key: str, text: str) -> list[str]:
    """Any of these will do: the text may be a string's, or any spelling of a number."""
    terms = [_label(key, text)]
    with suppress(InvalidOperation):
        if _NUMBER.fullmatch(text):
            terms.append(_number_label(key, text))
    return terms


def for_text(piece: str) -> set[str]:
    """All of these are needed, for words that follow each other. The last may be only a start."""
    words = _words(piece.casefold())
    return {*map(_pair, pairwise(words)), named("word", words[-1])} if words else set()


@lru_cache(4096)  # most of a job's texts are those of the one before
def _of_text(text: str) -> frozenset[str]:
    text = text[:_SEARCHED_LENGTH]
    readings = _words(text), _words(text.casefold())  # so tinyllama is a word too
    pairs = {pair for reading in readings for pair in pairwise(reading)}
    return frozenset(map(_pair, pairs)).union(*map(_starts, {word for reading in readings for word in reading}))


@lru_cache(4096)
def _starts(word: str) -> list[str]:
    return [named("word", start) for start in (accumulate(word) if word.isalpha() else [word])]


def _words(text: str) -> list[str]:
    composed = normalize("NFKC", text)  # a Mac stores é as two characters, and some keyboards type wide digits
    words = (word.casefold() for word in _WORD.findall(composed))
    return [word[:_LONGEST_START] if word.isalpha() else word.lstrip("0") or "0" for word in words]


def _pair(words: tuple[str, str]) -> str:
    first, second = words
    return named("pair", f"{first} {second[0] if second.isalpha() else second}")


def _label(key: str, value: object) -> str:
    if isinstance(value, str | bool):
        return named("label", f"{key}\0{label_text(value)}")
    return _number_label(key, repr(value))


def _number_label(key: str, text: str) -> str:
    """One term for 2e-5 and 0.00002, and for 1 and 1.0. `normalize` would round a long seed."""
    number = Decimal(text)
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    return named("number", f"{key}\0{'-' * (number < 0)}{digits}e{number.adjusted() if digits else 0}")


def _spellings(value: object) -> set[str]:
    return {label_text(value), *([format(Decimal(repr(value)), "f")] if isinstance(value, float) else ())}


def _inputs(recipe: dict[str, Any]) -> Iterator[str]:
    """Also where a run saved the checkpoint, since a hook's job reads a copy."""
    if saved := (recipe.get("training") or {}).get("checkpoint"):
        yield saved
    pending = [recipe["source"], *recipe["steps"]]
    for value in pending:
        if isinstance(value, dict):
            yield from (value[name] for name in LOCATION_FIELDS if value.get(name) and isinstance(value[name], str))
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _folders(uri: str) -> set[str]:
    """The location and all that hold it, a Hub repository without its revision among them."""
    ends = re.finditer("[/@]" if uri.startswith("hf://") else "/", uri)
    return {uri, *(uri[: end.start()] for end in islice(ends, _DEEPEST))}
