"""A job that is shared out, with all its workers in this process, so that a test says who acts when."""

import os
import sys
import threading
from itertools import count
from uuid import uuid4

from ckptforge import ConversionError, Recipe
from ckptforge.ledger import Ledger
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.requests import NewJob
from ckptforge.ledger.workers import Identity
from ckptforge.publication.marker import Fence
from ckptforge.recipe.request import JobRequest
from ckptforge.scheduling.attempts import Attempt
from ckptforge.settings import Settings
from ckptforge.storage import locations
from ckptforge.storage.file_names import DEEPSPEED_POINTERS, TRACKER
from ckptforge_workers.engine import sharing
from ckptforge_workers.engine.conversion import RunOptions
from ckptforge_workers.engine.resuming import ShelfBoard
from ckptforge_workers.runner.board import LedgerBoard
from ckptforge_workers.runner.protocol import Assignment
from ckptforge_workers.tensors.on_demand import exact_arithmetic


class Killed(BaseException):
    pass


class _Board(LedgerBoard):
    """`before_take` may act as another worker would, and says whether this one gets a shard."""

    def __init__(self, assignment, before_take, before_hand_in=lambda: None):
        super().__init__(assignment)
        self._before_take, self._before_hand_in = before_take, before_hand_in

    def take(self, most):
        return super().take(1) if self._before_take() else {}

    def hand_in(self, receipts):
        self._before_hand_in()
        super().hand_in(receipts)


class Crew:
    def __init__(self, database_url, recipe, **settings):
        everywhere = {"read_roots": "/,s3://,hf://", "write_roots": "/,s3://"}
        times = {"retry_seconds": 0, "lease_seconds": 3600}  # nobody here renews a lease
        self.settings = Settings.checked({"database_url": database_url, **times, **everywhere, **settings})
        self.ledger = Ledger(self.settings)
        self.ledger.database.migrate()
        recipe, self.job_id = Recipe.parse(recipe).absolute(), f"job_{uuid4().hex}"
        self.ledger.requests.submit(NewJob(self.job_id, JobRequest(recipe=recipe), recipe, 60))
        self._workers = (Identity(f"worker-{number}", "host", "cpu", "x86_64") for number in count(1))

    @property
    def job(self):
        return self.ledger.requests.get(self.job_id)

    def events(self, kind):
        return [event.message for event in self.ledger.requests.events(self.job_id, 0, 999).data if event.type == kind]

    def states(self):
        return [shard.state for shard in self.ledger.requests.shards(self.job_id).data]

    def attempt(self, before_take=lambda: True):
        """One attempt by a new worker, to its end in the ledger."""
        worker = next(self._workers)
        lease = self.ledger.leases.claim(worker)
        board, options = _Board(Assignment(lease, self.settings, worker), before_take), self._options(lease)
        earlier = board.blueprint()
        try:
            recipe = Recipe.parse(lease.recipe)
            with exact_arithmetic():
                ending = Ending(sharing.convert(recipe, options, 0, lambda: board, earlier).model_dump(mode="json"))
        except ConversionError as error:
            ending = Ending(error=error)
        except Killed:
            ending = Ending(error=ConversionError("worker_lost", "Killed."))
        Attempt(self.ledger.leases, lease, self.settings, threading.Event()).conclude(ending)
        return self.job

    def help(self, before_hand_in=lambda: None, shards=1):
        """A new worker writes shards. Returns False, as `before_take` does to leave all the work to helpers."""
        worker, turns = next(self._workers), iter([*[True] * shards, False])
        if lease := self.ledger.helpers.claim(worker):
            self.shift, error = lease, None
            board = _Board(Assignment(lease, self.settings, worker), turns.__next__, before_hand_in)
            try:
                sharing.help_with(board.blueprint(), self._options(lease), board)
            except ConversionError as fault:
                error = fault
            self.ledger.helpers.leave(lease, error)
        return False

    def _options(self, lease):
        return RunOptions(2**24, "cpu", self.settings.storage(lease.key), fence=Fence(lease.job_id, lease.claim))


def convert_unshared(recipe, options):
    return sharing.convert(recipe, options, sys.maxsize, ShelfBoard)


def killed_after(shards, then=lambda: None):
    """A `before_take`."""
    taken = count()

    def before_take():
        if next(taken) < shards:
            return True
        then()
        raise Killed

    return before_take


def edit_unnoticeably(source):
    """Three values, far apart and away from the samples that stand for a file. Its size and time stay."""
    file = source / "model.safetensors"
    before, data = file.stat(), bytearray(file.read_bytes())
    for eighth in (1, 4, 7):
        data[len(data) * eighth // 8 + 8] ^= 1
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # a disk's clock is coarse
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def what_was_made(manifest):
    """All that must be the same however a recipe was run."""
    document = manifest.model_dump(mode="json", exclude={"stats", "attempt", "stamps", "job_id"})
    del document["recipe"]["output"]["uri"]
    pointers = *DEEPSPEED_POINTERS, TRACKER  # only the first plan reads them
    document["sources"] = [file for file in document["sources"] if locations.name(file["uri"]) not in pointers]
    return document
