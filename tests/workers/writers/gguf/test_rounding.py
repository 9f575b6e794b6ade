"""Where a value lies halfway between two codes, or next to that."""

import torch
from gguf import GGMLQuantizationType as Kind
from gguf import quantize

from ckptforge_workers.writers.gguf.kernels import KERNELS


def test_q8_0_rounds_as_ggml_does():
    halves = torch.arange(-127, 127) + 0.5
    values = torch.cat((halves, halves.nextafter(0 * halves), halves.nextafter(2 * halves)))
    blocks = values[:, None].repeat(1, 32).index_fill_(1, torch.tensor(0), -127)  # which makes each scale 1
    written = torch.cat([field.view(torch.uint8) for field in KERNELS[Kind.Q8_0](blocks).fields], 1)
    assert written.numpy().tobytes() == quantize(blocks.numpy(), Kind.Q8_0).tobytes()
