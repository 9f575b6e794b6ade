"""A large conversion, shard by shard. Any process can write some, and a later attempt keeps those that are stored.

The process that holds the output *coordinates*: it opens every upload, writes shards like the rest, and commits.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Protocol

from pydantic import BaseModel

from ckptforge.errors import ConversionError
from ckptforge.publication.marker import Marker
from ckptforge.publication.publication import Publication
from ckptforge.publication.shelf import Shelf, Slot
from ckptforge.recipe import Recipe
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import shards_among
from ckptforge_workers.engine.blueprint import Blueprint
from ckptforge_workers.engine.conversion import (
    FileReceipt,
    Prepared,
    RunOptions,
    commit,
    prepare,
    require_reproducible,
    stream,
    write_files,
)
from ckptforge_workers.engine.observations import Observed, Observer

_LOOK_SECONDS = 0.1
_ROUNDS = 4  # at least, so that no more than a quarter of a job is lost with all its writers


class ShardReceipt(BaseModel):
    stored: FileReceipt
    observed: Observed


class Board(Protocol):
    """Where shards are handed out, and their receipts kept."""

    def post(self, prepared: Prepared, shelf: Shelf) -> None:
        """Begin an attempt, which has taken any slots of the shelf over from an earlier one."""

    def missing(self) -> dict[str, bool]:
        """The shards that are not stored, and whether each needs a new slot."""

    def offer(self, slots: Mapping[str, Slot]) -> None: ...

    def writers(self) -> int: ...

    def take(self, most: int) -> dict[str, Slot]: ...

    def hand_in(self, receipts: Mapping[str, ShardReceipt]) -> None: ...

    def receipts(self) -> dict[str, ShardReceipt]: ...

    def give_up(self, publication: Publication, failure: BaseException) -> None:
        """Called before the preparation is closed, which removes what this does not leave in place."""


def convert(
    recipe: Recipe,
    options: RunOptions,
    spread_bytes: int,
    make_board: Callable[[], Board],
    earlier: Blueprint | None = None,
) -> Manifest:
    followed = earlier if earlier and earlier.has_its_sources(options.storage) else None
    with closing(prepare(recipe, options, followed)) as prepared:
        sizes, publication = prepared.blueprint.sizes, prepared.publication
        is_large = (earlier or sum(sizes.values()) >= spread_bytes) and len(shards_among(sizes)) > 1
        if not (is_large and isinstance(publication, Publication)):  # the Hub has no place for a shelf
            return commit(prepared, write_files(prepared, prepared.files))
        board = make_board()
        try:
            return commit(prepared, _coordinate(prepared, publication, board))
        except BaseException as failure:
            board.give_up(publication, failure)
            raise


def _coordinate(prepared: Prepared, publication: Publication, board: Board) -> list[FileReceipt]:
    shelf = Shelf(digest=prepared.blueprint.digest, tag=prepared.tag)
    publication.open(prepared.sizing.upload_memory, will_verify=prepared.reads_back, shelf=shelf)
    writer = _ShardWriter(prepared, board)

    def lost_among(receipts: Mapping[str, ShardReceipt]) -> list[str]:
        return publication.lost_among({name: receipt.stored.upload for name, receipt in receipts.items()})

    def write_the_missing() -> None:
        while missing := board.missing():
            if abandoned := [name for name, needs_slot in missing.items() if needs_slot]:
                board.offer(publication.reopen(abandoned))
            if not writer.write_next():
                prepared.report("writing")
                time.sleep(_LOOK_SECONDS)

    board.post(prepared, publication.shelf)
    unopened = [name for name, needs_slot in board.missing().items() if needs_slot]
    inherited = board.receipts()
    lost = lost_among(inherited)
    kept = [receipt.stored.file for name, receipt in inherited.items() if name not in lost]
    board.offer(publication.reopen([*unopened, *lost]))
    others = write_files(prepared, sorted(prepared.files.keys() - publication.shelf.slots.keys()))
    write_the_missing()
    # Last, so that a job that is cut off again and again reads them only once.
    if damaged := publication.shelf.damaged_among(writer.target, kept, prepared.sizing.lanes):
        board.offer(publication.reopen(damaged))
        write_the_missing()
    receipts = dict(sorted(board.receipts().items()))
    if lost := lost_among(receipts):
        raise ConversionError("storage_error", f"The store has dropped {listing(lost)}, or it was changed since.")
    prepared.options.storage.require_unchanged()
    in_doubt = (receipt for receipt in receipts.values() if writer.observer.may_be_of_other_sources(receipt.observed))
    require_reproducible(prepared, [receipt.stored.file for receipt in in_doubt])
    writer.observer.take_in(receipt.observed for receipt in receipts.values())
    return [*others, *(receipt.stored for receipt in receipts.values())]


def help_with(blueprint: Blueprint, options: RunOptions, board: Board) -> None:
    """Write shards for as long as the board has any. No upload is completed here, so nothing shows early."""
    prepared = prepare(Recipe.parse(blueprint.recipe), options, blueprint)
    writer = _ShardWriter(prepared, board)
    markers = Marker.find_all(writer.target)
    if not board.missing():  # it has come too late, and what it finds at the output says nothing
        return
    if not any(marker.shelf and marker.shelf.digest == blueprint.digest for marker in markers):
        raise ConversionError(
            "access_denied", f"This worker does not see what is being written to {writer.target.uri}."
        )
    if prepared.blueprint.digest != blueprint.digest:
        message = "This worker might write other bytes: its device, its versions or the source that it sees differ."
        raise ConversionError("unsupported_feature", message)
    while writer.write_next():
        pass


class _ShardWriter:
    def __init__(self, prepared: Prepared, board: Board) -> None:
        assert prepared.target
        self._prepared, self._board, self.target = prepared, board, prepared.target
        self._shards = len(shards_among(prepared.files))
        self.observer = Observer(prepared)

    def write_next(self) -> bool:
        """One shard for each lane. False if none was on offer."""
        prepared, board = self._prepared, self._board
        share = self._shards // (_ROUNDS * board.writers())
        if not (slots := board.take(max(1, min(prepared.sizing.lanes, share)))):
            return False
        sizes, memory = prepared.blueprint.sizes, prepared.sizing.upload_memory
        uploads = {name: slot.join(self.target, sizes[name], memory) for name, slot in slots.items()}
        try:
            receipts = stream(prepared, sorted(slots), uploads)
        except BaseException:
            for upload in uploads.values():
                with suppress(ConversionError):
                    upload.stop()
            raise
        observed = self.observer.after_writing(slots)
        board.hand_in({stored.file.name: ShardReceipt(stored=stored, observed=observed) for stored in receipts})
        return True
