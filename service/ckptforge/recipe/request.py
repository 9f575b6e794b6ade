"""A recipe, with how the service is to run it."""

from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from ckptforge.recipe.fields import Location
from ckptforge.recipe.recipe import Recipe
from ckptforge.schemas.fields import Model, not_boolean
from ckptforge.schemas.jobs import Device

_LABEL_LENGTH = 512


def _one_complaint(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Pydantic would make one for each type."""
    try:
        return validate(value)
    except ValidationError:
        kinds = f"text of at most {_LABEL_LENGTH} characters, a finite number, true or false"
        raise ValueError(f"A label's value is {kinds}, not {value!r:.40}") from None


MetadataKey = Annotated[str, StringConstraints(min_length=1, max_length=64)]
_Text = Annotated[str, StringConstraints(max_length=_LABEL_LENGTH)]
MetadataValue = Annotated[_Text | bool | int | float, WrapValidator(_one_complaint)]


class JobRequest(Model):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"recipe": {"source": "s3://runs/exp7/checkpoint-500", "output": {"dtype": "bfloat16"}}}]
        }
    )

    recipe: Recipe
    dry_run: bool = False
    """Plan only: the result says what would be done, and nothing is written."""
    device: Device = "auto"
    """`cuda` waits for a GPU worker and `cpu` for a CPU worker; `auto` takes either."""
    timeout_seconds: Annotated[float, Field(gt=0, le=10**8), BeforeValidator(not_boolean)] | None = None
    """How long an attempt may run before the job fails with `timed_out`."""
    metadata: dict[MetadataKey, MetadataValue] = Field(default_factory=dict, max_length=32)
    """Your own labels, which the list of jobs can filter on."""
    webhook_url: Annotated[str, StringConstraints(max_length=2000)] | None = None
    """Is sent a signed POST when the job ends. It is never shown again, since it may hold a token."""
    temporary_copy: Location | None = None
    """A copy of the inputs that was made for this job, and is removed once the job has succeeded."""
