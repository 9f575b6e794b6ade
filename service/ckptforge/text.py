"""Text as people save and type it, and phrases for messages."""

import codecs
import difflib
import json
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import chain
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_SLIPS = {
    "^```": "Remove the Markdown fence around it",
    r"^ *(//|/\*)|[,{[] +//": "JSON has no comments",
    "[\u00a0\u200b\u202f]": "Replace the no-break or zero-width space with a plain one",
    "[\u201c\u201d]": "Replace the curly quotes with straight ones",
    r",\s*[]}]": "Remove the comma before the closing bracket",
}


def decode(data: bytes) -> str:
    """Decode UTF-8, -16 or -32, with or without a byte order mark."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32")
    return data.decode(json.detect_encoding(data))


def likely_slip(text: str, line: int) -> str:
    """A sentence, with a leading space, that names a common mistake on or just before a line; empty if none shows."""
    nearby = "\n".join(part[:1000] for part in text.split("\n", line)[max(0, line - 5) : line])
    if not text.strip():
        return " It is empty."
    return next((f" {advice}." for slip, advice in _SLIPS.items() if re.search(slip, nearby, re.MULTILINE)), "")


def parse_json_object(data: bytes, where: str) -> dict[str, Any]:
    try:
        text = decode(data)
        document = json.loads(text)
    except RecursionError:
        raise _too_deep(where) from None
    except UnicodeError:
        raise ConversionError("corrupt_checkpoint", f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        message = f"{where} is not valid JSON: {error}.{likely_slip(text, getattr(error, 'lineno', 1))}"
        raise ConversionError("corrupt_checkpoint", message) from error
    if not isinstance(document, dict):
        raise ConversionError("corrupt_checkpoint", f"{where} must hold a JSON object.")
    level: list[Any] = [document]
    for _ in range(limits.NESTING):
        inner = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        level = [value for value in inner if type(value) in (dict, list)]
    if level:
        raise _too_deep(where)
    return document


def _too_deep(where: str) -> ConversionError:
    return ConversionError("limit_exceeded", f"{where} is nested over {limits.NESTING} levels deep.")


def parse_size(text: str) -> int:
    """Bytes from `1000`, `5GB` (decimal) or `5 GiB` (binary)."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise ValueError(f"{text!r} is not a size; write it like 5GB or 512MiB")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only by number, under a label such as `layers.{0..31}.mlp.weight`."""
    families: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        families.setdefault(tuple(_LAYER_NUMBER.split(name)), []).append(name)
    groups = {}
    for stems, members in families.items():
        columns = zip(*(map(int, _LAYER_NUMBER.findall(name)) for name in members), strict=True)
        numbers = [_number_range(sorted(set(column))) for column in columns]
        label = "".join(stem + number for stem, number in zip(stems, [*numbers, ""], strict=True))
        groups[members[0] if len(members) == 1 else label] = members
    return groups


def _number_range(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    return "{" + ",".join(map(str, numbers)) + "}"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Names for a message. A few are spelled out; many have their layer numbers folded."""
    labels = list(names)
    if len(labels) > most:
        labels = list(group_by_layer(labels))
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if len(labels) > most else "")


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest candidate; empty if none is near."""
    nearest = difflib.get_close_matches(word[:300], [name for name in candidates if len(name) <= 300][:5000], n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
