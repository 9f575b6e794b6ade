"""What `from_pretrained` would do with named tensors, and what `save_pretrained` would write."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping

from ckptforge_workers.description.helper import tracing

Shapes = Mapping[str, list[int]]


def _live_shapes(model: Any) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items() if hasattr(tensor, "shape")}


def stored_shapes(model: Any) -> dict[str, list[int]]:
    live: dict[str, Any] = {name: tracing.source(name, shape) for name, shape in _live_shapes(model).items()}
    return {name: list(tensor.shape) for name, tensor in core.revert_weight_conversion(model, live).items()}


def in_float32(model: Any, dtype: str) -> list[str]:
    """Of a model that is built in `dtype`, what its code or its class's plan has in float32."""
    plan = list(model._get_dtype_plan(getattr(torch, dtype)))
    planned, _, _ = core.build_glob_alternation(plan)
    dtypes = {name: getattr(tensor, "dtype", None) for name, tensor in model.state_dict().items()}
    return [name for name in dtypes if dtypes[name] == torch.float32 or (plan and planned.search(name))]


def cuts_weights(model: Any) -> bool:
    """Whether its loader has a rule that makes several layers' weights of one, used or not."""
    return any(
        len(rule.target_patterns) > 1
        and all(source.endswith(".weight") for source in rule._original_source_patterns)
        and not any(operation.supports_many_to_many for operation in rule.operations)
        for rule in get_model_conversion_mapping(model)
        if isinstance(rule, core.WeightConverter)
    )


def _routes(model: Any, names: Iterable[str], live: dict[str, Any]) -> Iterator[tuple[str, str, Any, str | None]]:
    """Each name, the name that it is loaded under, and the converter and pattern that take it there, if any."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, core.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, core.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name in sorted(names, key=core.dot_natural_key):
        target, pattern = core.rename_source_key(name, renamings, converters, model.base_model_prefix, live)
        if target not in live and name in live:
            target, pattern = core.rename_source_key(name, [], [], model.base_model_prefix, live)
        yield name, target, by_pattern.get(pattern or ""), pattern


def renames(model: Any, names: list[str]) -> dict[str, str]:
    """Those of the names that are loaded with no change but to the name."""
    live = _live_shapes(model)
    return {
        name: target for name, target, converter, _ in _routes(model, names, live) if target in live and not converter
    }


def placement(model: Any, shapes: Shapes) -> dict[str, Any]:
    live = _live_shapes(model)
    renamed, unplaced = {}, {}
    groups: dict[str, list[tuple[str, Any, str | None]]] = {}
    for name, target, converter, pattern in _routes(model, shapes, live):
        if target not in live:
            unplaced[name] = target
        elif converter:
            groups.setdefault(target, []).append((name, converter, pattern))
        else:
            renamed[name] = target
    report = SimpleNamespace(missing_keys=set(), unexpected_keys=set(unplaced.values()))
    model._adjust_missing_and_unexpected_keys(report)
    return {
        "renames": renamed,
        "conversions": [_converted(model, target, group, shapes) for target, group in groups.items()],
        "unplaced": unplaced,
        "ignored": [name for name, target in unplaced.items() if target not in report.unexpected_keys],
    }


def _converted(model: Any, target: str, group: list[tuple[str, Any, str | None]], shapes: Shapes) -> dict[str, Any]:
    converter = deepcopy(group[0][1])
    for name, _, pattern in group:
        converter.add_tensor(target, name, pattern, tracing.source(name, shapes[name]))
    try:
        made = converter.convert(target, model=model, config=model.config)
        return tracing.program({name: item[0] if isinstance(item, list) else item for name, item in made.items()})
    except Exception as error:
        sources = [name for name, _, _ in group]
        unmapped = isinstance(error, NotImplementedError)
        return {"target": target, "sources": sources, "fault": str(error)[:200], "unmapped": unmapped}
