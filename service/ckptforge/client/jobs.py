"""The client, and the jobs that it hands out."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote
from uuid import uuid4

import httpx
from pydantic import PrivateAttr

from ckptforge.client.connection import Connection
from ckptforge.client.downloads import download
from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.recipe.request import JobRequest
from ckptforge.recipe.validation import validate
from ckptforge.schemas import jobs
from ckptforge.schemas.jobs import Device, Event, Page
from ckptforge.schemas.progress import Progress, Status
from ckptforge.storage import locations

Labels = Mapping[str, str | bool | int | float]
_OUTAGE_SECONDS = 300  # a wait outlasts a restart of the service
_QUIET_POLL_SECONDS = 20
_PAGE = 100


class Job(jobs.Job):
    """A job as it was when it was fetched. Its methods return a newer one."""

    _connection: Connection = PrivateAttr()

    def refresh(self) -> "Job":
        return _fetch(self._connection, "GET", _path(self.id))

    def wait(self, timeout: float | None = None, *, on_progress: Callable[["Job"], object] | None = None) -> "Job":
        """The job once it has succeeded. Otherwise raises its error, `canceled`, or `not_finished` after `timeout`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        job = self
        if on_progress:
            on_progress(job)
        while not job.finished:
            asked_at = time.monotonic()
            left = max(0.0, deadline - asked_at)
            held = int(min(left, 1 if on_progress else _QUIET_POLL_SECONDS))
            job = _fetch(
                self._connection,
                "GET",
                _path(self.id),
                headers={"Prefer": f"wait={held}"},
                timeout=held + min(self._connection.timeout, left + 1),
                patience=min(left, max(_OUTAGE_SECONDS, self._connection.retry_seconds)),
            )
            if on_progress:
                on_progress(job)
            if not job.finished and not left:
                message = f"{job.id} is still {job.status} after {timeout:g} s, and goes on. {job.waiting_reason or ''}"
                raise ConversionError("not_finished", message.strip(), retryable=True)
            if not job.finished:  # a proxy may drop the header that holds the reply back
                time.sleep(max(0.0, min(asked_at + 0.25, deadline) - time.monotonic()))
        if job.status == "succeeded":
            return job
        if job.status == "failed" and job.error:
            raise ConversionError(job.error.code, f"{job.id} failed: {job.error.message}", job.error.retryable)
        raise ConversionError("canceled", f"{job.id} was canceled.")

    def cancel(self) -> "Job":
        """Safe to repeat. A running job takes a moment to stop."""
        return _fetch(self._connection, "POST", f"{_path(self.id)}/cancel")

    def retry(self) -> "Job":
        """A new job from this finished one's request."""
        return _fetch(self._connection, "POST", f"{_path(self.id)}/retry", headers={"Idempotency-Key": uuid4().hex})

    def events(self) -> Iterator[Event]:
        """The job's log so far, oldest first."""
        after = 0
        while True:
            page = self._connection.call(Page[Event], "GET", f"{_path(self.id)}/events", params={"after": after})
            yield from page.data
            if not (page.has_more and page.data):
                return
            after = page.data[-1].number

    def download(
        self,
        folder: str | os.PathLike[str],
        names: Iterable[str] | None = None,
        *,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> list[Path]:
        """Fetch the output, or the files named, with checksums verified. Call it again to resume."""
        job = self if self.result else self.refresh()
        chosen = None if names is None else [names] if isinstance(names, str) else list(names)
        return download(self._connection, f"{_path(self.id)}/files", job, Path(folder), chosen, on_progress)


class Client:
    """`url` and `api_key` default to CKPTFORGE_URL and CKPTFORGE_API_KEY.

    `timeout` bounds each silence on the network. A call that meets a passing fault is repeated for `retry_seconds`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = 30,
        retry_seconds: float = 10,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._connection = Connection(url, api_key, timeout, retry_seconds, transport)

    @property
    def url(self) -> str:
        return self._connection.url

    def submit(
        self,
        recipe: Recipe | Mapping[str, Any] | str,
        *,
        dry_run: bool = False,
        device: Device = "auto",
        timeout_seconds: float | None = None,
        metadata: Labels | None = None,
        webhook_url: str | None = None,
        temporary_copy: str | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        """Queue a conversion, with relative paths made absolute. However often it is retried, it makes one job."""
        key = idempotency_key or uuid4().hex
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise ConversionError("invalid_request", "An idempotency key is printable ASCII, with no space at an end.")
        request = {
            "recipe": Recipe.parse(recipe).absolute(),
            "dry_run": dry_run,
            "device": device,
            "timeout_seconds": timeout_seconds,
            "metadata": dict(metadata or {}),
            "webhook_url": webhook_url,
            "temporary_copy": temporary_copy and locations.normalize(temporary_copy),
        }
        body = validate(JobRequest, request).model_dump(mode="json")
        return _fetch(self._connection, "POST", "/v1/jobs", json=body, headers={"Idempotency-Key": key})

    def job(self, job_id: str) -> Job:
        return _fetch(self._connection, "GET", _path(job_id))

    def jobs(
        self, status: Status | Iterable[Status] = (), *, metadata: Labels | None = None, limit: int | None = None
    ) -> Iterator[Job]:
        """Newest first, fetched a page at a time."""
        query: dict[str, Any] = {f"metadata.{key}": value for key, value in (metadata or {}).items()}
        query["status"] = [status] if isinstance(status, str) else list(status)
        left = math.inf if limit is None else limit
        while left > 0:
            page = self._connection.call(Page[Job], "GET", "/v1/jobs", params={**query, "limit": min(left, _PAGE)})
            for job in page.data:
                job._connection = self._connection
                yield job
            if not (page.has_more and page.data):
                return
            left, query["after"] = left - len(page.data), page.data[-1].id

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.url!r})"


def _path(job_id: str) -> str:
    if not job_id.strip(".") or "/" in job_id:  # either would name another route
        raise ConversionError("not_found", f"{job_id!r} is not a job's id.")
    return f"/v1/jobs/{quote(job_id, errors='replace')}"


def _fetch(connection: Connection, method: str, path: str, **options: Any) -> Job:
    job = connection.call(Job, method, path, **options)
    job._connection = connection
    return job
