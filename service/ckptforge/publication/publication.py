"""Publishing an output last, so that the old weights or the new are there at every instant, and never a mixture.

1. The writer shows its marker, stores its writer record and lists the folder. It goes on only if it is alone there.
2. It opens an upload for each file and records their ids. Aborting those is how another process stops it.
3. It writes every byte and runs the recipe's checks. Nothing that a loader reads has changed yet.
4. It completes the upload of the commit record. That one request decides: `commit.py` has the steps that follow.
5. It removes its records and its marker.

Whoever finds the records of a writer that has stopped settles them, as `recovery.py` says. A large output's shards are
the exception: they wait on a shelf (`shelf.py`), which the next attempt takes over.
"""

import logging
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from ckptforge.errors import ConversionError
from ckptforge.publication.author import running_here
from ckptforge.publication.barriers import side_files
from ckptforge.publication.commit import Commit
from ckptforge.publication.drafts import Drafts
from ckptforge.publication.earlier import EarlierOutput, Found
from ckptforge.publication.errands import Errand
from ckptforge.publication.marker import Fence, Marker
from ckptforge.publication.recovery import clear_away, settle, stop
from ckptforge.publication.replacement import Replacement
from ckptforge.publication.shelf import Shelf, Slot
from ckptforge.publication.target import Target
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.messages import format_size
from ckptforge.storage.file_names import SHARD, shards_among
from ckptforge.storage.store import Receipt, Upload

log = logging.getLogger(__name__)
_RIVAL_SECONDS = 5  # how long a writer that began at the same instant is given to leave


class InterruptedTooLate(KeyboardInterrupt):
    """The interrupt came after the decision, so the output was finished."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        self.manifest = manifest


def shard_tag(target: Target, replacement: Replacement) -> str | None:
    """What sets the names of new shards apart from those of every earlier output in this place."""
    if replacement.if_exists == "error" or target.single_file or target.branch():
        return None
    present = target.file_names()
    last = Marker.latest_with_shelf(Marker.find_all(target, present))
    if last and last.shelf and not Commit.find(target, last.attempt):
        tag = last.shelf.tag
        is_taken = any(f"-{tag}-" in name for name in present) if tag else target.manifest_name in present
        if not is_taken:  # so that its stored shards can be kept
            return tag
    return secrets.token_hex(4) if {target.manifest_name, target.marker_name} & set(present) else None


class Publication:
    """One attempt to write an output. Closing it without a commit removes all that it wrote."""

    def __init__(self, target: Target, sizes: Mapping[str, int], replacement: Replacement, fence: Fence) -> None:
        self._target, self._sizes, self._replacement, self._fence = target, sizes, replacement, fence
        self._earlier = EarlierOutput(target, sizes, replacement)
        self._marker = Marker.by_this_process(job_id=fence.job_id, claim=fence.claim)
        self._record = target.record(self._marker.attempt, "commit")
        self._needs_settling = False
        self._replaces = False
        self._drafts = Drafts(target, self._marker, sizes)

    @property
    def uploads(self) -> dict[str, Upload]:
        """Where each file's bytes go."""
        return self._drafts.uploads

    @property
    def shelf(self) -> Shelf:
        assert self._marker.shelf
        return self._marker.shelf

    @property
    def has_slots(self) -> bool:
        return bool(self._marker.shelf and self._marker.shelf.slots)

    def check(self) -> list[Marker]:
        """Refuse, without writing, what `open` would refuse. Returns the markers that crashes left."""
        target = self._target
        target.require_apart_from_sources([*self._sizes, target.manifest_name])
        present = target.file_names()
        left = Marker.find_all(target, present)
        for marker in left:
            self._require_abandoned(marker)
        # What is there, and how much room, shows only once they have been settled.
        if not any(marker.committing or Commit.find(target, marker.attempt) for marker in left):
            self._earlier.find()
        if not left:
            self._require_room()
            for errand in Errand.find_all(target, present):
                errand.require_clear_of(target, self._sizes)
        return left

    def _require_abandoned(self, other: Marker) -> None:
        alive = other.author_is_alive()
        if other.job_id is not None and other.job_id == self._fence.job_id:
            abandoned = other.yields_to(self._fence)
        else:
            takes_over = self._replacement.takes_over or other.deletes
            abandoned = other.paused or alive is False or (alive is None and takes_over)
        if not abandoned and other.deletes:
            message = f"{self._target.uri} is being deleted. Convert again in a moment."
            raise ConversionError("output_exists", message, retryable=True)
        if not abandoned:
            writer = "Another job" if other.job_id else other.author
            remedy = "Wait for it to end." if alive else "If it has died, `if_exists: replace` takes over."
            raise ConversionError("output_exists", f"{writer} is writing {self._target.uri}. {remedy}")

    def _require_room(self) -> None:
        needed, free = sum(self._sizes.values()), self._target.store.free_bytes(self._target.folder)
        if free is not None and needed > free:
            message = f"{self._target.uri} needs {format_size(needed)}, and its disk has {format_size(free)} free."
            if self._target.manifest_name in self._target.file_names():
                message += " The earlier output stays until the new one is whole."
            raise ConversionError("storage_error", f"{message} Free some space, or write elsewhere.", retryable=False)

    def open(self, memory: int, *, will_verify: bool = False, shelf: Shelf | None = None) -> None:
        """Claim the location and open an upload for each file, once. Together they buffer about `memory` bytes.

        With an empty `shelf`, shards get theirs from `reopen`. One that is there with its digest takes its place.
        """
        target, marker = self._target, self._marker
        if marker.upload_ids:
            return
        left = self.check()
        self._fence.require()
        last = Marker.latest_with_shelf(left)
        fits = shelf and last and last.shelf and last.shelf.digest == shelf.digest
        predecessor = last if last and fits and not stop(target, last) else None
        for other in left:
            if other is not predecessor:
                settle(target, other)
        if predecessor:
            predecessor.hide(target)
        elif left:
            self._require_room()
        marker.shelf = predecessor.model_copy(deep=True).shelf if predecessor else shelf
        marker.names = [*self._sizes, target.manifest_name, self._record]
        if predecessor:  # uploads that it did not live to record are found by their names
            marker.names += {name for other in left for name in other.names}.difference(marker.names)
        marker.new_folders = max([target.store.absent_folders(target.folder), *(other.new_folders for other in left)])
        running_here.add(marker.attempt)
        self._needs_settling = True
        if not marker.show(target):
            raise self._not_alone()
        self._drafts.memory = memory
        self._drafts.begin(self._record)  # before the writer record, so that whoever reads that can stop the commit
        marker.store(target)
        if predecessor:
            settle(target, predecessor)  # only now, so that one marker or the other always lists the shelf
        for errand in Errand.find_all(target, self._files_once_alone()):
            errand.call_off(target)
            errand.require_clear_of(target, self._sizes)
        earlier = self._earlier.find()
        self._replaces = bool(earlier.versions)
        self._require_expected(earlier)
        marker.names += [name for name in side_files(earlier.versions) if name not in marker.names]
        shelved = shards_among(self._sizes) if shelf else ()
        self._drafts.begin_files(replaces=self._replaces, will_verify=will_verify, shelved=shelved)
        self._record_uploads()

    def reopen(self, shards: Collection[str]) -> dict[str, Slot]:
        """New slots for these shards. What they had before is aborted."""
        self._require_turn()
        sizes = {name: self._sizes[name] for name in shards}
        slots = self.shelf.reopen(self._target, sizes, hidden=self._drafts.checks_hidden_copies)
        self._record_uploads()
        return slots

    def lost_among(self, stored: Mapping[str, Receipt]) -> list[str]:
        """The shards that the shelf does not hold as their receipts say."""
        target, slots = self._target, self.shelf.slots

        def is_held(name: str) -> bool:
            slot, receipt = slots.get(name), stored[name]
            if slot is None or slot.upload_id != receipt.upload_id:
                return False
            return target.store.holds(target.locate(slot.name), receipt)

        return [name for name, held in zip(stored, target.store.for_each(is_held, stored), strict=True) if not held]

    def _files_once_alone(self) -> list[str]:
        """Some stores let two writers both show the marker. Then at least one of them sees the other's record."""
        deadline = time.monotonic() + _RIVAL_SECONDS
        while rivals := self._marker.rivals(self._target, present := self._target.file_names()):
            if min(rivals) < self._marker.attempt or time.monotonic() > deadline:
                raise self._not_alone()
            time.sleep(0.1)
        return present

    def _record_uploads(self) -> None:
        self._require_turn()
        self._marker.store(self._target)

    def _require_turn(self) -> None:
        self._fence.require()
        if not self._has_turn():
            raise self._taken_over()

    def _has_turn(self) -> bool:
        return bool(self._target.store.stat(self._target.locate(self._target.record(self._marker.attempt, "writer"))))

    def _not_alone(self) -> ConversionError:
        """A frozen attempt of the same job can wake and store one more record. The next attempt clears that away."""
        if self._fence.job_id and all(marker.yields_to(self._fence) for marker in Marker.find_all(self._target)):
            message = f"An earlier attempt was still writing {self._target.uri}."
            return ConversionError("output_exists", message, retryable=True)
        return self._taken_over()

    def _taken_over(self) -> ConversionError:
        message = f"Another job has taken over {self._target.uri}. Give each job a location of its own."
        return ConversionError("output_exists", message)

    def _require_expected(self, earlier: Found) -> None:
        """Files that were named or opened for an empty place cannot take over from an output."""
        shares_shards = not self._target.single_file and any(
            map(SHARD.fullmatch, earlier.versions.keys() & self._sizes)
        )
        if shares_shards or (earlier.versions and not self._replaces):
            message = f"Another output has just appeared in {self._target.uri}. Convert again to replace it."
            raise ConversionError("output_exists", message, retryable=True)

    def commit(
        self,
        stored: Mapping[str, Receipt],
        verify: Callable[[Mapping[str, str]], None],
        make_manifest: Callable[[], Manifest],
    ) -> Manifest:
        """`verify` is told where each file can be read, before anything that a loader reads is touched."""
        target = self._target
        if self._marker.shelf:
            self._drafts.take_in(self.shelf.slots)
        receipts = self._drafts.verified(stored, verify)
        manifest = make_manifest()
        earlier = self._earlier.find()  # again: a user may have saved something there in the meantime
        self._require_expected(earlier)
        self._require_turn()
        commit, manifest = self._drafts.as_commit(receipts, manifest, earlier, self._record_uploads)
        decision = self._drafts.write(self._record, commit.model_dump_json().encode())
        self._fence.require()
        try:
            self._decide_and_finish(commit, decision)
        except BaseException as failure:
            if isinstance(failure, Exception):
                target.storage.patience.end()
            if self._may_resume() or not self._settle() or not self._is_published():
                raise
            if isinstance(failure, KeyboardInterrupt):
                raise InterruptedTooLate(manifest) from None
            if not isinstance(failure, Exception):
                raise
        return manifest

    def _decide_and_finish(self, commit: Commit, decision: Receipt) -> None:
        target = self._target
        if not target.store.complete(target.locate(self._record), decision):
            raise self._taken_over()
        target.sync([self._record])
        if not commit.carry_out(target):
            message = f"The store dropped an upload to {target.uri}, or something else was saved there just now."
            raise ConversionError("storage_error", f"{message} Nothing was replaced. Convert again.")
        try:
            clear_away(target, self._marker, is_published=True)
        except ConversionError as failure:
            log.warning("%s The next job that writes %s cleans up.", failure, target.uri)
        self._needs_settling = False

    def _may_resume(self) -> bool:
        """Whether it has a shelf, and is not known to have decided. After this it cannot."""
        try:
            return bool(self._marker.shelf) and stop(self._target, self._marker) is None and self._has_turn()
        except ConversionError:
            return True

    def _is_published(self) -> bool:
        found = self._target.manifest()
        return found is not None and found.attempt == self._marker.attempt

    def _settle(self) -> bool:
        self._needs_settling = False
        self._drafts.stop()
        try:
            settle(self._target, self._marker)
        except ConversionError as failure:
            log.warning("%s The next job that writes %s finishes or undoes this one.", failure, self._target.uri)
            return False
        return True

    def leave(self) -> None:
        """Instead of removing anything, where another process is sure to settle this attempt or take over from it."""
        self._needs_settling = False
        self._target.storage.patience.end()
        self._drafts.stop()

    def pause(self) -> bool:
        """Leave the shelf for a later run, on any machine. False if there is nothing to go on from."""
        self._target.storage.patience.end()
        if not (self._needs_settling and self._may_resume()):
            return False
        self._marker.paused = True
        with suppress(ConversionError):  # then the marker stays as after a crash
            self._marker.store(self._target)
        self.leave()
        return True

    def close(self) -> None:
        try:
            if self._needs_settling:
                self._target.storage.patience.end()
                self._settle()
        finally:
            running_here.discard(self._marker.attempt)
