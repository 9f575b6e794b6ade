"""The board of a conversion that runs alone. Its receipts lie beside the shards, for a second run to go on from."""

import logging
from collections.abc import Mapping
from itertools import islice

from ckptforge.errors import ConversionError, tolerating
from ckptforge.publication.publication import Publication
from ckptforge.publication.shelf import Shelf, Slot
from ckptforge.schemas.messages import format_size
from ckptforge.storage.file_names import shards_among
from ckptforge_workers.engine.conversion import Prepared
from ckptforge_workers.engine.sharing import ShardReceipt

log = logging.getLogger(__name__)


class ShelfBoard:
    def __init__(self) -> None:
        self._stored: dict[str, ShardReceipt] = {}
        self._offered: dict[str, Slot] = {}
        self._knows_shelf = False

    def post(self, prepared: Prepared, shelf: Shelf) -> None:
        assert prepared.target
        self._prepared, self._target, self._shelf = prepared, prepared.target, shelf
        found = zip(shelf.slots, self._target.store.for_each(self._read_receipt, shelf.slots), strict=True)
        self._stored = {name: receipt for name, receipt in found if receipt}
        self._knows_shelf = True
        prepared.bytes_done += self._stored_bytes()
        if self._stored:
            log.warning("Going on from the %s that an earlier run stored.", self._share_stored())

    def missing(self) -> dict[str, bool]:
        return {
            name: name not in self._offered for name in shards_among(self._prepared.files) if name not in self._stored
        }

    def offer(self, slots: Mapping[str, Slot]) -> None:
        for name in slots.keys() & self._stored.keys():
            self._prepared.bytes_done -= self._stored.pop(name).stored.file.size
        self._offered = dict(sorted({**self._offered, **slots}.items()))

    def writers(self) -> int:
        return 1

    def take(self, most: int) -> dict[str, Slot]:
        return {name: self._offered.pop(name) for name in list(islice(self._offered, most))}

    def hand_in(self, receipts: Mapping[str, ShardReceipt]) -> None:
        for name, receipt in receipts.items():
            self._target.store.put(self._target.locate(self._receipt_name(name)), receipt.model_dump_json().encode())
            self._stored[name] = receipt

    def receipts(self) -> dict[str, ShardReceipt]:
        return self._stored

    def give_up(self, publication: Publication, failure: BaseException) -> None:
        may_pass = failure.retryable if isinstance(failure, ConversionError) else not isinstance(failure, Exception)
        if may_pass and (self._stored if self._knows_shelf else publication.has_slots) and publication.pause():
            kept = "An earlier run's shards stay hidden."
            if self._knows_shelf:
                kept = f"{self._share_stored()} stay hidden in {self._target.uri}."
            log.warning("%s Convert again to go on from there, or remove them with `ckptforge discard`.", kept)

    def _share_stored(self) -> str:
        return f"{format_size(self._stored_bytes())} of {format_size(sum(self._prepared.blueprint.sizes.values()))}"

    def _stored_bytes(self) -> int:
        return sum(receipt.stored.file.size for receipt in self._stored.values())

    def _receipt_name(self, shard: str) -> str:
        return self._shelf.hidden_name(f"{shard}.receipt")

    def _read_receipt(self, shard: str) -> ShardReceipt | None:
        with tolerating("output_exists"):  # a damaged one only costs its shard
            return self._target.read_record(self._receipt_name(shard), ShardReceipt)
        return None
