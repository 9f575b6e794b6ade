"""A copy that was made for one job goes when that job no longer needs it, and nothing else ever does."""

import shutil
import threading

import pytest

from ckptforge import ConversionError
from ckptforge.ledger.leases import Ending
from ckptforge.ledger.tables import jobs
from ckptforge.scheduling.attempts import Attempt
from ckptforge.scheduling.housekeeping import Housekeeping
from ckptforge.storage.copies import HELD
from tests.support.checks import EXAMPLE
from tests.support.ledgers import CPU_WORKER

PLAN = {"warnings": [], "stats": {}}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / HELD / "one/checkpoint-3").parent


def submit(api, copy, **changes):
    request = {"recipe": {"source": f"{copy}/checkpoint-3"}, "temporary_copy": str(copy), "dry_run": True}
    return api.post("/v1/jobs", json=request | changes)


def end_next_job(api, ending):
    service = api.app.state.service
    lease = service.ledger.leases.claim(CPU_WORKER)
    Attempt(service.ledger.leases, lease, service.settings, threading.Event()).conclude(ending)
    return lease.job_id


@pytest.mark.parametrize(
    ("ending", "stays"),
    [
        (Ending(PLAN), False),
        (Ending(error=ConversionError("superseded", "A later save is there.")), False),
        (Ending(error=ConversionError("output_exists", "Another run is there.")), True),
        (Ending(error=ConversionError("storage_error", "It is tried again.")), True),
        (Ending(), True),
    ],
)
def test_it_goes_only_once_it_is_of_no_more_use(api, copy, tmp_path, ending, stays):
    (copy / "link").symlink_to(shutil.copytree(EXAMPLE, tmp_path / "mine"))
    assert submit(api, copy).json()["temporary_copy"] == str(copy)
    end_next_job(api, ending)
    assert copy.exists() == stays
    assert (tmp_path / "mine/config.json").exists()


def test_it_goes_later_if_its_worker_dies_first(open_api, database_url, copy):
    api = open_api(database_url=database_url)
    service = api.app.state.service
    submit(api, copy)
    service.ledger.leases.release(service.ledger.leases.claim(CPU_WORKER), Ending(PLAN))
    with service.ledger.database.writing() as transaction:
        transaction.execute(jobs.update().values(clean_at=jobs.c.clean_at - 60))
    Housekeeping(service.settings, service.ledger, service.broker, threading.Event()).clean_leftovers()
    assert not copy.exists()


def test_outside_the_write_roots_it_stays_and_the_job_says_so(open_api, copy, tmp_path, caplog):
    api = open_api(write_roots=str(tmp_path / "outputs"))
    submit(api, copy)
    last = api.get(f"/v1/jobs/{end_next_job(api, Ending(PLAN))}/events").json()["data"][-1]
    assert (copy.exists(), last["type"]) == (True, "warning")
    assert "CKPTFORGE_WRITE_ROOTS" in last["message"]
    assert last["message"] in caplog.text


def test_no_other_folder_can_be_named(api, copy, tmp_path):
    mine = shutil.copytree(copy, tmp_path / "mine")
    (copy.parent / "link").symlink_to(mine)
    replies = [
        submit(api, mine),
        submit(api, copy.parent / "link"),
        submit(api, copy, temporary_copy=str(copy.parent)),
        submit(api, copy, temporary_copy=str(copy.parent / "another-jobs")),
        submit(api, copy, recipe={"source": f"{copy}/checkpoint-3", "output": f"{copy}/out"}),
    ]
    assert [(reply.status_code, "temporary" in reply.text) for reply in replies] == [(422, True)] * 5
