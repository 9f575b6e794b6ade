"""Every test of a `ledger` runs on SQLite and on PostgreSQL."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text

from ckptforge import ConversionError
from ckptforge.ledger.database import Database
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.search import Filters
from ckptforge.ledger.tables import events, jobs, schema, workers
from ckptforge.schemas.progress import Progress
from tests.support import warm
from tests.support.checks import refused
from tests.support.ledgers import CPU_WORKER, GPU_WORKER, add_job

TRANSIENT = Ending(error=ConversionError("storage_error", "The store is down."))
FINAL = Ending(error=ConversionError("corrupt_checkpoint", "A name with \0 and \ud800."))


@pytest.fixture
def ledger(open_ledger):
    return open_ledger()


def execute(ledger, statement):
    with ledger.database.writing() as transaction:
        result = transaction.execute(statement)
        return result.scalar() if result.returns_rows else None


def event_types(ledger, job_id):
    return [event.type for event in ledger.requests.events(job_id, 0, 100).data]


def test_migrations_make_the_tables_that_the_code_uses(ledger):
    with ledger.database.reading() as transaction:
        assert compare_metadata(MigrationContext.configure(transaction.connection), schema) == []


def test_processes_that_start_together_migrate_in_turn(database_url, open_ledger):
    script = (
        "import sys, alembic.command; from ckptforge.ledger.database import Database; "
        "print(flush=True); input(); Database(sys.argv[1]).migrate()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [subprocess.Popen([*warm.python("service"), "-c", script, database_url], **pipes) for _ in range(3)]
    for process in started:
        process.stdout.readline()
    for process in started:
        process.stdin.write(b"\n")
        process.stdin.close()
    assert [process.wait() for process in started] == [0, 0, 0]
    assert add_job(open_ledger())


def test_a_newer_ledger_is_refused(ledger):
    execute(ledger, text("UPDATE alembic_version SET version_num = '999'"))
    with refused("invalid_setting", "newer"):
        ledger.database.migrate()


def test_a_database_that_cannot_hold_the_ledger_is_a_bad_setting(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    with refused("invalid_setting", "CKPTFORGE_DATABASE_URL"):
        Database(f"sqlite:///{tmp_path}/notes.txt").migrate()


def test_each_job_is_claimed_once(ledger):
    added = [add_job(ledger) for _ in range(40)]

    def drain(_):
        return [lease.job_id for lease in iter(lambda: ledger.leases.claim(CPU_WORKER), None)]

    with ThreadPoolExecutor(4) as threads:
        assert sorted(job for claimed in threads.map(drain, range(4)) for job in claimed) == sorted(added)


def test_one_output_has_one_writer_at_a_time(ledger):
    added = [add_job(ledger, "/out/same") for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        (lease,) = filter(None, threads.map(lambda _: ledger.leases.claim(CPU_WORKER), range(6)))
    ledger.workers.check_in(CPU_WORKER)
    waiting = next(job for job in added if job != lease.job_id)
    assert lease.job_id in ledger.requests.get(waiting).waiting_reason
    dry_run = add_job(ledger, "/out/same", dry_run=True)
    assert ledger.leases.claim(CPU_WORKER).job_id == dry_run
    ledger.leases.release(lease, FINAL)
    assert ledger.leases.claim(CPU_WORKER).job_id == waiting


def test_workers_take_only_jobs_for_their_device(ledger):
    cuda, cpu, auto = (add_job(ledger, device=device) for device in ("cuda", "cpu", "auto"))
    assert "No worker is running" in ledger.requests.get(auto).waiting_reason
    assert ledger.workers.unanswered() == []
    ledger.workers.check_in(CPU_WORKER)
    assert "--device cuda" in ledger.requests.get(cuda).waiting_reason
    assert ledger.requests.get(cpu).waiting_reason is None
    assert ledger.workers.unanswered() == ["auto", "cpu"]
    assert ledger.leases.claim(CPU_WORKER).job_id == cpu
    assert ledger.workers.unanswered() == []
    assert [lease.job_id for lease in iter(lambda: ledger.leases.claim(GPU_WORKER), None)] == [cuda, auto]
    assert [(worker.device, worker.job_id) for worker in ledger.workers.show().data] == [("cpu", cpu)]
    execute(ledger, workers.update().values(expires_at=0))
    assert ledger.workers.show().data == []


def test_a_stale_holder_changes_nothing(ledger):
    job_id = add_job(ledger)
    stale = ledger.leases.claim(CPU_WORKER)
    assert ledger.leases.take_over_expired() is None
    execute(ledger, jobs.update().values(due_at=0))
    ledger.leases.release(ledger.leases.take_over_expired(), TRANSIENT)
    current = ledger.leases.claim(CPU_WORKER)

    assert ledger.leases.renew(stale, Progress("writing", 5, 9)) == "lost"
    ledger.leases.release(stale, FINAL)
    job = ledger.requests.get(job_id)
    assert (job.status, job.attempt, job.progress.bytes_done) == ("running", 2, 0)
    assert ledger.leases.renew(current, Progress("writing", 5, 9)) == "held"
    assert ledger.requests.get(job_id).progress.bytes_done == 5


def test_only_transient_faults_are_retried_and_only_so_often(ledger):
    job_id = add_job(ledger)
    for lease in iter(lambda: ledger.leases.claim(CPU_WORKER), None):
        ledger.leases.release(lease, TRANSIENT)
        ledger.leases.release(lease, TRANSIENT)
    assert event_types(ledger, job_id) == ["queued", *["started", "retrying"] * 2, "started", "failed"]
    job_id = add_job(ledger)
    ledger.leases.release(ledger.leases.claim(CPU_WORKER), FINAL)
    job = ledger.requests.get(job_id)
    assert (job.status, job.attempt, job.error.retryable) == ("failed", 1, False)
    assert job.error.message == r"A name with \x00 and \ud800."
    assert ledger.totals() == {
        ("jobs", "failed"): 2,
        ("jobs", "running"): 0,
        ("retries", "storage_error"): 2,
        ("failures", "storage_error"): 1,
        ("failures", "corrupt_checkpoint"): 1,
    }


def test_a_retry_waits(open_ledger):
    ledger = open_ledger(retry_seconds=100)
    ledger.workers.check_in(CPU_WORKER)
    job_id = add_job(ledger)
    ledger.leases.release(ledger.leases.claim(CPU_WORKER), TRANSIENT)
    assert ledger.leases.claim(CPU_WORKER) is None
    assert "Attempt 1 failed" in ledger.requests.get(job_id).waiting_reason


def test_handing_back_uses_no_attempt(ledger):
    job_id = add_job(ledger)
    for _ in range(5):
        ledger.leases.release(ledger.leases.claim(CPU_WORKER), Ending())
    job = ledger.requests.get(job_id)
    assert (job.status, job.attempt) == ("queued", 0)


def test_cancel_is_safe_to_repeat_and_wins_over_a_retry(ledger):
    running, queued = add_job(ledger), add_job(ledger)
    lease = ledger.leases.claim(CPU_WORKER)
    for _ in range(2):
        assert ledger.requests.cancel(queued).status == "canceled"
        assert ledger.requests.cancel(running).status == "running"
    assert ledger.leases.renew(lease) == "canceled"
    ledger.leases.release(lease, TRANSIENT)
    assert event_types(ledger, running) == ["queued", "started", "cancel_requested", "canceled"]
    assert event_types(ledger, queued) == ["queued", "canceled"]


def test_canceling_a_job_that_may_have_published_goes_through_the_reaper(ledger):
    job_id = add_job(ledger)
    ledger.leases.release(ledger.leases.claim(CPU_WORKER), Ending(error=TRANSIENT.error, unclean=True))
    assert not ledger.requests.cancel(job_id).finished
    ledger.leases.release(ledger.leases.take_over_expired(), TRANSIENT)
    assert ledger.requests.get(job_id).status == "canceled"


def test_one_idempotency_key_makes_one_job_even_in_a_race(ledger):
    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(lambda _: add_job(ledger, key="k"), range(12)))) == 1
    with refused("idempotency_key_reused"):
        add_job(ledger, key="k", dry_run=True)


def test_pages_are_newest_first_and_filtered(ledger):
    added = [add_job(ledger, metadata={"odd": bool(number % 2), "run": "7", "step": number}) for number in range(7)]
    ledger.requests.cancel(added[3])

    def ids(statuses=(), metadata=None, after=None, limit=10):
        page = ledger.search.page(Filters(statuses=statuses, labels=metadata or {}), after=after, limit=limit)
        return [added.index(job.id) for job in page.data], page.has_more

    assert ids(limit=3) == ([6, 5, 4], True)
    assert ids(after=added[3], limit=3) == ([2, 1, 0], False)
    assert ids(["canceled"]) == ([3], False)
    assert ids(["queued"], {"odd": "true", "run": "7"}) == ([5, 1], False)
    assert ids(metadata={"odd": "true"}, after=added[5], limit=1) == ([3], True)
    assert ids(metadata={"step": "4"}) == ([4], False)


def test_old_jobs_are_pruned_but_not_their_totals(ledger):
    old, recent, unsent = (add_job(ledger, metadata={"a": 1}, webhook_url=url) for url in (None, None, "http://x"))
    waiting = add_job(ledger)
    for job_id in (old, recent, unsent):
        ledger.requests.cancel(job_id)
    execute(ledger, jobs.update().where(jobs.c.id.in_([old, unsent])).values(finished_at=1))
    ledger.prune()
    assert [job.id for job in ledger.search.page(Filters()).data] == [waiting, unsent, recent]
    assert execute(ledger, select(func.count()).select_from(events)) == 5
    assert ledger.totals()["jobs", "canceled"] == 3


def test_a_urls_own_connection_options_win(postgresql):
    database = Database(f"{postgresql.new_database()}?connect_timeout=40")
    with database.reading() as transaction:
        options = transaction.connection.connection.driver_connection.info.get_parameters()
    database.engine.dispose()
    assert (options["connect_timeout"], options["keepalives_idle"]) == ("40", "10")
