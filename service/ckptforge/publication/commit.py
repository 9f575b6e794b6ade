"""The commit record: once it exists, the new output is decided on, and any process can put it in place."""

from collections.abc import Collection, Iterable
from typing import Self

from pydantic import BaseModel

from ckptforge.errors import ConversionError
from ckptforge.publication.barriers import BARRIER, Age, essential_first, hidden_name
from ckptforge.publication.errands import Change, run_errand
from ckptforge.publication.target import Target
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import SHARD, in_loading_order, is_tagged, leads_to_weights
from ckptforge.storage.store import Entry, Receipt


class Commit(BaseModel):
    attempt: str
    receipts: dict[str, Receipt]  # of the new files that go straight to their names, the manifest among them
    replaced: dict[str, str]  # the version of each old file that does not stay
    barriers: dict[str, Receipt] = {}
    behind_barriers: list[str] = []  # the new files that take their places
    deletes: list[list[str]] = []  # where the output gives way to nothing: its files, stage by stage

    @classmethod
    def find(cls, target: Target, attempt: str) -> Self | None:
        return target.read_record(target.record(attempt, "commit"), cls)

    @property
    def _switches(self) -> list[str]:
        return in_loading_order(filter(leads_to_weights, self.receipts))

    def drop_changed_uploads(self, target: Target) -> None:
        """After a crash, a folder may have been copied in part. A rename would take whatever lies there."""
        for name in self.receipts.keys() - {target.manifest_name} if target.store.commits_by == "rename" else ():
            if not target.store.holds(target.locate(name), self.receipts[name]):
                target.store.abort(target.locate(name), self.receipts[name].upload_id)

    def carry_out(self, target: Target) -> bool:
        """Every step is safe to repeat, and none lets a loader mix two outputs. False if the old one stays."""
        if self.deletes:
            stages = [[Change(name, self.replaced[name]) for name in stage] for stage in self.deletes]
            run_errand(target, self.attempt, stages)
            return True
        ahead = sorted(self.receipts.keys() - {*self._switches, target.manifest_name})
        for names in (ahead, *essential_first(self.barriers), *([name] for name in self._switches)):
            lost = self._show(target, names)
            # After the switch, a barrier that is missing has only been lifted already.
            if lost and not (lost[0] in self.barriers and self._has_switched(target)):
                self._turn_back(target, lost, ahead)
                return False

        obsolete = self.replaced.keys() - self.receipts.keys() - self.barriers.keys()
        shards = set(filter(SHARD.fullmatch, obsolete))
        # An old file that loaders prefer to the new one is the switch itself.
        removals = [[Change(name, self.replaced[name])] for name in reversed(in_loading_order(obsolete - shards))]
        self._lift_barriers(target, "new", removals)
        # No later output takes a tagged name. It takes a plain one if this output has been deleted by then.
        tagged = set(filter(is_tagged, shards))
        run_errand(target, self.attempt, [[Change(name, self.replaced[name]) for name in shards - tagged]])
        target.store.for_each(lambda name: target.store.delete(target.locate(name), self.replaced[name]), tagged)
        if lost := self._show(target, [target.manifest_name]):
            raise _unfinishable(target, lost)
        return True

    def _receipt(self, name: str) -> Receipt:
        return self.barriers.get(name) or self.receipts[name]

    def _own(self, target: Target, name: str) -> Entry | None:
        return target.store.stamped(target.locate(name), self._receipt(name).stamp)

    def _has_switched(self, target: Target) -> bool:
        return any(self._own(target, name) for name in self._switches)

    def _is_settled(self, target: Target) -> bool:
        """By another process. The names may be a newer output's by now."""
        return not target.store.stat(target.locate(target.record(self.attempt, "commit")))

    def _show(self, target: Target, names: Collection[str]) -> list[str]:
        """Returns the names that could not be given their new content."""

        def show(name: str) -> bool:
            there = target.store.stat(target.locate(name))
            if there and there.version != self.replaced.get(name):  # ours already, or saved here since the decision
                return self._own(target, name) is not None
            return target.store.complete(target.locate(name), self._receipt(name))

        shown = target.store.for_each(show, names)
        target.sync(name for name, is_shown in zip(names, shown, strict=True) if is_shown)
        return [name for name, is_shown in zip(names, shown, strict=True) if not is_shown]

    def _standing(self, target: Target, names: Collection[str]) -> dict[str, Entry]:
        """Sizes count too, since a disk's stamp is a time, which two files can share."""
        found = zip(names, target.store.for_each(lambda name: self._own(target, name), names), strict=True)
        return {name: entry for name, entry in found if entry and entry.size == len(BARRIER)}

    def _lift_barriers(self, target: Target, age: Age, first: Iterable[list[Change]]) -> None:
        """Give each name its file of that age, or none if it had none."""
        standing = self._standing(target, self.barriers)
        wanted = [name for name in standing if name in (self.behind_barriers if age == "new" else self.replaced)]
        copies = [target.locate(hidden_name(self.attempt, age, name)) for name in wanted]
        originals = dict(zip(wanted, target.store.for_each(target.store.stat, copies), strict=True))
        if lost := [name for name in wanted if originals[name] is None]:
            if self._is_settled(target):
                return
            raise _unfinishable(target, lost)
        changes = {name: Change(name, entry.version, originals.get(name)) for name, entry in standing.items()}
        stages = [[changes[name] for name in names] for names in reversed(essential_first(changes))]
        run_errand(target, self.attempt, [*first, *stages])
        if left := self._standing(target, standing):
            message = f"The store dropped the upload of {listing(left)} to {target.uri}. Convert again."
            raise ConversionError("storage_error", message)

    def _turn_back(self, target: Target, lost: list[str], ahead: list[str]) -> None:
        store = target.store
        # First, since another process may be carrying out the same commit.
        for name in (*self._switches, *self.barriers, *ahead):
            store.abort(target.locate(name), self._receipt(name).upload_id)
        has_switched = self._has_switched(target)
        if self._is_settled(target):
            return
        if has_switched:
            raise _unfinishable(target, lost)
        shown = {name: self._own(target, name) for name in ahead if name not in self.replaced}
        self._lift_barriers(target, "old", [[Change(name, entry.version) for name, entry in shown.items() if entry]])


def _unfinishable(target: Target, lost: list[str]) -> ConversionError:
    fault = f"the store has dropped the upload of {listing(lost)}, or something else was saved under that name"
    message = f"{target.uri} has its new weights, but cannot be finished: {fault}."
    advice = "Convert to a new location, or empty this one, hidden files included."
    return ConversionError("storage_error", f"{message} {advice}", retryable=False)
