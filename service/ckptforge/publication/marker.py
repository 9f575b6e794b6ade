"""The in-progress marker: who is writing an output, and all that another process needs to clean up after them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from ckptforge.publication.author import Authored
from ckptforge.publication.records import attempts_with
from ckptforge.publication.shelf import Shelf
from ckptforge.publication.target import Target


@dataclass(frozen=True)
class Fence:
    """Keeps a stale holder of a job from publishing. Outside the service there is none."""

    job_id: str | None = None
    claim: int = 0  # grows each time the job changes hands, so that a stale holder cannot undo a newer one's work
    require: Callable[[], None] = lambda: None  # raises once this claim may no longer publish


class Marker(Authored):
    """Stored once under the name that users look for, and kept up to date in the attempt's own writer record."""

    job_id: str | None
    claim: int
    names: list[str] = Field(default_factory=list)  # of every upload that it may open outside its hidden folder
    upload_ids: dict[str, str] = Field(default_factory=dict)
    new_folders: int = 0  # how many were made for it: the output's own, and those above
    shelf: Shelf | None = None
    paused: bool = False  # its writer has stopped in good order, and left the shelf for another run
    deletes: bool = False  # it writes no output, but removes the one that is there
    # Only in a marker of the first release, which had no commit record.
    replaced: list[str] = Field(default_factory=list, exclude=True)
    committing: bool = Field(False, exclude=True)

    @classmethod
    def find_all(cls, target: Target, present: Collection[str] | None = None) -> list[Self]:
        """One for each attempt that has not been cleaned up after."""
        present = target.file_names() if present is None else present
        names = [target.marker_name] if target.marker_name in present else []
        names += [
            target.record(attempt, "writer") for attempt in attempts_with("writer", target.manifest_name, present)
        ]
        markers = (target.read_record(name, cls) for name in names)
        return list({marker.attempt: marker for marker in markers if marker}.values())

    @classmethod
    def latest_with_shelf(cls, markers: Iterable[Self]) -> Self | None:
        """Among those that have stored their writer record."""
        shelved = (marker for marker in markers if marker.shelf and marker.upload_ids)
        return max(shelved, key=lambda marker: (marker.claim, marker.process_started), default=None)

    def show(self, target: Target) -> bool:
        """False if another's marker is there."""
        target.store.put(target.locate(target.marker_name), self.model_dump_json().encode(), only_new=True)
        return self.is_shown(target)

    def is_shown(self, target: Target) -> bool:
        shown = target.read_record(target.marker_name, Marker)
        return shown is not None and shown.attempt == self.attempt

    def hide(self, target: Target) -> None:
        shown = target.store.stat(target.locate(target.marker_name))
        if shown and self.is_shown(target):
            target.store.delete(shown.uri, shown.version)

    def store(self, target: Target) -> None:
        target.store.put(target.locate(target.record(self.attempt, "writer")), self.model_dump_json().encode())

    def rivals(self, target: Target, present: Collection[str]) -> set[str]:
        return set(attempts_with("writer", target.manifest_name, present)) - {self.attempt}

    def yields_to(self, fence: Fence) -> bool:
        return self.job_id is not None and self.job_id == fence.job_id and self.claim <= fence.claim
