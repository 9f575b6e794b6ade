"""Jobs, events, workers, webhooks and errors as the REST API shows them."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ckptforge.schemas.manifest import Manifest, Plan, Record
from ckptforge.schemas.progress import Status

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]
Order = Literal["newest", "step"]
UNFINISHED = ("queued", "running")


class JobProgress(Record):
    bytes_done: int
    bytes_total: int
    """0 until the plan has been made."""
    share_read: float | None = None
    """While a checkpoint of many files is being opened: from 0 to 1, anew for each set of them."""


class JobError(Record):
    code: str
    message: str
    retryable: bool


class Job(Record):
    id: str
    owner: str | None = None
    """The name of the key that submitted it, if that has one."""
    status: Status
    phase: str | None
    """While it runs: starting, reading, writing, verifying or publishing."""
    waiting_reason: str | None = None
    """Why a queued job cannot start, when that is more than its turn not having come."""
    progress: JobProgress
    seconds_left: int | None = None
    """Of writing, at the pace of the last few seconds."""
    attempt: int
    """0 until it first starts."""
    worker: str | None
    """The one that holds the job."""
    heard_at: datetime | None = None
    """When that worker last reported, as it does twice a second while the job runs."""
    workers: list[str] = Field(default_factory=list)
    """Those that have written part of it."""
    cancel_requested: bool
    recipe: dict[str, Any]
    """With defaults, absolute locations and the job's id filled in."""
    dry_run: bool
    device: Device
    timeout_seconds: float
    metadata: dict[str, str | bool | int | float]
    temporary_copy: str | None = None
    retry_of: str | None
    batch: str | None = None
    run: str | None = None
    """The label `run`, else the run that a training hook named."""
    step: int | None = None
    """The training step that it converts: the label `step`, else what its recipe tells."""
    result: Annotated[Manifest | Plan | None, Field(union_mode="left_to_right")]
    """The manifest; for a dry run, the plan. A list cuts its `sources` short, and counts them in `sources_omitted`."""
    error: JobError | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class Batch(Record):
    """The jobs that one request made, one for each checkpoint of a run."""

    id: str
    owner: str | None
    created_at: datetime
    counts: dict[Status, int]
    jobs: Sequence[Job]
    """In step order."""

    @property
    def finished(self) -> bool:
        return all(job.finished for job in self.jobs)


class Event(Record):
    number: int
    time: datetime
    type: str
    """queued, started, phase, retrying, handed_back, cancel_requested, warning, a final status, webhook_*, output_*.
    A job that is shared out also has joined, left, reassigned and resumed."""
    message: str


class Shard(Record):
    """A weight file of a job that is shared out."""

    name: str
    size: int
    state: Literal["queued", "running", "stored", "spent"]
    """`spent` once the output is published."""
    worker: str | None


class Worker(Record):
    id: str
    host: str
    device: str
    """cpu, or cuda:N."""
    device_name: str
    busy: bool = False
    job_id: str | None
    """The job that it holds, or helps with, unless that is another key's."""
    files: list[str] = Field(default_factory=list)
    """The shards that it is writing, of a job that is shared out."""
    started_at: datetime
    seen_at: datetime


class Page(BaseModel, Generic[T]):
    data: list[T]
    has_more: bool


class Workers(Record):
    data: list[Worker]
    queued: dict[Device, int]
    """How many jobs that the caller sees wait, by the device that they ask for."""


class Link(Record):
    url: str
    """Relative to the service. It needs no API key until it expires."""
    expires_at: datetime


class Webhook(Record):
    type: str
    """job.succeeded, job.planned (a dry run, which wrote nothing), job.failed or job.canceled."""
    timestamp: datetime
    data: Job


class FieldFault(BaseModel):
    pointer: str
    detail: str


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
    retryable: bool = False
    errors: list[FieldFault] | None = None
