"""`ckptforge serve`."""

import resource
import signal
import socket
from contextlib import suppress
from typing import Annotated

import typer

from ckptforge.cli.terminal import reporting_errors
from ckptforge.errors import ConversionError
from ckptforge_workers.runner.stops import stop_signals

_DESCRIPTORS = 65_536


def serve(
    host: Annotated[str, typer.Option(help="Anything but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    workers: Annotated[int, typer.Option(min=0, max=256, help="0 for the API alone.")] = 1,
) -> None:
    """Run the API, the dashboard and workers, until Ctrl-C.

    With no settings it uses SQLite, an embedded broker and an output folder, all under CKPTFORGE_HOME. Jobs may
    read and write the working directory, and read the Hub. To let them use a bucket or another folder, name it in
    CKPTFORGE_READ_ROOTS and CKPTFORGE_WRITE_ROOTS.

    \b
    ckptforge serve
    ckptforge keys add alice && ckptforge serve --host 0.0.0.0 --workers 0
    """
    import logging

    import uvicorn

    from ckptforge.api.access import is_loopback
    from ckptforge.api.app import create_app
    from ckptforge.logs import configure_logging
    from ckptforge.settings import Settings
    from ckptforge_workers.runner.local_workers import LocalWorkers

    with reporting_errors(as_json=False):
        settings = Settings.from_environment()
        configure_logging(settings.log_format)
        if not (settings.api_keys or settings.has_keys_file or is_loopback(host)):
            advice = "Run `ckptforge keys add NAME`, set CKPTFORGE_API_KEYS, or use 127.0.0.1."
            raise ConversionError("invalid_setting", f"Listening on {host} would let anyone run jobs. {advice}")
        _allow_many_connections()
        listener = _listen(host, port)
        config = uvicorn.Config(
            create_app(settings),
            log_config=None,
            access_log=False,  # polls would drown the log, and signed links would leak into it
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        server = uvicorn.Server(config)
        address = f"[{host}]" if ":" in host else host
        logging.getLogger(__name__).info(
            "Serving on http://%s:%d, with outputs in %s", address, listener.getsockname()[1], settings.outputs
        )
        # uvicorn raises the signal again once it has stopped, which must not cut the workers' shutdown short.
        for stop in stop_signals():
            signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
        with LocalWorkers(workers):
            server.run([listener])


def _allow_many_connections() -> None:
    """Each waiting client holds a descriptor, and shells often allow only 1,024 unless asked."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(_DESCRIPTORS, most % 2**63)), most))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        message = f"Could not listen on {host}, port {port}: {error.strerror}. Choose another with --port."
        raise ConversionError("invalid_setting", message) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply's body waits 40 ms for an ACK
    return listener
