"""Regular expressions from users and their files, run under a time limit."""

import math
import re
import time
from collections.abc import Callable
from typing import TypeVar

import regex

from ckptforge import limits
from ckptforge.errors import ConversionError

T = TypeVar("T")


class Pattern:
    """A compiled pattern whose calls share one allowance of time."""

    def __init__(self, text: str) -> None:
        limits.require_within(len(text), limits.PATTERN_LENGTH, "The length of a pattern")
        compact = re.sub(r"\s", "", text)  # verbose patterns may space a count out
        counts = [max(1, int(count)) for count in re.findall(r"\{(\d+)", compact)]
        nested = "){" in compact
        repeats = math.prod(counts) if nested else sum(counts)
        limits.require_within(min(repeats, 10**18), limits.PATTERN_REPEATS, f"The number of repeats in '{text}'")
        try:
            self._compiled = regex.compile(text)
        except Exception as error:  # the parser also fails with KeyError, OverflowError and others
            raise ConversionError("invalid_recipe", f"'{text}' is not a valid regular expression: {error}.") from error
        self.text = text
        self._seconds_left = limits.PATTERN_SECONDS

    def search(self, name: str) -> bool:
        return self._timed(lambda seconds: self._compiled.search(name, timeout=seconds)) is not None

    def match(self, name: str) -> bool:
        return self._timed(lambda seconds: self._compiled.match(name, timeout=seconds)) is not None

    def sub(self, replacement: str, name: str) -> str:
        try:
            return self._timed(lambda seconds: self._compiled.sub(replacement, name, timeout=seconds))
        except (regex.error, IndexError, ValueError) as error:
            message = f"'{replacement}' is not a valid replacement for '{self.text}': {error}."
            raise ConversionError("invalid_recipe", message) from error

    def _timed(self, call: Callable[[float], T]) -> T:
        started = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return call(self._seconds_left)
        except (TimeoutError, MemoryError):
            message = f"The pattern '{self.text}' took over {limits.PATTERN_SECONDS:g} s. Avoid nested repeats."
            raise ConversionError("limit_exceeded", message) from None
        finally:
            self._seconds_left -= time.thread_time() - started
