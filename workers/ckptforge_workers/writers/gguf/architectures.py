"""The models that can be written, and what llama.cpp's code for each of them can and cannot do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gguf import MODEL_ARCH

from ckptforge.errors import ConversionError
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.description.model import family_of
from ckptforge_workers.description.view import View
from ckptforge_workers.quantization import quantized_by


class Architecture(NamedTuple):
    arch: MODEL_ARCH
    fixed: Mapping[str, tuple[Any, ...]]  # settings that llama.cpp cannot be told, with the values that it computes
    rope_types: tuple[str, ...] = ()  # besides the default
    rotates_neighbours: bool = False  # transformers rotates the two halves of a head against each other
    may_untie: bool = True
    window_period: int | None = None  # of so many layers, all but the last have a sliding window
    layers_of_27b: int | None = None  # llama.cpp tells that size by its layers, and scales its attention otherwise


_SILU = {"hidden_act": ("silu", "swish")}
_GELU = ("gelu_pytorch_tanh", "gelu_new")
_GEMMA = {"attention_bias": (False,), "use_bidirectional_attention": (False, None)}
_LLAMA = Architecture(MODEL_ARCH.LLAMA, _SILU, ("linear", "yarn", "llama3"), rotates_neighbours=True)
_GEMMA3 = Architecture(
    MODEL_ARCH.GEMMA3,
    {**_GEMMA, "hidden_activation": _GELU, "attn_logit_softcapping": (None,)},
    ("linear",),
    window_period=6,
    layers_of_27b=62,
)
ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": Architecture(MODEL_ARCH.QWEN2, _SILU, ("linear", "yarn")),
    "Qwen3ForCausalLM": Architecture(MODEL_ARCH.QWEN3, {**_SILU, "attention_bias": (False,)}, ("linear", "yarn")),
    "GemmaForCausalLM": Architecture(MODEL_ARCH.GEMMA, {**_GEMMA, "hidden_act": _GELU}, may_untie=False),
    "Gemma2ForCausalLM": Architecture(
        MODEL_ARCH.GEMMA2, {**_GEMMA, "hidden_activation": _GELU}, may_untie=False, window_period=2, layers_of_27b=46
    ),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3._replace(fixed={**_GEMMA3.fixed, "final_logit_softcapping": (None,)}),
}


@dataclass(frozen=True)
class TextModel:
    class_name: str
    architecture: Architecture
    fields: Mapping[str, Any]  # of its part of the config, with the defaults

    @property
    def layers(self) -> int:
        return int(self.fields["num_hidden_layers"])

    @property
    def heads(self) -> int:
        return int(self.fields["num_attention_heads"])

    @property
    def head_size(self) -> int:
        return int(self.fields.get("head_dim") or self.fields["hidden_size"] // self.heads)

    def cannot(self, what: str) -> ConversionError:
        return unsupported(f"this {self.class_name} has {what}, which llama.cpp would not compute as transformers does")


def unsupported(reason: str, advice: str = "") -> ConversionError:
    return ConversionError("unsupported_feature", f"GGUF cannot be written: {reason}. {advice}".strip())


def text_model(view: View) -> TextModel:
    config = view.checkpoint.config
    if evidence := quantized_by(view.checkpoint):
        advice = "Put a `dequantize` step first, and choose the file's type with the output's `quantization`."
        raise unsupported(f"the weights are quantized already ({evidence})", advice)
    if CONFIG not in view.checkpoint.files:
        message = f"A GGUF file holds the model's settings, and the source has no {CONFIG}."
        raise ConversionError("incomplete_checkpoint", f"{message} Put it beside the source, or give a `base`.")
    name = view.model.class_name if view.model else f"{config.get('architectures') or config.get('model_type')!r:.100}"
    if view.model is None or name not in ARCHITECTURES:
        reason = f" ({view.undescribed.reason})" if view.undescribed else ""
        raise unsupported(f"the architecture {name} is not handled{reason}", f"These are: {', '.join(ARCHITECTURES)}.")
    if "AutoModel" in str(config.get("auto_map")):
        advice = f"If it computes as {name} does, set auto_map to null with set_config."
        raise unsupported("the config's auto_map names custom code, which llama.cpp does not run", advice)
    fields = family_of(view.model.config).fields
    is_composite = any(part.endswith("language_model") for part in view.model.parts)
    model = TextModel(name, ARCHITECTURES[name], fields["text_config"] if is_composite else fields)
    for key, values in {**model.architecture.fixed, "is_causal": (True, None)}.items():
        if model.fields.get(key) not in values:
            raise model.cannot(f"{key} {model.fields.get(key)!r:.100}")
    if model.architecture.arch == MODEL_ARCH.QWEN2 and model.head_size * model.heads != model.fields["hidden_size"]:
        raise model.cannot(f"head_dim {model.head_size}")
    return model
