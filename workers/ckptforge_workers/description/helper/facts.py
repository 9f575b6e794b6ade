"""What a config and its model declare."""

import inspect
import json
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto
from transformers.pytorch_utils import Conv1D

from ckptforge_workers.description.helper.building import model_class

# Where tensors fit several classes equally well, the first of these is meant.
_LIKELIEST = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SEQUENCE_CLASSIFICATION")
# A model runs as trained without these: a counter, and a vector that only masks inputs in training.
_IDLE = re.compile(r"(^|\.)(num_batches_tracked|masked_spec_embed)$")
_SPARE_POOLER = re.compile(r"(encoder\.)?pooler\.")  # of a bare encoder, which may be built without one
_OWN_WEIGHT = re.compile(r"self\.([\w.]+\.weight)\b(?!\.device)")


def of_config(config: Any) -> dict[str, Any]:
    tasks = {}
    for table, classes in vars(modeling_auto).items():
        if (task := re.fullmatch(r"MODEL_(?:FOR_(\w+)_)?MAPPING_NAMES", table)) and config.model_type in classes:
            names = classes[config.model_type]
            tasks[task[1] or "BASE"] = [names] if isinstance(names, str) else list(names)
    order = sorted(tasks, key=lambda task: (task == "PRETRAINING", (*_LIKELIEST, task).index(task)))
    if "MASKED_LM" in tasks and not getattr(config, "is_decoder", False):
        order.sort(key=lambda task: task == "CAUSAL_LM")
    named = config.architectures if isinstance(config.architectures, list) else []
    package = import_module(f"transformers.models.{configuration_auto.model_type_to_module_name(config.model_type)}")
    unlisted = [
        name
        for name in sorted(dir(package))
        if re.search(r"(?<!PreTrained)Model(With\w+)?$|For[A-Z]", name)
        and getattr(model_class(name), "config_class", None) is type(config)
    ]
    return {
        "named": next(filter(model_class, named), None),
        "classes": list(
            filter(model_class, dict.fromkeys([*(name for task in order for name in tasks[task]), *unlisted]))
        ),
        "tasks": {task: names[0] for task, names in tasks.items()},
        "fields": json.loads(json.dumps(config.to_dict(), default=str)),
        "aliases": config.attribute_map,
        "extra_files": list(getattr(type(config), "extra_files", None) or ()),
    }


def of_model(model: Any) -> dict[str, Any]:
    state = {name: item for name, item in model.state_dict(keep_vars=True).items() if isinstance(item, torch.Tensor)}
    modules = dict(model.named_modules(remove_duplicate=False))
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    ties = {target: source for target, source in declared.items() if target in state and source in state}
    first_names: dict[int, str] = {}
    shared = {name: first for name in state if (first := first_names.setdefault(id(state[name]), name)) != name}
    head, ignored = _weight_of(model, "get_output_embeddings", state), model._keys_to_ignore_on_load_missing or ()
    exact = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in state.items()},
        "ties": ties,
        "shared": shared,
        "buffers": [name for name, tensor in state.items() if not isinstance(tensor, torch.nn.Parameter)],
        "optional": [
            name
            for name in state
            if _IDLE.search(name)
            or (_SPARE_POOLER.match(name) and "Classification" not in type(model).__name__)
            or (name != head and any(re.search(pattern, name) for pattern in ignored))
        ],
        "inputs_first": [f"{name}.weight" for name, module in modules.items() if isinstance(module, Conv1D)],
        "linears": [f"{name}.weight" for name, module in modules.items() if type(module) is torch.nn.Linear],
        "in_float32": [name for name in state if any(re.search(rf"(^|\.){part}($|\.)", name) for part in exact)],
        "transposed_experts": [name for name, module in modules.items() if getattr(module, "is_transposed", False)],
        "tables": {
            f"{name}.weight": module.padding_idx
            for name, module in modules.items()
            if isinstance(module, torch.nn.Embedding) or (hasattr(module, "padding_idx") and hasattr(module, "weight"))
        },
        "prefix": model.base_model_prefix,
        "parts": [name for name, module in modules.items() if name and isinstance(module, PreTrainedModel)],
        "embedding": _weight_of(model, "get_input_embeddings", state),
        "head": head,
        "runs_by_tie": any(map(_runs_by_tie, {type(part) for part in modules.values() if hasattr(part, "config")})),
    }


def _weight_of(model: Any, getter: str, state: dict[str, torch.Tensor]) -> str | None:
    with suppress(Exception):  # models without tokens fail here in many ways
        weight = getattr(model, getter)().weight
        return next((name for name, tensor in state.items() if tensor is weight and tensor.ndim == 2), None)
    return None


def read_directly(model: Any) -> list[str]:
    """The weights that a module's code looks at as it runs, besides calling their layers."""
    modules = dict(model.named_modules(remove_duplicate=False))
    by_class = {cls: _weights_read(cls) for cls in set(map(type, modules.values()))}
    return [f"{name}.{weight}".lstrip(".") for name, module in modules.items() for weight in by_class[type(module)]]


def _weights_read(cls: type) -> list[str]:
    methods = [
        method
        for name, method in vars(cls).items()
        if inspect.isfunction(method) and cls.__module__.startswith("transformers.") and "init" not in name
    ]
    return sorted({weight for method in methods for weight in _OWN_WEIGHT.findall(inspect.getsource(method))})


def _runs_by_tie(cls: Any) -> bool:
    """Whether the setting also changes the arithmetic, as where T5's kin scale their logits by it."""
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return code is not None and "tie_word_embeddings" in (*code.co_names, *code.co_consts)
