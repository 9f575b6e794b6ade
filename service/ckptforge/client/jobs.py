"""The jobs that the client hands out."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import PrivateAttr

from ckptforge.client import outputs
from ckptforge.client.connection import Connection, id_segment
from ckptforge.client.downloads import download
from ckptforge.client.waiting import wait_for_end
from ckptforge.errors import ConversionError
from ckptforge.schemas import jobs
from ckptforge.schemas.jobs import Event, Link, Page
from ckptforge.schemas.outputs import DAY, OutputStatus
from ckptforge.schemas.progress import Progress


class Job(jobs.Job):
    """A job as it was when it was fetched. Its methods return a newer one."""

    _connection: Connection = PrivateAttr()

    def refresh(self) -> "Job":
        return fetch_job(self._connection, "GET", job_path(self.id))

    def wait(self, timeout: float | None = None, *, on_progress: Callable[["Job"], object] | None = None) -> "Job":
        """The job once it has succeeded. Otherwise raises its error, `canceled`, or `not_finished` after `timeout`."""
        job = wait_for_end(self, self._connection, job_path(self.id), fetch_job, timeout, on_progress)
        if not job.finished:
            message = f"{job.id} is still {job.status} after {timeout:g} s, and goes on. {job.waiting_reason or ''}"
            raise ConversionError("not_finished", message.strip(), retryable=True)
        if job.status == "succeeded":
            return job
        if job.status == "failed" and job.error:
            raise ConversionError(job.error.code, f"{job.id} failed: {job.error.message}", job.error.retryable)
        raise ConversionError("canceled", f"{job.id} was canceled.")

    def cancel(self) -> "Job":
        """Safe to repeat. A running job takes a moment to stop."""
        return fetch_job(self._connection, "POST", f"{job_path(self.id)}/cancel")

    def retry(self) -> "Job":
        """A new job from this finished one's request."""
        return fetch_job(
            self._connection, "POST", f"{job_path(self.id)}/retry", headers={"Idempotency-Key": uuid4().hex}
        )

    def events(self) -> Iterator[Event]:
        """The job's log so far, oldest first."""
        after = 0
        while True:
            page = self._connection.call(Page[Event], "GET", f"{job_path(self.id)}/events", params={"after": after})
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
        job = self if self.result and not hasattr(self.result, "sources_omitted") else self.refresh()
        chosen = None if names is None else [names] if isinstance(names, str) else list(names)
        return download(self._connection, f"{job_path(self.id)}/files", job, Path(folder), chosen, on_progress)

    def output_status(self) -> OutputStatus:
        """Whether the output is still in its place, or changed, replaced or gone."""
        return self._connection.call(OutputStatus, "GET", f"{job_path(self.id)}/output")

    def delete_output(self) -> OutputStatus:
        """Delete the files that the job wrote, if they are still its own. Safe to repeat."""
        return outputs.delete(self._connection, job_path(self.id))

    def share(self, expires_in: int = DAY) -> Link:
        """A link to the whole model that needs no key, for so many seconds."""
        return outputs.share(self._connection, job_path(self.id), expires_in)


def job_path(job_id: str) -> str:
    return f"/v1/jobs/{id_segment(job_id, 'job')}"


def fetch_job(connection: Connection, method: str, path: str, **options: Any) -> Job:
    job = connection.call(Job, method, path, **options)
    job._connection = connection
    return job
