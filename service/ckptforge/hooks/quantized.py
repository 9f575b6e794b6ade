"""A QLoRA adapter has learned against its base's quantized values, so those are what it is merged into."""

import re
from collections.abc import Iterable
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.hooks.live import LiveModel
from ckptforge.hooks.origins import small_files_folder
from ckptforge.storage.file_names import CONFIG, MODELOPT_CONFIG

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


def dequantize_step(live: LiveModel | None, base: str, *, is_given: bool) -> dict[str, Any] | None:
    """None for a plain run on a plain base."""
    step: dict[str, Any] = {"op": "dequantize"}
    settings = live.quantization if live else {}
    if not (live and settings):
        return step if _is_stored_quantized(base) else None
    if settings.get("quant_method") == "bitsandbytes":
        return step if live.is_nested else step | {"loaded_as": _loaded_as(live, settings)}
    if live.was_quantized_on_loading and not (is_given or live.is_nested):
        message = f"The base was quantized by {settings.get('quant_method')} as it was loaded, which a job cannot redo."
        advice = 'Give the hook source={"base": ...}: that model saved quantized, or the 16-bit one if it will do.'
        raise ConversionError("unsupported_feature", f"{message} {advice}")
    return step | {"optional": is_given}


def _is_stored_quantized(base: str) -> bool:
    """A loader may have dequantized it, as transformers does where it has no kernels."""
    name = base.removeprefix("hf://").partition("@")[0] if base.startswith("hf://") else base
    folder = small_files_folder(name, may_download=False)
    if folder is None or not (folder / CONFIG).is_file():
        return False
    is_declared = re.search(rb'"quantization_config":\s*\{\s*"', (folder / CONFIG).read_bytes())
    return bool(is_declared) or (folder / MODELOPT_CONFIG).is_file()


def _loaded_as(live: LiveModel, settings: dict[str, Any]) -> dict[str, Any]:
    layers = live.layers()
    quantized = {name: layer for name, layer in layers.items() if type(layer).__module__.startswith("bitsandbytes")}
    match = _patterns(quantized, layers.keys() - quantized.keys())
    if settings.get("load_in_8bit"):
        return {"scheme": "int8", "match": match}
    states = (getattr(layer.weight, "quant_state", None) for layer in quantized.values())
    return {
        "scheme": settings["bnb_4bit_quant_type"],
        "match": match,
        "double_quant": settings["bnb_4bit_use_double_quant"],
        "dtype": next((str(state.dtype) for state in states if state), None),
    }


def _patterns(layers: Iterable[str], others: Iterable[str]) -> list[str]:
    """One for all the layers that differ only by number, unless some such were left plain."""
    mixed = {_NUMBER.sub("#", name) for name in others}
    names = (name if (folded := _NUMBER.sub("#", name)) in mixed else folded for name in layers)
    return [r"(^|\.)" + re.escape(name).replace(r"\#", r"\d+") + r"\.weight$" for name in dict.fromkeys(names)]
