"""One held checkpoint's way to a finished job: upload, submit, watch, clean up."""

import time
from datetime import datetime
from functools import cached_property
from typing import Literal

from ckptforge.client import Client, Job
from ckptforge.client.staging import Stage
from ckptforge.errors import ConversionError
from ckptforge.hooks.faults import log
from ckptforge.hooks.holding import Hold
from ckptforge.recipe.numbering import JOB_ID
from ckptforge.storage import Storage, locations
from ckptforge.storage.file_names import is_weights
from ckptforge.storage.store import Entry

SAVE_LABEL = "save"
_OTHER_NODES_SECONDS = 24 * 3600
_OWN_RUN_ADVICE = " Hooks that are given one `run` name count as one run."


class Delivery:
    def __init__(self, client: Client, hold: Hold, storage: Storage) -> None:
        self.client, self.hold, self.ticket, self._storage = client, hold, hold.ticket, storage
        self.state: Literal["unsent", "submitted", "done", "failed"] = "unsent"
        self.job: Job | None = None
        self.error: ConversionError | None = None  # the latest, passing or not
        self._may_have_job = True

    @property
    def ended(self) -> bool:
        return self.state in ("done", "failed")

    @cached_property
    def _destination(self) -> tuple[str, str] | None:
        """The output and the run, where a later save may take this one's place."""
        if self.ticket.request is None:
            return None
        recipe = self.ticket.request["recipe"]
        uri = recipe["output"]["uri"]
        is_shared = uri and JOB_ID not in uri and recipe["output"]["if_exists"] != "error"
        return (uri, recipe["training"]["run"]) if is_shared else None

    def shares_output_with(self, other: "Delivery") -> bool:
        return other is not self and self._destination is not None and self._destination == other._destination

    @cached_property
    def saved_at(self) -> tuple[datetime, float]:
        assert self.ticket.request
        return datetime.fromisoformat(self.ticket.request["recipe"]["training"]["saved_at"]), self.ticket.created

    @cached_property
    def _stage(self) -> Stage | None:
        return Stage(self.ticket.stage, self._storage) if self.ticket.stage else None

    def advance(self, *, may_submit: bool, overtaken: list["Delivery"]) -> None:
        """Go as far as is possible now. If this save gets published, the `overtaken` ones are let go. Never raises."""
        try:
            self._advance(may_submit, overtaken)
            self.error = None
        except ConversionError as error:
            self._note(error)
        except OSError as error:
            self._note(ConversionError("storage_error", f"Could not use {self.hold.folder}: {error.strerror}."))
        except Exception as error:
            log.exception("ckptforge: a fault in the hook.")
            self._note(ConversionError("internal_error", f"{type(error).__name__} in the hook."))

    def _note(self, error: ConversionError) -> None:
        if not error.retryable:
            kept = f" Its files stay in {self.ticket.stage or self.hold.folder}." if self.hold.exists() else ""
            log.error("ckptforge: step %s is not converted (%s): %s%s", self.ticket.step, error.code, error, kept)
            self.error, self.state = error, "failed"
        elif self.error is None or self.error.code != error.code:
            log.warning("ckptforge: step %s will be tried again: %s", self.ticket.step, error)
        self.error = error

    def _advance(self, may_submit: bool, overtaken: list["Delivery"]) -> None:
        # Looked at before the job is, since the service removes the hold as soon as the job has succeeded.
        damage = self.hold.damage()
        if not (damage or self.job):
            self._upload()
        if self.ticket.request:
            self._find_job()
        if damage and not self._is_spent():
            self._abandon(damage)
        if self.ticket.request is None:  # another node submits
            self._release()
        elif not self.job and may_submit and self._is_all_staged():
            if self.hold.damage():  # asking the service may have taken long. The next turn gives the save up
                return
            self._may_have_job = True  # even if the reply is lost
            self._take(self.client.submit(**self.ticket.request, idempotency_key=self.ticket.key))
        if self.job and self.job.finished:
            self._conclude(self.job, overtaken)

    def _find_job(self) -> None:
        """An earlier process may have submitted it, and someone may have retried that job since."""
        if self.job:
            self.job = self.job.refresh()
        elif self._may_have_job:
            if job := next(self.client.jobs(metadata={SAVE_LABEL: self.ticket.key}, limit=1), None):
                self._take(job)
            self._may_have_job = False

    def _take(self, job: Job) -> None:
        self.job, self.state = job, "submitted"
        log.info("ckptforge: step %s is job %s.", self.ticket.step, job.id)

    def _is_spent(self) -> bool:
        return bool(self.job and (self.job.status == "succeeded" or _is_superseded(self.job)))

    def _abandon(self, damage: str) -> None:
        if self.job:
            self.job = self.job.cancel()
        if self._stage and self.ticket.request:
            self._stage.remove()
        self.hold.remove()
        raise ConversionError("source_changed", f"Its files were {damage} before its job had finished.")

    def _upload(self) -> None:
        if self._stage is None:
            return
        for name in self.hold.present():
            path, stamp = self.hold.files / name, self.ticket.stamps[name]
            self._stage.upload(Entry(str(path), stamp.size, str(stamp.modified)), name)
            path.unlink(missing_ok=True)

    def _is_all_staged(self) -> bool:
        missing = set(self.ticket.expected) - self._stage.names() if self._stage else set()
        if missing and time.time() > self.ticket.created + _OTHER_NODES_SECONDS:
            raise ConversionError("incomplete_checkpoint", f"Another node never uploaded {min(missing)}.")
        return not missing

    def _conclude(self, job: Job, overtaken: list["Delivery"]) -> None:
        if _is_superseded(job):
            self._skip()
            return
        try:
            job.wait()
        except ConversionError as error:  # the service has already made its own further attempts
            advice = _OWN_RUN_ADVICE if error.code == "output_exists" else ""
            raise ConversionError(error.code, error.message + advice, retryable=False) from None
        if not self._stage:
            self._require_own_bytes_were_read(job)
        for earlier in overtaken:
            if earlier.state in ("unsent", "failed") and earlier.hold.exists():
                earlier._skip()
        self._remove_staged()
        for warning in job.result.warnings if job.result else ():
            log.warning("ckptforge: step %s: %s", self.ticket.step, warning)
        log.info("ckptforge: step %s is converted: %s", self.ticket.step, job.recipe["output"]["uri"])
        self._release()

    def _require_own_bytes_were_read(self, job: Job) -> None:
        """A linked file changes along with its original."""
        read = job.result.sources if job.result else []
        for name, stamp in self.ticket.stamps.items():
            versions = {file.version for file in read if f"/{file.uri}".endswith(f"/{name}")}
            if is_weights(locations.name(name)) and versions and str(stamp.modified) not in versions:
                self.hold.remove()
                message = f"A later save wrote over its files before {job.id} read them. Do not use that job's output."
                raise ConversionError("source_changed", message)

    def _skip(self) -> None:
        self._remove_staged()
        log.warning("ckptforge: step %s is skipped, since its output holds a later save.", self.ticket.step)
        self._release()

    def _remove_staged(self) -> None:
        """The service does so too, if it may."""
        try:
            if self._stage:
                self._stage.remove()
        except ConversionError as error:
            if error.retryable:
                raise
            log.warning("ckptforge: the staged copy of step %s stays: %s", self.ticket.step, error)

    def _release(self) -> None:
        self.hold.remove()
        self.state = "done"


def _is_superseded(job: Job) -> bool:
    return job.error is not None and job.error.code == "superseded"
