"""Quantized weights."""

from ckptforge_workers.quantization.detection import is_plain_float, packed_names, quantized_by, require_plain_float

__all__ = ["is_plain_float", "packed_names", "quantized_by", "require_plain_float"]
