"""Asks the helper, and remembers its answers. Importing this loads neither torch nor transformers."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError

# Building a model can reach the Hub, for a backbone or for kernels.
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
_ADDRESS = "_CKPTFORGE_HELPER"  # how a process's children find its helper
_BESIDE_THE_POINT = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
_CACHE_DAYS = 30
_lock = threading.RLock()
_helpers: list[subprocess.Popen[bytes]] = []  # each ends when its stdin closes, as at this process's end
_connections: dict[tuple[int, str], socket.socket] = {}


class Undescribed(Exception):
    """Why a config has no description. It is `invalid` where that is the config's fault."""

    def __init__(self, reason: str, invalid: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.invalid = reason, invalid


def start_helper() -> str:
    """Its address. It takes seconds to be ready, so callers that will need it start it early."""
    with _lock:
        if address := os.environ.get(_ADDRESS):
            return address
        # A socket's path is limited to about a hundred bytes, which TMPDIR alone may use up.
        address = f"{tempfile.mkdtemp(prefix='ckptforge-', dir='/tmp')}/helper"
        environment = os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(128)
            helper = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                env=environment | {"OMP_NUM_THREADS": "1", "TMPDIR": str(Path(address).parent)},
                start_new_session=True,
            )
        _helpers.append(helper)
        os.environ[_ADDRESS] = address
        return address


def start_helper_for(locations: Iterable[str]) -> None:
    """If a local config that is at or beside one of them has not been seen before."""
    for location in map(Path, locations):
        with suppress(OSError, ValueError, AttributeError, RecursionError):  # the reader will say what is wrong
            file = (location.parent if location.is_file() else location) / "config.json"
            config = json.loads(file.read_bytes()) if file.stat().st_size < limits.RECIPE_BYTES else {}
            # A job may ask only about an edited config, as it does of a quantized model, so this one leaves a mark.
            answer, mark = (_cache_file(_line(about, config, {})) for about in ("classes", "seen"))
            if config.get("model_type") and not (answer.exists() or mark.exists()):
                start_helper()
                _remember(mark, b"")


def ask(about: str, config: Mapping[str, Any], **details: Any) -> Any:
    line = _line(about, config, details)
    file = _cache_file(line)
    try:
        reply = json.loads(file.read_bytes())
    except (OSError, ValueError):
        text = _exchange(line, config["model_type"])
        reply = json.loads(text)
        # A missing package may be installed later, but a type stays unknown to this release.
        if "answer" in reply or about == "classes":
            _remember(file, text)
    if "answer" not in reply:
        raise Undescribed(reply.get("unknown") or reply["invalid"], "invalid" in reply)
    return reply["answer"]


def _line(about: str, config: Mapping[str, Any], details: Mapping[str, Any]) -> bytes:
    config = {key: value for key, value in config.items() if key not in _BESIDE_THE_POINT}
    return json.dumps({"about": about, "config": config, **details}, separators=(",", ":")).encode() + b"\n"


def _exchange(line: bytes, model_type: str) -> bytes:
    with _lock:
        connection = _connection(model_type)
        reply = b""
        try:
            with suppress(OSError), connection.makefile("rb") as replies:
                connection.sendall(line)
                reply = replies.readline()
        finally:
            if not reply.endswith(b"\n"):  # also after Ctrl-C, or the next question would get this one's answer
                _hang_up()
        if reply.endswith(b"\n"):
            return reply
        try:
            _connect(start_helper()).close()
        except OSError:
            del os.environ[_ADDRESS]
            message = 'The process that runs transformers ended. `python -c "import transformers"` may say why.'
            raise ConversionError("worker_lost", message) from None
    allowance = f"{limits.DESCRIPTION_SECONDS} s or {limits.DESCRIPTION_BYTES >> 20:,} MiB"
    raise ConversionError("limit_exceeded", f"The config's model takes over {allowance} to describe. Check its sizes.")


def _connection(model_type: str) -> socket.socket:
    """Each has a fork of the helper to itself, which would grow with every type that it imported."""
    key = (os.getpid(), model_type)
    if key not in _connections:
        _hang_up()
        try:
            _connections[key] = _connect(start_helper())
        except OSError:  # the process that it belonged to has ended
            del os.environ[_ADDRESS]
            _connections[key] = _connect(start_helper())
    return _connections[key]


def _connect(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _hang_up() -> None:
    while _connections:
        _connections.popitem()[1].close()


@cache
def answerer() -> bytes:
    """All that an answer depends on besides its question."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).with_name("helper").glob("*.py")))
    return hashlib.sha256(version("transformers").encode() + code).digest()


def _cache_file(line: bytes) -> Path:
    """No output has a file with this ending, so no job can write an answer."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptforge")  # noqa: PTH111
    return folder / f"{hashlib.sha256(answerer() + line).hexdigest()}.answer"


def _remember(file: Path, text: bytes) -> None:
    with suppress(OSError):  # a read-only home only costs time
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, suffix=".answer", delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(file)
        for old in file.parent.glob("*.answer") if file.name.startswith("00") else ():  # one write in 256 tidies
            if time.time() - old.stat().st_mtime > _CACHE_DAYS * 86400:
                old.unlink()
