"""Factors on the 3-D parameters of a mixture of experts, which PEFT calls `target_parameters`."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.naming.adapter_config import AdapterConfig, is_listed
from ckptforge_workers.steps.lora.adapter import Product, Update
from ckptforge_workers.steps.lora.edits import Block
from ckptforge_workers.steps.lora.layers import block_of, misfit
from ckptforge_workers.steps.lora.values import Values
from ckptforge_workers.tensors import Shape

_DECLARED_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_MOST_PARAMETERS = 5  # of one module; each order of them is tried
_FIRST_PEFT_TO_SWAP = (0, 19)  # earlier releases take every parameter for [experts, in, out]
_B_LAYOUT, _STRIDED, _IN_RUNS = "lora_B_layout", "rank_major", "grouped_by_expert"  # Unsloth's words


class Parameter(NamedTuple):
    name: str  # as the adapter would call it
    place: str  # in the base
    shape: Shape


class Fitted(NamedTuple):
    update: Update
    parameter: Parameter
    orientations: set[bool]


def parameter_names(module: str, config: AdapterConfig) -> list[str]:
    """What the module's parameters may be called. The keys do not say."""
    leaves = dict.fromkeys((*_DECLARED_ORDER, *(target.rpartition(".")[2] for target in config.target_parameters)))
    return [f"{module}.{leaf}" for leaf in leaves]


def parameters_of(module: str, config: AdapterConfig, base: View, matches: Mapping[str, str]) -> list[Parameter]:
    places = {name: matches[name] for name in parameter_names(module, config) if name in matches}
    found = [Parameter(name, place, base.tensors[place].shape) for name, place in places.items()]
    return [parameter for parameter in found if len(parameter.shape) in (2, 3)]


def fit(updates: Sequence[Update], parameters: Sequence[Parameter], config: AdapterConfig) -> list[Fitted]:
    """Pair one module's updates with its parameters. PEFT wraps them in the module's order, the first innermost."""
    updates = sorted(updates, key=lambda update: -update.depth)
    module, listed = updates[0].module, config.target_parameters
    targeted = [parameter for parameter in parameters if not listed or is_listed(parameter.name, listed)]
    if len(updates) > len(targeted) or len(targeted) > _MOST_PARAMETERS:
        message = f"{module} has {len(updates)} pairs of factors, for {len(targeted)} parameters in target_parameters."
        raise ConversionError("tensor_not_found", f"{message} Check that the base and the config are the adapter's.")
    if listed and len(updates) < len(targeted):
        message = f"target_parameters has {listing(item.name for item in targeted)}, and not all of them have factors."
        raise ConversionError("incomplete_checkpoint", f"{message} Save the adapter again, whole.")
    pairings = [
        [Fitted(update, item, _orientations(update, item.shape)) for update, item in zip(updates, order, strict=True)]
        for order in permutations(targeted, len(updates))
    ]
    fitting = [pairing for pairing in pairings if all(fitted.orientations for fitted in pairing)]
    if not fitting:
        update, parameter, _ = next(fitted for fitted in pairings[0] if not fitted.orientations)
        raise misfit(update, parameter.name, parameter.shape)
    in_order = len(updates) == len(targeted) and all(item.name.endswith(_DECLARED_ORDER) for item in targeted)
    if len(fitting) > 1 and not (in_order and fitting[0] is pairings[0]):
        message = f"The factors of {module} fit {listing(item.name for item in targeted)} in more than one way."
        raise ConversionError("ambiguous_input", f"{message} Give an `adapter_config` with its target_parameters.")
    return fitting[0]


def _orientations(update: Update, shape: Shape) -> set[bool]:
    a, b, experts = update.a.shape, update.b.shape, shape[0] if len(shape) == 3 else 1
    if len(a) != 2 or len(b) != 2 or a[0] != b[1] or not experts or a[0] % experts:
        return set()
    return {transposed for transposed, matrix in ((False, (b[0], a[1])), (True, (a[1], b[0]))) if matrix == shape[-2:]}


def square_is_transposed(
    fitted: Sequence[Fitted], parameters: Sequence[Parameter], config: AdapterConfig, base: View
) -> bool:
    """For one module's parameters whose shapes do not tell."""
    if told := [item.orientations for item in fitted if len(item.orientations) == 1]:
        return True in told[0]
    release = tuple(map(int, re.findall(r"\d{1,9}", config.peft_version or "")[:2]))
    if config.peft_type and release < _FIRST_PEFT_TO_SWAP:
        return True
    if base.model and parameters[0].place in base.model.shapes:
        return parameters[0].place.rpartition(".")[0] in base.model.transposed_experts
    # If gate_up_proj or down_proj is square, then the other has more outputs than inputs.
    return any(parameter.shape[-2] < parameter.shape[-1] for parameter in parameters)


def rank_of(fitted: Fitted) -> int:
    shape = fitted.parameter.shape
    return fitted.update.a.shape[0] // (shape[0] if len(shape) == 3 else 1)


def b_is_in_runs(parameter: Parameter, config: AdapterConfig, findings: Findings) -> bool:
    """Unsloth once gave each expert a run of B's columns. The shapes are PEFT's, so only its own record can tell."""
    if len(parameter.shape) != 3:
        return False
    records: list[object] = [config.extras]
    for key in ("unsloth_fused_expert_lora", "parameters", parameter.name.rpartition(".")[2]):
        records.append(records[-1].get(key) if isinstance(records[-1], dict) else None)
    stated = (record.get(_B_LAYOUT) for record in reversed(records) if isinstance(record, dict))
    layout = next(filter(None, stated), None)
    if layout not in (None, _STRIDED, _IN_RUNS):
        message = f"The {_B_LAYOUT} of {parameter.name} is neither {_STRIDED} nor {_IN_RUNS}."
        raise ConversionError("unsupported_feature", f"{message} Merge it with the library that trained it.")
    if layout is None and "unsloth" in repr(config).lower():
        message = "The adapter's config mentions Unsloth, whose older releases order the experts' lora_B unlike PEFT."
        advice = f"Set {_B_LAYOUT} in it to {_IN_RUNS} if one of those trained it, and else to {_STRIDED}."
        findings.refuse("expert_order", f"{message} {advice}")
    return layout == _IN_RUNS


def blocks_of(fitted: Fitted, values: Values, transposed: bool, in_runs: bool) -> list[Block]:
    """Each expert has a run of A's rows, and in PEFT every E-th of B's columns."""
    a, b, rank = values[fitted.update.a], values[fitted.update.b], rank_of(fitted)
    experts = len(a) // rank
    columns = b.chunk(experts, dim=1) if in_runs else [b[:, expert::experts] for expert in range(experts)]
    return [block_of(Product(*own, rank), transposed) for own in zip(a.chunk(experts), columns, strict=True)]
