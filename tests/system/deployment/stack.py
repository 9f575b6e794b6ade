"""docker-compose.yml without Docker: its commands and environment, as plain processes on loopback."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.servers import PATIENCE_SECONDS, ROOT, Server, find_program, free_port, wait_until

_PORTS = "5432|6379|8000|8080|8333|8334|8888|9333"


def compose_config(env_file, *options):
    command = [find_program("docker-compose", "docker-compose"), "--file", ROOT / "docker-compose.yml"]
    command += ["--env-file", env_file, *options, "config", "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(Path(env_file).parent)})


class Stack(Server):
    """Only what a container would give is changed: its host name, its ports and where its folders are."""

    def __init__(self, services):
        super().__init__()
        self._services = services
        self._ports = {port: str(free_port(twin=10_000)) for port in _PORTS.split("|")}
        self._started, self._ready = {}, set()
        self.folder.chmod(0o755)
        (self.folder / "keys").mkdir()
        (self.folder / "keys/keys.yaml").touch()  # as the image has it

    def on_host(self, text):
        text = re.sub(rf"0\.0\.0\.0|(?<=[/@])({'|'.join(self._services)})(?=:)", "127.0.0.1", text)
        text = text.replace("/tmp/s3.sock", str(self.folder / "s3.sock"))
        text = re.sub(rf"(?<![^:=])({_PORTS})(?![^/,])", lambda port: self._ports[port[0]], text)
        folders = {"/data": self.folder / "seaweedfs", "/opt/ckptforge": ROOT / "docker"}
        folders["/keys"] = self.folder / "keys"
        folders |= {volume["target"]: volume["source"] for volume in self._services["worker"]["volumes"]}
        return re.sub(rf"(?<![^=])({'|'.join(folders)})\b", lambda folder: str(folders[folder[0]]), text)

    def start(self):
        """Each service as soon as what it depends on is ready."""
        for name in self._services:
            self._start(name)
        for name in self._services:
            self._await(name)

    def _start(self, name):
        if name in self._started:
            return
        service = self._services[name]
        for step in (self._start, self._await):
            for needed in service.get("depends_on", ()):
                step(needed)
        (self.folder / name).mkdir()
        if name == "postgres":
            self._prepare_postgres(service["environment"])
        self._started[name] = self.run(name, *(service.get("entrypoint") or ()), *service["command"])

    def _await(self, name):
        process, probe = self._started[name], self._services[name].get("healthcheck")
        if probe is None:
            assert process.wait(PATIENCE_SECONDS) == 0, self.log
        elif name not in self._ready:
            wait_until(lambda: process.poll() is not None or self.is_healthy(name), name)
            assert process.poll() is None, self.log
            self._ready.add(name)

    def is_healthy(self, name):
        return self.run(name, *self._services[name]["healthcheck"]["test"][1:]).wait() == 0

    def run(self, name, program, *arguments, **options):
        """In the place of `docker compose exec`."""
        given = {key: self.on_host(value) for key, value in self._services[name].get("environment", {}).items()}
        image = {"PATH": os.environ["PATH"], "HOME": str(self.folder / name), "PGDATA": "data"}
        found = shutil.which(program, path=Path(sys.executable).parent) or find_program(program, program)
        if name == "postgres" and os.geteuid() == 0:
            found, options["user"] = Path(found).resolve(), "nobody"
        with (self.folder / "log").open("ab") as log:
            command = [found, *map(self.on_host, arguments)]
            return psutil.Popen(
                command, env=image | given, cwd=self.folder / name, **{"stdout": log, "stderr": log, **options}
            )

    def _prepare_postgres(self, environment):
        """What the image's entry point does with an empty volume."""
        home = self.folder / "postgres"
        (home / "password").write_text(environment["POSTGRES_PASSWORD"])
        (home / "create").write_text(f"CREATE DATABASE {environment['POSTGRES_DB']}\n")
        if os.geteuid() == 0:
            shutil.chown(home, "nobody")
        options = ["-U", environment["POSTGRES_USER"], "-A", "scram-sha-256", "--pwfile=password", "--no-sync"]
        assert (
            self.run("postgres", "initdb", *options, "-E", "UTF8", "-c", f"unix_socket_directories={home}").wait() == 0
        ), self.log
        with (home / "create").open() as statement:
            assert self.run("postgres", "postgres", "--single", "postgres", stdin=statement).wait() == 0, self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()[-5000:]

    def stop(self):
        for name, process in self._started.items():
            if name == "postgres" and process.poll() is None:
                process.send_signal(signal.SIGQUIT)  # or its shared memory would stay behind
            else:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            process.wait()
        for port in self._ports.values():  # SeaweedFS's local sockets
            for role in ("filer", "s3"):
                Path(f"/tmp/seaweedfs-{role}-{port}.sock").unlink(missing_ok=True)


def services_of(env_file, *options):
    checked = compose_config(env_file, *options)
    assert (checked.returncode, checked.stderr) == (0, "")
    return json.loads(checked.stdout)["services"]
