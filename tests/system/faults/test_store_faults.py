"""A store that throttles, breaks off and loses replies; a source that changes; a disk that fills."""

import psutil
import pytest
from safetensors.torch import load_file, save

from tests.support.checks import EXAMPLE_WEIGHTS, assert_identical
from tests.support.servers import wait_until
from tests.system.faults.trial import DECISION, MANIFEST, MARKER, SECOND_SHARD

SETTINGS = {"max_attempts": 2}
OPTIMIZER = "global_step3/zero_pp_rank_1_mp_rank_00_optim_states.pt"


def test_a_zero_checkpoint_in_a_bucket_becomes_a_model_that_transformers_loads(trial):
    from transformers import AutoModelForCausalLM

    job = trial.assert_converted(trial.submit())
    model, report = AutoModelForCausalLM.from_pretrained(trial.stored, output_loading_info=True)
    assert not any(report.values())
    assert_identical(model.state_dict(), load_file(EXAMPLE_WEIGHTS))
    assert trial.cluster.worker_of(job["id"]).pid != trial.cluster.api.pid


def test_a_503_for_each_kind_of_request_costs_no_attempt(trial):
    kinds = ["ListObjects", "HeadObject", "GetObject", "PutObject", "DeleteObject"]
    kinds += ["CreateMultipartUpload", "UploadPart", "CompleteMultipartUpload"]
    rules = [trial.cluster.proxy.on("fail", kind) for kind in kinds]
    trial.assert_converted(trial.submit())
    assert [rule.hits for rule in rules] == [1] * len(kinds)


def test_503s_that_outlast_an_attempt_are_followed_by_another(trial):
    trial.on("fail", "UploadPart", SECOND_SHARD, times=2)
    job = trial.assert_converted(trial.submit(), attempt=2)
    assert "retrying" in trial.cluster.event_types(job["id"])


def test_503s_without_end_fail_the_job(trial):
    trial.on("fail", "UploadPart", SECOND_SHARD, times=None)
    job = trial.assert_nothing_written(trial.submit(), "failed", "storage_error")
    assert (job["attempt"], job["error"]["retryable"]) == (2, True)
    assert "SlowDown" in job["error"]["message"]


def test_reads_that_are_cut_off_go_on_where_they_stopped(trial):
    trial.use_wide_source()
    job_id, held = trial.catch(operation="PutObject", name=MARKER)
    cuts = trial.cluster.proxy.on("cut", "GetObject", "wide.safetensors", times=4)
    held.lift()
    trial.assert_converted(job_id)
    assert cuts.hits == 4


@pytest.mark.parametrize(
    ("operation", "name", "times"),
    [
        ("PutObject", MARKER, 1),
        ("CreateMultipartUpload", SECOND_SHARD, 1),
        ("UploadPart", SECOND_SHARD, 1),
        ("CompleteMultipartUpload", SECOND_SHARD, 1),
        ("CompleteMultipartUpload", MANIFEST, 1),
        ("CompleteMultipartUpload", MANIFEST, 2),  # the attempt never learns that it has published
    ],
)
def test_a_lost_reply_costs_no_attempt(trial, operation, name, times):
    lost = trial.on("drop_reply", operation, name, times=times)
    trial.assert_converted(trial.submit())
    assert lost.hits == times


def test_a_marker_that_could_not_be_removed_goes_later(trial):
    trial.on("fail", "DeleteObject", MARKER, times=2)
    job = trial.ended(trial.submit(), "succeeded")
    wanted = {MANIFEST, *(file["name"] for file in job["result"]["files"])}
    wait_until(lambda: set(trial.bucket.names("out")) == wanted, "the marker and the writer's record to go")
    trial.assert_converted(job["id"])


def test_what_a_canceled_job_left_goes_once_the_store_is_back(trial):
    job_id, _ = trial.catch()
    trial.on("fail", "HeadObject", MARKER, times=2)
    trial.cancel(job_id)
    trial.ended(job_id, "canceled")
    wait_until(lambda: not trial.bucket.names("out"), "the marker to go")
    trial.assert_nothing_written(job_id, "canceled")


def test_a_source_that_is_replaced_in_mid_job_fails_it(trial):
    trial.use_wide_source()
    job_id, held = trial.catch(operation="PutObject", name=MARKER)
    trial.bucket.put("wide.safetensors", save({"wide": -trial.weights["wide"]}))
    held.lift()
    job = trial.assert_nothing_written(job_id, "failed", "source_changed")
    assert job["attempt"] == 1
    assert trial.source in job["error"]["message"]


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs prlimit")
def test_a_full_disk_fails_the_job_and_is_left_as_it_was(trial):
    trial.output = trial.cluster.folder / "full" / "out"
    held = trial.cluster.proxy.on("hold", "GetObject", OPTIMIZER)
    job_id = trial.submit()
    held.wait()
    [process] = trial.cluster.job_processes()
    process.rlimit(psutil.RLIMIT_FSIZE, (10_000, 10_000))
    held.lift()
    job = trial.assert_nothing_written(job_id, "failed", "storage_error")
    assert job["attempt"] == 1
    assert "Free some space" in job["error"]["message"]
    assert not trial.output.parent.exists()


@pytest.mark.parametrize(
    ("operation", "name"),
    [("UploadPart", SECOND_SHARD), ("CompleteMultipartUpload", DECISION)],
)
def test_a_cancel_leaves_nothing_even_if_a_request_arrives_late(trial, operation, name):
    job_id, held = trial.catch(operation=operation, name=name)
    trial.cancel(job_id)
    trial.ended(job_id, "canceled")
    held.lift()
    trial.assert_nothing_written(job_id, "canceled")


@pytest.mark.parametrize("name", [DECISION, SECOND_SHARD, MANIFEST])
def test_a_cancel_that_comes_after_the_decision_lets_a_replacement_finish(trial, name):
    trial.assert_converted(trial.submit())
    job_id, _ = trial.catch("hold_reply", "CompleteMultipartUpload", name, if_exists="replace")
    trial.cancel(job_id)
    trial.assert_converted(job_id)


def test_a_canceled_replacement_leaves_the_earlier_output(trial):
    earlier = trial.assert_converted(trial.submit())
    job_id, _ = trial.catch(if_exists="replace")
    trial.cancel(job_id)
    trial.ended(job_id, "canceled")
    trial.assert_converted(earlier["id"])


def test_a_job_that_overruns_its_deadline_is_not_tried_again(trial):
    trial.on("hold", "UploadPart", SECOND_SHARD)
    trial.cluster.proxy.on("in_turn", times=None)  # on a slow machine, the deadline comes at some earlier request
    job = trial.assert_nothing_written(trial.submit(timeout_seconds=2), "failed", "timed_out")
    assert job["attempt"] == 1
