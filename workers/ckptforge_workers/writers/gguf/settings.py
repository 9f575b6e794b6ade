"""A model's config, as llama.cpp's keys. `{arch}` in a key stands for the architecture's name."""

import math
from collections.abc import Mapping
from typing import Any

from gguf import MODEL_ARCH, Keys

from ckptforge_workers.findings import Findings
from ckptforge_workers.tensors import LazyTensor, constant
from ckptforge_workers.tensors.on_demand import torch
from ckptforge_workers.writers.gguf.architectures import TextModel, unsupported
from ckptforge_workers.writers.gguf.container import Metadata

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ORIGINAL = "original_max_position_embeddings"
# What llama.cpp's YaRN takes for granted.
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale_all_dim": None}


def settings_of(model: TextModel, findings: Findings) -> Metadata:
    fields = model.fields
    return {
        Keys.LLM.BLOCK_COUNT: model.layers,
        Keys.LLM.CONTEXT_LENGTH: int(fields["max_position_embeddings"]),
        Keys.LLM.EMBEDDING_LENGTH: int(fields["hidden_size"]),
        Keys.LLM.FEED_FORWARD_LENGTH: int(fields["intermediate_size"]),
        Keys.LLM.VOCAB_SIZE: int(fields["vocab_size"]),
        Keys.Attention.HEAD_COUNT: model.heads,
        Keys.Attention.HEAD_COUNT_KV: int(fields["num_key_value_heads"]),
        Keys.Attention.KEY_LENGTH: model.head_size,
        Keys.Attention.VALUE_LENGTH: model.head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: float(fields["rms_norm_eps"]),
        Keys.Rope.DIMENSION_COUNT: model.head_size,
        **_rope(model),
        **(_windows(model) if model.architecture.window_period else _within_window(model, findings)),
        **_caps(model),
    }


def _rope_of(model: TextModel, layer_type: str, handled: tuple[str, ...]) -> Mapping[str, Any]:
    rope: Mapping[str, Any] = model.fields["rope_parameters"].get(layer_type) or model.fields["rope_parameters"]
    if rope["rope_type"] not in ("default", *handled):
        reason = f"the rope scaling {rope['rope_type']!r:.100} is not handled for {model.class_name}"
        raise unsupported(reason, f"These are: {', '.join(('default', *handled))}.")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise model.cannot(f"partial_rotary_factor {rope['partial_rotary_factor']}")
    # As transformers builds the model, a length beside the rope's settings replaces theirs.
    return {**rope, _ORIGINAL: model.fields.get(_ORIGINAL) or rope.get(_ORIGINAL)}


def _rope(model: TextModel) -> Metadata:
    rope = _rope_of(model, _FULL, model.architecture.rope_types)
    metadata: Metadata = {Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
    if _SLIDING in model.fields["rope_parameters"]:
        metadata[Keys.Rope.FREQ_BASE_SWA] = float(_rope_of(model, _SLIDING, ())["rope_theta"])
    if rope["rope_type"] == "linear":
        metadata |= {Keys.Rope.SCALING_TYPE: "linear", Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        if other := next((key for key, usual in _YARN.items() if rope.get(key) not in (None, usual)), None):
            raise model.cannot(f"the rope scaling 'yarn' with {other} {rope[other]}")
        original = int(rope[_ORIGINAL])
        factor = float(rope.get("factor") or model.fields["max_position_embeddings"] / original)
        metadata |= {Keys.Rope.SCALING_TYPE: "yarn", Keys.Rope.SCALING_FACTOR: factor}
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = original
    return metadata


def rope_tensors(model: TextModel) -> dict[str, LazyTensor]:
    """Llama 3 slows its slow rotations by `factor`, leaves the fast ones, and blends those between."""
    rope = _rope_of(model, _FULL, model.architecture.rope_types)
    if rope["rope_type"] != "llama3":
        return {}
    frequencies = float(rope["rope_theta"]) ** -(torch.arange(0, model.head_size, 2).double() / model.head_size)
    turns = frequencies * rope[_ORIGINAL] / math.tau
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
    return {"rope_freqs.weight": constant((kept + (1 - kept) / rope["factor"]).reciprocal().float())}


def _windows(model: TextModel) -> Metadata:
    period, layer_types = model.architecture.window_period, model.fields["layer_types"]
    assert period
    if layer_types != [_SLIDING if (layer + 1) % period else _FULL for layer in range(model.layers)]:
        raise model.cannot(f"layer_types other than one full layer after every {period - 1} with a sliding window")
    if _FULL not in layer_types:
        raise unsupported(f"llama.cpp cannot run a {model.class_name} of fewer than {period} layers")
    if not model.fields["sliding_window"]:
        raise model.cannot("no sliding_window")
    return {Keys.Attention.SLIDING_WINDOW: int(model.fields["sliding_window"])}


def _within_window(model: TextModel, findings: Findings) -> Metadata:
    """Where llama.cpp has no sliding window, it computes the same model for as long as the text fits into it."""
    window, fields = model.fields.get("sliding_window"), model.fields
    slides = fields["model_type"] == "mistral" or _SLIDING in (fields.get("layer_types") or ())
    if not (slides and window and window < fields["max_position_embeddings"]):
        return {}
    text = f"llama.cpp has no sliding window for {model.class_name}, so the file's context is that of the window"
    findings.warn("context_shortened", f"{text}: {window:,} tokens.")
    return {Keys.LLM.CONTEXT_LENGTH: int(window)}


def _caps(model: TextModel) -> Metadata:
    if model.architecture.arch not in (MODEL_ARCH.GEMMA2, MODEL_ARCH.GEMMA3):
        return {}
    keys = {
        "attn_logit_softcapping": Keys.LLM.ATTN_LOGIT_SOFTCAPPING,
        "final_logit_softcapping": Keys.LLM.FINAL_LOGIT_SOFTCAPPING,
    }
    absent = [field for field in keys if not model.fields.get(field)]
    if absent and model.architecture.arch == MODEL_ARCH.GEMMA2:
        raise model.cannot(f"no {absent[0]}")
    return {key: float(model.fields[field]) for field, key in keys.items() if field not in absent}
