"""How an attempt ends when its store cannot say, or cannot clean up."""

import logging
import threading

import pytest

from ckptforge import ConversionError, Recipe
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.records import add_event, find
from ckptforge.ledger.tables import jobs
from ckptforge.publication.marker import Fence
from ckptforge.scheduling import attempts
from ckptforge.scheduling.attempts import Attempt
from ckptforge.scheduling.housekeeping import Housekeeping
from ckptforge.schemas.progress import Progress
from ckptforge.storage.folder import FolderStore
from ckptforge_workers.engine.conversion import RunOptions
from tests.support.checks import EXAMPLE
from tests.support.crew import convert_unshared
from tests.support.ledgers import CPU_WORKER

OUTAGE = ConversionError("storage_error", "The store is down.")
MARKER = "ckptforge.json.in-progress"


class LastAttempt:
    def __init__(self, api, output, monkeypatch):
        self.service, self.output, self.monkeypatch = api.app.state.service, output, monkeypatch
        self.leases, self.stopping = self.service.ledger.leases, threading.Event()
        self.job_id = api.post("/v1/jobs", json={"recipe": {"source": str(EXAMPLE), "output": str(output)}}).json()[
            "id"
        ]
        self.lease = self.leases.claim(CPU_WORKER)
        self.attempt = self.attempt_for(self.lease)

    def attempt_for(self, lease):
        return Attempt(self.leases, lease, self.service.settings, self.stopping)

    def publish(self):
        """As the job's process and its supervisor do."""
        fence = Fence(self.job_id, self.lease.claim, self.attempt.may_publish)
        report = lambda progress: setattr(self.attempt, "progress", progress)  # noqa: E731
        options = RunOptions(2**24, "cpu", self.service.settings.storage(None), report, fence)
        convert_unshared(Recipe.parse(self.lease.recipe), options)

    def fail(self, method, error, times=10**9):
        real, left = getattr(FolderStore, method), iter(range(times))

        def failing(*arguments):
            if next(left, None) is not None:
                raise error
            return real(*arguments)

        self.monkeypatch.setattr(FolderStore, method, failing)

    @property
    def status(self):
        return self.service.ledger.requests.get(self.job_id).status


@pytest.fixture
def last(open_api, tmp_path, monkeypatch):
    return LastAttempt(open_api(max_attempts=1), tmp_path / "out", monkeypatch)


@pytest.mark.parametrize("canceled", [False, True])
def test_a_job_that_published_succeeds_once_its_store_is_back(last, canceled):
    last.publish()
    if canceled:
        last.service.ledger.requests.cancel(last.job_id)
    last.fail("stat", OUTAGE, times=2)
    last.attempt.conclude(Ending() if canceled else Ending(error=OUTAGE))
    assert last.status == "succeeded"


def test_a_worker_that_stops_in_doubt_leaves_the_job_to_the_reaper(last):
    last.publish()
    last.fail("stat", OUTAGE, times=4)
    last.stopping.set()
    last.attempt.conclude(Ending(error=OUTAGE))
    assert last.status == "running"
    last.stopping.clear()
    with last.service.ledger.database.writing() as transaction:
        transaction.execute(jobs.update().values(due_at=0))
    last.attempt_for(last.leases.take_over_expired()).conclude(Ending(error=ConversionError("worker_lost", "Lost.")))
    assert last.status == "succeeded"


def test_a_store_that_never_returns_is_not_waited_for_without_end(last, monkeypatch):
    last.publish()
    last.fail("stat", OUTAGE)
    monkeypatch.setattr(attempts, "_DOUBT_SECONDS", 0.05)
    last.attempt.conclude(Ending(error=OUTAGE))
    assert last.status == "failed"


@pytest.mark.parametrize("fault", [OUTAGE, KeyError("unforeseen")])
def test_a_job_that_never_reached_its_commit_ends_whatever_clean_up_meets(last, fault, caplog):
    last.attempt.progress = Progress("reading", 0, 0)
    assert last.attempt.may_publish()
    last.fail("stat", fault)
    last.attempt.conclude(Ending(error=OUTAGE))
    assert last.status == "failed"
    assert ("Traceback" in caplog.text) == (fault is not OUTAGE)


@pytest.mark.parametrize("fault", [ConversionError("access_denied", "No."), KeyError("unforeseen")])
def test_a_marker_that_cannot_be_removed_does_not_hide_the_output(last, fault):
    last.fail("delete", ConversionError("access_denied", "No."))
    last.publish()
    last.fail("delete", fault)
    last.attempt.conclude(Ending(error=OUTAGE))
    assert (last.status, (last.output / MARKER).exists()) == ("succeeded", True)


def test_what_an_ended_job_left_is_removed_later(last, monkeypatch):
    last.fail("delete", OUTAGE)
    last.publish()
    last.attempt.conclude(Ending(error=OUTAGE))
    assert (last.status, (last.output / MARKER).exists()) == ("succeeded", True)
    monkeypatch.undo()
    Housekeeping(last.service.settings, last.service.ledger, last.service.broker, last.stopping).clean_leftovers()
    assert not (last.output / MARKER).exists()


def test_only_committed_events_are_logged(last, caplog):
    def record(message, fault=None):
        with last.service.ledger.database.writing() as transaction:
            add_event(transaction, find(transaction, last.job_id, lock=True), "phase", message)
            if fault:
                raise fault

    caplog.set_level(logging.INFO, "ckptforge.jobs")
    caplog.clear()
    with pytest.raises(KeyError):
        record("Rolled back.", KeyError())
    record("Kept.")
    assert caplog.messages == ["phase: Kept."]
