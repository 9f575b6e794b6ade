"""`ckptforge keys`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ckptforge.cli.terminal import JsonFlag, note, reporting_errors, say, say_json

if TYPE_CHECKING:
    from ckptforge.settings import Settings
    from ckptforge.storage.roots import NamedKey

app = typer.Typer(no_args_is_help=True)


@app.callback()
def _about() -> None:
    """Make, list and revoke the service's named API keys. Run it where the API runs.

    \b
    ckptforge keys add alice
    """


@app.command()
def add(
    name: Annotated[str, Argument(help="The `owner` of its jobs.", show_default=False)],
    read_root: Annotated[
        list[str] | None, Option(metavar="LOCATION", help="May be repeated. Default: the service's.")
    ] = None,
    write_root: Annotated[
        list[str] | None, Option(metavar="LOCATION", help="May be repeated. Default: the service's.")
    ] = None,
    admin: Annotated[bool, Option("--admin", help="It sees every job, and the metrics.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a key with its own jobs and roots, and print it. Only its hash is kept.

    It goes into CKPTFORGE_KEYS_FILE, by default keys.yaml in CKPTFORGE_HOME.

    \b
    ckptforge keys add alice --read-root s3://runs/alice --write-root s3://models/alice
    ckptforge keys add ops --admin
    """
    from ckptforge.api.keys_file import add_key
    from ckptforge.settings import Settings
    from ckptforge.storage.roots import NamedKey

    with reporting_errors(as_json):
        settings = Settings.from_environment()
        key = NamedKey(name, read_root or None, write_root or None, admin)
        is_first = not settings.keys_path.exists()
        api_key = add_key(settings.keys_path, key)
    _warn_of_roots_out_of_reach(settings, key)
    if as_json:
        say_json({"name": name, "key": api_key})
        return
    say(api_key)
    note(f"Added {name} to {settings.keys_path}. The key is shown only now; clients read it from CKPTFORGE_API_KEY.")
    if is_first:
        note("The file is new, so a service that is already running needs a restart.")


def _warn_of_roots_out_of_reach(settings: "Settings", key: "NamedKey") -> None:
    from ckptforge.storage.roots import resolve_root

    for kind, service in (("read_roots", settings.readable()), ("write_roots", settings.writable())):
        for root in getattr(key, kind) or ():
            if getattr(settings, kind) and not service.holding(resolve_root(root)):
                note(f"warning: {root} is not within CKPTFORGE_{kind.upper()}, and no key goes beyond that.")


@app.command("list")
def list_keys(as_json: JsonFlag = False) -> None:
    """Show each key's name and roots."""
    from ckptforge.api.keys_file import KeysFile
    from ckptforge.settings import Settings

    with reporting_errors(as_json):
        keys = [caller.key for caller in KeysFile(Settings.from_environment().keys_path).callers() or () if caller.key]
    if as_json:
        fields = ("name", "read_roots", "write_roots", "admin")
        say_json({"data": [{field: getattr(key, field) for field in fields} for key in keys]})
        return
    for key in keys:
        say(f"{key.name}{' (admin)' * key.admin}")
        for verb, roots in (("reads ", key.read_roots), ("writes", key.write_roots)):
            places = "the service's roots" if roots is None else ", ".join(roots) or "only its own outputs"
            say(f"  {verb} {places}")


@app.command()
def remove(name: Annotated[str, Argument(help="As `keys list` shows it.", show_default=False)]) -> None:
    """Revoke a key and the links that it made, at once. Its jobs and their outputs stay."""
    from ckptforge.api.keys_file import remove_key
    from ckptforge.settings import Settings

    with reporting_errors(as_json=False):
        path = Settings.from_environment().keys_path
        remove_key(path, name)
    note(f"Removed {name} from {path}. Jobs that it has queued still run, unless an admin cancels them.")
