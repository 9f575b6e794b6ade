"""Jobs, events, workers, webhooks and errors as the REST API shows them."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from ckptforge.schemas.manifest import Manifest, Plan, Record
from ckptforge.schemas.progress import Status

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]
UNFINISHED = ("queued", "running")


class JobProgress(Record):
    bytes_done: int
    bytes_total: int
    """0 until the plan has been made."""


class JobError(Record):
    code: str
    message: str
    retryable: bool


class Job(Record):
    id: str
    status: Status
    phase: str | None
    """While it runs: starting, reading, writing, verifying or publishing."""
    waiting_reason: str | None = None
    """Why a queued job cannot start, when that is more than its turn not having come."""
    progress: JobProgress
    attempt: int
    """0 until it first starts."""
    worker: str | None
    cancel_requested: bool
    recipe: dict[str, Any]
    """With defaults, absolute locations and the job's id filled in."""
    dry_run: bool
    device: Device
    timeout_seconds: float
    metadata: dict[str, str | bool | int | float]
    temporary_copy: str | None = None
    retry_of: str | None
    result: Annotated[Manifest | Plan | None, Field(union_mode="left_to_right")]
    """The manifest; for a dry run, the plan."""
    error: JobError | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED


class Event(Record):
    number: int
    time: datetime
    type: str
    """queued, started, phase, retrying, handed_back, cancel_requested, warning, a final status, or webhook_*."""
    message: str


class Worker(Record):
    id: str
    host: str
    device: str
    """cpu, or cuda:N."""
    device_name: str
    job_id: str | None
    started_at: datetime
    seen_at: datetime


class Page(BaseModel, Generic[T]):
    data: list[T]
    has_more: bool


class Workers(Record):
    data: list[Worker]
    queued: dict[Device, int]
    """How many jobs wait, by the device that they ask for."""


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
