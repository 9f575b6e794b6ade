"""Many jobs at once, each submitted twice."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load

from tests.support.checks import assert_identical, save_model
from tests.support.servers import wait_until
from tests.system.faults.cluster import assert_no_secret

JOBS = 200


@pytest.mark.timeout(900)
def test_jobs_submitted_twice_over_three_workers_each_give_one_output_and_one_webhook(cluster, bucket, seaweedfs):
    cluster.environment["AWS_ENDPOINT_URL"] = seaweedfs.url
    cluster.keep_workers(3)
    weights = [{"weight": torch.full([4], float(number))} for number in range(JOBS)]
    sources = [save_model(cluster.folder / f"source-{number}", weights[number]) for number in range(JOBS)]

    def submit(number):
        recipe = {"source": str(sources[number]), "output": {"uri": f"{bucket.uri}/out/{{job_id}}"}}
        request = {"recipe": recipe, "webhook_url": cluster.receiver.url}
        reply = cluster.http.post("/v1/jobs", json=request, headers={"Idempotency-Key": f"key-{number}"})
        return reply.raise_for_status().json()["id"]

    with ThreadPoolExecutor(4) as threads:  # so that the two of a pair race
        replies = list(threads.map(submit, sorted([*range(JOBS)] * 2)))
    ids = replies[::2]
    assert replies[1::2] == ids

    jobs = [cluster.finished(job_id) for job_id in ids]
    assert {(job["status"], job["attempt"]) for job in jobs} == {("succeeded", 1)}
    assert len({job["worker"] for job in jobs}) == 3
    assert bucket.names("out") == sorted(
        f"{job_id}/{name}" for job_id in set(ids) for name in ("ckptforge.json", "model.safetensors")
    )
    for job_id, wanted in zip(ids, weights, strict=True):
        assert_identical(load(bucket.get(f"out/{job_id}/model.safetensors")), wanted)

    received = cluster.receiver.received
    wait_until(lambda: all(map(received.get, ids)), "the webhooks")
    assert {job_id: list(hooks.values()) for job_id, hooks in received.items()} == {id: ["job.succeeded"] for id in ids}
    assert len({hook for hooks in received.values() for hook in hooks}) == JOBS
    assert f'ckptforge_jobs_total{{status="succeeded"}} {JOBS}.0' in cluster.http.get("/metrics").text
    wait_until(lambda: not cluster.job_processes(), "every job's process to end")  # a success does not wait for it
    assert bucket.open_uploads() == []
    assert_no_secret(cluster.log + json.dumps(jobs))
