"""What has become of a job's output, and the requests to share it or to thin out a run's."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ckptforge.schemas.fields import Model, Name, not_boolean
from ckptforge.schemas.jobs import JobError
from ckptforge.schemas.manifest import Manifest, Record

State = Literal["present", "changed", "replaced", "deleting", "gone", "unknown"]
DAY = 86_400


class Successor(Record):
    job_id: str | None = None
    """Null if no job wrote it, or one that this key does not see."""
    run: str | None = None
    step: int | str | None = None
    """With `run`, what a training hook converted."""


class OutputStatus(Record):
    job_id: str
    uri: str
    state: State
    """changed: files are missing or were saved over. deleting: a repeat finishes it. unknown: only with `error`."""
    detail: str
    """The state as a sentence."""
    bytes: int
    """What the job wrote."""
    missing: list[str] = Field(default_factory=list)
    changed: list[str] = Field(default_factory=list)
    replaced_by: Successor | None = None
    error: JobError | None = None
    """Among those that pruning has skipped: why."""


class ShareRequest(Model):
    expires_in: Annotated[int, Field(ge=1, le=30 * DAY), BeforeValidator(not_boolean)] = DAY
    """Seconds."""


class SharedModel(Record):
    """What the holder of a link is told."""

    name: str
    single_file: str | None
    expires_at: datetime
    manifest: Manifest


class PruneRequest(Model):
    run: Name | None = None
    """The jobs' `run`."""
    batch: Name | None = None
    """A batch's id, in place of a run."""
    keep_last: Annotated[int, Field(ge=1, le=10**9), BeforeValidator(not_boolean)]
    """How many steps stay. Only outputs that are still whole count."""
    owner: Name | Literal[""] | None = None
    """For a key that sees several owners' runs of that name. Empty for the keys with no name."""
    dry_run: bool = False

    @model_validator(mode="after")
    def _names_its_jobs(self) -> Self:
        if (self.run is None) == (self.batch is None):
            raise ValueError("give either a `run` or a `batch`")
        return self


class Pruning(Record):
    """Each list has the latest step first."""

    dry_run: bool
    kept: list[OutputStatus] = Field(default_factory=list)
    deleted: list[OutputStatus] = Field(default_factory=list)
    """In a dry run, those that would be."""
    skipped: list[OutputStatus] = Field(default_factory=list)
