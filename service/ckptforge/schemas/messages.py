"""Phrases for messages."""

import difflib
import re
from collections.abc import Iterable

from rich import filesize

_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


def group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only by number, under a label such as `layers.{0..31}.mlp.weight`."""
    families: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        families.setdefault(tuple(_LAYER_NUMBER.split(name)), []).append(name)
    groups = {}
    for stems, members in families.items():
        columns: list[set[int]] = [set() for _ in stems[1:]]
        for name in members:
            for column, number in zip(columns, _LAYER_NUMBER.findall(name), strict=True):
                column.add(int(number))
        numbers = [_number_range(sorted(column)) for column in columns]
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


def format_size(size: int) -> str:
    return filesize.decimal(size) if size >= 1000 else f"{size} B"


def significant(value: float) -> float:
    return float(f"{value:.3g}")
