"""What writing some files would take, without cutting them into blocks."""

from collections.abc import Collection

import psutil

from ckptforge.schemas.manifest import Estimate
from ckptforge_workers.streaming.blocks import largest_grain
from ckptforge_workers.streaming.evaluator import needs_torch
from ckptforge_workers.streaming.files import OutputFile, Values
from ckptforge_workers.streaming.sizing import Sizing
from ckptforge_workers.tensors.on_demand import is_loaded

_TORCH_BYTES = 180 * 2**20


def estimate(files: Collection[OutputFile], sizing: Sizing, already_read: int) -> Estimate:
    tensors = [piece.tensor for file in files for piece in file.pieces if isinstance(piece, Values)]
    to_read, to_write = sum(tensor.bytes_to_read(0, tensor.numel) for tensor in tensors), sum(f.size for f in files)
    in_flight = max(*map(largest_grain, files), min(to_read + to_write, sizing.blocks * sizing.block_memory))
    peak = psutil.Process().memory_info().rss + in_flight + min(to_write, sizing.upload_memory)
    if not is_loaded() and any(map(needs_torch, tensors)):
        peak += _TORCH_BYTES
    return Estimate(bytes_read=already_read + to_read, bytes_written=to_write, peak_memory=peak)
