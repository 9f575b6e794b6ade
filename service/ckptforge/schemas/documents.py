"""JSON files as people save them."""

import json
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError

_SLIPS = {
    "^```": "Remove the Markdown fence around it",
    r"^ *(//|/\*)|[,{[] +//": "JSON has no comments",
    "[\u00a0\u200b\u202f]": "Replace the no-break or zero-width space with a plain one",
    "[\u201c\u201d]": "Replace the curly quotes with straight ones",
    r",\s*[]}]": "Remove the comma before the closing bracket",
}


def likely_slip(text: str, line: int) -> str:
    """A sentence, with a leading space, that names a common mistake on or just before a line; empty if none shows."""
    nearby = "\n".join(part[:1000] for part in text.split("\n", line)[max(0, line - 5) : line])
    if not text.strip():
        return " It is empty."
    return next((f" {advice}." for slip, advice in _SLIPS.items() if re.search(slip, nearby, re.MULTILINE)), "")


def parse_json_object(data: bytes, where: str, hook: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
    too_deep = ConversionError("limit_exceeded", f"{where} is nested over {limits.NESTING} levels deep.")
    try:
        document = json.loads(data, object_hook=hook)
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise ConversionError("corrupt_checkpoint", f"{where} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        slip = likely_slip(error.doc, error.lineno) if isinstance(error, json.JSONDecodeError) else ""
        raise ConversionError("corrupt_checkpoint", f"{where} is not valid JSON: {error}.{slip}") from error
    if not isinstance(document, dict):
        raise ConversionError("corrupt_checkpoint", f"{where} must hold a JSON object.")
    level: list[Any] = [document]
    for _ in range(limits.NESTING):
        inner = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        level = [value for value in inner if type(value) in (dict, list)]
    if level:
        raise too_deep
    return document


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {with_texts(key, change): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
