"""Opens the source and applies the steps. No large tensor is read, so every refusal comes before the first write."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.recipe.recipe import with_each_model
from ckptforge.recipe.source import Source
from ckptforge.recipe.steps.lora import LoraStep
from ckptforge.schemas.manifest import LoadCheck, SourceFile, StepReport
from ckptforge.storage import Storage, locations
from ckptforge.storage.file_names import CONFIG, single_file_of
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.ties import tied_again
from ckptforge_workers.description.view import View
from ckptforge_workers.engine.gate import pass_gate
from ckptforge_workers.engine.intentions import Intentions
from ckptforge_workers.engine.output_dtypes import with_output_dtype, with_wide_weights_kept
from ckptforge_workers.engine.reports import report_step, summarize
from ckptforge_workers.findings import Findings
from ckptforge_workers.quantization.encoding import Encoded
from ckptforge_workers.readers.base import require_whole
from ckptforge_workers.readers.opening import open_source
from ckptforge_workers.steps.applying import apply_step
from ckptforge_workers.steps.context import StepContext
from ckptforge_workers.streaming.non_finite import Leeway, leeway_of
from ckptforge_workers.tensors.dtypes import BY_NAME
from ckptforge_workers.writers.formats import WRITERS

_Choice = tuple[str, int | str | None, str | None]


class Transformed:
    """The checkpoint as it is to be written. `as_folder` is for a result that a loader will be pointed at."""

    def __init__(self, recipe: Recipe, storage: Storage, *, as_folder: bool) -> None:
        self._recipe, self._storage = recipe, storage
        strict = "finite" in recipe.verify
        self.findings = Findings([code for code in recipe.allow if not (strict and code == "non_finite")])
        self._saves: dict[_Choice, dict[str, Any]] = {}
        self._steps: list[tuple[str, StepContext, StepReport]] = []
        dtype = "float32" if recipe.output.quantization else recipe.output.dtype  # so that values are rounded once
        self._dtype = BY_NAME[dtype] if dtype else None
        writer = WRITERS[recipe.output.format]
        intentions = Intentions() if writer.translate or (as_folder and not writer.part) else None
        checkpoint = self._open(recipe.source, adapter_will_do=bool(writer.part))
        self._origin = checkpoint.origin
        checkpoint = self._after_steps(checkpoint, intentions)
        if writer.part:
            checkpoint = writer.part(checkpoint, recipe.output, self.findings)
        _require_writable_names(checkpoint)
        if not intentions and single_file_of(recipe.output.uri):
            _require_no_new_codes(checkpoint, self.findings)
        unchecked = View(checkpoint), LoadCheck(reason=f"the output is {'an adapter' if as_folder else 'one file'}")
        view, self._check = pass_gate(checkpoint, intentions, self.findings) if intentions else unchecked
        self.leeway = Leeway() if strict else leeway_of(view)
        self._left_out = [] if writer.stores_ties else tied_again(view)
        if writer.translate:
            view = replace(view, checkpoint=with_output_dtype(view.checkpoint, self._dtype))
            self.checkpoint = writer.translate(view, recipe.output, self.findings)
            self._left_out += view.leftover
        else:
            checkpoint = with_wide_weights_kept(view, self._dtype).without(self._left_out)
            self.checkpoint = with_output_dtype(checkpoint, self._dtype)

    @property
    def computes(self) -> bool:
        """Whether any value takes arithmetic. Moving and rounding stored ones does not."""
        return not all(tensor.stored_as for tensor in self.checkpoint.tensors.values())

    def _after_steps(self, checkpoint: Checkpoint, intentions: Intentions | None) -> Checkpoint:
        if intentions and self._recipe.source.trainable_only:
            intentions.note_trainable_only(checkpoint)
        for number, step in enumerate(self._recipe.steps, 1):
            label = f"Step {number} ({step.op})"
            context = StepContext(self._open, self._storage, self.findings.within(label), self._dtype)
            if intentions and step.op == "quantize":  # after which no name, size or tie can be repaired
                checkpoint = pass_gate(checkpoint, intentions, self.findings).view.checkpoint
            with _blamed_on(label):
                before, checkpoint = checkpoint, apply_step(checkpoint, step, context)
            if intentions:
                intentions.note(step, before, checkpoint)
            self._steps.append((label, context, report_step(step.op, before, checkpoint)))
        for label, context, _ in self._steps:
            with _blamed_on(label):
                for check in context.final_checks:
                    check(checkpoint)
        return checkpoint

    def _open(self, source: Source, adapter_will_do: bool = True) -> Checkpoint:
        checkpoint = open_source(source, self._storage)
        self._note_saves(source, checkpoint.origin.source)
        require_whole(checkpoint, adapter_will_do=adapter_will_do)
        adapters = [step.adapter for step in self._recipe.steps if isinstance(step, LoraStep) and step.adapter]
        read = {locations.normalize(adapter.uri) for adapter in adapters}
        for finding in checkpoint.origin.findings:
            if finding.unless_read not in read:
                self.findings.add(finding)
        return checkpoint

    def _note_saves(self, asked: Source, found: Source) -> None:
        self._saves.setdefault(_choice(asked), {"checkpoint": found.checkpoint, "tag": found.tag})
        if asked.base and found.base:
            self._note_saves(asked.base, found.base)

    def _resolved_recipe(self) -> Recipe:
        """It names the saves that were read, those of adapters and other models too."""
        steps = with_each_model(
            self._recipe.steps, lambda model, _: self._saves.get(_choice(model)) if isinstance(model, Source) else None
        )
        return self._recipe.model_copy(update={"source": self._origin.source, "steps": steps})

    @property
    def samples(self) -> list[dict[str, tuple[float, ...]]]:
        return [context.samples for _, context, _ in self._steps]

    def after_write(self) -> None:
        for label, context, _ in self._steps:
            with _blamed_on(label):
                for call in context.after_write:
                    call()

    def outcome(self) -> dict[str, Any]:
        """The fields that a plan and a manifest share."""
        sources = sorted(self._storage.opened.values(), key=lambda entry: entry.uri)
        return {
            "recipe": self._resolved_recipe().model_dump(mode="json"),
            "source_format": self._origin.format,
            "sources": [SourceFile(uri=entry.uri, size=entry.size, version=entry.version) for entry in sources],
            "steps": [report.model_copy(update={"details": context.details}) for _, context, report in self._steps],
            "lineage": list(self.checkpoint.lineage),
            "warnings": self.findings.warnings,
            "model": summarize(self.checkpoint).model_copy(update={"left_out": self._left_out}),
            "check": self._check,
        }


def _choice(source: Source) -> _Choice:
    return source.uri, source.checkpoint, source.tag


@contextmanager
def _blamed_on(label: str) -> Iterator[None]:
    try:
        yield
    except ConversionError as error:
        raise ConversionError(error.code, f"{label}: {error.message}", error.retryable) from error


def _require_no_new_codes(checkpoint: Checkpoint, findings: Findings) -> None:
    if any(isinstance(tensor, Encoded) for tensor in checkpoint.tensors.values()):
        message = f"Only {CONFIG} can tell a loader that weights are quantized, and a single file has none."
        findings.refuse("unloadable", f"{message} Write a folder.", "invalid_recipe")


def _require_writable_names(checkpoint: Checkpoint) -> None:
    if not checkpoint.tensors:
        message = "No tensor is left to write. Check the patterns of `keep` and `drop`."
        raise ConversionError("tensor_not_found", message)
    limits.require_within(len(checkpoint.tensors), limits.TENSORS, "The number of tensors to write")
    for name in checkpoint.tensors:
        if not name or re.search("[\x00\ud800-\udfff]", name):
            message = f"A tensor would be named {name!a}, which is not a valid name. Rename it."
            raise ConversionError("invalid_recipe", message)
