"""Stacks sibling linear layers into one, and cuts such a layer apart."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import Fuse, Split
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.families import BY_HEAD
from ckptforge_workers.description.sections import section_of
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.pairing import Rows, require_bare, require_bias_fits, substitute
from ckptforge_workers.tensors import LazyTensor, zeros

_OLDER_KEYS = {"num_attention_heads": "n_head", "hidden_size": "n_embd"}
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_KEY_HEADS = ("kv_n_heads", "n_kv_heads", "n_head_kv", "num_kv_heads", "num_query_groups")


@implements(Fuse)
def fuse(checkpoint: Checkpoint, step: Fuse, context: StepContext) -> Checkpoint:
    tensors, rows, zeros_once = checkpoint.tensors, Rows(), cache(zeros)
    successors: dict[str, dict[str, LazyTensor]] = {}
    for parent in _parents_of(step.parts, tensors):
        weights = {f"{parent}{part}.weight": _weight(parent + part, tensors) for part in step.parts}
        biases = {f"{parent}{part}.bias": weight for part, weight in zip(step.parts, weights.values(), strict=True)}
        fused = {f"{parent}{step.into}.weight": rows.stack(weights)}
        if present := [tensors[name] for name in biases if name in tensors]:
            filled = {
                name: tensors.get(name) or zeros_once(weight.shape[:1], present[0].dtype)
                for name, weight in biases.items()
            }
            fused[f"{parent}{step.into}.bias"] = rows.stack(filled)
        successors |= {name: {} for name in (*weights, *biases)} | {next(iter(weights)): fused}
    return substitute(checkpoint, successors)


@implements(Split)
def split(checkpoint: Checkpoint, step: Split, context: StepContext) -> Checkpoint:
    tensors, rows = checkpoint.tensors, Rows()
    parents = _parents_of([step.fused], tensors)
    successors: dict[str, dict[str, LazyTensor]] = {}
    for parent in parents:
        module, section = parent + step.fused, section_of(checkpoint.config, parent, "text_config")
        config = section.fields
        by_head = section.model_type == "gpt_bigcode" and config.get("multi_query") is False
        if layout := BY_HEAD if by_head else section.traits.fused_layout:
            message = f"{section.model_type} stores {module} {layout}, so its rows cannot be cut in parts."
            raise ConversionError("unsupported_feature", message)
        sizes = _sizes(step, module, _weight(module, tensors).shape[0], config)
        for leaf in ("weight", "bias"):
            if whole := tensors.get(f"{module}.{leaf}"):
                names = [f"{parent}{part}.{leaf}" for part in step.parts]
                successors[f"{module}.{leaf}"] = dict(zip(names, rows.cut(whole, sizes), strict=True))
    return substitute(checkpoint, successors)


def _parents_of(modules: Sequence[str], tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Every prefix, with its dot, under which one of the modules is."""
    member = re.compile(rf"(.*\.|)({'|'.join(map(re.escape, modules))})\.(.+)")
    found = list(filter(None, map(member.fullmatch, tensors)))
    if not found:
        hint = did_you_mean(modules[0], {segment for name in tensors for segment in name.split(".")})
        raise NothingSelected(f"No module is named {' or '.join(modules)}.{hint} Names: {listing(tensors)}.")
    for match in found:
        require_bare(match[1] + match[2], [match[3]])
    return list(dict.fromkeys(match[1] for match in found))


def _weight(module: str, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
    weight = tensors.get(f"{module}.weight")
    if weight is None:
        message = f"{module}.weight is missing, and the step needs it. `ckptforge inspect` lists the names."
        raise ConversionError("tensor_not_found", message)
    if not weight.ndim:
        raise ConversionError("shape_mismatch", f"{module}.weight is a single number, and has no rows.")
    if bias := tensors.get(f"{module}.bias"):
        require_bias_fits(f"{module}.bias", bias, weight.shape[0])
    return weight


def _sizes(step: Split, module: str, rows: int, config: Mapping[str, Any]) -> list[int]:
    count = len(step.parts)
    if step.sizes:
        sizes, origin = step.sizes, "`sizes`"
    elif count == 3 and config.get("num_key_value_heads"):
        sizes, origin = _attention_sizes(config), "the config's head counts"
    elif count == 3 and _shares_key_heads(config):
        raise ConversionError("ambiguous_input", f"{module} has fewer key heads than query heads. Give `sizes`.")
    else:
        sizes, origin = [rows // count] * count, "equal shares"
    if sum(sizes) != rows:
        message = f"{module}.weight has {rows} rows, but {origin} make {' + '.join(map(str, sizes))} = {sum(sizes)}."
        raise ConversionError("shape_mismatch", f"{message} Give `sizes` that add up to {rows}.")
    return sizes


def _shares_key_heads(config: Mapping[str, Any]) -> bool:
    """By the words of configs that have no num_key_value_heads. DBRX's are in a section of their own."""
    attention = config.get("attn_config")
    fields = {**config, **(attention if isinstance(attention, dict) else {})}
    heads = [fields.get(key) for key in _QUERY_HEADS]
    is_multi_query = fields.get("multi_query") or fields.get("multi_query_attention")
    return bool(is_multi_query) or any(fields.get(key) not in (None, *heads) for key in _KEY_HEADS)


def _attention_sizes(config: Mapping[str, Any]) -> list[int]:
    def number(key: str) -> int:
        value = config.get(key, config.get(_OLDER_KEYS.get(key, key)))
        if type(value) is not int or value < 1:
            raise ConversionError("ambiguous_input", f"The config has no usable {key}. Give `sizes`.")
        return value

    heads, shared_heads = number("num_attention_heads"), number("num_key_value_heads")
    width = number("head_dim") if config.get("head_dim") else number("hidden_size") // heads
    return [heads * width, shared_heads * width, shared_heads * width]
