"""A job's output, as far as its caller may reach it."""

from collections.abc import Collection

from ckptforge.api.callers import Caller
from ckptforge.api.service import Service
from ckptforge.errors import ConversionError
from ckptforge.publication.deletion import delete_output, require_deletable
from ckptforge.publication.survey import Doubt, Survey, survey
from ckptforge.publication.target import Target
from ckptforge.schemas.jobs import Job
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.outputs import OutputStatus, Successor
from ckptforge.storage import File, Storage


class StoredOutput:
    def __init__(self, service: Service, caller: Caller, job: Job) -> None:
        if not job.finished:
            raise ConversionError("not_finished", f"{job.id} has not ended, so it has no files yet.")
        if not isinstance(job.result, Manifest):
            why = "it was a dry run" if job.dry_run else f"its status is {job.status}"
            raise ConversionError("not_found", f"{job.id} has no files: {why}.")
        self._service, self._caller = service, caller
        self.job, self.manifest = job, job.result
        self.target = Target(job.recipe["output"]["uri"], service.storage(caller, job))

    def status(self) -> OutputStatus:
        return self.status_as(survey(self.target, self.manifest))

    def files(self, names: Collection[str] | None = None, doubt: Doubt = "suspect") -> dict[str, File]:
        """With the manifest. Each is pinned to the job's version, so reading fails once another takes its place."""
        written = {self.target.manifest_name, *(file.name for file in self.manifest.files)}
        if not written.issuperset(names or ()):
            message = f"{self.job.id} wrote no file of that name. Its `result.files` lists them."
            raise ConversionError("not_found", message)
        found = survey(self.target, self.manifest, names, doubt)
        if found.state != "present":
            raise ConversionError("output_gone", f"{self.job.id}'s output has been replaced, changed or deleted.")
        return {name: File(entry, self.target.reader, Storage()) for name, entry in found.own.items()}

    def delete(self) -> OutputStatus:
        if delete_output(self.target, self.manifest):
            self.note("output_deleted", "Deleted")
        return self.status_as(Survey(self.target.uri, "gone"))

    def check_deletion(self) -> None:
        if (found := survey(self.target, self.manifest)).state != "deleting":
            require_deletable(self.target, self.manifest, found)

    def note(self, kind: str, deed: str) -> None:
        key = self._caller.key
        self._service.ledger.requests.note(self.job.id, kind, f"{deed} by the key {key.name}." if key else f"{deed}.")

    def status_as(self, found: Survey) -> OutputStatus:
        return OutputStatus(
            job_id=self.job.id,
            uri=found.uri,
            state=found.state,
            detail=str(found),
            bytes=sum(file.size for file in self.manifest.files),
            missing=found.missing,
            changed=found.changed,
            replaced_by=found.successor and self._as_visible(found.successor),
        )

    def _as_visible(self, successor: Successor) -> Successor:
        try:
            if successor.job_id:
                self._service.job(self._caller, successor.job_id)
        except ConversionError as error:
            if error.code != "not_found":
                raise
            return Successor()
        return successor
