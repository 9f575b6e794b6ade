"""A Celery worker that runs one job at a time, each in a process of its own."""

import logging
import os
import secrets
import socket
import threading
import warnings
from contextlib import suppress
from functools import partial

from celery import signals
from celery.exceptions import SecurityWarning

from ckptforge.errors import ConversionError
from ckptforge.ledger import Ledger
from ckptforge.ledger.database import LedgerUnavailable
from ckptforge.ledger.leases import Lease
from ckptforge.ledger.workers import Identity
from ckptforge.scheduling.attempts import Attempt
from ckptforge.scheduling.broker import TASK, Broker, queue_name
from ckptforge.scheduling.heartbeat import Heartbeat
from ckptforge.scheduling.housekeeping import Housekeeping, repeat
from ckptforge.settings import Settings
from ckptforge.storage.s3_client import service_definitions
from ckptforge_workers.description.client import start_helper
from ckptforge_workers.runner.children import Child
from ckptforge_workers.runner.consumer import QuietWorker, SteadyConsumer, WakeOften
from ckptforge_workers.runner.protocol import Assignment
from ckptforge_workers.runner.supervisor import supervised

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, settings: Settings, device: str) -> None:
        self._settings = settings
        self._ledger = Ledger(settings)
        self._ledger.database.migrate()
        self._broker = Broker(settings)
        service_definitions()  # now, or the first cancel would wait for boto3 to load
        start_helper()  # before the fork server, whose children learn of it from their environment
        host = socket.gethostname()
        self._identity = Identity(f"{host}-{os.getpid()}-{secrets.token_hex(2)}", host, *_probe(device))
        self._stopping = threading.Event()
        self._busy = threading.Lock()

    def run(self) -> None:
        """Until SIGTERM or SIGINT, on which a running job is handed back."""
        app = self._broker.app
        app.task(name=TASK, shared=False)(self._run_waiting_jobs)
        app.steps["consumer"].add(WakeOften)
        signals.setup_logging.connect(lambda **_: None, weak=False)  # tells Celery to leave logging alone
        signals.worker_ready.connect(lambda **_: self._begin(), weak=False)
        signals.worker_shutting_down.connect(lambda **_: self._stopping.set(), weak=False)
        warnings.simplefilter("ignore", SecurityWarning)  # about running as root, with advice on an option we lack
        consumer = QuietWorker(
            app=app,
            consumer_cls=SteadyConsumer,
            hostname=self._identity.id,
            queues=[queue_name(device) for device in self._identity.takes],
            pool="threads",
            concurrency=1,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            redirect_stdouts=False,
            quiet=True,
        )
        try:
            consumer.start()
        finally:
            self._stopping.set()
            with self._busy, suppress(LedgerUnavailable):
                self._ledger.workers.check_out(self._identity)

    def _begin(self) -> None:
        check_in = partial(self._ledger.workers.check_in, self._identity)
        with suppress(LedgerUnavailable):
            check_in()
        repeat(check_in, min(5, self._settings.lease_seconds / 4), self._stopping)
        Housekeeping(self._settings, self._ledger, self._broker, self._stopping).start()
        log.info("Worker %s is ready on %s.", self._identity.id, self._identity.device)

    def _run_waiting_jobs(self) -> None:
        with self._busy, suppress(LedgerUnavailable):  # this worker is notified again once the ledger is back
            while not self._stopping.is_set():
                if lease := self._ledger.leases.claim(self._identity):
                    self._hold(lease)
                elif lease := self._ledger.helpers.claim(self._identity):
                    self._help(lease)
                else:
                    return

    def _hold(self, lease: Lease) -> None:
        with (
            Attempt(self._ledger.leases, lease, self._settings, self._stopping) as attempt,
            supervised(Assignment(lease, self._settings, self._identity), attempt, self._stopping) as ending,
        ):
            attempt.conclude(ending)

    def _help(self, lease: Lease) -> None:
        with (
            Heartbeat(self._ledger.helpers.renew, lease, self._settings.lease_seconds) as heartbeat,
            supervised(Assignment(lease, self._settings, self._identity), heartbeat, self._stopping) as ending,
        ):
            self._ledger.helpers.leave(lease, ending.error)


def _probe(device: str) -> tuple[str, str]:
    with Child("probe_device", device) as child:
        try:
            answer: tuple[str, str] | ConversionError = child.pipe.recv()
        except EOFError:
            raise ConversionError("worker_lost", "torch could not be started. The lines above say why.") from None
    if isinstance(answer, ConversionError):
        raise answer
    return answer
