"""Everything that touches a tensor: `convert`, `plan` and `load` run a conversion in this process."""

from importlib import import_module
from importlib.metadata import distributions
from typing import TYPE_CHECKING

from ckptforge import ConversionError, __version__

if TYPE_CHECKING:
    from ckptforge_workers.engine.in_process import convert, load, plan

__all__ = ["convert", "load", "plan"]

# Both distributions hold the package `ckptforge`, so pip lets the client of another release write over this one's.
if any(distributions(name="ckptforge-client")):
    for _own in distributions(name="ckptforge"):
        if _own.version != __version__:
            _fault = f"ckptforge-client {__version__} has replaced a part of ckptforge {_own.version}."
            _cure = "Run `pip uninstall ckptforge ckptforge-client`, then install ckptforge, which has the client too."
            raise ConversionError("invalid_setting", f"{_fault} {_cure}")


def __getattr__(name: str) -> object:
    # Loaded on first use: the command line and the worker live in this package and must start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.engine.in_process"), name)
