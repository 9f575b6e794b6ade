"""The `ckptforge` command, with the parts that need torch or run a server."""

from ckptforge.cli.app import main, make_app
from ckptforge_workers.cli import convert, diff, inspect, keys, serve, worker

__all__ = ["app", "main"]

app = make_app([convert.convert, diff.diff, inspect.inspect, serve.serve, worker.worker])
app.add_typer(keys.app, name="keys")
