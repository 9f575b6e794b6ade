"""Moves each RMSNorm's scale into the linear layers that it feeds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import FoldNorm
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.families import TRAITS, traits_of
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.ties import without_claim
from ckptforge_workers.quantization import require_plain_float
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.pairing import require_bare
from ckptforge_workers.tensors import LazyTensor, Resident, constant, map_rows, retype, working_dtype
from ckptforge_workers.tensors.arithmetic import Tiled
from ckptforge_workers.tensors.dtypes import dtype_of
from ckptforge_workers.tensors.on_demand import torch

# The layers that a norm feeds: fused, or else apart.
_ATTENTION = (("self_attn.qkv_proj",), ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
_MLP = (("mlp.gate_up_proj",), ("mlp.gate_proj", "mlp.up_proj"))
_LAYER = re.compile(r"(.*\.|)layers\.\d+\.")


class _Folded(Tiled):
    """The same values, marked as fitting only the other tensors of their fold."""

    __slots__ = ()

    def __init__(self, tensor: LazyTensor) -> None:
        super().__init__(lambda _, tile: tile, [tensor], tensor.shape, tensor.dtype, tensor.shape[0], arithmetic=False)


def require_unfolded(tensors: Mapping[str, LazyTensor]) -> None:
    """For a step that is about to mix another model's values into these."""
    if folded := [name for name, tensor in tensors.items() if _is_folded(tensor)]:
        message = f"An earlier fold_norm rescaled {listing(folded, 3)}, so this step's values no longer fit there."
        raise ConversionError("invalid_recipe", f"{message} Put fold_norm after this step.")


def _is_folded(tensor: LazyTensor) -> bool:
    """Also through the steps that came between, such as a cast or a fuse."""
    pieces = tensor.inputs(0, 1) if tensor.numel and not tensor.stored_as else []
    return isinstance(tensor, _Folded) or any(_is_folded(piece.tensor) for piece in pieces)


@implements(FoldNorm)
def fold_norm(checkpoint: Checkpoint, step: FoldNorm, context: StepContext) -> Checkpoint:
    offset, tensors = _offset(checkpoint), dict(checkpoint.tensors)
    trunks = {found[0]: found[1] for found in map(_LAYER.match, tensors) if found}
    members = _members(tensors)
    feeds = {norm: fed for layer in trunks for norm, fed in _layer_feeds(layer, members) if norm in members}
    for trunk in dict.fromkeys(trunks.values()):
        if f"{trunk}norm" not in members:
            continue
        head = f"{trunk.removesuffix('model.')}lm_head"
        embedding = tensors.get(f"{trunk}embed_tokens.weight")
        if not _feeds_head_alone(checkpoint, trunk, head) or not (head in members or embedding):
            context.findings.warn(
                "norm_kept", f"{trunk}norm was not folded: that needs lm_head as the model's only head."
            )
            continue
        if embedding and head not in members:
            tensors[f"{head}.weight"], members[head] = embedding, ["weight"]
        feeds[f"{trunk}norm"] = [head]
        checkpoint = without_claim(checkpoint)
    if not feeds:
        raise NothingSelected(f"No layer has an input_layernorm or the like. Names: {listing(tensors)}.")
    for norm, linears in feeds.items():
        _require_foldable(norm, linears, tensors, members)
        tensors |= _folded(norm, linears, tensors, offset)
    return checkpoint.with_tensors(tensors)


def _offset(checkpoint: Checkpoint) -> int:
    model_type = checkpoint.config.get("model_type")
    if (offset := traits_of(model_type).norm_offset) is None:
        subject = f"The model_type is {model_type}" if model_type else f"No {CONFIG} gives a model_type"
        known = ", ".join(name for name, traits in TRAITS.items() if traits.norm_offset is not None)
        raise ConversionError("unsupported_feature", f"{subject}. The norms of {known} can be folded.")
    return offset


def _members(tensors: Mapping[str, LazyTensor]) -> dict[str, list[str]]:
    """Every module, with the names of the tensors under it."""
    members: dict[str, list[str]] = {}
    for name in tensors:
        for dot in re.finditer(r"\.", name):
            members.setdefault(name[: dot.start()], []).append(name[dot.end() :])
    return members


def _layer_feeds(layer: str, members: Mapping[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    sandwiched = f"{layer}pre_feedforward_layernorm" in members
    mlp_norm = "pre_feedforward_layernorm" if sandwiched else "post_attention_layernorm"
    for norm, (fused, apart) in (("input_layernorm", _ATTENTION), (mlp_norm, _MLP)):
        yield layer + norm, [layer + name for name in (fused if layer + fused[0] in members else apart)]


def _feeds_head_alone(checkpoint: Checkpoint, trunk: str, head: str) -> bool:
    """A bare decoder's output, and a classifier's or a value head's input, would lose the last norm's scale."""
    outside = [name for name in checkpoint.tensors if not name.startswith(trunk)]
    if not trunk.endswith("model.") or not all(name.startswith(f"{head}.") for name in outside):
        return False
    return bool(outside) or bool(view_of(checkpoint).implied)


def _require_foldable(
    norm: str, linears: list[str], tensors: Mapping[str, LazyTensor], members: Mapping[str, list[str]]
) -> None:
    for module in (norm, *linears):
        require_bare(module, members.get(module, ()))
        if f"{module}.weight" not in tensors:
            message = f"{module}.weight is missing, so {norm} cannot be folded. Fold before any step that removes it."
            raise ConversionError("incomplete_checkpoint", message)
        require_plain_float(f"{module}.weight", tensors[f"{module}.weight"])
    if f"{norm}.bias" in tensors:
        message = f"{norm} has a bias, so it is not an RMSNorm. Leave this step out."
        raise ConversionError("unsupported_feature", message)
    for linear in linears:
        weight, scale = tensors[f"{linear}.weight"], tensors[f"{norm}.weight"]
        if weight.ndim != 2 or weight.shape[1:] != scale.shape:
            message = f"{linear}.weight is {list(weight.shape)}, which does not fit {norm}.weight, {list(scale.shape)}."
            raise ConversionError("shape_mismatch", message)


def _folded(norm: str, linears: list[str], tensors: Mapping[str, LazyTensor], offset: int) -> dict[str, LazyTensor]:
    weight = tensors[f"{norm}.weight"]

    def read_scale() -> torch.Tensor:
        values = weight.load()
        if not values.isfinite().all():
            message = f"{norm}.weight holds NaN or infinity, which folding would spread. Use an earlier checkpoint."
            raise ConversionError("non_finite", message)
        return values.to(working_dtype(dtype_of(values)).in_torch) + offset

    scale = Resident(read_scale)
    neutral = constant(torch.full(weight.shape, 1.0 - offset, dtype=weight.dtype.in_torch))
    folded = {
        f"{linear}.weight": map_rows(lambda _, tile: tile.mul_(scale.like(tile)), [tensors[f"{linear}.weight"]])
        for linear in linears
    }
    folded[f"{norm}.weight"] = retype(neutral, weight.dtype, pinned=weight.pinned)
    return {name: _Folded(tensor) for name, tensor in folded.items()}
