"""torch, imported when it is first used. That takes longer than many a conversion that only moves bytes.

Modules take `torch` from here, and touch it only inside functions.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["CPU", "Device", "exact_arithmetic", "is_loaded", "make_thread_exact", "torch"]

Device: TypeAlias = "str | torch.device"
CPU = "cpu"


class _Callers:
    """The settings that were found."""

    def __init__(self) -> None:
        import torch

        self.threads = torch.get_num_threads()
        try:
            self._precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # raised where torch's newer switches, one for each backend, disagree with it
            self._precision = "highest"
        backends: list[Any] = [getattr(item, "matmul", None) for item in (torch.backends.cuda, torch.backends.mkldnn)]
        self._by_backend = [(item, item.fp32_precision) for item in backends if hasattr(item, "fp32_precision")]

    def restore_precision(self) -> None:
        import torch

        torch.set_float32_matmul_precision(self._precision)
        for backend, precision in self._by_backend:
            backend.fp32_precision = precision


class _Settings:
    """Conversions may overlap in one process, and all restore what the first found.

    The precision is the process's. The number of threads is kept by each thread that has used torch.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._converting: list[int] = []  # the thread that called each conversion
        self._callers: _Callers | None = None  # while ours are in force
        self._this_thread = threading.local()

    def begin(self) -> None:
        with self._lock:
            self._converting.append(threading.get_ident())

    def impose(self) -> None:
        if self._callers and getattr(self._this_thread, "overrides", None) is self._callers:
            return
        import torch

        with self._lock:
            if not self._converting:
                return
            if not self._callers:
                self._callers = _Callers()
                torch.set_float32_matmul_precision("highest")
            torch.get_num_threads()  # on a thread's first use, torch would otherwise overwrite what is set here
            torch.set_num_threads(1)
            self._this_thread.overrides = self._callers

    def end(self) -> None:
        with self._lock:
            self._converting.remove(threading.get_ident())
            if self._callers and threading.get_ident() not in self._converting:
                import torch  # the stand-in's first use would wait for the lock that is held here

                torch.set_num_threads(self._callers.threads)
                self._this_thread.overrides = None
                if not self._converting:
                    self._callers.restore_precision()
                    self._callers = None


_settings = _Settings()


class _Torch:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # tools that look a module over must not load it
            raise AttributeError(name)
        import torch

        _settings.impose()
        self.__dict__ = vars(torch)  # from now on, a look-up costs what it does in the module
        return getattr(torch, name)


if TYPE_CHECKING:
    import torch
else:
    torch = _Torch()


def is_loaded() -> bool:
    return "torch" in sys.modules


def make_thread_exact() -> None:
    """For each thread that computes for a conversion. A new one's first matrix product would take every core."""
    _settings.impose()


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Results must not depend on a caller's threads, TF32, autocast or default device. Those come back afterwards.

    The default dtype is left alone, since the caller's other threads share it. So code names the dtype of each float.
    """
    _settings.begin()
    with ExitStack() as undoing:
        undoing.callback(_settings.end)
        if is_loaded():
            _settings.impose()
            undoing.enter_context(torch.autocast(CPU, enabled=False))
            if not torch.empty(0).is_cpu:  # only then, as it slows every call
                undoing.enter_context(torch.device(CPU))
        yield
