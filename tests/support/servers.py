"""Real servers on loopback, started and stopped by the tests and benchmarks that use them."""

import fcntl
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUCKET = "ckptforge-tests"
PATIENCE_SECONDS = 180  # only a test that fails waits so long, and the machine may be slow and crowded
DUMMY_AWS = {
    "AWS_ACCESS_KEY_ID": "test-access-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key-never-shown",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class MissingProgram(Exception):
    pass


def find_program(name, package):
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".servers/bin"), os.environ["PATH"]]))
    if found is None:
        raise MissingProgram(f"{name} is not installed: put micromamba on PATH for `make test`, or install {package}")
    return found


_handed_out = set()


@cache
def _reservations():
    """A lock on byte N keeps port N from other processes until this one ends, also while nothing listens there."""
    return os.open(f"/tmp/ckptforge-ports-{os.getuid()}", os.O_RDWR | os.O_CREAT, 0o600)


def free_port(twin=0):
    """Below the range that the kernel gives to clients. `twin` is the distance to a second port that must be free."""
    while True:
        port = random.SystemRandom().randrange(11_000, 21_000)
        with suppress(OSError):
            fcntl.lockf(_reservations(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            for candidate in {port, port + twin}:
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", candidate))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def wait_until(condition, what, seconds=PATIENCE_SECONDS, ignoring=()):
    started = time.monotonic()
    while True:
        with suppress(*ignoring):
            if result := condition():
                return result
        if time.monotonic() > started + seconds:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(min(0.3, 0.05 + (time.monotonic() - started) / 10))  # asking costs the CPU that is waited for


class Server:
    stop_signal = signal.SIGKILL

    def __init__(self):
        # Not under pytest's folder: socket paths must be short, and PostgreSQL may run as another user.
        self.folder = Path(tempfile.mkdtemp(prefix="ckptforge-"))
        self.process = None

    def spawn(self, command, **options):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, **options)
        wait_until(self._is_up, type(self).__name__)

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        try:
            return self.answers()
        except Exception:
            return False

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)


class Redis(Server):
    def __init__(self):
        super().__init__()
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        program = find_program("redis-server", "redis-server")
        self.spawn([program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""])

    def answers(self):
        import redis

        with redis.Redis.from_url(self.url) as client:
            return client.ping()


class SeaweedFS(Server):
    """Given `ports`, it stands for one that another process has started."""

    def __init__(self, ports=None):
        super().__init__()
        self._is_shared = ports is not None
        self.ports = ports or {role: free_port(twin=10_000) for role in ("master", "volume", "filer", "s3")}
        self.url = f"http://127.0.0.1:{self.ports['s3']}"
        self.environment = {**DUMMY_AWS, "AWS_ENDPOINT_URL": self.url}

    def start(self):
        import boto3
        from botocore.config import Config

        self.client = boto3.client(
            "s3",
            endpoint_url=self.url,
            region_name="us-east-1",
            aws_access_key_id=DUMMY_AWS["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=DUMMY_AWS["AWS_SECRET_ACCESS_KEY"],
            config=Config(signature_version="s3v4", retries={"total_max_attempts": 1}),
        )
        while not self._is_shared:
            self._launch()
            if not self._spins():
                return
            self.stop()
            shutil.rmtree(self.folder)
            self.folder.mkdir(0o700)

    def _spins(self):
        """In 4.18, a part that reconnects at the start before the master has seen it leave takes a core for good."""
        changes = re.findall(r"\] ([+-]) client (\.\w+)@", (self.folder / "log").read_text(errors="replace"))
        return "-" in {part: change for change, part in changes}.values()

    def _launch(self):
        options = f"""-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0
            -master.volumeSizeLimitMB=1024 -volume.max=100 -dir={self.folder}
            -filer.localSocket={self.folder}/f.sock -s3.localSocket={self.folder}/s.sock""".split()
        ports = [f"-{role}.port={port}" for role, port in self.ports.items()]
        command = [find_program("weed", "seaweedfs"), "server", *options, *ports]
        self.spawn(command, env={**os.environ, **DUMMY_AWS})

    def answers(self):
        with suppress(self.client.exceptions.ClientError):
            self.client.create_bucket(Bucket=BUCKET)
        return self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")


class PostgreSQL(Server):
    stop_signal = signal.SIGQUIT  # an immediate shutdown that takes its backends along

    def __init__(self):
        super().__init__()
        self.port = free_port()
        self._databases = 0

    def start(self):
        programs = Path(find_program("postgres", "postgresql")).resolve().parent
        user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            user = {"user": "nobody"}
            shutil.chown(self.folder, "nobody")
        data = self.folder / "data"
        if not data.exists():
            command = [programs / "initdb", "-D", data, "-U", "tests", "-A", "trust", "-E", "UTF8", "--no-sync"]
            subprocess.run([*command, "--no-locale"], check=True, capture_output=True, cwd=self.folder, **user)
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", self.folder, "-F"]
        self.spawn([programs / "postgres", "-D", data, *options], **user)

    def run(self, statement):
        import psycopg

        with psycopg.connect(f"postgresql://tests@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            connection.execute(statement)

    def answers(self):
        self.run("SELECT 1")
        return True

    @contextmanager
    def on_another_port(self):
        """For a server that is stopped, and is to stay away for all but the caller."""
        usual, self.port = self.port, free_port()
        try:
            self.start()
            yield self.port
        finally:
            self.stop()
            self.port = usual

    def new_database(self):
        self._databases += 1
        self.run(f"CREATE DATABASE ledger{self._databases}")
        return f"postgresql://tests@127.0.0.1:{self.port}/ledger{self._databases}"
