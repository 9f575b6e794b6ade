"""When a silent worker loses its job. The ledger's clock is the test's."""

import sqlite3
import threading
from contextlib import closing

import pytest

from ckptforge.ledger import Ledger
from ckptforge.ledger.database import Transaction
from ckptforge.scheduling.housekeeping import Housekeeping
from ckptforge.settings import Settings
from tests.support.checks import refused
from tests.support.ledgers import CPU_WORKER, add_job

LEASE = 30


class Watch:
    def __init__(self, url, monkeypatch):
        self.now = 0
        monkeypatch.setattr(Transaction, "now", property(lambda _: self.now))
        monkeypatch.setattr(Housekeeping, "_conclude_lost", lambda *_: None)
        settings = Settings.checked({"database_url": url, "lease_seconds": LEASE})
        self.ledger = Ledger(settings)
        self.ledger.database.migrate()
        add_job(self.ledger)
        self._lease = self.ledger.leases.claim(CPU_WORKER)
        self.reap = Housekeeping(settings, self.ledger, None, threading.Event()).reap
        self.reap()

    def standing_after(self, seconds):
        """Of a holder that was silent so long, while the reaper looked every second."""
        for _ in range(seconds):
            self.now += 1
            self.reap()
        return self.ledger.leases.renew(self._lease)


def test_a_lease_runs_out(database_url, monkeypatch):
    watch = Watch(database_url, monkeypatch)
    assert [watch.standing_after(seconds) for seconds in (LEASE, LEASE + 1)] == ["held", "lost"]


@pytest.mark.parametrize(("silence", "standing"), [(LEASE, "held"), (LEASE + 1, "lost")])
def test_after_all_stood_still_a_holder_gets_one_more_leases_time(database_url, monkeypatch, silence, standing):
    watch = Watch(database_url, monkeypatch)
    watch.now += 2 * LEASE
    assert watch.standing_after(silence) == standing


@pytest.mark.parametrize(("silence", "standing"), [(LEASE, "held"), (LEASE + 1, "lost")])
def test_so_it_does_after_a_moment_in_which_the_ledger_could_only_be_read(tmp_path, monkeypatch, silence, standing):
    monkeypatch.setattr("ckptforge.ledger.database._BUSY_SECONDS", 0)
    watch = Watch(f"sqlite:///{tmp_path}/ledger.db", monkeypatch)
    watch.now += LEASE // 3
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as frozen:
        frozen.execute("BEGIN IMMEDIATE")
        with refused("unavailable"):
            watch.reap()
    assert watch.standing_after(silence) == standing
