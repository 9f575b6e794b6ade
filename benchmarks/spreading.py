"""One job on several workers, each behind a slow link of its own: how it scales, and what losing them all costs."""

import signal
import sys

from benchmarks.measuring import against, cleared, memory, print_table, run_job, seconds
from tests.support.buckets import Prefix
from tests.support.servers import PostgreSQL, SeaweedFS, wait_until
from tests.system.chaos.fleet import Fleet
from tests.system.faults.cluster import running_cluster

RATE, WORKERS, PARAMETERS, SHARDS = 12_000_000, 4, 200_000_000, 24
KILLED_AT = 0.7


def measure(inputs, runs, device, start_service):
    """The links set the pace, so each is run once."""
    folder = cleared(inputs.folder / "work")
    folder.mkdir()
    with (
        PostgreSQL() as postgresql,
        SeaweedFS() as store,
        running_cluster(folder, postgresql, store, spread_bytes=0, lease_seconds=10) as cluster,
        Fleet(cluster, WORKERS, store.ports["s3"], postgresql.port, RATE) as fleet,
    ):
        bucket = Prefix(store.client)
        source = bucket.upload(inputs.generated_zero3(8, 4 * SHARDS, PARAMETERS), "source")

        def recipe(name):
            shard_bytes = int(2 * PARAMETERS / SHARDS * 1.05)
            return {
                "source": source,
                "output": {"uri": f"{bucket.uri}/{name}", "dtype": "bf16", "max_shard_size": shard_bytes},
            }

        cluster.start_api()
        timed = {}
        for count in (1, WORKERS):
            for machine in fleet.machines[:count]:
                machine.keep_running()
            wait_until(lambda: len(cluster.workers()) == count, "the workers", 120)  # noqa: B023
            timed[count] = run_job(cluster, recipe(f"by-{count}"))
        fetched = _fetched_despite_a_kill(fleet, recipe("resumed")) / (4 * PARAMETERS)
        results = [job["result"] for job in map(cluster.job, (job["id"] for job in cluster.get("/v1/jobs")["data"]))]
        if any(result["files"] != results[0]["files"] for result in results) or bucket.open_uploads():
            sys.exit("The outputs differ, or an upload stays open.")
    faster = timed[1].seconds / timed[WORKERS].seconds
    table = [
        ("One worker", f"{seconds(timed[1].seconds)}, {memory(timed[1].peak_memory)}", ""),
        (
            f"{WORKERS} workers",
            f"{seconds(timed[WORKERS].seconds)}, {memory(timed[WORKERS].peak_memory)}: {faster:.2f}x as fast",
            against(faster >= 3, "3x"),
        ),
        (
            f"Fetched, with all killed at {KILLED_AT:.0%}",
            f"{fetched:.2f}x the weights",
            against(fetched <= 1.35, "1.35x"),
        ),
    ]
    title = f"ZeRO-3, 200M, to {SHARDS} bf16 shards, bucket to bucket over 12 MB/s links"
    print_table(title, ("Measure", "Result", "Target"), table)


def _fetched_despite_a_kill(fleet, recipe):
    """All that the links carry toward the workers."""
    cluster = fleet.cluster

    def carried():
        return sum(machine.store_link.down.carried for machine in fleet.machines)

    def is_far_enough():
        progress = cluster.job(job_id)["progress"]
        return (
            cluster.job(job_id)["phase"] == "writing" and progress["bytes_done"] >= KILLED_AT * progress["bytes_total"]
        )

    before, job_id = carried(), cluster.submit(recipe)
    wait_until(is_far_enough, "the moment to kill", 300)
    for machine in fleet.machines:
        machine.send(signal.SIGKILL)
    for machine in fleet.machines:
        machine.worker.wait()
    fleet.keep_running()
    if (job := cluster.finished(job_id))["status"] != "succeeded" or job["attempt"] != 2:
        sys.exit(f"The job did not resume: {cluster.events(job_id)}")
    return carried() - before
