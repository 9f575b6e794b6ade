"""The options that a run recorded, and whether a config describes the model that they make."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge_workers.description.sections import as_count
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.readers.megatron.families import Architecture
from ckptforge_workers.readers.torch_save.pickles import Stub

# Megatron-LM's command line, its TransformerConfig and Megatron-Bridge each have their own word for some.
_SPELLINGS = {
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "gated_linear_unit": "swiglu",
    "norm_epsilon": "layernorm_epsilon",
    "num_moe_experts": "num_experts",
    "rotary_scaling_factor": "yarn_rotary_scaling_factor",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "use_rope_scaling": "rope_scaling",
}
# These make a model that none of the families is, unless they are unset or have one of these values.
_ORDINARY: dict[str, tuple[object, ...]] = {
    "activation_func_clamp_value": (),
    "activation_func_tanh_clamp_scale": (),
    "activation_func_tanh_clamp_scale_linear": (),
    "apply_residual_connection_post_layernorm": (False,),
    "attention_output_gate": (False,),
    "attn_logit_softcapping": (),
    "experimental_attention_variant": (),
    "expert_gtp_weight_remat_size": (1,),
    "glu_linear_offset": (0,),
    "gtp_weight_remat_size": (1,),
    "moe_apply_probs_on_input": (False,),
    "moe_extended_tp": (False,),
    "moe_latent_size": (),
    "moe_mlp_glu_interleave_size": (),
    "moe_router_enable_expert_bias": (False,),
    "moe_router_num_groups": (0, 1),
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "moe_shared_expert_intermediate_size": (0,),
    "moe_shortcut_connection": (False,),
    "multi_latent_attention": (False,),
    "no_rope_freq": (),
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope", "yarn"),
    "qk_l2_norm": (False,),
    "rotary_percent": (1,),
    "softmax_type": ("vanilla",),
    "swiglu": (True,),
    "use_legacy_models": (False,),
    "use_mup": (False,),
}
PARALLEL_SIZES = {
    "tensor_parallel": "tensor_model_parallel_size",
    "pipeline_parallel": "pipeline_model_parallel_size",
    "virtual_stages": "virtual_pipeline_model_parallel_size",
    "expert_parallel": "expert_model_parallel_size",
    "expert_tensor_parallel": "expert_tensor_parallel_size",
}


class Options:
    """Empty where a trainer recorded none. `recorded` is a dict, or a pickled Namespace."""

    def __init__(self, recorded: object, where: str) -> None:
        self._where = where
        given = recorded.state if isinstance(recorded, Stub) else recorded
        self._values: dict[Any, Any] = dict(given) if isinstance(given, dict) else {}
        for other, usual in _SPELLINGS.items():
            if other in self._values and not self.get(usual):
                self._values[usual] = self.get(usual) if self.get(other) is None else self.get(other)
        if self.get("seq_len_interpolation_factor") is None and "seq_len_interpolation_factor" in self._values:
            self._values["seq_len_interpolation_factor"] = 1
        if self.get("scale_factor") and self.get("old_context_len"):  # Llama 3.1 in NeMo and early Megatron-Bridge
            self._values |= {"rope_scaling": True, "rope_scaling_factor": self.get("scale_factor")}
        function = self.get("activation_func")  # which a YAML file gives by its import path
        path = function.get("_target_") if isinstance(function, dict) else None
        self._values |= {"activation": path.rpartition(".")[2]} if isinstance(path, str) else {}
        if self.get("group_query_attention") is False:  # which leaves num_query_groups at a meaningless 1
            self._values["num_query_groups"] = self.get("num_attention_heads")

    def __bool__(self) -> bool:
        return bool(self._values)

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def count(self, name: str) -> int | None:
        return as_count(self.get(name))

    @property
    def ties_head(self) -> bool | None:
        untied = self.get("untie_embeddings_and_output_weights")
        tied = not untied if isinstance(untied, bool) else self.get("share_embeddings_and_output_weights")
        return tied if isinstance(tied, bool) else None

    @property
    def parallel_sizes(self) -> dict[str, int]:
        sizes = {fact: size for fact, name in PARALLEL_SIZES.items() if (size := self.count(name))}
        return {fact: size for fact, size in sizes.items() if self.count("num_experts") or "expert" not in fact}

    def require_ordinary(self) -> None:
        unusual = [name for name, values in _ORDINARY.items() if self.get(name) not in (None, *values)]
        if self.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):  # it also weighs the experts
            unusual.append("moe_router_load_balancing_type")
        if unusual:
            settings = ", ".join(f"{name}={_shown(self.get(name))}" for name in unusual)
            message = f"{self._where} was trained with {settings}, which gives its tensors another meaning"
            raise ConversionError("unsupported_feature", f"{message} than transformers would. Use Megatron-Bridge.")

    def require_sizes_of(self, model: Architecture) -> None:
        """Wrong numbers of heads can fit every shape."""
        sizes = {
            "num_attention_heads": (model.heads, "attention heads"),
            "num_query_groups": (model.groups, "key-value heads"),
            "kv_channels": (model.head_size, "channels in a head"),
            "num_layers": (model.layers, "layers"),
            "num_experts": (model.experts or 0, "experts"),
        }
        for name, (size, what) in sizes.items():
            if self.count(name) not in (None, size):
                message = f"{self._where} was trained with {self.count(name)} {what} ({name}), and the config has"
                raise ConversionError("shape_mismatch", f"{message} {size}. Give the config of the model that it is.")

    def doubts_about(self, model: Architecture) -> Iterator[Finding]:
        """No shape shows these. They may have been changed on purpose, as for a longer context."""
        for name, wanted, field in self._settings_of(model):
            if (value := self.get(name)) is not None and not _is_same(value, wanted):
                message = f"{self._where} was trained with {name}={_shown(value)}, and the config's {field} means"
                advice = "That family has no such field." if field in model.family.ignored else "Correct the config."
                yield doubt("other_config", f"{message} {_shown(wanted)}. {advice}")
        if not self._has_window_of(model):
            message = f"{self._where} was trained with window_size={_shown(self.get('window_size'))}, and the config's"
            window = _shown(model.fields.get("sliding_window"))
            yield doubt("other_config", f"{message} sliding_window is {window}, or is for other layers. Correct it.")

    def _settings_of(self, model: Architecture) -> Iterator[tuple[str, object, str]]:
        """An option, the value that the config asks of it, and the field that does."""
        fields = model.fields
        rope = fields.get("rope_parameters")
        rope = rope if isinstance(rope, Mapping) else {}
        kind = rope.get("rope_type")
        yield "layernorm_epsilon", fields.get("rms_norm_eps"), "rms_norm_eps"
        yield "swiglu", fields.get("hidden_act") in ("silu", "swish"), "hidden_act"
        if self.get("activation") not in ("silu", "swiglu"):  # a gate alone does not make it SwiGLU
            yield "activation", fields.get("hidden_act"), "hidden_act"
        yield "softmax_scale", model.head_size**-0.5, "head_dim"
        yield "rotary_base", rope.get("rope_theta"), "rope_theta"
        yield "seq_len_interpolation_factor", rope.get("factor") if kind == "linear" else 1, "rope scaling"
        if isinstance(self.get("rope_scaling"), bool):  # some trainers keep transformers' own dict there
            yield "rope_scaling", kind == "llama3", "rope scaling"
        if self.get("rope_scaling") is True and kind == "llama3":
            yield "rope_scaling_factor", rope.get("factor"), "rope scaling"
        yield "position_embedding_type", "yarn" if kind == "yarn" else "rope", "rope scaling"
        if self.get("position_embedding_type") == kind == "yarn":
            yield "yarn_rotary_scaling_factor", rope.get("factor"), "rope scaling"
            yield "yarn_original_max_position_embeddings", rope.get("original_max_position_embeddings"), "rope scaling"
            yield "yarn_beta_fast", rope.get("beta_fast") or 32, "rope scaling"
            yield "yarn_beta_slow", rope.get("beta_slow") or 1, "rope scaling"
        if model.experts:
            yield "moe_router_topk", fields.get("num_experts_per_tok"), "num_experts_per_tok"
            yield "moe_router_pre_softmax", not fields.get("norm_topk_prob", True), "norm_topk_prob"

    def _has_window_of(self, model: Architecture) -> bool:
        """Windows that are as long as the run's sequences are all the same to it."""
        length, window = self.count("seq_length"), self.get("window_size")
        if length is None or "window_size" not in self._values:
            return True
        ours = as_count(window[0]) if isinstance(window, list | tuple) and window else None
        spans = (
            (theirs or length, (self._slides(layer) and ours) or length) for layer, theirs in enumerate(model.windows)
        )
        # Megatron does not count a token's own position, and not everybody who sets the option knows that.
        return all(min(wanted, length) - min(trained, length) in (0, 1) for wanted, trained in spans)

    def _slides(self, layer: int) -> bool:
        pattern = self.get("window_attn_skip_freq")
        if isinstance(pattern, list):
            return any(pattern[layer : layer + 1])
        return not (every := as_count(pattern)) or (layer + 1) % every > 0


def _is_same(value: object, wanted: object) -> bool:
    if isinstance(value, float) and isinstance(wanted, int | float):
        return math.isclose(value, wanted, rel_tol=1e-6)
    return value == wanted


def _shown(value: object) -> str:
    if isinstance(value, list | tuple) and all(isinstance(item, int | str) for item in value):
        return str(list(value[:4]))[:100]
    return str(value)[:100] if isinstance(value, int | float | str | None) else type(value).__name__
