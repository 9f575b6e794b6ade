"""A recipe says what to read, what to change and what to write."""

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator

from ckptforge import limits
from ckptforge.recipe.allowances import Allowance
from ckptforge.recipe.documents import parse_document
from ckptforge.recipe.fields import one_or_many
from ckptforge.recipe.output import Output
from ckptforge.recipe.source import SourceField
from ckptforge.recipe.steps.catalog import AnyStep
from ckptforge.recipe.validation import validate
from ckptforge.schemas.fields import Model
from ckptforge.schemas.training import Training
from ckptforge.storage import locations

T = TypeVar("T")
Check = Literal["finite", "readback", "forward"]
FieldPath = tuple[str | int, ...]
LOCATION_FIELDS = ("uri", "adapter_config")


class Recipe(Model):
    """One conversion: a source, steps applied in order, and an output."""

    version: Literal[1] = 1
    source: SourceField
    steps: list[AnyStep] = Field(default_factory=list)
    output: Output = Output()
    verify: Annotated[list[Check], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """Checks that must pass before the output is published."""
    allow: Annotated[list[Allowance], BeforeValidator(one_or_many)] = Field(default_factory=list)
    """Refusals to override, by the code that their message gives. Each then becomes a warning."""
    training: Training | None = None
    """The run and step that the source comes from. A training hook fills it in."""

    @classmethod
    def parse(cls, recipe: "Recipe | Mapping[str, Any] | str | bytes") -> "Recipe":
        """Make a recipe from a mapping, or from JSON or YAML text. Raises ConversionError."""
        if isinstance(recipe, Recipe):
            return recipe
        return validate(cls, parse_document(recipe) if isinstance(recipe, str | bytes) else recipe)

    def absolute(self) -> Self:
        """This recipe with every location in its one spelling, so that it means the same from any folder."""
        return with_each_model(self, lambda model, _: {key: locations.normalize(uri) for key, uri in _places(model)})

    def inputs(self) -> list[str]:
        """Every location that the recipe reads."""
        return list(self.inputs_by_field().values())

    def inputs_by_field(self) -> dict[FieldPath, str]:
        return dict(chain(_places_within(self.source, ("source",)), _places_within(self.steps, ("steps",))))

    @field_validator("version", mode="before")
    @classmethod
    def _version_may_be_text(cls, value: Any) -> Any:
        return 1 if value == "1" else value

    @field_validator("steps", "verify", "allow", mode="before")
    @classmethod
    def _bounded_list(cls, value: Any) -> Any:
        if isinstance(value, list):
            limits.require_within(len(value), limits.STEPS, "The number of steps")
        return [] if value is None else value

    @field_validator("output", mode="before")
    @classmethod
    def _output_may_be_a_location(cls, value: Any) -> Any:
        return {"uri": value} if isinstance(value, str | os.PathLike) else {} if value is None else value

    @model_validator(mode="after")
    def _own_run_is_known(self) -> Self:
        if self.output.if_exists == "own_run" and self.training is None:
            raise ValueError("`if_exists: own_run` needs `training`, which says whose save this is")
        return self


def _places(model: Model) -> list[tuple[str, str]]:
    return [(key, item) for key, item in model if key in LOCATION_FIELDS and item]


def _places_within(value: object, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, Model):
        yield from (((*path, key), uri) for key, uri in _places(value))
    for key, item in value if isinstance(value, Model) else enumerate(value) if isinstance(value, list) else ():
        yield from _places_within(item, (*path, key))


def with_each_model(value: T, change: Callable[[Model, str], Mapping[str, Any] | None], field: str = "") -> T:
    """`change` is given each model and the name of the field that holds it, and returns new values for its own."""
    if isinstance(value, list):
        return [with_each_model(item, change, field) for item in value]  # type: ignore[return-value]
    if not isinstance(value, Model):
        return value
    inner = {name: with_each_model(item, change, name) for name, item in value}
    return value.model_copy(update={**inner, **(change(value, field) or {})})
