"""The helper's answers about one config, and about one class that is built from it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from ckptforge import limits
from ckptforge_workers.description.client import Undescribed, ask
from ckptforge_workers.description.fields import walk
from ckptforge_workers.description.moves import Conversion
from ckptforge_workers.tensors import Shape
from ckptforge_workers.tensors.dtypes import DType

_COUNTED = re.compile(r"(num|n)_(\w+_)?layers?$|^(encoder_|decoder_)?(layers|depth)$|num_labels")


@dataclass(frozen=True)
class Placement:
    """Where tensors go in a model. Keys are a checkpoint's names; what they become are names in memory."""

    renames: Mapping[str, str] = field(default_factory=dict)
    conversions: tuple[Conversion, ...] = ()
    unplaced: Mapping[str, str] = field(default_factory=dict)  # with the name that the loader looked for
    ignored: frozenset[str] = frozenset()  # the unplaced ones that the class expects and does without

    def same_as(self, other: "Placement") -> bool:
        sources = [{tuple(conversion.sources) for conversion in side.conversions} for side in (self, other)]
        return self.renames == other.renames and sources[0] == sources[1]


class Family:
    """What transformers makes of a config before any model is built."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        for path, count in walk(config):
            if type(count) is int and (found := _COUNTED.search(path[-1])):
                limit = limits.LABELS if found[0] == "num_labels" else limits.LAYERS
                limits.require_within(count, limit, f"The config's {'.'.join(path)}")
        answer = ask("classes", config)
        self.named: str | None = answer["named"]  # the config's `architectures`, if transformers has that class
        self.classes: list[str] = answer["classes"]  # the likeliest first
        self.tasks: dict[str, str] = answer["tasks"]  # as the Auto classes name them: CAUSAL_LM, BASE
        self.fields: dict[str, Any] = answer["fields"]  # with defaults filled in, and old spellings made new
        self.aliases: dict[str, str] = answer["aliases"]
        self.extra_files: list[str] = answer["extra_files"]


class Model:
    """A model as it is in memory."""

    def __init__(self, config: Mapping[str, Any], class_name: str) -> None:
        self.config, self.class_name = config, class_name
        answer = self._ask("model")
        self.shapes: dict[str, Shape] = {name: tuple(shape) for name, shape in answer["shapes"].items()}
        self.ties: dict[str, str] = answer["ties"]  # a name that the loader ties, and what it ties that to
        self.shared: dict[str, str] = answer["shared"]  # the same, for one module that goes by two names
        self.buffers = frozenset[str](answer["buffers"])
        self.optional = frozenset[str](answer["optional"])  # the model runs as trained without them
        self.inputs_first = frozenset[str](answer["inputs_first"])  # linear layers that are [in, out]
        self.linears = frozenset[str](answer["linears"])  # of torch's own class, which quantizing loaders replace
        self.in_float32 = frozenset[str](answer["in_float32"])  # a loader may keep them so in a 16-bit model
        self.transposed_experts = frozenset[str](answer["transposed_experts"])  # modules that tell PEFT so
        self.tables: dict[str, int | None] = answer["tables"]  # embeddings, with their padding rows
        self.prefix: str = answer["prefix"]  # of the base model within a class that has a head
        self.parts: list[str] = answer["parts"]  # the modules that are models in their own right
        self.embedding: str | None = answer["embedding"]
        self.head: str | None = answer["head"]
        self.runs_by_tie: bool = answer["runs_by_tie"]
        self._last_placed: tuple[object, Placement] | None = None

    def _ask(self, about: str, **details: Any) -> Any:
        return ask(about, self.config, **{"class": self.class_name}, **details)

    def as_loaded(self, shapes: Mapping[str, Shape], names: Mapping[str, str]) -> Placement:
        """Where `from_pretrained` puts the tensors. `names` leads from what it is told to the keys of `shapes`."""
        question = (list(names), list(names.values()), [shapes[name] for name in names.values()])
        if (last := self._last_placed) and last[0] == question:
            return last[1]
        answer = self._ask("placement", shapes={told: shapes[names[told]] for told in sorted(names)})
        placement = Placement(
            {name: answer["renames"][told] for told, name in names.items() if told in answer["renames"]},
            tuple(Conversion.parse(conversion, names) for conversion in answer["conversions"]),
            {names[told]: target for told, target in answer["unplaced"].items()},
            frozenset(names[told] for told in answer["ignored"]),
        )
        if len(names) > len(placement.unplaced):  # else it was a question about leftovers
            self._last_placed = (question, placement)
        return placement

    def as_in_memory(self, names: Mapping[str, str]) -> Placement:
        """Where the tensors of a live model's state dict belong."""
        renames, unplaced, prefix = {}, {}, f"{self.prefix}."
        for told, name in names.items():
            spellings = (told, prefix + told, told.removeprefix(prefix))
            if live := next((spelling for spelling in spellings if spelling in self.shapes), None):
                renames[name] = live
            else:
                unplaced[name] = told
        return Placement(renames, unplaced=unplaced)

    def renamed(self, names: Iterable[str]) -> dict[str, str]:
        """The name in memory of each that the loader takes with no change to its values."""
        return dict(self._ask("renames", names=sorted(names)))

    @cached_property
    def read_directly(self) -> frozenset[str]:
        """Weights that the model's code uses itself, and whose codes it would take for values."""
        return frozenset(self._ask("read"))

    @cached_property
    def cuts_weights(self) -> bool:
        """Its loader has a rule that makes several weights of a stored one."""
        return bool(self._ask("cuts"))

    def float32_when_loaded_in(self, dtype: DType) -> frozenset[str]:
        return frozenset(self._ask("float32", built_in=dtype.name))

    @cached_property
    def as_saved(self) -> Placement:
        """Of what `save_pretrained` writes. For a few models that does not load again, and then this is empty."""
        try:
            shapes = {name: tuple(shape) for name, shape in self._ask("stored").items()}
        except Undescribed:
            return Placement()
        placement = self.as_loaded(shapes, {name: name for name in shapes})
        loaded = {live: shapes[name] for name, live in placement.renames.items()}
        for conversion in placement.conversions:
            loaded |= conversion.shapes
        whole = all(loaded.get(name) == shape or name in self.ties for name, shape in self.shapes.items())
        return placement if whole else Placement()


def family_of(config: Mapping[str, Any]) -> Family:
    """Raises Undescribed, as `model_of` does."""
    if not isinstance(config.get("model_type"), str):
        raise Undescribed("the config has no model_type" if config else "there is no config")
    return _family(json.dumps(config))


def model_of(config: Mapping[str, Any], class_name: str) -> Model:
    return _model(json.dumps(config), class_name)


@lru_cache(maxsize=8)
def _family(config: str) -> Family:
    return Family(json.loads(config))


@lru_cache(maxsize=4)
def _model(config: str, class_name: str) -> Model:
    return Model(json.loads(config), class_name)
