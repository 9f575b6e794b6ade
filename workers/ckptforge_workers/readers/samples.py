"""A few values show whether two copies of a model, one of them perhaps rounded, belong together."""

from collections.abc import Mapping

import numpy as np

from ckptforge.storage import Folder
from ckptforge_workers.tensors import LazyTensor

_VALUES = 256
_TENSORS = 16
Tensors = Mapping[str, LazyTensor]


def same_values(exact: LazyTensor, rounded: LazyTensor, rtol: float = 0) -> bool:
    if exact.numel != rounded.numel or not (exact.is_float and rounded.is_float):
        return False
    start = exact.numel // 2  # the first row is often a padding token's zeros
    ours, theirs = (
        tensor.numbers(start, min(start + _VALUES, exact.numel), rounded.dtype) for tensor in (exact, rounded)
    )
    return np.allclose(ours.astype(float), theirs.astype(float), rtol, rtol * 2**-17, equal_nan=True)


def unlike_their_masters(module: Tensors, masters: Tensors, folder: Folder, rtol: float = 0) -> list[str]:
    """Those that differ, among tensors picked from all over the model."""
    names = [name for name in masters if name in module]
    picked = names[:: max(1, -(-len(names) // _TENSORS))]
    alike = folder.store.for_each(lambda name: same_values(masters[name], module[name], rtol), picked)
    return [name for name, same in zip(picked, alike, strict=True) if not same]
