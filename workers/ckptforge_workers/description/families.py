"""What transformers does not declare about a model type. Every other fact comes from its description."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from ckptforge_workers.description.fields import text_sections


class Traits(NamedTuple):
    norm_offset: int | None = None  # what is added to an RMSNorm's weight to get its scale, where it can be folded
    fused_layout: str | None = None  # of fused weights that are not one part's rows after another's
    counts_from_padding_row: bool = False  # any other position table with a padding row has its positions after it
    any_grid: bool = False  # the others take a table's side to be the root of its length
    antialiased: bool = False  # as it resizes its own position table
    splits_quantized_experts: bool = False  # as it is loaded with bitsandbytes or compressed-tensors
    own_linear_class: bool = False  # its layers are of a subclass of torch's
    unloadable_as: tuple[str, ...] = ()  # schemes in which transformers cannot load or run it
    experts_unloadable_as: tuple[str, ...] = ()  # the same, but only if its experts are quantized
    images: Literal["several", "tiled", "sized"] | None = None  # an axis of them or of tiles, or with their sizes
    audio_shape: Callable[[Any], tuple[int, int]] | None = None  # of its features, from its config


BY_HEAD = "interleaved head by head"
_INTERLEAVING = "gpt_neox gpt_neox_japanese bloom RefinedWeb RefinedWebModel persimmon internlm2 codegen deberta"
_FAMILIES = {
    "llama mistral qwen2 qwen3 phi3": Traits(norm_offset=0),
    "gemma gemma2 gemma3_text": Traits(norm_offset=1),
    "gpt2 openai-gpt imagegpt decision_transformer jais btlm": Traits(fused_layout="transposed"),
    f"{_INTERLEAVING} phi3small minimax": Traits(fused_layout=BY_HEAD),
    "falcon": Traits(fused_layout=BY_HEAD, own_linear_class=True),
    "ctrl hy_v4 hy_v4_vl": Traits(unloadable_as=("fp8_dynamic",)),
    "ergo inkling2 inkling2_text inkling2_loop inkling2_loop_text unlimited_ocr": Traits(unloadable_as=("fp8_block",)),
    "lfm2_moe nemotron_h nemotron_h_omni nllb-moe switch_transformers": Traits(experts_unloadable_as=("fp8_block",)),
    "llama4_text": Traits(splits_quantized_experts=True),
    "lxmert": Traits(counts_from_padding_row=True),
    "vit deit timm_wrapper": Traits(any_grid=True),
    "dinov2_with_registers": Traits(antialiased=True),
    "idefics2 idefics3 smolvlm": Traits(images="several"),
    "llava_next llava_onevision": Traits(images="tiled"),
    "pixtral": Traits(images="sized"),
    "whisper": Traits(audio_shape=lambda config: (config.num_mel_bins, 2 * config.max_source_positions)),
    "audio-spectrogram-transformer": Traits(audio_shape=lambda config: (config.max_length, config.num_mel_bins)),
}
TRAITS = {model_type: traits for types, traits in _FAMILIES.items() for model_type in types.split()}


def traits_of(model_type: object) -> Traits:
    return TRAITS.get(str(model_type), Traits())


def text_traits(config: Mapping[str, Any]) -> Traits:
    return traits_of(text_sections(config)[0].get("model_type"))
