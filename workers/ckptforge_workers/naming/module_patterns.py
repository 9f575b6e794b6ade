"""PEFT's `rank_pattern` and `alpha_pattern`: the first key that matches a module's name, or its end after a dot."""

import re
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from ckptforge.recipe.patterns import Pattern

T = TypeVar("T")
Wildcards = tuple[int, ...]

# A name, escaped or not. Its bare dots match any character.
_PLAIN = re.compile(r"(\^?)((?:[\w.-]|\\[.-])+)\$?")


class ModulePatterns(Generic[T]):
    """There may be a key for each module, so those that are plain names are looked up, and only the rest are tried."""

    def __init__(self, values: Mapping[str, T]) -> None:
        self._values, self._keys = values, list(values)
        self._expressions: list[tuple[int, Pattern]] = []
        # By length, and whether they begin with ^; then by wildcards; then by their text, the first such key's place.
        self._plain: dict[tuple[int, bool], dict[Wildcards, dict[str, int]]] = {}
        for place, key in enumerate(self._keys):
            if plain := _PLAIN.fullmatch(key):
                characters = re.findall(r"\\?.", plain[2])
                wildcards = tuple(at for at, character in enumerate(characters) if character == ".")
                texts = self._plain.setdefault((len(characters), bool(plain[1])), {}).setdefault(wildcards, {})
                texts.setdefault(plain[2].replace("\\", ""), place)
            else:
                self._expressions.append((place, _expression(key)))

    def get(self, name: str, default: T | None) -> T | None:
        if "\n" in name:  # which neither `.` nor `$` takes for a character like any other
            key = next((key for key in self._keys if _expression(key).match(name)), name)
        else:
            none = len(self._keys)
            plain = min(self._plain_matches(name), default=none)
            first = next((at for at, pattern in self._expressions if at < plain and pattern.match(name)), plain)
            key = name if first == none else self._keys[first]
        return self._values.get(key, default)

    def _plain_matches(self, name: str) -> Iterator[int]:
        ends = [name[dot.end() :] for dot in re.finditer(r"\.", name)] if self._plain else []
        for text, anchored in [(name, True), *((end, False) for end in (name, *ends))]:
            for wildcards, places in self._plain.get((len(text), anchored), {}).items():
                characters = list(text)
                for at in wildcards:
                    characters[at] = "."
                if (place := places.get("".join(characters))) is not None:
                    yield place


def _expression(key: str) -> Pattern:
    return Pattern(rf"(.*\.)?({key})$")
