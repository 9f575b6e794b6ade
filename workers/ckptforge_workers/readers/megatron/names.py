"""Megatron has several names for most tensors: by layer spec, by kind of experts, and by format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.readers.megatron.options import Options
from ckptforge_workers.tensors import LazyTensor, narrow

EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"
GATED = ("mlp.linear_fc1.weight", "mlp.linear_fc1.bias")  # gate rows, then up rows
GATE, UP = "_w", "_v"  # what Megatron adds to such a name when it saves the halves apart

_WRAPPERS = re.compile(r"(module\.|model\.)*")
_NOT_WEIGHTS = re.compile(
    r"(chained_\d+\.)*optimizer[./].*|(rng_state|rerun_state_machine).*|.*_extra_state\d*|.*rotary_pos_emb\.inv_freq"
)
_NUMBER = r"[0-9]{1,6}"
_LAYER = re.compile(rf"decoder\.layers\.(?:(?P<layer>{_NUMBER})\.)?(?P<rest>.+)")
_EXPERT_SPELLINGS = [
    re.compile(rf"mlp\.experts\.(?:experts|local_experts)\.(?:(?P<expert>{_NUMBER})\.)?(?P<rest>linear_fc.+)"),
    re.compile(rf"mlp\.experts\.(?P<rest>linear_fc\d\.(weight|bias))(?P<expert>{_NUMBER})(?P<half>_[wv])?"),  # grouped
    re.compile(r"mlp\.experts\.(?P<rest>weight[12])(?P<expert>)"),  # the grouped_gemm package
]
# Transformer Engine makes a norm part of the layer that follows it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "mlp.linear_fc1.layer_norm_weight": "pre_mlp_layernorm.weight",
}
_IN_A_LAYER = re.compile(
    r"""(input_layernorm|pre_mlp_layernorm|self_attention\.[qk]_layernorm|mlp\.router)\.weight
    | (self_attention\.linear_(qkv|proj)|mlp\.linear_fc2)\.(weight|bias)
    | mlp\.linear_fc1\.(weight|bias)(_[wv])? | mlp\.weight[12]""",
    re.VERBOSE,
)


class Key(NamedTuple):
    """What a name says. A number that it lacks is an axis of the tensor."""

    role: str  # as the local layer spec names it; within a layer, and an expert's as if it were dense
    in_layer: bool = False
    layer: int | None = None
    in_expert: bool = False
    expert: int | None = None


class Piece(NamedTuple):
    """One whole tensor of the model, with no parallelism left in it. `GATED` ones come as their halves."""

    role: str
    layer: int | None
    expert: int | None
    tensor: LazyTensor

    @property
    def name(self) -> str:
        if self.layer is None:
            return self.role
        role = self.role if self.expert is None else self.role.replace("mlp.", f"mlp.experts.{self.expert}.")
        return f"decoder.layers.{self.layer}.{role}"


@dataclass
class Save:
    """What either format holds."""

    options: Options
    facts: dict[str, int]
    step: object  # as recorded, if it is
    pieces: list[Piece]
    names: "Names"


@dataclass
class Names:
    """Reads the names of one checkpoint, and remembers what it left out."""

    where: str
    _predictors: dict[str, None] = field(default_factory=dict)

    def keys(self, names: Iterable[str]) -> dict[str, Key]:
        """For those that are weights of the model."""
        keys, unknown = {}, []
        for name in filter(is_weight, names):
            bare = _WRAPPERS.sub("", name, count=1)
            if key := _key(bare):
                keys[name] = key
            elif bare.startswith("mtp."):
                self._predictors[name] = None
            else:
                unknown.append(name)
        if unknown:
            raise self._unknown(unknown)
        return keys

    def findings(self) -> list[Finding]:
        text = f"transformers has no place for the layers of {self.where} that predict further tokens (MTP), so they"
        names = listing(self._predictors, 2)
        return [doubt("unused_tensors", f"{text} would be left out: {names}.")] if self._predictors else []

    def _unknown(self, names: list[str]) -> ConversionError:
        message = f"{self.where} has tensors that none of the known families has: {listing(names, 4)}."
        advice = "Use the converter of the code that trained it."
        if any(".adapter." in name for name in names):
            advice = "Export this adapter in PEFT's format, as verl does to huggingface/adapter, and merge that."
        return ConversionError("unsupported_feature", f"{message} {advice}")


def has_megatron_names(names: Iterable[str]) -> bool:
    ends = (name for name in names if name.endswith((EMBEDDING, FINAL_NORM)))
    return {EMBEDDING, FINAL_NORM} <= {_WRAPPERS.sub("", name, count=1) for name in ends}


def is_weight(name: str) -> bool:
    """The optimizer's names can end in a weight's."""
    return not _NOT_WEIGHTS.fullmatch(name)


@lru_cache(maxsize=4096)  # ranks repeat each other's names
def _key(name: str) -> Key | None:
    if name in (EMBEDDING, FINAL_NORM, HEAD):
        return Key(name)
    if not (layer := _LAYER.fullmatch(name)):
        return None
    expert = next(filter(None, (spelling.fullmatch(layer["rest"]) for spelling in _EXPERT_SPELLINGS)), None)
    role = _FUSED_NORMS.get(layer["rest"], layer["rest"])
    if expert:
        role = f"mlp.{expert['rest']}{expert.groupdict().get('half') or ''}"
    if not _IN_A_LAYER.fullmatch(role):
        return None
    return Key(role, True, _number(layer["layer"]), bool(expert), _number(expert["expert"]) if expert else None)


def _number(digits: str | None) -> int | None:
    return int(digits) if digits else None


def halves(tensor: LazyTensor, name: str) -> tuple[LazyTensor, LazyTensor]:
    """The gate's rows and the up projection's."""
    if not tensor.shape or tensor.shape[0] % 2:
        message = f"{name} is {list(tensor.shape)}, so it is not a gate and an up projection."
        raise ConversionError("shape_mismatch", f"{message} Was the model trained without --swiglu?")
    rows = tensor.shape[0] // 2
    return narrow(tensor, 0, 0, rows), narrow(tensor, 0, rows, rows)


def is_value_head(head: LazyTensor) -> bool:
    """A critic or reward model has one output in place of the tokens, which is not cut across ranks."""
    return head.shape[:1] == (1,)
