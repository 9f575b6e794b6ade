"""What users stored with a release opens whole in this one."""

import json
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

from ckptforge import Manifest, Recipe
from ckptforge.ledger.database import Database
from ckptforge.publication.audit import audit
from ckptforge.scheduling.housekeeping import Housekeeping
from ckptforge_workers import convert
from tests.service.ledger.kit import as_far_as, assert_found_by_what_it_shows, restore
from tests.support.checks import EXAMPLE
from tests.support.ledgers import CPU_WORKER, run_next_job
from tests.support.servers import ROOT

RELEASES = sorted((ROOT / "tests/fixtures/released").glob("*/"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_a_ledger_shows_its_jobs_and_goes_on_with_them(release, open_api, database_url):
    restore(release / "ledger.db", database_url)
    api = open_api(database_url=database_url, read_roots="/", write_roots="/")
    then = json.loads((release / "jobs.json").read_text())
    jobs = api.get("/v1/jobs").json()["data"]
    now = [{"job": job, "events": api.get(f"/v1/jobs/{job['id']}/events").json()["data"]} for job in jobs]
    assert as_far_as(now, then) == then
    queued, running, canceled, *_, merged = (job["id"] for job in jobs)
    assert_found_by_what_it_shows(api, jobs)
    assert [job["id"] for job in api.get("/v1/jobs?metadata.run=exp7").json()["data"]] == [merged]
    ledger = api.app.state.service.ledger
    request = ledger.requests.request_of(queued)
    assert api.post("/v1/jobs", json=request, headers={"Idempotency-Key": "exp7-3"}).json()["id"] == queued
    assert api.post(f"/v1/jobs/{canceled}/retry").status_code == 202
    leases = [ledger.leases.claim(CPU_WORKER), ledger.leases.take_over_expired()]
    assert [(lease.job_id, bool(Recipe.parse(lease.recipe))) for lease in leases] == [(queued, True), (running, True)]
    assert [delivery.job.id for delivery in ledger.deliveries.take_due(5, 60)] == [merged]


def test_the_jobs_that_were_queued_and_running_finish(release, open_api, database_url, tmp_path):
    with closing(sqlite3.connect(shutil.copyfile(release / "ledger.db", tmp_path / "moved.db"))) as moved, moved:
        moved.execute("UPDATE jobs SET recipe = replace(recipe, '/tmp/release', ?)", [str(tmp_path)])
    shutil.copytree(EXAMPLE, tmp_path / "run")
    restore(tmp_path / "moved.db", database_url)
    api = open_api(database_url=database_url, read_roots="/", write_roots="/", retry_seconds=0)
    ledger, settings = api.app.state.service.ledger, api.app.state.service.settings
    Housekeeping(settings, ledger, None, threading.Event())._conclude_lost(ledger.leases.take_over_expired())
    for _ in range(2):
        run_next_job(ledger, settings)
    jobs = api.get("/v1/jobs").json()["data"][:2]
    assert [(job["status"], job["attempt"]) for job in jobs] == [("succeeded", 1), ("succeeded", 2)]
    assert all(audit(job["recipe"]["output"]["uri"]).intact for job in jobs)


def test_a_ledger_is_migrated_to_the_tables_of_a_new_one(release, tmp_path):
    def columns(name):
        database = Database(f"sqlite:///{tmp_path / name}")
        database.migrate()
        database.engine.dispose()
        query = "SELECT t.name, c.name, c.type FROM sqlite_master t LEFT JOIN pragma_table_info(t.name) c"
        with closing(sqlite3.connect(tmp_path / name)) as connection:
            return set(connection.execute(query))

    shutil.copyfile(release / "ledger.db", tmp_path / "old.db")
    assert columns("old.db") == columns("new.db")


def test_an_output_can_be_read_checked_built_on_and_replaced(release, tmp_path):
    output = shutil.copytree(release / "output", tmp_path / "output")
    stored = (output / "ckptforge.json").read_bytes()
    manifest, then = Manifest.parse(stored, "the manifest"), json.loads(stored)
    assert as_far_as(manifest.model_dump(mode="json"), then) == then
    assert audit(str(output)).intact
    (entry,) = convert({"source": output, "output": tmp_path / "next"}).lineage
    assert entry.sha256 == then["lineage"][0]["sha256"]
    convert({"source": EXAMPLE, "output": {"uri": output, "if_exists": "replace"}})
    assert audit(str(output)).intact


def test_a_recipe_means_the_same(release):
    text = (release / "recipe.json").read_text()
    assert as_far_as(Recipe.parse(text).model_dump(mode="json"), json.loads(text)) == json.loads(text)
