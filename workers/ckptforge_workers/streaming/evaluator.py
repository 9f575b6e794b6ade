"""The one place where values are computed, held to the plan, rounded to their dtype and checked."""

from __future__ import annotations

import math
import re
import threading

from ckptforge.errors import ConversionError
from ckptforge_workers.findings import Findings
from ckptforge_workers.streaming.files import Values
from ckptforge_workers.streaming.non_finite import Leeway
from ckptforge_workers.tensors import CPU, LazyTensor, dtypes
from ckptforge_workers.tensors.bits import Bits, Bytes, are_finite, in_torch, round_to_bfloat16
from ckptforge_workers.tensors.dtypes import dtype_of
from ckptforge_workers.tensors.lazy import Reading
from ckptforge_workers.tensors.on_demand import Device, is_loaded, make_thread_exact, torch
from ckptforge_workers.tensors.passes import widened

# Only torch's own allocator raises OutOfMemoryError. A GPU that others have filled fails earlier, in these words.
_DEVICE_FULL = re.compile("CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED")


def needs_torch(tensor: LazyTensor) -> bool:
    is_narrowed = tensor.stored_as is dtypes.float32 and tensor.dtype is dtypes.bfloat16
    return not (tensor.stored_as is tensor.dtype or is_narrowed)


class Evaluator:
    """Shared by the pipeline's threads."""

    def __init__(self, device: str, findings: Findings, leeway: Leeway) -> None:
        self.device = device
        self._findings, self._leeway = findings, leeway
        self._per_thread = threading.local()

    def fill(self, piece: Values, reading: Reading, data: Bytes) -> None:
        """Put a fetched reading's values into `data`, its bytes in the file. Verbatim ones are there already."""
        tensor = piece.tensor
        target = data.view(tensor.dtype.bits)
        if not tensor.verbatim and not self._moved(tensor, reading, target):
            self._compute(piece, reading, in_torch(target, tensor.dtype))
        if piece.name not in self._leeway.opaque and not are_finite(target, tensor.dtype):
            self._judge(piece.name, reading, in_torch(target, tensor.dtype))

    def _moved(self, tensor: LazyTensor, reading: Reading, target: Bits) -> bool:
        """False where it is left to torch."""
        if tensor.stored_as is tensor.dtype:
            target[:] = reading.bits().reshape(target.shape)
            return True
        if not (is_loaded() or needs_torch(tensor)):  # torch gives the same bits sooner, once it is there
            wide = reading.bits().reshape(target.shape)
            if not math.isnan(wide.view("f4").max()):
                round_to_bfloat16(wide, target)
                return True
        return False

    def _compute(self, piece: Values, reading: Reading, target: torch.Tensor) -> None:
        make_thread_exact()
        if (name := self.device) != CPU:  # read once, since another thread may give the GPU up
            device = torch.device(name)
            try:
                # A stream for each thread lets one block's copies overlap another's arithmetic.
                with torch.cuda.stream(self._stream(device)):
                    return _round_into(target, piece, reading.value(device), device)
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or _DEVICE_FULL.search(str(error))):
                    raise
                self.device = CPU
                text = f"{device} ran out of memory at {piece.name}, so the rest was computed on the CPU."
                self._findings.warn("device_full", text)
        return _round_into(target, piece, reading.value(CPU), CPU)

    def _stream(self, device: torch.device) -> torch.cuda.Stream:
        if not hasattr(self._per_thread, "stream"):
            torch.cuda.set_device(device)  # each thread starts on GPU 0, and would take memory there
            self._per_thread.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        stream: torch.cuda.Stream = self._per_thread.stream
        return stream

    def _judge(self, name: str, reading: Reading, target: torch.Tensor) -> None:
        """A recipe may allow NaN and infinity that the source holds, but none that the conversion makes."""
        unrounded = widened(reading.value(CPU))
        overflowed = unrounded[~widened(target).isfinite() & unrounded.isfinite()]
        if overflowed.numel():
            message = f"{name} holds {overflowed[0].item():g}, which {dtype_of(target)} cannot."
            raise ConversionError("non_finite", f"{message} Use a dtype with more range, or `cast` this tensor to one.")
        if all(are_finite(*stored) for stored in reading.stored_values()):
            message = f"Computing {name} gave NaN or infinity from finite values."
            raise ConversionError("non_finite", f"{message} Check the recipe's scales and weights.")
        if name not in self._leeway.infinite or unrounded.isnan().any():
            message = (
                f"{name} holds NaN or infinity, as it does in the source. Use a save from before the run diverged."
            )
            self._findings.refuse("non_finite", message, "non_finite")


def _round_into(target: torch.Tensor, piece: Values, value: torch.Tensor, device: Device) -> None:
    if value.shape != target.shape or (value.dtype != target.dtype and not piece.tensor.is_float):
        made = f"{value.numel():,} {dtype_of(value)} values"
        message = f"A step made {made} for part of {piece.name}, which is not its plan. Please report this."
        raise ConversionError("internal_error", message)
    if value.dtype == target.dtype:
        target.view(torch.uint8).copy_(value.contiguous().view(torch.uint8))  # not every dtype has a copy kernel
    elif device != CPU:
        target.copy_(value.to(device, non_blocking=True).to(target.dtype))
    else:
        target.copy_(value)
