"""The service on Redis, PostgreSQL and a store behind the proxy, and what must hold after any fault."""

import base64
import json
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import psycopg
from standardwebhooks import Webhook

from ckptforge.settings import Settings
from tests.support.proxy import Proxy
from tests.support.servers import DUMMY_AWS, Redis, find_program, free_port, wait_until
from tests.support.service import Service

SECRETS = {
    "api": "api-key-never-shown",
    "database": "database-password-never-shown",
    "redis": "redis-password-never-shown",
    "signing": base64.b64encode(b"a signing key that is never shown").decode(),
    "hook": "hook-token-never-shown",
    "aws": DUMMY_AWS["AWS_SECRET_ACCESS_KEY"],
    "aws_id": DUMMY_AWS["AWS_ACCESS_KEY_ID"],
}


class LockedRedis(Redis):
    def __init__(self):
        super().__init__()
        self.url = self.url.replace("//", f"//:{SECRETS['redis']}@")

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", SECRETS["redis"]]
        self.spawn([find_program("redis-server", "redis-server"), *options])


class Receiver(ThreadingHTTPServer):
    """`received[job_id]` maps the id of each rightly signed webhook to its type."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), _Hook)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRETS['hook']}"
        self.received = defaultdict(dict)
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        message = Webhook(f"whsec_{SECRETS['signing']}").verify(body, dict(self.headers))
        self.server.received[message["data"]["id"]][self.headers["webhook-id"]] = message["type"]
        self.send_response_only(204)
        self.end_headers()


class Cluster(Service):
    def __init__(self, folder, postgresql, redis, proxy, receiver, **settings):
        self.redis, self.proxy, self.receiver = redis, proxy, receiver
        self.temporary = redis.folder  # short enough for the fork server's socket
        super().__init__(
            folder,
            {"AWS_ENDPOINT_URL": proxy.url, "AWS_MAX_ATTEMPTS": "2", "TMPDIR": str(self.temporary)},
            database_url=postgresql.new_database().replace("@", f":{SECRETS['database']}@"),
            broker_url=redis.url,
            api_keys=SECRETS["api"],
            webhook_secret=f"whsec_{SECRETS['signing']}",
            webhook_hosts="127.0.0.1",
            **settings,
        )
        self._workers = []

    def keep_workers(self, count):
        """Start as many as are missing, side by side."""
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        for _ in range(count - len(self._workers)):
            self._workers.append(self.spawn("worker", "--device", "cpu"))
        if self.api is None or self.api.poll() is not None:
            self.start_api()
        pids = {worker.pid for worker in self._workers}
        wait_until(lambda: pids <= {_pid(listed["id"]) for listed in self.workers()}, "the workers")

    def worker_of(self, job_id):
        pid = _pid(self.job(job_id)["worker"])
        return next(worker for worker in self._workers if worker.pid == pid)

    def age_lease(self, job_id, **address):
        """As if a lease's time had passed. A lease short enough to wait for would also run out on a stalled machine."""
        settings = Settings.from_environment(self.environment)
        with psycopg.connect(settings.database, **address) as ledger:
            ledger.execute("UPDATE jobs SET due_at = due_at - %s WHERE id = %s", [settings.lease_seconds, job_id])

    def job_processes(self):
        """All but the API, the workers and their fork servers, so also whatever has been orphaned."""
        lasting = {process.pid for process in self._started}
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                if not {process.pid, process.ppid()} & lasting:
                    found.append(process)
        return found

    def event_types(self, job_id):
        return [event["type"] for event in self.events(job_id)]

    def assert_ended_once(self, job):
        types = self.event_types(job["id"])
        assert [kind for kind in types if kind in ("succeeded", "failed", "canceled")] == [job["status"]]
        webhooks = wait_until(lambda: self.receiver.received[job["id"]], "the webhook")
        assert list(webhooks.values()) == [f"job.{job['status']}"]
        assert_no_secret(json.dumps([job, self.events(job["id"])]))


def _pid(worker_id):
    return int(worker_id.split("-")[-2])


def assert_no_secret(text):
    assert [name for name, secret in SECRETS.items() if secret in text] == []


@contextmanager
def running_cluster(folder, postgresql, seaweedfs, **settings):
    with (
        LockedRedis() as redis,
        Proxy(seaweedfs.url) as proxy,
        Receiver() as receiver,
        Cluster(folder, postgresql, redis, proxy, receiver, **settings) as cluster,
    ):
        yield cluster
