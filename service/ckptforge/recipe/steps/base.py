"""What every step has."""

from typing import Any

from pydantic import ConfigDict

from ckptforge.schemas.fields import Model


class Step(Model):
    op: str
    optional: bool = False
    """Warn, instead of failing, when the step selects nothing."""


def example(**fields: Any) -> ConfigDict:
    """A model config that shows one use of the step in the API's documentation."""
    return ConfigDict(json_schema_extra={"examples": [fields]})
