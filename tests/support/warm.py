"""Python processes that start as forks of one which has done their imports, in milliseconds instead of seconds.

A fork has the arguments, environment, folder and streams that it is given, a session of its own, and Python's ordinary
exit. Only what a library reads while it is imported is as the first process found it. So each entry point also has a
test that starts it for real.
"""

import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from importlib import import_module
from itertools import dropwhile, pairwise
from pathlib import Path

import psutil

IMPORTS = {
    # No more than a service imports by itself, so that its jobs still have to do without the rest.
    "service": [
        "ckptforge_workers.cli.app",
        "ckptforge.api.app",
        "ckptforge_workers.runner.worker",
        "ckptforge_workers.runner.job_process",
        "alembic.command",
        "kombu.transport.redis",
        "psycopg",
        "sqlalchemy.dialects.postgresql",
        "sqlalchemy.dialects.sqlite",
        "uvicorn",
    ],
    "training": [
        "transformers.trainer",
        "transformers.models.llama.modeling_llama",
        "peft",
        "lightning",
        "deepspeed",
        "alembic.autogenerate",
        "bitsandbytes",
        "boto3",
        "celery",
        "compressed_tensors",
        "fastapi.testclient",
        "gguf",
        "hypothesis.strategies",
        "playwright.sync_api",
        "psycopg",
        "pytest",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
    ],
}
CAN_FORK = sys.platform == "linux" and not Path("/dev/nvidiactl").exists()  # CUDA does not survive a fork
_MARK = "_CKPTFORGE_TESTS_FORK"
_parents = []  # each ends when its stdin closes, as at this process's end


def start(kind):
    """The address of the process to fork. This process's later children share it."""
    name = f"_CKPTFORGE_TESTS_{kind.upper()}"
    if name not in os.environ:
        address = f"{tempfile.mkdtemp(prefix='ckptforge-', dir='/tmp')}/warm"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(64)
            command = [sys.executable, "-P", __file__, "serve", kind, str(listener.fileno())]
            options = {"env": os.environ | {_MARK: "1"}, "pass_fds": [listener.fileno()], "start_new_session": True}
            _parents.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **options))
        os.environ[name] = address
    return os.environ[name]


def python(kind):
    """A command that stands for `python`, to a caller that only uses its streams and its exit status."""
    return [sys.executable, "-P", __file__, "relay", start(kind)] if CAN_FORK else [sys.executable]


def ckptforge(*arguments, stdout, stderr, **place):
    with Path(os.devnull).open() as nothing:
        streams = [stream.fileno() for stream in (nothing, stdout, stderr)]
        return Fork(start("service"), ["-m", "ckptforge_workers", *arguments], streams, **place)


def is_fork_in(process, folder):
    """The system shows a fork with the first process's environment, so only its folder tells whose it is."""
    return _MARK in process.environ() and Path(process.cwd()) == Path(folder).resolve()


class Fork(psutil.Process):
    """As `psutil.Popen` of python with `arguments`, which start with -m or -c."""

    def __init__(self, address, arguments, streams=(0, 1, 2), env=None, cwd="."):
        self._line, self.returncode = socket.socket(socket.AF_UNIX), None
        self._line.connect(address)
        socket.send_fds(self._line, [b"."], streams)
        request = [list(map(str, arguments)), dict(env or os.environ), str(Path(cwd).absolute())]
        self._line.sendall(json.dumps(request).encode() + b"\n")
        super().__init__(_receive_number(self._line))
        self._line.sendall(b".")

    def poll(self, seconds=0):
        if self.returncode is None and select.select([self._line], [], [], seconds)[0]:
            with self._line:
                self.returncode = _receive_number(self._line)
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self.returncode


def _receive_number(line):
    return int(line.recv(12, socket.MSG_WAITALL))


def _serve(kind, descriptor):
    """Returns only in a fork, with the arguments that it is to run."""
    listener = socket.socket(fileno=int(descriptor))
    gc.disable()
    for module in IMPORTS[kind]:
        import_module(module)
    gc.freeze()
    gc.enable()
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as line:
            if os.fork() == 0:
                listener.close()
                return _fork_and_report(line)
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    shutil.rmtree(Path(listener.getsockname()).parent)
    os._exit(0)


def _fork_and_report(line):
    """Only a parent learns how a process ended, so each fork has one that waits for it."""
    streams = socket.recv_fds(line, 1, 3)[1]
    with line.makefile("rb") as request:
        arguments, environment, folder = json.loads(request.readline())
    if child := os.fork():
        for stream in streams:
            os.close(stream)
        with suppress(OSError):
            line.sendall(b"%12d" % child)
            line.recv(1)  # until the caller has a handle, which a process that is gone would not give
            if line in select.select([os.pidfd_open(child), line], [], [])[0]:  # the caller has died
                os.killpg(child, signal.SIGKILL)
            line.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    return arguments


def _run(arguments):
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    if flag == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})


def _fork_instead_of_spawning():
    """A worker's fork server would import torch again."""
    from multiprocessing import util

    spawn = util.spawnv_passfds

    def fork(path, command, kept):
        if "forkserver" not in command[-1]:
            return spawn(path, command, kept)
        if child := os.fork():
            return child
        try:
            edges = sorted({2, *kept, os.sysconf("SC_OPEN_MAX")})
            for below, above in pairwise(edges):
                os.closerange(below + 1, above)
            _run(command[-2:])
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)

    util.spawnv_passfds = fork


if __name__ == "__main__":
    role, *given = sys.argv[1:]
    if role == "relay":
        relayed = Fork(given[0], dropwhile(lambda flag: flag in ("-u", "-P"), given[1:]))
        signal.signal(signal.SIGINT, lambda *_: os.killpg(relayed.pid, signal.SIGINT))
        sys.exit(relayed.wait())
    asked = _serve(*given)
    if given[0] == "service":
        _fork_instead_of_spawning()
    else:
        sys.path.insert(0, "")
    _run(asked)
