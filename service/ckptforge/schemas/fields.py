"""The base of every model that users write, and its plainest field types."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Model(BaseModel):
    """Unknown keys are refused, so that a typo never becomes a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")
    return value


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Name = Annotated[str, Field(min_length=1, max_length=1000), BeforeValidator(_number_as_text)]
Count = Annotated[int, Field(ge=0, le=2**40), BeforeValidator(not_boolean)]
