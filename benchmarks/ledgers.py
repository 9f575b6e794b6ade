"""Large ledgers, written straight into the tables."""

import json
import random
import time

from sqlalchemy import insert, select, text

from ckptforge.ledger import Ledger
from ckptforge.ledger.tables import jobs
from ckptforge.settings import Settings
from tests.support.servers import ROOT

DAY = 86_400
DAYS = 80
_AT_ONCE = 5000


def open_ledger(url):
    ledger = Ledger(Settings.checked({"database_url": url}))
    ledger.database.migrate()
    return ledger


def real_job():
    """The row of a LoRA merge that succeeded."""
    released = ROOT / "tests/fixtures/released/53ddcaf"
    shown = json.loads((released / "jobs.json").read_text())[-1]["job"]
    same = {name: shown[name] for name in ("status", "device", "timeout_seconds", "recipe", "result", "worker")}
    counters = {"attempt": 1, "claim": 1, "due_at": 0, "bytes_done": 0, "bytes_total": 0, "cancel_requested": False}
    return {**same, **counters, "request": {"recipe": shown["recipe"]}, "error": None, "owner": "", "batch": None}


def fill(ledger, total, vary, now):
    """Jobs of the last days, oldest first. `vary` gives the columns in which one differs from `real_job`."""
    job, chance = real_job(), random.Random(total)
    for first in range(0, total, _AT_ONCE):
        rows = []
        for number in range(first, min(total, first + _AT_ONCE)):
            times = dict.fromkeys(("created_at", "started_at", "finished_at"), now - DAYS * DAY * (1 - number / total))
            row = {**job, **times, "id": f"job_{chance.getrandbits(80):020x}"}
            rows.append(row | vary(row, number))
        with ledger.database.writing() as transaction:
            transaction.execute(insert(jobs), rows)


def index(ledger):
    """How long it takes, as after an upgrade."""
    started = time.monotonic()
    ledger.search.index.catch_up()
    took = time.monotonic() - started
    engine = ledger.database.engine
    if engine.dialect.name == "postgresql":  # as autovacuum would within a minute
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
    return took


def job_ids(ledger):
    with ledger.database.reading() as transaction:
        return transaction.execute(select(jobs.c.id).order_by(jobs.c.serial)).scalars().all()
