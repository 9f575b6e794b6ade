"""What a step is given besides its checkpoint."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ckptforge.errors import ConversionError
from ckptforge.recipe.patterns import Pattern
from ckptforge.recipe.source import Source
from ckptforge.recipe.steps.base import Step
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge.storage import Storage
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.findings import Findings
from ckptforge_workers.tensors.dtypes import DType


@dataclass
class StepContext:
    open: Callable[[Source], Checkpoint]
    storage: Storage
    findings: Findings
    output_dtype: DType | None
    # Goes into the step's report, beside the names that the engine sees change.
    details: dict[str, Any] = field(default_factory=dict)
    # What the pass measures, in finite figures. Those of every process that wrote a shard end up here.
    samples: dict[str, tuple[float, ...]] = field(default_factory=dict)
    # Called once every value has been computed, and never in a dry run: for figures that need the data.
    after_write: list[Callable[[], None]] = field(default_factory=list)
    # Called on the checkpoint that the last step leaves: for rules that a later step may still satisfy.
    final_checks: list[Callable[[Checkpoint], None]] = field(default_factory=list)


class NothingSelected(ConversionError):
    """The one refusal that `optional: true` turns into a warning."""

    def __init__(self, message: str) -> None:
        super().__init__("tensor_not_found", message)
        self.args = (message,)


def select(names: Iterable[str], match: str) -> list[str]:
    """The names in which the pattern is found; at least one."""
    names, pattern = list(names), Pattern(match)
    selected = [name for name in names if pattern.search(name)]
    if not selected:
        hint = did_you_mean(match, {segment for name in names for segment in name.split(".")})
        raise NothingSelected(f"No tensor has a name that '{match}' can match.{hint} Names: {listing(names)}.")
    return selected


StepFunction = Callable[[Checkpoint, Any, StepContext], Checkpoint]
F = TypeVar("F", bound=StepFunction)
FUNCTIONS: dict[type[Step], StepFunction] = {}


def implements(step: type[Step]) -> Callable[[F], F]:
    def register(function: F) -> F:
        FUNCTIONS[step] = function
        return function

    return register
