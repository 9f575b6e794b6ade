"""The base model and the field types that recipes are made of."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

from ckptforge import locations
from ckptforge.errors import ConversionError
from ckptforge.patterns import Pattern
from ckptforge.text import parse_size

_DTYPE_ALIASES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


class Model(BaseModel):
    """Unknown keys are refused, so that a typo never becomes a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _checked_by(check: Callable[[str], object]) -> AfterValidator:
    def validate(text: str) -> str:
        try:
            check(text)
        except ConversionError as error:
            if error.code != "invalid_recipe":
                raise
            raise ValueError(error.message) from error
        return text

    return AfterValidator(validate)


def _dtype_name(value: Any) -> Any:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else not_boolean(value)


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")
    return value


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Location = Annotated[str, BeforeValidator(_path_as_text), _checked_by(locations.normalize)]
Regex = Annotated[str, Field(min_length=1), _checked_by(Pattern)]
Name = Annotated[str, Field(min_length=1, max_length=1000), BeforeValidator(_number_as_text)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(one_or_many)]
Count = Annotated[int, Field(ge=0, le=2**40), BeforeValidator(not_boolean)]
Positive = Annotated[int, Field(ge=1, le=2**40), BeforeValidator(not_boolean)]
Number = Annotated[float, BeforeValidator(not_boolean)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Size = Annotated[
    int,
    Field(ge=1, le=2**60),
    BeforeValidator(_size),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 1}], "examples": ["5GB"]}),
]
