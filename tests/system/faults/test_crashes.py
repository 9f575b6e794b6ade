"""Processes that are killed, frozen or told to stop in mid-job."""

import os
import signal
from functools import partial

import pytest

from tests.support.servers import wait_until
from tests.system.faults.trial import DECISION, MANIFEST, MARKER, SECOND_SHARD


def kill_job_process(trial):
    [process] = trial.cluster.job_processes()
    process.kill()


def kill_worker(trial, job_id):
    worker = trial.cluster.worker_of(job_id)
    worker.kill()
    worker.wait()
    trial.cluster.age_lease(job_id)


@pytest.mark.parametrize(
    ("action", "operation", "name"),
    [
        ("hold_reply", "PutObject", MARKER),
        ("hold_reply", "CreateMultipartUpload", SECOND_SHARD),  # an upload whose id nobody has recorded
        ("hold", "UploadPart", SECOND_SHARD),
        ("hold", "CompleteMultipartUpload", DECISION),
    ],
)
def test_a_killed_job_runs_again_and_its_late_request_changes_nothing(trial, action, operation, name):
    job_id, held = trial.catch(action, operation, name)
    if operation == "CreateMultipartUpload":  # its siblings, which are sent side by side
        wait_until(lambda: len(trial.bucket.open_uploads()) == len(trial.marker()["names"]), "every upload")
    kill_job_process(trial)
    trial.ended(job_id, "succeeded")
    held.lift()
    trial.assert_converted(job_id, attempt=2)


@pytest.mark.parametrize("name", [SECOND_SHARD, MANIFEST])
def test_a_job_killed_in_its_commit_is_finished_without_running_again(trial, name):
    trial.assert_converted(trial.submit())
    job_id, held = trial.catch("hold", "CompleteMultipartUpload", name, if_exists="replace")
    kill_job_process(trial)
    trial.ended(job_id, "succeeded")
    held.lift()
    trial.assert_converted(job_id)


def test_a_job_killed_after_publishing_has_its_output_adopted(trial):
    job_id, _ = trial.catch("hold_reply", "CompleteMultipartUpload", MANIFEST)
    published = trial.bucket.get(f"out/{MANIFEST}")
    kill_job_process(trial)
    trial.assert_converted(job_id)
    assert trial.bucket.get(f"out/{MANIFEST}") == published


def test_a_killed_job_leaves_no_staged_file_on_a_disk(trial):
    trial.use_wide_source()
    trial.output = trial.cluster.folder / "on-disk"
    hold_read = partial(trial.cluster.proxy.on, "hold", "GetObject", "wide.safetensors")
    read, job_id = hold_read(), trial.submit()
    read.wait()
    while not list(trial.output.glob(".*/*")):  # one read at a time, until there is a staged file
        earlier, read = read, hold_read()
        earlier.lift()
        read.wait()
    kill_job_process(trial)
    trial.assert_converted(job_id, attempt=2)
    assert list(trial.output.glob(".*")) == []


def test_a_job_that_dies_on_every_attempt_fails(trial):
    held = trial.on("hold", "UploadPart", SECOND_SHARD, times=None)
    job_id = trial.submit()
    for attempt in (1, 2, 3):
        held.wait(attempt)
        kill_job_process(trial)
    job = trial.assert_nothing_written(job_id, "failed", "worker_lost")
    assert job["attempt"] == 3
    assert "killed" in job["error"]["message"]


def test_a_job_goes_on_without_the_api(trial):
    job_id, held = trial.catch()
    trial.cluster.api.kill()
    trial.cluster.api.wait()
    held.lift()
    wait_until(lambda: MANIFEST in trial.bucket.names("out"), "the output")
    trial.cluster.start_api()
    trial.assert_converted(job_id)


def test_a_worker_that_was_frozen_past_its_lease_cannot_disturb_the_next_attempt(trial):
    trial.cluster.keep_workers(2)
    job_id, stale = trial.catch(operation="CompleteMultipartUpload", name=DECISION)
    frozen, [stale_process] = trial.cluster.worker_of(job_id), trial.cluster.job_processes()
    fresh = trial.on("hold", "CompleteMultipartUpload", MANIFEST)
    os.killpg(frozen.pid, signal.SIGSTOP)
    trial.cluster.age_lease(job_id)
    fresh.wait()
    stale.lift()
    os.killpg(frozen.pid, signal.SIGCONT)
    wait_until(lambda: stale_process not in trial.cluster.job_processes(), "the stale process to end")
    # Once the thawed worker has run another job, it has done all that it will about the first.
    trial.cluster.run({"source": trial.source}, dry_run=True)
    fresh.lift()
    trial.assert_converted(job_id, attempt=2)
    assert trial.cluster.worker_of(job_id) is not frozen


def test_a_worker_that_was_frozen_while_it_cleaned_up_spares_the_next_attempt(trial):
    trial.cluster.keep_workers(2)
    job_id, _ = trial.catch(operation="CompleteMultipartUpload", name=DECISION)
    frozen = trial.cluster.worker_of(job_id)
    cleaning = trial.on("hold", "AbortMultipartUpload", DECISION)
    fresh = trial.on("hold", "CompleteMultipartUpload", MANIFEST)
    kill_job_process(trial)
    cleaning.wait()
    frozen.suspend()
    trial.cluster.age_lease(job_id)
    fresh.wait()
    cleaning.lift()
    frozen.resume()
    trial.cluster.run({"source": trial.source}, dry_run=True)
    fresh.lift()
    trial.assert_converted(job_id, attempt=2)


def test_two_jobs_for_one_output_take_turns(trial):
    trial.cluster.keep_workers(2)
    first, held = trial.catch()
    second = trial.submit()
    assert trial.cluster.run({"source": trial.source}, dry_run=True)["status"] == "succeeded"  # it overtakes
    assert first in trial.cluster.job(second)["waiting_reason"]
    held.lift()
    trial.ended(second, "failed", "output_exists")
    trial.assert_converted(first)


def test_a_killed_workers_job_runs_again_on_another(trial):
    trial.cluster.keep_workers(2)
    job_id, _ = trial.catch()
    kill_worker(trial, job_id)
    trial.assert_converted(job_id, attempt=2)
    assert any("worker_lost" in event["message"] for event in trial.cluster.events(job_id))


def test_a_worker_killed_after_publishing_has_its_output_adopted(trial):
    job_id, _ = trial.catch("hold_reply", "CompleteMultipartUpload", MANIFEST)
    kill_worker(trial, job_id)
    trial.assert_converted(job_id)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_a_stop_hands_a_job_back_without_using_an_attempt(trial, stop):
    job_id, _ = trial.catch()
    worker = trial.cluster.worker_of(job_id)
    os.killpg(worker.pid, stop)  # as systemd does, so the fork server gets it too
    assert worker.wait(60) == 0
    trial.cluster.keep_workers(1)
    trial.assert_converted(job_id)
    assert "handed_back" in trial.cluster.event_types(job_id)
