"""The field types that recipes are made of."""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from ckptforge.errors import ConversionError
from ckptforge.recipe.patterns import Pattern
from ckptforge.schemas.fields import Name, not_boolean
from ckptforge.storage import locations

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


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


def as_bytes(value: Any) -> Any:
    """Bytes from `1000`, `5GB` (decimal) or `5 GiB` (binary). pydantic's ByteSize would take `5,5GB` for 5 bytes."""
    if not isinstance(value, str):
        return not_boolean(value)
    if not (found := _SIZE.fullmatch(value.strip())):
        raise ValueError(f"{value!r} is not a size; write it like 5GB or 512MiB")
    number, prefix, binary = found.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Location = Annotated[str, BeforeValidator(_path_as_text), _checked_by(locations.normalize)]
Regex = Annotated[str, Field(min_length=1), _checked_by(Pattern)]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(one_or_many)]
Positive = Annotated[int, Field(ge=1, le=2**40), BeforeValidator(not_boolean)]
Number = Annotated[float, BeforeValidator(not_boolean)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
Size = Annotated[
    int,
    Field(ge=1, le=2**60),
    BeforeValidator(as_bytes),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 1}], "examples": ["5GB"]}),
]
