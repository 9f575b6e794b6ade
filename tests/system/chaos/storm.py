"""Random faults over jobs that are shared out, on Redis, PostgreSQL and SeaweedFS. A seed fixes the choices."""

import random
import time
from collections import Counter

from botocore.exceptions import ClientError

from ckptforge_workers import convert
from tests.support.buckets import Prefix
from tests.support.places import InBucket, OnDisk
from tests.support.servers import wait_until
from tests.support.synthetic_zero import layer_shapes, write_random_zero3
from tests.system.chaos.fleet import LEASE_SECONDS, Fleet
from tests.system.chaos.places import Place, shard_hashes
from tests.system.faults.cluster import assert_no_secret, running_cluster

FAULTS = {
    "kill_job_process": 28,
    "freeze": 17,
    "cut_store_link": 16,
    "cut_ledger_link": 14,
    "empty_redis": 9,
    "cancel": 4,
    "kill_worker": 5,
    "restart_api": 4,
    "stop_worker": 3,
}
_SHARDS, _SHARD_BYTES, _LINK_BYTES_PER_SECOND = 12, 200_000, 400_000
_IN_MID_SHARD = 0.6  # the share of faults that wait for a worker with a shard in hand. Others come at any moment
_WHILE_UNSETTLED = AssertionError, FileNotFoundError, ClientError  # a file may go between a listing and its reading
# With these, no fault is reason enough for a job to fail.
_SETTINGS = {"spread_bytes": 0, "lease_seconds": LEASE_SECONDS, "max_attempts": 100, "retry_seconds": 0}


class Storm:
    def __init__(self, fleet, seaweedfs, seed):
        self.fleet, self.cluster, self._client = fleet, fleet.cluster, seaweedfs.client
        self._random = random.Random(seed)
        self._models = dict(map(self._make_model, range(2)))
        self._places, self._unfinished, self._canceled = [], {}, set()
        self.struck = Counter()

    def _make_model(self, seed):
        folder = self.cluster.folder / f"model-{seed}"
        write_random_zero3(folder, layer_shapes(_SHARDS, _SHARDS * _SHARD_BYTES // 4 * 0.9), ranks=2, seed=seed)
        output = {"uri": folder.with_suffix(".alone"), "max_shard_size": _SHARD_BYTES}
        alone = convert({"source": folder, "output": output}).model_dump()
        return Prefix(self._client).upload(folder, "source"), shard_hashes(alone["files"])

    def rage(self, faults, pause):
        """Every kind comes once before any comes again at random."""
        kinds = [
            *self._random.sample(list(FAULTS), len(FAULTS)),
            *self._random.choices(*zip(*FAULTS.items(), strict=True), k=faults),
        ]
        for kind in kinds[:faults]:
            time.sleep(self._random.uniform(0, 2 * pause))
            share, seconds = self._random.random(), self._random.expovariate(2 / LEASE_SECONDS)
            at_work = "files" if self._random.random() < _IN_MID_SHARD else "job_id"
            wait_until(lambda: self._strike(kind, at_work, share, seconds), f"something to {kind}")  # noqa: B023
            self.struck[kind] += 1
            self._random.choice(self._places[-3:]).assert_loadable(self._models.values())

    def _strike(self, kind, at_work, share, seconds):
        """Only a worker that is at work is struck."""
        self.fleet.keep_running()
        self._keep_busy()
        busy = [worker for worker in self.cluster.workers() if worker[at_work] and self.fleet.machine_of(worker["id"])]
        if not busy:
            return False
        worker = busy[int(share * len(busy))]
        if kind == "cancel":
            self._canceled.add(worker["job_id"])
            return self.cluster.http.post(f"/v1/jobs/{worker['job_id']}/cancel").raise_for_status()
        return getattr(self.fleet, kind)(self.fleet.machine_of(worker["id"]), seconds)

    def _keep_busy(self):
        for job_id in list(self._unfinished):
            if self.cluster.job(job_id)["finished_at"]:
                del self._unfinished[job_id]
        while len(self._unfinished) < len(self.fleet.machines) // 2:  # so that some workers are free to help
            choose = self._random.choice
            if not self._places or choose([True, True, False]):
                on_disk = OnDisk(self.cluster.folder / f"out-{len(self._places)}")
                self._places.append(Place(choose([on_disk, InBucket(Prefix(self._client))])))
            place = self._places[-1]
            output = {
                "uri": place.uri,
                "max_shard_size": _SHARD_BYTES,
                "if_exists": "replace" if place.jobs else "error",
            }
            recipe = {"source": choose(list(self._models)), "output": output, "verify": choose([[], [], ["readback"]])}
            place.jobs.append(self.cluster.submit(recipe, webhook_url=self.cluster.receiver.url))
            self._unfinished[place.jobs[-1]] = place

    def assert_nothing_lost(self):
        """Returns how the jobs ended, and what happened to them on the way."""
        self.fleet.thaw()
        for job_id in self._unfinished:
            wait_until(lambda: self.fleet.keep_running() or self.cluster.job(job_id)["finished_at"], job_id, 300)  # noqa: B023
        wait_until(lambda: not self.cluster.job_processes(), "every job's process to end")
        seen = Counter()
        for place in self._places:
            jobs = list(map(self.cluster.job, place.jobs))
            for job in jobs:
                allowed = ("succeeded", "canceled") if job["id"] in self._canceled else ("succeeded",)
                assert job["status"] in allowed, self.cluster.events(job["id"])
                self.cluster.assert_ended_once(job)
                seen.update(self.cluster.event_types(job["id"]))
                seen["shared"] += job["status"] == "succeeded" and len(job["workers"]) > 1
            succeeded = (job for job in jobs if job["status"] == "succeeded")
            self._await_settled(place, max(succeeded, key=lambda job: job["finished_at"], default=None))
        assert_no_secret(self.cluster.log)
        return seen

    def _await_settled(self, place, last):
        """What a worker could not remove over a cut link, housekeeping does a little later."""
        model = last and self._models[last["recipe"]["source"]["uri"]]
        try:
            wait_until(lambda: place.assert_settled(last, model) or True, place.uri, ignoring=_WHILE_UNSETTLED)
        except TimeoutError:
            place.assert_settled(last, model)


def run(folder, postgresql, seaweedfs, *, faults, seed, workers, pause):
    with (
        running_cluster(folder, postgresql, seaweedfs, **_SETTINGS) as cluster,
        Fleet(cluster, workers, seaweedfs.ports["s3"], postgresql.port, _LINK_BYTES_PER_SECOND) as fleet,
    ):
        fleet.keep_running()
        storm = Storm(fleet, seaweedfs, seed)
        storm.rage(faults, pause)
        return storm.struck, storm.assert_nothing_lost()
