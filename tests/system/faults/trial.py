"""One test's jobs: they convert the example into the test's own corner of the bucket."""

import hashlib
import json

import torch
from safetensors.torch import load_file, save

from tests.support.checks import EXAMPLE, EXAMPLE_WEIGHTS, assert_identical, contents, read_model
from tests.support.servers import wait_until
from tests.system.faults.cluster import assert_no_secret

MANIFEST = "ckptforge.json"
MARKER = f"{MANIFEST}.in-progress"
SECOND_SHARD = "00002-of-"
DECISION = ".commit"


def example_weights():
    """As they are stored: the head is tied to the embedding."""
    return {name: tensor for name, tensor in load_file(EXAMPLE_WEIGHTS).items() if name != "lm_head.weight"}


class Trial:
    def __init__(self, cluster, bucket, folder):
        self.cluster, self.bucket, self.folder = cluster, bucket, folder
        self.source, self.output = bucket.upload(EXAMPLE, "source"), f"{bucket.uri}/out"
        self.weights = example_weights()

    def use_wide_source(self):
        """One tensor that takes several reads and three parts."""
        self.weights = {"wide": torch.randn(5, 2**20, generator=torch.Generator().manual_seed(0))}
        self.source = self.bucket.put("wide.safetensors", save(self.weights))

    def marker(self):
        return json.loads(self.bucket.get(f"out/{MARKER}"))

    def visible(self):
        return [name for name in self.bucket.names("out") if not name.startswith(".")]

    def on(self, action, operation=None, name="", **counts):
        """A rule for requests about one of the output's files. Part of some names is not known beforehand."""
        path = name if name in (SECOND_SHARD, DECISION) else f"{self.bucket.key}/out/{name}"
        return self.cluster.proxy.on(action, operation, path, **counts)

    def submit(self, if_exists="error", **request):
        output = {"uri": str(self.output), "max_shard_size": 20_000, "if_exists": if_exists}
        recipe = {"source": self.source, "output": output}
        return self.cluster.submit(recipe, webhook_url=self.cluster.receiver.url, **request)

    def catch(self, action="hold", operation="UploadPart", name=SECOND_SHARD, **request):
        """A job that is stuck at the given request, and the rule that holds it there."""
        rule = self.on(action, operation, name)
        job_id = self.submit(**request)
        rule.wait()
        return job_id, rule

    def cancel(self, job_id):
        self.cluster.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()

    def ended(self, job_id, status, code=None):
        job = self.cluster.finished(job_id)
        assert (job["status"], job["error"] and job["error"]["code"]) == (status, code), self.cluster.events(job_id)
        self.cluster.assert_ended_once(job)
        return job

    def assert_converted(self, job_id, attempt=1):
        job = self.ended(job_id, "succeeded")
        assert job["attempt"] == attempt, self.cluster.events(job_id)
        files = self._settled_files()
        manifest = files.pop(MANIFEST).decode()
        assert_no_secret(manifest)
        assert json.loads(manifest) == job["result"]
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        assert digests == {file["name"]: file["sha256"] for file in job["result"]["files"]}
        assert_identical(read_model(self.stored), self.weights)
        return job

    def assert_nothing_written(self, job_id, status, code=None):
        job = self.ended(job_id, status, code)
        assert self._settled_files() == {}
        return job

    def _settled_files(self):
        wait_until(lambda: not self.cluster.job_processes(), "every job's process to end")
        wait_until(lambda: not list(self.cluster.temporary.glob("ckptforge-job-*")), "their temporary files to go")
        assert self.bucket.open_uploads() == []
        if isinstance(self.output, str):
            self.stored = self.bucket.download("out", self.folder / f"copy-{len(list(self.folder.iterdir()))}")
        else:
            self.stored = self.output
        return contents(self.stored)
