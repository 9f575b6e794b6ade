"""How transformers' in-memory names differ from those that `save_pretrained` writes, by `model_type`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# A fused parameter, and the modules that each expert's rows are stored as, in order.
ExpertLayout = Mapping[str, tuple[str, ...]]
_NUMBERED: ExpertLayout = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
_NAMED: ExpertLayout = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_UNGATED: ExpertLayout = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
EXPERT_LAYOUTS = (_NUMBERED, _NAMED, _UNGATED)

# From memory to disk, applied in order. Each starts at a segment's start, and leaves a disk name alone.
Renames = tuple[tuple[str, str], ...]


class Family(NamedTuple):
    renames: Renames = ()
    experts: ExpertLayout | None = None


def _composite(*towers: str, text: str = "language_model") -> Family:
    return Family(
        (
            (rf"^model\.{text}\.(?!model\.|lm_head\.)", f"{text}.model."),
            (r"^lm_head\.", f"{text}.lm_head."),
            (rf"^model\.(?=({'|'.join(towers)})\b)", ""),
        )
    )


def _attention(inner: str) -> Renames:
    projections = {"q_proj": "query", "k_proj": "key", "v_proj": "value"}
    renames = tuple((rf"attention\.{short}\.", f"attention.{inner}.{long}.") for short, long in projections.items())
    return (*renames, (r"attention\.o_proj\.", "attention.output.dense."))


_BERT_MLP: Renames = ((r"mlp\.fc1\.", "intermediate.dense."), (r"mlp\.fc2\.", "output.dense."))
_VIT: Renames = ((r"layers\.(?=\d)", "encoder.layer."), *_attention("attention"), *_BERT_MLP)
_SWIN_BIAS = (r"attention\.relative_position_bias\.", "attention.self.")
_SPARSE_BLOCK: Renames = ((r"mlp\.(?=experts\.|gate\.|router\.|e_score)", "block_sparse_moe."),)
_GRANITE: Renames = (
    (r"block_sparse_moe\.experts\.gate_up_proj$", "block_sparse_moe.input_linear.weight"),
    (r"block_sparse_moe\.experts\.down_proj$", "block_sparse_moe.output_linear.weight"),
    (r"block_sparse_moe\.router\.weight$", "block_sparse_moe.router.layer.weight"),
)
_PROJECTOR = "multi_modal_projector"

_TABLE = {
    "gpt_neox": Family(((r"^lm_head\.", "embed_out."),)),
    "llava llava_next llava_next_video llava_onevision vipllava paligemma gemma3 mistral3 internvl aya_vision "
    "got_ocr2": _composite("vision_tower", _PROJECTOR, "image_newline"),
    "video_llava": _composite("image_tower", "video_tower", _PROJECTOR),
    "mllama": _composite("vision_model", _PROJECTOR),
    "fuyu": _composite("vision_embed_tokens"),
    "qwen2_audio voxtral audioflamingo3 glmasr": _composite("audio_tower", _PROJECTOR),
    "granite_speech": _composite("encoder", "projector"),
    "emu3": _composite("vqmodel", text="text_model"),
    "qwen2_vl qwen2_5_vl": Family(((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual."))),
    "vit deit ijepa vit_mae vit_msn vivit audio-spectrogram-transformer": Family(_VIT),
    "dinov2 dinov2_with_registers": Family(_attention("attention")),
    "swin": Family((*_attention("self"), _SWIN_BIAS, *_BERT_MLP)),
    "mixtral minimax minimax_m2": Family(_SPARSE_BLOCK, _NUMBERED),
    "phimoe": Family((*_SPARSE_BLOCK, (r"router\.weight$", "gate.weight")), _NUMBERED),
    "lfm2_moe": Family(experts=_NUMBERED),
    "qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe "
    "glm4_moe_lite glm_moe_dsa glm4v_moe olmoe flex_olmo dots1 afmoe hunyuan_v1_moe longcat_flash solar_open "
    "cohere2_moe jamba": Family(experts=_NAMED),
    "ernie4_5_moe": Family(((r"mlp\.gate\.moe_statics\.", "mlp.moe_statics."),), _NAMED),
    "exaone_moe": Family(((r"mlp\.gate\.e_score", "mlp.e_score"),), _NAMED),
    "nemotron_h": Family(((r"^model\.", "backbone."),), _UNGATED),
    "granitemoe granitemoeshared granitemoehybrid": Family(_GRANITE),
}
FAMILIES = {model_type: family for types, family in _TABLE.items() for model_type in types.split()}

# Older releases wrote these, for any model. They still load, but are no longer written.
_LEGACY: Renames = (
    (r"LayerNorm\.gamma$", "LayerNorm.weight"),
    (r"LayerNorm\.beta$", "LayerNorm.bias"),
    (r"weight_g$", "parametrizations.weight.original0"),
    (r"weight_v$", "parametrizations.weight.original1"),
    (r"(vision_tower|image_tower|video_tower|vision_model)\.vision_model\.", r"\1."),
)


def _renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(rf"(?<![^.]){pattern}", replacement, name, count=1)
    return name


def model_types(config: Mapping[str, Any]) -> list[str]:
    """The model's type, then its text model's."""
    sections = (section for section in (config, config.get("text_config")) if isinstance(section, Mapping))
    return [kind for section in sections if isinstance(kind := section.get("model_type"), str)]


class Spelling:
    """The renames of the model that a config describes. With no config, or an unknown type, there are none."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        families = [FAMILIES[kind] for kind in model_types(config) if kind in FAMILIES]
        self._renames = tuple(rename for family in families for rename in family.renames)
        self.experts = next((family.experts for family in families if family.experts), None)

    def on_disk(self, name: str) -> str:
        return _renamed(name, self._renames)

    def canonical(self, name: str) -> str:
        """Equal for every spelling of one tensor."""
        return _renamed(self.on_disk(name), _LEGACY)
