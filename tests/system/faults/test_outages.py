"""Redis and the database going away, and messages that come more than once."""

import json
import time

import pytest
from redis import Redis

from ckptforge.scheduling.broker import queue_name
from tests.support.servers import wait_until
from tests.system.faults.cluster import SECRETS, assert_no_secret
from tests.system.faults.trial import MANIFEST, MARKER

SETTINGS = {"log_format": "json"}


@pytest.fixture
def queue(cluster):
    with Redis.from_url(cluster.redis.url) as client:
        yield client


def test_one_message_delivered_five_times_runs_its_job_once(trial, queue):
    first, held = trial.catch()
    second = trial.cluster.submit({"source": trial.source}, dry_run=True)
    message = wait_until(lambda: queue.lindex(queue_name("auto"), 0), "a message")
    queue.lpush(queue_name("auto"), *[message] * 4)
    held.lift()
    wait_until(lambda: not queue.llen(queue_name("auto")), "the copies to be delivered")
    trial.assert_converted(first)
    assert trial.cluster.finished(second)["status"] == "succeeded"
    assert [trial.cluster.event_types(job_id).count("started") for job_id in (first, second)] == [1, 1]


def test_redis_restarted_empty_loses_neither_a_running_job_nor_a_waiting_one(trial, queue):
    running, held = trial.catch()
    waiting = trial.cluster.submit({"source": trial.source}, dry_run=True)
    wait_until(lambda: queue.llen(queue_name("auto")), "a message")
    trial.cluster.redis.stop()
    trial.cluster.redis.start()
    held.lift()
    trial.assert_converted(running)
    assert trial.cluster.finished(waiting)["status"] == "succeeded"
    trial.assert_converted(trial.submit(if_exists="replace"))  # the worker listens again


def test_a_job_submitted_while_redis_is_down_runs_when_it_is_back(trial):
    seen = len(trial.cluster.log)
    trial.cluster.redis.stop()
    try:
        job_id = trial.submit()
        wait_until(lambda: "The broker cannot be reached" in trial.cluster.log[seen:], "the complaint")
        assert trial.cluster.get("/readyz")["broker"] == "unreachable"
    finally:
        trial.cluster.redis.start()
    trial.assert_converted(job_id)


def test_a_running_job_outlives_a_database_outage_longer_than_its_lease(trial, postgresql):
    job_id, held = trial.catch()
    reapers, seen = 1 + len(trial.cluster.workers()), len(trial.cluster.log)
    postgresql.stop()
    try:
        held.lift()
        for reply in (trial.cluster.http.get("/readyz"), trial.cluster.http.get(f"/v1/jobs/{job_id}")):
            assert (reply.status_code, reply.json()["code"]) == (503, "unavailable")
            assert_no_secret(reply.text)
        wait_until(lambda: trial.cluster.log[seen:].count("No job is taken") >= reapers, "all to miss the ledger")
        time.sleep(5)  # in which the job could publish, if it did not wait
        with postgresql.on_another_port() as port:
            trial.cluster.age_lease(job_id, port=port)
        assert trial.visible() == [MARKER]  # with no word from the ledger, nothing is published
    finally:
        postgresql.start()
    trial.assert_converted(job_id)


def test_a_success_is_recorded_once_the_database_is_back(trial, postgresql):
    job_id, held = trial.catch("hold_reply", "CompleteMultipartUpload", MANIFEST)
    postgresql.stop()
    try:
        held.lift()
        wait_until(lambda: not trial.cluster.job_processes(), "the job's process to end")
    finally:
        postgresql.start()
    trial.assert_converted(job_id)


def test_every_log_line_is_json_and_names_its_job(trial):
    job = trial.assert_converted(trial.submit())
    wait_until(lambda: f"succeeded: Wrote {trial.output}" in trial.cluster.log, "the line that follows the commit")
    records = [json.loads(line) for line in trial.cluster.log.splitlines()]
    told = [record["message"].partition(":")[0] for record in records if record.get("job_id") == job["id"]]
    assert {"queued", "started", "succeeded"} <= set(told)


def test_a_worker_stops_while_redis_is_down_and_a_wrong_key_is_not_shown(trial):
    job_id, _ = trial.catch()
    worker = trial.cluster.worker_of(job_id)
    trial.cluster.redis.stop()
    try:
        worker.terminate()
        assert worker.wait(60) == 0
    finally:
        trial.cluster.redis.start()
    assert trial.cluster.job(job_id)["attempt"] == 0
    trial.cluster.start_worker(AWS_SECRET_ACCESS_KEY=f"wrong-{SECRETS['aws']}")
    assert trial.assert_nothing_written(job_id, "failed", "access_denied")["attempt"] == 1
