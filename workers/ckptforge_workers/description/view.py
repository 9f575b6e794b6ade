"""A checkpoint as its model would hold it in memory, and the way back to the checkpoint's own names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import conventions
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.model import Model, Placement
from ckptforge_workers.description.moves import Conversion
from ckptforge_workers.naming import match_names, unwrap
from ckptforge_workers.tensors import LazyTensor, Shape


@dataclass(frozen=True, eq=False)
class View:
    """Without a `model`, every tensor is left over and goes by its own name, and `undescribed` says why."""

    checkpoint: Checkpoint
    model: Model | None = None
    placement: Placement = field(default_factory=Placement)
    bare: Mapping[str, str] = field(default_factory=dict)  # the names that had to lose wrappers to be placed
    undescribed: Undescribed | None = None

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """For each name in memory, the checkpoint's tensors that it is loaded from."""
        sources: dict[str, list[str]] = {}
        for name, live in self.placement.renames.items():
            sources.setdefault(live, []).append(name)
        return sources | {live: list(item.sources) for item in self.placement.conversions for live in item.results}

    @cached_property
    def leftover(self) -> list[str]:
        placed = {*self.placement.renames, *(name for item in self.placement.conversions for name in item.sources)}
        return [name for name in self.checkpoint.tensors if name not in placed]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of the stored tensors, as they would be in memory."""
        shapes = {live: self.checkpoint.tensors[name].shape for name, live in self.placement.renames.items()}
        for conversion in self.placement.conversions:
            shapes |= conversion.shapes
        return shapes

    @cached_property
    def misshapen(self) -> list[str]:
        wanted = self.model.shapes if self.model else {}
        return [name for name, shape in self.shapes.items() if wanted.get(name, shape) != shape]

    @cached_property
    def missing(self) -> list[str]:
        if self.model is None:
            return []
        supplied = {*self.shapes, *self.model.optional, *self.implied}
        return [name for name in self.model.shapes if name not in supplied]

    @cached_property
    def embedding(self) -> str | None:
        return self.model.embedding if self.model else conventions.only(conventions.EMBEDDING_NAME, self._own)

    @cached_property
    def head(self) -> str | None:
        if self.model:
            return self.model.head
        return conventions.only(conventions.HEAD_NAME, self._own) or (self.embedding and "lm_head.weight")

    @property
    def _own(self) -> Mapping[str, LazyTensor]:
        return self.checkpoint.tensors

    @cached_property
    def claimed_ties(self) -> list[list[str]]:
        """The names that a loader makes one tensor, unless it finds different values stored under them."""
        if self.model:
            pairs = [*self.model.ties.items(), *self.model.shared.items()]
        else:
            pairs = [(name, names[0]) for names in self.checkpoint.ties() for name in names[1:]]
            if self.embedding and self.head and conventions.may_tie(self.checkpoint.config):
                pairs.append((self.head, self.embedding))
        groups: dict[str, list[str]] = {}
        for name, source in pairs:
            joined = list(dict.fromkeys((*groups.get(source, [source]), *groups.get(name, [name]))))
            groups |= dict.fromkeys(joined, joined)
        return list({names[0]: names for names in groups.values()}.values())

    @cached_property
    def implied(self) -> dict[str, str]:
        """Each tied name that is not stored, and the stored one that the loader takes for it."""
        stored = self.shapes if self.model else self._own
        firsts = ((names, next((name for name in names if name in stored), None)) for names in self.claimed_ties)
        return {name: first for names, first in firsts if first for name in names if name not in stored}

    @cached_property
    def live(self) -> dict[str, LazyTensor]:
        """The stored tensors that have a place, by their names in memory."""
        tensors = {live: self._own[name] for name, live in self.placement.renames.items()}
        for conversion in self.placement.conversions:
            tensors |= conversion.forward(self._own)
        return tensors

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """All that a step can address: `live`, implied ties, and by their own names those that are not just renamed."""
        tensors = {name: item for name, item in self._own.items() if name not in self.placement.renames} | self.live
        return tensors | {name: tensors[source] for name, source in self.implied.items()}

    @cached_property
    def pieces(self) -> dict[str, LazyTensor]:
        """Each stored value once: by its name in memory or, where that cannot be made whole, by its own."""
        misshapen = set(self.misshapen)
        partial = [item for item in self.placement.conversions if item.fault or misshapen.intersection(item.results)]
        unmade = {name for item in partial for name in item.results}
        pieces = {name: tensor for name, tensor in self.live.items() if name not in unmade}
        pieces |= {self.bare.get(name, name): self._own[name] for item in partial for name in item.sources}
        for name in self.leftover:
            bare = self.bare.get(name, name)
            pieces[name if bare in pieces else bare] = self._own[name]
        return pieces

    def locate(self, names: Iterable[str]) -> dict[str, str]:
        """The key in `tensors` for each name that another checkpoint of this model, or an adapter, may use."""
        names = list(dict.fromkeys(names))
        if self.model is None:
            return match_names(names, {name: name for name in self.tensors})
        stored = {self.bare.get(name, name): self.placement.renames.get(name, name) for name in self._own}
        spellings = stored | {name: name for name in self.tensors}
        found = {name: spellings[bare] for name in names if (bare := unwrap(name)) in spellings}
        if left := {name: unwrap(name) for name in names if name not in found}:
            renamed = self.model.renamed(set(left.values()))
            found |= {name: renamed[bare] for name, bare in left.items() if renamed.get(bare) in self.tensors}
        if rest := [name for name in left if name not in found]:
            found |= match_names(rest, spellings, self.model.parts, set(found.values()))
        return found

    def with_values(self, changes: Mapping[str, LazyTensor | None]) -> Checkpoint:
        """The checkpoint, spelled as it was, with these of `tensors` changed, added or, for None, removed."""
        stored: dict[str, LazyTensor | None] = {}
        for conversion in self.placement.conversions:
            if not changes.keys().isdisjoint(conversion.results):
                stored |= self._converted_back(conversion, changes)
        converted = {name for conversion in self.placement.conversions for name in conversion.results}
        for name, tensor in changes.items():
            if name not in converted:
                stored |= dict.fromkeys(self.sources.get(name) or [self._spelled(name)], tensor)
        return self.checkpoint.with_tensors(
            (name, tensor) for name, tensor in {**self._own, **stored}.items() if tensor is not None
        )

    def _converted_back(
        self, conversion: Conversion, changes: Mapping[str, LazyTensor | None]
    ) -> Mapping[str, LazyTensor | None]:
        if twice := [name for name in conversion.sources if name in changes and name not in conversion.results]:
            message = f"{listing(twice, 2)} and {listing(conversion.results, 2)} spell the same weights."
            raise ConversionError("ambiguous_input", f"{message} Drop one of them.")
        values = {name: changes.get(name, self.live.get(name)) for name in conversion.results}
        kept = {name: value for name, value in values.items() if value}
        if {name: value.shape for name, value in kept.items()} == conversion.shapes != {}:
            return conversion.backward(kept)
        return dict.fromkeys(conversion.sources) | kept  # a loader takes the names in memory too

    def _spelled(self, name: str) -> str:
        """A new tensor's name."""
        if self.model and self.checkpoint.as_saved and name not in self._own:
            return next((saved for saved, live in self.model.as_saved.renames.items() if live == name), name)
        return name

    def as_saved(self) -> Checkpoint:
        """Under the names that `save_pretrained` writes. What has no place only loses its wrappers."""
        assert self.model
        standard, live = self.model.as_saved, dict(self.live)
        names = {live: name for name, live in reversed(list(standard.renames.items()))}
        parts: dict[str, Mapping[str, LazyTensor]] = {}
        for conversion in standard.conversions:
            if all(self.shapes.get(name) == shape for name, shape in conversion.shapes.items()):
                parts |= {name: {} for name in conversion.results}
                parts[next(iter(conversion.results))] = conversion.backward(live)
        faulty = [name for item in self.placement.conversions if item.fault for name in item.sources]
        in_order = (name for name in self.model.shapes if name in live)
        groups = [parts.get(name, {names.get(name, name): live[name]}) for name in in_order]
        groups += ({self.bare.get(name, name): self._own[name]} for name in (*faulty, *self.leftover))
        return replace(self.checkpoint.with_tensors(item for group in groups for item in group.items()), as_saved=True)
