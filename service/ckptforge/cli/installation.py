"""The way to the commands' parts that `ckptforge-client` is installed without."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ckptforge.errors import ConversionError


def workers_part(module: str, needed_by: str) -> ModuleType:
    if not find_spec("ckptforge_workers"):
        advice = "Only ckptforge-client is here. Run `pip install .` at the root of a checkout."
        raise ConversionError("unsupported_feature", f"{needed_by} needs all of ckptforge, with torch. {advice}")
    return import_module(f"ckptforge_workers.cli.{module}")
