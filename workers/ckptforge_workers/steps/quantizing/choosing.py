"""Which weights `quantize` takes, and which modules the config must then list as plain."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.description.families import text_traits
from ckptforge_workers.description.model import Model
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.quantization.schemes.records import Scheme
from ckptforge_workers.steps.context import select

_WEIGHT = ".weight"
_SENSITIVE = re.compile(
    r"""router | (^|\.)(gate|shared_expert_gate)\.
    | vision | visual | image | audio | projector | connector  # those that lie within a language model
    | \.in_proj_(a|b|ba)\.  # linear attention's gates, with a row for each head, which few kernels take
    | weight.*\.weight$  # transformers looks for a weight's parts after the first "weight" in its name
    """,
    re.VERBOSE,
)
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.\d+\..*")
_EXPERTS = re.compile(r".*?\.experts(?=\.)")
_BY_CONVENTION = re.compile(r"\.(q|k|v|o|qkv|gate|up|down|gate_up)_proj\.weight$")
# vLLM runs each of these sets as one layer.
_FUSED_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("in_proj_qkv", "in_proj_z"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)
_FIRST_OF_SET = {name: names[0] for names in _FUSED_SETS for name in names}


class Choice(NamedTuple):
    weights: list[str]  # by the checkpoint's names
    inputs_first: set[str]  # of those
    plain_modules: list[str]  # by their names in memory and, for loaders that go by those, as stored


def choose(view: View, scheme: Scheme, ignore: Sequence[str], findings: Findings) -> Choice:
    tensors, model = view.checkpoint.tensors, view.model
    # Each weight in memory that could be quantized, and the stored matrices that it is made of.
    able = _linear_layers(view, model, scheme) if model else _conventional_layers(view)
    ignored = _ignored(view, ignore)
    able = {live: names for live, names in able.items() if ignored.isdisjoint((live, *names))}
    if ragged := [live for live in able if any(size % scheme.multiple_of for size in tensors[able[live][0]].shape)]:
        text = f"These stay unquantized, since {scheme.multiple_of} does not divide their sizes: {listing(ragged, 4)}."
        findings.warn("left_plain", text)
    if strays := [name for name in view.leftover if model and _BY_CONVENTION.search(name) and name not in ignored]:
        findings.warn("left_plain", f"These stay unquantized, since the model has no such layer: {listing(strays, 4)}.")
    if model and (rearranged := [live for live in able if not _loads_unchanged(live, view)]):
        text = f"These stay unquantized, since a loader makes them out of other tensors: {listing(rearranged, 4)}."
        findings.warn("left_plain", text)
        able = {live: names for live, names in able.items() if _loads_unchanged(live, view)}
    chosen = able.keys() - ragged
    matrices = _matrices(view)
    split = {_set_of(live) for live in matrices if live not in chosen}
    if followers := [live for live in able if live in chosen and _set_of(live) in split]:
        text = f"These stay unquantized with the layers that loaders fuse them to: {listing(followers, 4)}."
        findings.warn("left_plain", text)
    chosen -= set(followers)
    plain = [live for live in matrices if live not in chosen]
    _judge_experts([live for live in plain if _is_experts(live)], ignored, view, scheme, findings)
    stored = (name for live in plain for name in view.sources.get(live, ()) if name.endswith(_WEIGHT))
    # A loader tries each name on each module, so one stands for all of a layer's experts.
    modules = [_ONE_EXPERT.sub("", _module(name)) for name in (*plain, *stored)]
    modules = list(dict.fromkeys([*modules, *sorted(_expert_modules(view.sources) - _expert_modules(chosen))]))
    if caught := [live for live in chosen if _module(live).endswith(tuple(modules))]:
        message = f"Loaders match the names of plain layers by their ends, and would take {min(caught)} for one."
        raise ConversionError("unsupported_feature", f"{message} Add it and its like to `ignore`.")
    weights = {name: live for live in able if live in chosen for name in able[live]}
    return Choice(list(weights), {name for name in weights if model and weights[name] in model.inputs_first}, modules)


def _module(weight: str) -> str:
    return weight.rpartition(".")[0]


def _is_experts(live: str) -> bool:
    return _module(live).endswith(".experts")


def _expert_modules(names: Collection[str]) -> set[str]:
    """Loaders take each for a quantized layer, however its weights are named and shaped."""
    return {found[0] for found in map(_EXPERTS.match, names) if found}


def _set_of(live: str) -> str:
    """One name for all the weights that a loader quantizes as a whole."""
    if _is_experts(live) or _ONE_EXPERT.search(live):
        return _ONE_EXPERT.sub("", _module(live))
    parent, _, layer = _module(live).rpartition(".")
    return f"{parent}.{_FIRST_OF_SET.get(layer, layer)}"


def _matrices(view: View) -> list[str]:
    """Every weight that some loader may hold in a linear layer."""
    shapes = {name: view.checkpoint.tensors[name].shape for name in view.leftover}
    if view.model:
        shapes = {name: shape for name, shape in view.model.shapes.items() if name not in view.model.tables} | shapes
    elif view.head:
        shapes.setdefault(view.head, (0, 0))
    return [
        name
        for name, shape in shapes.items()
        if (len(shape) == 2 and name.endswith(_WEIGHT)) or (len(shape) == 3 and _is_experts(name))
    ]


def _conventional_layers(view: View) -> Mapping[str, list[str]]:
    names = (name for name, tensor in view.tensors.items() if tensor.ndim == 2 and _BY_CONVENTION.search(name))
    return {name: [name] for name in names if not _SENSITIVE.search(name)}


def _linear_layers(view: View, model: Model, scheme: Scheme) -> Mapping[str, list[str]]:
    linear = {*model.linears, *(model.inputs_first if scheme.takes_inputs_first else ())}
    if scheme.takes_subclasses and text_traits(view.checkpoint.config).own_linear_class:
        linear.update(_matrices(view))
    linear &= view.sources.keys()
    if scheme.takes_experts:
        linear |= {live for live, names in view.sources.items() if _is_experts(live) and _are_matrices(names, view)}
    linear -= {model.head, *(name for names in view.claimed_ties for name in names), *model.in_float32}
    linear -= model.read_directly
    # The innermost model that has the tokens' embedding holds neither a head nor another modality's tower.
    holders = [part for part in model.parts if (model.embedding or "").startswith(f"{part}.") or part == model.prefix]
    body = f"{max(holders, key=len)}." if holders else ""

    def is_wanted(live: str) -> bool:
        is_mamba = f"{_module(_module(live))}.D" in model.shapes  # whose kernels read the weights themselves
        return live in linear and live.startswith(body) and not (is_mamba or _SENSITIVE.search(live[len(body) :]))

    return {live: view.sources[live] for live in model.shapes if is_wanted(live)}


def _loads_unchanged(live: str, view: View) -> bool:
    """A loader cannot cut or join quantized weights, experts apart, and finds their parts only after ".weight"."""
    names = view.sources[live]
    return _is_experts(live) or (names[0] in view.placement.renames and _are_matrices(names, view))


def _are_matrices(names: Collection[str], view: View) -> bool:
    return all(name.endswith(_WEIGHT) and view.checkpoint.tensors[name].ndim == 2 for name in names)


def _ignored(view: View, patterns: Sequence[str]) -> set[str]:
    names = [*view.checkpoint.tensors, *view.sources, *view.implied]
    spellings = {_module(name): name for name in names if name.endswith(_WEIGHT)} | {name: name for name in names}
    return {spellings[found] for pattern in patterns for found in select(spellings, pattern)}


def _judge_experts(plain: list[str], ignored: set[str], view: View, scheme: Scheme, findings: Findings) -> None:
    if plain and scheme.splits_experts and text_traits(view.checkpoint.config).splits_quantized_experts:
        message = "With this scheme transformers loads this model's experts one by one, and these are fused."
        raise ConversionError("unsupported_feature", f"{message} Use fp8_block.")
    if unasked := [live for live in plain if ignored.isdisjoint((live, *view.sources.get(live, ())))]:
        findings.warn("left_plain", f"These experts stay unquantized, as loaders need them: {listing(unasked, 4)}.")
