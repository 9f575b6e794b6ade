"""Where a model's files say how it is quantized."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ckptforge.storage.file_names import CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG, QUANTIZER_CONFIGS
from ckptforge_workers.checkpoint import Checkpoint, Json

KEY = "quantization_config"
_KEYS = (KEY, "compression_config")  # compressed-tensors used the second at first


def _sections(config: Mapping[str, Any]) -> Iterator[Any]:
    waiting = [config]
    while waiting:
        yield (section := waiting.pop(0))
        waiting += [item for key, item in section.items() if isinstance(item, dict) and key not in _KEYS]


def _stated(config: Mapping[str, Any]) -> Json:
    stated = (section.get(key) for section in _sections(config) for key in _KEYS)
    return next((settings for settings in stated if settings and isinstance(settings, dict)), {})


def declared_by(checkpoint: Checkpoint) -> str | None:
    if _stated(checkpoint.config):
        return KEY
    return MODELOPT_CONFIG if MODELOPT_CONFIG in checkpoint.files else None


def settings_of(checkpoint: Checkpoint) -> Json:
    """With the `quant_method` that older files leave unsaid. Empty if nothing is declared."""
    settings = _stated(checkpoint.config)
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return {"quant_method": "bitsandbytes", **settings}
    if exported := checkpoint.json(MODELOPT_CONFIG):
        section = exported.get("quantization", exported)
        return {"quant_method": "modelopt", **(section if isinstance(section, dict) else {}), **settings}
    if beside := checkpoint.json(GPTQ_CONFIG):
        return {"quant_method": "gptq", **beside, **settings}
    return {"quant_method": "modelopt", **settings} if "quant_algo" in settings else settings


def config_undeclared(config: Mapping[str, Any]) -> Json:
    plain = deepcopy(dict(config))
    for section in _sections(plain):
        for key in (*_KEYS, "_pre_quantization_dtype"):
            section.pop(key, None)
    return plain


def undeclared(checkpoint: Checkpoint) -> Checkpoint:
    files = {name: file for name, file in checkpoint.files.items() if name not in QUANTIZER_CONFIGS}
    plain = replace(checkpoint, files=files)
    return plain.with_json(CONFIG, config_undeclared(checkpoint.config)) if CONFIG in files else plain
