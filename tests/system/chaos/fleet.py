"""Workers that each reach the store and the ledger over links of their own, and the faults that can befall them."""

import os
import signal
import threading
from contextlib import ExitStack, suppress

import psutil
import redis

from tests.support.link import Link

LEASE_SECONDS = 4


class Machine:
    def __init__(self, cluster, store_link, ledger_link, database_port):
        self.store_link, self.ledger_link, self.worker = store_link, ledger_link, None
        database = cluster.environment["CKPTFORGE_DATABASE_URL"].replace(f":{database_port}/", f":{ledger_link.port}/")
        self._start = lambda: cluster.spawn(
            "worker",
            "--device",
            "cpu",
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{store_link.port}",
            AWS_MAX_ATTEMPTS="",
            CKPTFORGE_DATABASE_URL=database,
        )

    def keep_running(self):
        if self.worker is None or self.worker.poll() is not None:
            self.worker = self._start()

    def send(self, number, worker=None):
        with suppress(ProcessLookupError):
            os.killpg((worker or self.worker).pid, number)

    def job_processes(self):
        with suppress(psutil.NoSuchProcess):
            return [process for process in self.worker.children(recursive=True) if process.ppid() != self.worker.pid]
        return []


class Fleet(ExitStack):
    """Each fault is a method that is given a machine and a duration, and says whether it had anything to strike."""

    def __init__(self, cluster, size, store_port, database_port, rate):
        super().__init__()
        self.cluster, self._thaws = cluster, []
        self.machines = [
            Machine(
                cluster,
                self.enter_context(Link(store_port, rate)),
                self.enter_context(Link(database_port)),
                database_port,
            )
            for _ in range(size)
        ]

    def keep_running(self):
        for machine in self.machines:
            machine.keep_running()
        if self.cluster.api is None or self.cluster.api.poll() is not None:
            self.cluster.start_api()

    def machine_of(self, worker_id):
        return next((machine for machine in self.machines if f"-{machine.worker.pid}-" in worker_id), None)

    def kill_job_process(self, machine, seconds):
        processes = machine.job_processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return bool(processes)

    def kill_worker(self, machine, seconds):
        machine.send(signal.SIGKILL)
        machine.worker.wait()
        return True

    def stop_worker(self, machine, seconds):
        machine.send(signal.SIGTERM)
        return True

    def freeze(self, machine, seconds):
        machine.send(signal.SIGSTOP)
        self._thaws.append(threading.Timer(seconds, machine.send, [signal.SIGCONT, machine.worker]))  # not its heir
        self._thaws[-1].start()
        return True

    def cut_store_link(self, machine, seconds):
        machine.store_link.cut(seconds)
        return True

    def cut_ledger_link(self, machine, seconds):
        machine.ledger_link.cut(seconds)
        return True

    def empty_redis(self, machine, seconds):
        with redis.Redis.from_url(self.cluster.redis.url) as client:
            return client.flushall()

    def restart_api(self, machine, seconds):
        self.cluster.api.kill()
        self.cluster.api.wait()
        return self.cluster.start_api()

    def thaw(self):
        for timer in self._thaws:
            timer.join()
