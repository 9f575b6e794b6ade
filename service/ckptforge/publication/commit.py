"""The commit record: once it exists, the new output is decided on, and any process can put it in place."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

from ckptforge.errors import ConversionError
from ckptforge.publication.target import Target
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import SHARD, in_loading_order, leads_to_weights
from ckptforge.storage.store import Receipt


class Commit(BaseModel):
    attempt: str
    receipts: dict[str, Receipt]  # of the new files, the manifest among them
    replaced: dict[str, str]  # the version of each old file

    @classmethod
    def find(cls, target: Target, attempt: str) -> Self | None:
        return target.read_record(target.record(attempt, "commit"), cls)

    def carry_out(self, target: Target) -> bool:
        """Every step is safe to repeat, and leaves a loader the old weights or the new. False if the old ones stay."""
        files = [name for name in self.receipts if name != target.manifest_name]
        switches = in_loading_order(filter(leads_to_weights, files))
        ahead = [
            name for name in files if name not in switches and (SHARD.fullmatch(name) or name not in self.replaced)
        ]
        behind = set(files).difference(switches, ahead)
        obsolete = self.replaced.keys() - self.receipts.keys()
        old_switches = in_loading_order(filter(leads_to_weights, obsolete))[::-1]

        for names in (ahead, *([name] for name in switches)):
            if lost := self._show(target, names):
                return self._turn_back(target, lost, switches, ahead)
        for name in old_switches:  # one that loaders prefer to the new one is the switch itself
            self._remove(target, [name])
        if lost := self._show(target, behind):
            raise _unfinishable(target, lost)
        self._remove(target, obsolete.difference(old_switches))
        if lost := self._show(target, [target.manifest_name]):
            raise _unfinishable(target, lost)
        return True

    def _show(self, target: Target, names: Iterable[str]) -> list[str]:
        """Returns the names that could not be given their new content."""
        store, names = target.store, list(names)

        def show(name: str) -> bool:
            uri, receipt = target.locate(name), self.receipts[name]
            there = store.stat(uri)
            if there and there.version != self.replaced.get(name):  # ours already, or saved here since the decision
                return store.stamped(uri, receipt.stamp) is not None
            return store.complete(uri, receipt)

        shown = target.store.for_each(show, names)
        target.sync(name for name, is_shown in zip(names, shown, strict=True) if is_shown)
        return [name for name, is_shown in zip(names, shown, strict=True) if not is_shown]

    def _remove(self, target: Target, names: Iterable[str]) -> None:
        """By version, so that a request that arrives late spares a newer file of that name."""
        target.store.for_each(lambda name: target.store.delete(target.locate(name), self.replaced[name]), names)

    def _turn_back(self, target: Target, lost: list[str], switches: list[str], ahead: list[str]) -> bool:
        store = target.store
        for name in (*switches, *ahead):  # first, since another process may be carrying out the same commit
            store.abort(target.locate(name), self.receipts[name].upload_id)
        has_switched = any(store.stamped(target.locate(name), self.receipts[name].stamp) for name in switches)
        if not store.stat(target.locate(target.record(self.attempt, "commit"))):
            return False  # another process has settled it, and the names may be a newer output's by now
        if has_switched:
            raise _unfinishable(target, lost)
        for name in ahead:
            if entry := store.stamped(target.locate(name), self.receipts[name].stamp):
                store.delete(entry.uri, entry.version)
        return False


def _unfinishable(target: Target, lost: list[str]) -> ConversionError:
    fault = f"the store has dropped the upload of {listing(lost)}, or something else was saved under that name"
    message = f"{target.uri} has its new weights, but cannot be finished: {fault}."
    advice = "Convert to a new location, or empty this one, hidden files included."
    return ConversionError("storage_error", f"{message} {advice}", retryable=False)
