"""Builds a config's model without weights, from transformers' own classes only."""

import json
import tempfile
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.generic import ContextManagers

# A config can name code or a repository of kernels. Neither changes a tensor, and neither may run.
_NEVER_FOLLOWED = {"auto_map", "configuration_files", "attn_implementation", "experts_implementation"}


@lru_cache(maxsize=4)
def configuration(text: str) -> Any:
    """By way of a file, since loading one does more than `from_dict`."""
    document = json.loads(
        text, object_hook=lambda fields: {key: fields[key] for key in fields if key.lstrip("_") not in _NEVER_FOLLOWED}
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(document))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def model_class(name: object) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


@lru_cache(maxsize=1)
def model(text: str, class_name: str, dtype: str) -> Any:
    cls, config = model_class(class_name), deepcopy(configuration(text))
    if not isinstance(config, cls.config_class):  # one tower of a composite model, which is loaded from its section
        sections = (getattr(config, key, None) for key in config.sub_configs)
        config = next((section for section in sections if isinstance(section, cls.config_class)), config)
    config._attn_implementation = "eager"
    with ContextManagers(cls.get_init_context(getattr(torch, dtype), False, False, False)):
        return cls(config)
