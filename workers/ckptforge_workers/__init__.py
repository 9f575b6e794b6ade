"""Everything that touches a tensor: `convert`, `plan` and `load` run a conversion in this process."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckptforge_workers.engine.in_process import convert, load, plan

__all__ = ["convert", "load", "plan"]


def __getattr__(name: str) -> object:
    # Loaded on first use: the command line and the worker live in this package and must start without torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.engine.in_process"), name)
