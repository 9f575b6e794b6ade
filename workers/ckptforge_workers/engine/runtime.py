"""The process that a conversion runs in: its device, its memory and its faults."""

from __future__ import annotations

import logging
import platform
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptforge.errors import ConversionError
from ckptforge_workers.tensors import CPU
from ckptforge_workers.tensors.on_demand import is_loaded, torch

log = logging.getLogger(__name__)


def choose_device(name: str, *, computes: bool = True) -> str:
    """`cpu` or `cuda:N`. Without arithmetic to do, `auto` does not look for a GPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise ConversionError("invalid_recipe", f"{name!r} is not a device. Use auto, cpu, cuda or cuda:N.")
    if name == "cpu" or (name == "auto" and not (computes and torch.cuda.is_available())):
        return CPU
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        message = f"There is no device {name}: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs."
        raise ConversionError("unsupported_feature", f"{message} Use the device `cpu` or `auto`.")
    device = torch.device("cuda", index)
    if fault := _fault_of_first_kernel(device):
        message = f"torch {torch.__version__} cannot run on {device}: {fault}"
        if name != "auto":
            raise ConversionError("unsupported_feature", f"{message} Install a build for it, or use the device `cpu`.")
        log.warning("%s The CPU is used instead.", message)
        return CPU
    return str(device)


def _fault_of_first_kernel(device: torch.device) -> str | None:
    """A GPU is listed even if this build of torch has no code for it. One that is only full may have room later."""
    try:
        with torch.cuda.device(device):
            torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        if "out of memory" not in str(error):
            return str(error).strip().partition("\n")[0].rstrip(".") + "."
    return None


def arithmetic_of(device: str) -> str:
    """Where this differs, so may the rounding of what is computed."""
    on_cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{torch.__version__} {on_cpu if device == CPU else torch.cuda.get_device_name(device)}"


def is_out_of_memory(error: Exception) -> bool:
    is_torchs = is_loaded() and isinstance(error, torch.OutOfMemoryError)
    return is_torchs or isinstance(error, MemoryError) or "allocate memory" in str(error)


@contextmanager
def coded_faults() -> Iterator[None]:
    try:
        yield
    except ConversionError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            message = "The job ran out of memory. A dry run shows the peak to expect."
            raise ConversionError("out_of_memory", message) from error
        log.debug("Unexpected fault", exc_info=True)
        message = f"ckptforge failed unexpectedly ({type(error).__name__}: {str(error)[:300]}). Please report this."
        raise ConversionError("internal_error", message) from error


def peak_memory() -> int:
    # On Linux ru_maxrss also counts the process that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
