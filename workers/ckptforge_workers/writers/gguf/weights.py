"""A model's tensors under llama.cpp's names, with the values that its code expects."""

from __future__ import annotations

import math

from gguf import get_tensor_name_map

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.families import traits_of
from ckptforge_workers.description.ties import ties_of
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.quantization import require_plain_float
from ckptforge_workers.tensors import LazyTensor, dtypes, map_rows
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.writers.gguf.architectures import TextModel, unsupported

_VISION = ("model.vision_tower.", "model.multi_modal_projector.")


def weights_of(view: View, model: TextModel, findings: Findings) -> dict[str, LazyTensor]:
    names = get_tensor_name_map(model.architecture.arch, model.layers)
    weights = {}
    for live in _needed(view, model, findings):
        require_plain_float(live, view.tensors[live])
        name = names.get_name(live.replace(".language_model.", "."), try_suffixes=(".weight", ".bias"))
        if name is None:
            raise unsupported(f"llama.cpp has no place for {live}")
        weights[name] = view.tensors[live]
    if traits_of(model.fields["model_type"]).norm_offset:
        weights |= {name: _with_offset(weights[name]) for name in weights if name.endswith("norm.weight")}
    if model.architecture.rotates_neighbours:
        rotated = [name for name in weights if name.split(".")[-2] in ("attn_q", "attn_k")]
        weights |= {name: _in_pairs(weights[name], model.head_size) for name in rotated}
    return weights | _scaled_queries(weights, model)


def _needed(view: View, model: TextModel, findings: Findings) -> list[str]:
    """The gate may excuse a gap, but llama.cpp does not."""
    assert view.model
    assert view.head
    needed = [name for name in view.model.shapes if not name.startswith(_VISION)]
    if len(needed) < len(view.model.shapes):
        findings.warn("text_only", "The GGUF file holds the text model. The vision tower is left out.")
    if lacking := [name for name in needed if name in view.missing or name in view.misshapen]:
        message = f"A GGUF file needs the whole model, and these are missing or reshaped: {listing(lacking, 4)}."
        raise ConversionError("incomplete_checkpoint", f"{message} Give a `base`, or write safetensors.")
    if view.tensors[view.head] is view.tensors[str(view.embedding)] or ties_of(view, [view.head]):
        needed.remove(view.head)
    elif not model.architecture.may_untie:
        raise model.cannot("a head that differs from its embedding")
    return needed


def _with_offset(norm: LazyTensor) -> LazyTensor:
    return map_rows(lambda _, values: values.add_(1), [norm], dtype=dtypes.float32)


def _in_pairs(tensor: LazyTensor, head_size: int) -> LazyTensor:
    """Within each head, row i is followed by row i + head_size / 2."""

    def interleave(_: slice, heads: torch.Tensor) -> torch.Tensor:
        return heads.view(len(heads), 2, head_size // 2, -1).transpose(1, 2)

    return map_rows(interleave, [tensor], rows=tensor.shape[0] // head_size)


def _scaled_queries(weights: dict[str, LazyTensor], model: TextModel) -> dict[str, LazyTensor]:
    """llama.cpp cannot be told Gemma's query_pre_attn_scalar, so what it would get wrong goes into the queries."""
    if model.architecture.layers_of_27b is None:
        return {}
    is_27b = model.layers == model.architecture.layers_of_27b
    assumed = model.fields["hidden_size"] // model.heads if is_27b else model.head_size
    factor = math.sqrt(assumed / model.fields["query_pre_attn_scalar"])
    last = "attn_q_norm.weight" if "blk.0.attn_q_norm.weight" in weights else "attn_q.weight"
    names = [name for name in weights if name.endswith(last) and factor != 1]
    return {name: map_rows(lambda _, values: values.mul_(factor), [weights[name]]) for name in names}
