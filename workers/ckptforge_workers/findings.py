"""What a conversion has to tell its user. A warning never means a wrong model: what may is refused unless allowed."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ckptforge.errors import ConversionError, ErrorCode
from ckptforge.recipe.allowances import Allowance
from ckptforge.schemas.messages import listing


class Finding(NamedTuple):
    code: str
    text: str
    error: ErrorCode | None = None  # for a doubt: how the job fails unless the recipe allows `code`
    unless_read: str | None = None  # a file that settles it, if the recipe gives that as a step's adapter

    def __str__(self) -> str:
        return f"{self.code}: {self.text}"


def doubt(code: Allowance, text: str, error: ErrorCode = "ambiguous_input") -> Finding:
    return Finding(code, text, error)


@dataclass(frozen=True)
class Findings:
    allowed: Collection[str] = ()
    _label: str = ""
    _found: dict[str, None] = field(default_factory=dict)

    @property
    def warnings(self) -> list[str]:
        return list(self._found)

    def within(self, label: str) -> Self:
        """Adds to the same warnings, and says in each where it arose."""
        return replace(self, _label=f"{label}: ")

    def add(self, finding: Finding) -> None:
        if finding.error and finding.code not in self.allowed:
            raise ConversionError(finding.error, f"{finding.text} To go on anyway, use `allow: [{finding.code}]`.")
        self._found[str(finding._replace(text=self._label + finding.text))] = None

    def take_in(self, warnings: Iterable[str]) -> None:
        """Those that another process gave for the same recipe."""
        self._found.update(dict.fromkeys(warnings))

    def warn(self, code: str, text: str) -> None:
        self.add(Finding(code, text))

    def refuse(self, code: Allowance, text: str, error: ErrorCode = "ambiguous_input") -> None:
        """Unless the recipe allows it."""
        self.add(doubt(code, text, error))


def ungathered(where: str, names: Collection[str]) -> ConversionError:
    message = f"{where} has empty tensors, as when ZeRO-3 weights are saved without gathering: {listing(names, 2)}."
    advice = "Give the DeepSpeed checkpoint instead: the folder with `latest`, whose rank files hold the partitions."
    return ConversionError("incomplete_checkpoint", f"{message} {advice}")
