"""The service as users run it: real `ckptforge serve` and `ckptforge worker` processes."""

import os
import signal
import subprocess
from contextlib import suppress
from functools import partial

import httpx
import psutil

from ckptforge_workers.description.client import start_helper
from tests.support import warm
from tests.support.checks import CKPTFORGE
from tests.support.servers import PATIENCE_SECONDS, ROOT, free_port, wait_until

# By default, httpx waits 5 s for a reply, and would reuse a connection until the very moment when uvicorn closes it.
fetch = partial(httpx.get, timeout=PATIENCE_SECONDS)
http_client = partial(httpx.Client, timeout=PATIENCE_SECONDS, limits=httpx.Limits(keepalive_expiry=1))


class Service:
    """`settings` are CKPTFORGE_* variables without the prefix. Jobs may use `folder`, the examples and any bucket.

    In tests its processes are `warm` forks, unless `cold` asks for the installed command.
    """

    def __init__(self, folder, environment=(), cold=False, **settings):
        self.folder = folder
        self._is_warm = "PYTEST_VERSION" in os.environ and not cold and warm.CAN_FORK
        if self._is_warm:
            start_helper()  # one for every worker
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        roots = {"read_roots": f"{folder},{ROOT / 'examples'},s3://", "write_roots": f"{folder},s3://"}
        defaults = {"home": folder / "home", "retry_seconds": 0.2, **roots}
        named = {f"CKPTFORGE_{name.upper()}": str(value) for name, value in (defaults | settings).items()}
        self.environment = {**os.environ, **dict(environment), **named}
        key = str(settings.get("api_keys", "")).split(",")[0]
        self.http = http_client(base_url=self.url, headers={"Authorization": f"Bearer {key}"} if key else {})
        self.api = None
        self._started = []
        self._earlier = set(psutil.process_iter())

    def spawn(self, *arguments, **environment):
        place = {"env": self.environment | environment, "cwd": self.folder}
        with (self.folder / "service.log").open("ab") as log:
            if self._is_warm:
                process = warm.ckptforge(*arguments, stdout=log, stderr=log, **place)
            else:
                process = psutil.Popen(
                    [CKPTFORGE, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the tests may run under nohup
                    **place,
                )
        self._started.append(process)
        return process

    def start_api(self, workers=0):
        self.api = self.spawn("serve", "--port", self.port, "--workers", workers)
        self._wait(lambda: len(self.workers()) >= workers, self.api)
        return self.api

    def start_worker(self, **environment):
        worker = self.spawn("worker", "--device", "cpu", **environment)
        self._wait(lambda: any(f"-{worker.pid}-" in listed["id"] for listed in self.workers()), worker)
        return worker

    def _wait(self, is_ready, process):
        wait_until(lambda: process.poll() is not None or is_ready(), "the service", ignoring=[httpx.HTTPError])
        assert process.poll() is None, self.log

    @property
    def log(self):
        return (self.folder / "service.log").read_text()

    def get(self, path, **parameters):
        return self.http.get(path, params=parameters).raise_for_status().json()

    def workers(self):
        return self.get("/v1/workers")["data"]

    def submit(self, recipe, **request):
        reply = self.http.post("/v1/jobs", json={"recipe": recipe, **request})
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def job(self, job_id):
        return self.get(f"/v1/jobs/{job_id}")

    def events(self, job_id):
        return self.get(f"/v1/jobs/{job_id}/events", limit=1000)["data"]

    def finished(self, job_id):
        def ended():
            job = self.http.get(f"/v1/jobs/{job_id}", headers={"Prefer": "wait=5"}).raise_for_status().json()
            return job["finished_at"] and job

        return wait_until(ended, f"{job_id} to end", ignoring=[httpx.HTTPError])

    def run(self, recipe, **request):
        return self.finished(self.submit(recipe, **request))

    def processes(self):
        """Every live process that this service has started, even one whose parent has died."""
        mine = []
        for process in set(psutil.process_iter()) - self._earlier:
            with suppress(psutil.Error):
                is_ours = process.environ().get("CKPTFORGE_HOME") == self.environment["CKPTFORGE_HOME"]
                if (is_ours or warm.is_fork_in(process, self.folder)) and process.status() != psutil.STATUS_ZOMBIE:
                    mine.append(process)
        return mine

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        for process in self._started:
            process.wait()
        self.http.close()
