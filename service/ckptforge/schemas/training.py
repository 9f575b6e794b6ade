"""Which save of which training run a recipe converts."""

from typing import Annotated

from pydantic import AwareDatetime, Field, StrictInt

from ckptforge.schemas.fields import Count, Model, Name


class Training(Model):
    """Filled in by a training hook. It decides which earlier output may be replaced."""

    run: Name
    """The run's id."""
    step: Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | Name
    """The step's number, or a tag that holds none."""
    saved_at: AwareDatetime
    """Orders saves, which steps cannot: a run may go back to an earlier one."""
    checkpoint: Annotated[str, Field(max_length=4096)] | None = None
    """Where the run saved it. The job may read a copy."""
    resumed_from: dict[Name, Count] = Field(default_factory=dict, max_length=100)
    """The runs that this one goes on from, each with the step at which it was left."""
