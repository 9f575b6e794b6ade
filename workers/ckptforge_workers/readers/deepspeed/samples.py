"""Below stage 3 the module is the masters, rounded. A few values of each show whether they belong together."""

import torch

from ckptforge.storage import Folder
from ckptforge_workers.readers.deepspeed.fields import Tensors
from ckptforge_workers.readers.parallel import in_parallel
from ckptforge_workers.tensors import LazyTensor

_VALUES = 256
_TENSORS = 16


def same_values(exact: LazyTensor, rounded: LazyTensor) -> bool:
    if exact.numel != rounded.numel or not (exact.is_float and rounded.is_float):
        return False
    start = exact.numel // 2  # the first row is often a padding token's zeros
    ours, theirs = (tensor.read(start, min(start + _VALUES, exact.numel)) for tensor in (exact, rounded))
    return torch.allclose(ours.to(theirs.dtype).double(), theirs.double(), rtol=0, atol=0, equal_nan=True)


def unlike_their_masters(module: Tensors, masters: Tensors, folder: Folder) -> list[str]:
    """Those that differ, among tensors picked from all over the model."""
    names = [name for name in masters if name in module]
    picked = names[:: max(1, -(-len(names) // _TENSORS))]
    alike = in_parallel(lambda name: same_values(masters[name], module[name]), picked, folder)
    return [name for name, same in zip(picked, alike, strict=True) if not same]
