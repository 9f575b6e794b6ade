"""Changes that a commit cannot make through an upload that was opened before it: deletes, and a name's second write.

Nothing can call back a frozen process's delete, so later outputs keep clear of the name instead:

1. A process stores an errand that lists the changes, and makes them only if it then still finds the commit record.
2. A later writer goes on only once that record is gone, and then looks for errands.

So either the changes are never made, or the later writer knows of them. It aborts the uploads, and does not take a
name that may still be deleted.
"""

import math
import time
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from pydantic import Field

from ckptforge.errors import ConversionError
from ckptforge.publication.author import Authored, running_here
from ckptforge.publication.records import attempts_with, record_name
from ckptforge.publication.target import Target
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import manifest_name
from ckptforge.storage.store import Entry, Upload

_UPLOAD_MEMORY = 32 * 2**20
# Errands are the folder's: a single-file output may take a name that the folder's output has dropped.
_FOLDER = manifest_name(None)


class Change(NamedTuple):
    name: str
    version: str  # of the file that is there
    original: Entry | None = None  # what it becomes a copy of; None removes it


class Errand(Authored):
    commit: str  # the attempt whose commit it is for
    removes: list[str]
    upload_ids: dict[str, str] = Field(default_factory=dict)
    ended: float | None = None  # when it was found that its process sends no more

    @classmethod
    def find_all(cls, target: Target, present: Iterable[str]) -> list[Self]:
        names = (record_name(_FOLDER, attempt, "errand") for attempt in attempts_with("errand", _FOLDER, present))
        return [errand for name in names if (errand := target.read_record(name, cls))]

    def require_clear_of(self, target: Target, names: Collection[str]) -> None:
        wanted = [name for name in self.removes if name in names]
        if not wanted or self._is_over(target):
            return
        message = f"{self.author} was deleting {listing(wanted)} in {target.folder}, and that may still take effect."
        if self.ended:
            minutes = math.ceil((self.ended + target.store.request_lifetime - time.time()) / 60)
            advice = f"Convert again in {f'{minutes} minutes' if minutes > 1 else 'a minute'}, or to a new location."
        else:
            advice = (
                f"Convert to a new location, or make sure that the process has ended and delete {self._uri(target)}."
            )
        raise ConversionError("output_exists", f"{message} {advice}", retryable=self.ended is None)

    def call_off(self, target: Target) -> None:
        """The record stays for as long as a delete may come."""
        store = target.store
        store.for_each(lambda name: store.abort(target.locate(name), self.upload_ids[name]), self.upload_ids)
        if self._is_over(target):
            store.delete(self._uri(target))
        elif self.ended is None and self.author_is_alive() is False:
            self.model_copy(update={"ended": time.time(), "upload_ids": {}}).store(target)

    def store(self, target: Target) -> None:
        target.store.put(self._uri(target), self.model_dump_json().encode())

    def _is_over(self, target: Target) -> bool:
        lifetime = target.store.request_lifetime
        if self.ended is not None:
            return time.time() >= self.ended + lifetime
        return not self.removes or (not lifetime and self.author_is_alive() is False)

    def _uri(self, target: Target) -> str:
        return target.locate(record_name(_FOLDER, self.attempt, "errand"))


def run_errand(target: Target, commit: str, stages: Sequence[Sequence[Change]]) -> None:
    """Make one stage's changes after another's, unless the commit has been settled by now."""
    changes = [change for stage in stages for change in stage]
    if not changes:
        return
    store, patience = target.store, target.storage.patience
    errand = Errand.by_this_process(commit=commit, removes=[change.name for change in changes if not change.original])
    uploads: dict[str, Upload] = {}
    unanswered: set[str] = set()

    def begin(change: Change) -> None:
        if change.original:
            upload = store.begin(target.locate(change.name), change.original.size, errand.attempt, _UPLOAD_MEMORY)
            uploads[change.name], errand.upload_ids[change.name] = upload, upload.id

    def make(change: Change) -> None:
        name, uri, faults = change.name, target.locate(change.name), patience.faults
        if not change.original:
            unanswered.add(name)
            store.delete(uri, change.version)
            if patience.faults == faults:  # otherwise an earlier try may still be on its way
                unanswered.remove(name)
        elif store.complete(uri, uploads[name].copy(change.original)):
            del errand.upload_ids[name]

    running_here.add(errand.attempt)
    try:
        store.for_each(begin, changes)
        errand.store(target)
        if store.stat(target.locate(target.record(commit, "commit"))):
            for stage in stages:
                store.for_each(make, stage)
                target.sync(change.name for change in stage)
    except Exception:
        patience.end()
        raise
    finally:
        running_here.discard(errand.attempt)
        for upload in uploads.values():
            upload.stop()
        errand.removes = sorted(unanswered)
        errand.call_off(target)
