"""What a checkpoint holds, from its metadata alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.storage import Storage
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.engine.adapter_summary import AdapterSummary, summarize_adapters
from ckptforge_workers.engine.gate import pass_gate
from ckptforge_workers.engine.intentions import Intentions
from ckptforge_workers.engine.reports import summarize
from ckptforge_workers.engine.runtime import coded_faults
from ckptforge_workers.findings import Findings
from ckptforge_workers.readers.opening import open_source


@dataclass(frozen=True)
class TensorSummary:
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Inspection:
    source: dict[str, Any]  # with the checkpoint, tag and key that were chosen
    format: str
    facts: dict[str, int | str]  # stage, ranks, step and the like
    model_type: str | None
    adapters: list[AdapterSummary]
    check: str  # what the gate would say of it, converted with no steps
    parameters: int  # a tie counts once, here and in the bytes
    bytes_by_dtype: dict[str, int]
    ties: list[list[str]]
    files: list[str]
    lineage: list[dict[str, Any]]
    warnings: list[str]
    tensors: dict[str, TensorSummary]


def inspect_source(source: Mapping[str, Any]) -> Inspection:
    with coded_faults():
        checkpoint = open_source(Recipe.parse({"source": source}).absolute().source, Storage(), facts_will_do=True)
        origin, model = checkpoint.origin, summarize(checkpoint)
        model_type = checkpoint.config.get("model_type")
        return Inspection(
            source=origin.source.model_dump(mode="json", exclude_defaults=True),
            format=origin.format,
            facts=dict(origin.facts),
            model_type=model_type if isinstance(model_type, str) else None,
            adapters=summarize_adapters(checkpoint),
            check=_verdict(checkpoint),
            parameters=model.parameters,
            bytes_by_dtype=model.bytes_by_dtype,
            ties=checkpoint.ties(),
            files=sorted(checkpoint.files),
            lineage=[entry.model_dump(mode="json") for entry in checkpoint.lineage],
            warnings=list(map(str, origin.findings)),
            tensors={
                name: TensorSummary(tensor.shape, tensor.dtype.name) for name, tensor in checkpoint.tensors.items()
            },
        )


def _verdict(checkpoint: Checkpoint) -> str:
    intentions = Intentions()
    try:
        if checkpoint.origin.source.trainable_only:
            intentions.note_trainable_only(checkpoint)
        return str(pass_gate(checkpoint, intentions, Findings()).check)
    except ConversionError as error:
        return f"needs more than converting. {error.message}"
