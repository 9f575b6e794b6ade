"""The batches that the client hands out."""

from collections.abc import Callable
from typing import Any

from pydantic import PrivateAttr

from ckptforge.client.connection import Connection, id_segment
from ckptforge.client.jobs import Job
from ckptforge.client.waiting import wait_for_end
from ckptforge.errors import ConversionError
from ckptforge.schemas import jobs as schemas


class Batch(schemas.Batch):
    """A batch as it was when it was fetched. Its methods return a newer one."""

    jobs: list[Job]
    _connection: Connection = PrivateAttr()

    def refresh(self) -> "Batch":
        return fetch_batch(self._connection, "GET", batch_path(self.id))

    def wait(self, timeout: float | None = None, *, on_progress: Callable[["Batch"], object] | None = None) -> "Batch":
        """The batch once every job has succeeded. Otherwise raises as `Job.wait`, but only once all have ended."""
        batch = wait_for_end(self, self._connection, batch_path(self.id), fetch_batch, timeout, on_progress)
        if left := sum(not job.finished for job in batch.jobs):
            message = f"{left} of the {len(batch.jobs)} jobs of {batch.id} have not ended after {timeout:g} s."
            raise ConversionError("not_finished", message, retryable=True)
        if not (lost := [job for job in batch.jobs if job.status != "succeeded"]):
            return batch
        message = f"{len(lost)} of the {len(batch.jobs)} jobs of {batch.id} did not succeed."
        for job in lost:
            if error := job.error:
                raise ConversionError(error.code, f"{message} Step {job.step}: {error.message}", error.retryable)
        raise ConversionError("canceled", f"{message} They were canceled.")

    def cancel(self) -> "Batch":
        """Cancels the jobs that have not ended. Safe to repeat."""
        return fetch_batch(self._connection, "POST", f"{batch_path(self.id)}/cancel")


def batch_path(batch_id: str) -> str:
    return f"/v1/batches/{id_segment(batch_id, 'batch')}"


def fetch_batch(connection: Connection, method: str, path: str, **options: Any) -> Batch:
    batch = connection.call(Batch, method, path, **options)
    batch._connection = connection
    for job in batch.jobs:
        job._connection = connection
    return batch
