"""The ledger as the board of a job that is shared out. A job's process waits out the ledger's outages here."""

import time
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from pydantic import BaseModel

from ckptforge.ledger.database import Database, LedgerUnavailable
from ckptforge.ledger.shards import Shards
from ckptforge.publication.publication import Publication
from ckptforge.publication.shelf import Shelf, Slot
from ckptforge.storage.file_names import shards_among
from ckptforge_workers.engine.blueprint import Blueprint
from ckptforge_workers.engine.conversion import Prepared
from ckptforge_workers.engine.sharing import ShardReceipt
from ckptforge_workers.runner.protocol import Assignment

P = ParamSpec("P")
T = TypeVar("T")
_AGAIN_SECONDS = 1  # longer than a heartbeat, so that leases are renewed before this process judges them


class LedgerBoard:
    def __init__(self, assignment: Assignment) -> None:
        self._shards = Shards(Database(assignment.settings.database), assignment.lease, assignment.worker)

    def blueprint(self) -> Blueprint | None:
        found = _patiently(self._shards.blueprint)
        return Blueprint.model_validate(found) if found else None

    def post(self, prepared: Prepared, shelf: Shelf) -> None:
        blueprint = prepared.blueprint
        sizes = {name: blueprint.sizes[name] for name in shards_among(blueprint.sizes)}
        slots = _as_json(shelf.slots)
        _patiently(self._shards.post, blueprint.digest, blueprint.model_dump(mode="json"), sizes, slots)

    def missing(self) -> dict[str, bool]:
        return _patiently(self._shards.missing)

    def offer(self, slots: Mapping[str, Slot]) -> None:
        _patiently(self._shards.offer, _as_json(slots))

    def writers(self) -> int:
        return _patiently(self._shards.writers)

    def take(self, most: int) -> dict[str, Slot]:
        return {name: Slot.model_validate(slot) for name, slot in _patiently(self._shards.take, most).items()}

    def hand_in(self, receipts: Mapping[str, ShardReceipt]) -> None:
        _patiently(self._shards.hand_in, _as_json(receipts))

    def receipts(self) -> dict[str, ShardReceipt]:
        return {name: ShardReceipt.model_validate(found) for name, found in _patiently(self._shards.receipts).items()}

    def give_up(self, publication: Publication, failure: BaseException) -> None:
        """The worker learns from the ledger whether the job goes on, and clears up accordingly."""
        publication.leave()


def _as_json(models: Mapping[str, BaseModel]) -> dict[str, dict[str, Any]]:
    return {name: model.model_dump(mode="json") for name, model in models.items()}


def _patiently(call: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
    while True:
        try:
            return call(*arguments, **named)
        except LedgerUnavailable:
            time.sleep(_AGAIN_SECONDS)
