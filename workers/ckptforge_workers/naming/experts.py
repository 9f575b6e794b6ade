"""Experts that are one `[experts, out, in]` parameter in memory, and one matrix each on disk."""

import re
from collections.abc import Sequence

from ckptforge.errors import ConversionError
from ckptforge_workers.naming.families import ExpertLayout
from ckptforge_workers.tensors import LazyTensor, window

_FUSED = re.compile(r"(.*\bexperts)\.(\w+)")


def expert_names(fused: str, layout: ExpertLayout, expert: int) -> list[str]:
    """The tensors that hold one expert's rows; none unless the layout has this parameter."""
    found = _FUSED.fullmatch(fused)
    return [f"{found[1]}.{expert}.{part}.weight" for part in layout.get(found[2], ())] if found else []


def split_experts(name: str, fused: LazyTensor, parts: Sequence[str]) -> dict[str, LazyTensor]:
    """Cut the parameter into equal matrices, which `parts` names expert by expert."""
    if fused.ndim != 3 or not fused.numel or len(parts) % fused.shape[0] or fused.numel // fused.shape[2] % len(parts):
        message = f"{name} is {list(fused.shape)}, which does not divide into the {len(parts)} matrices of its experts."
        raise ConversionError("shape_mismatch", f"{message} Check that the config and the base are this model's.")
    size = fused.numel // len(parts)
    shape = (size // fused.shape[2], fused.shape[2])
    return {part: window(fused, index * size, shape) for index, part in enumerate(parts)}
