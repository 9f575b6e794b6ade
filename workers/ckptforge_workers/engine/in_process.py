"""Conversions in this process, with its user's own rights."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckptforge.recipe import Recipe
from ckptforge.schemas.manifest import Manifest, Plan
from ckptforge.schemas.progress import Progress
from ckptforge.settings import memory_budget_or_default, spread_bytes_from_environment, threads_from_environment
from ckptforge.storage import Storage
from ckptforge_workers.engine import conversion, sharing
from ckptforge_workers.engine.conversion import RunOptions
from ckptforge_workers.engine.resuming import ShelfBoard
from ckptforge_workers.engine.runtime import coded_faults
from ckptforge_workers.engine.transforming import Transformed
from ckptforge_workers.streaming.blocks import cut
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import OutputFile, Values
from ckptforge_workers.streaming.pipeline import fill_block
from ckptforge_workers.tensors import CPU, LazyTensor
from ckptforge_workers.tensors.bits import bits_of, new_buffer
from ckptforge_workers.tensors.on_demand import exact_arithmetic, torch

RecipeLike = Recipe | Mapping[str, Any]
_LOAD_BLOCK = 32 * 2**20


def convert(
    recipe: RecipeLike,
    *,
    device: str = "auto",
    memory_budget: int | str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Manifest:
    """Run a recipe. Raises ConversionError, and then leaves the output's place as it was.

    A large conversion that is interrupted, or fails in passing, leaves hidden shards for the next call to go on from.
    An interrupt that comes too late is raised once the output is finished, with the manifest as its `manifest`.
    """
    budget = memory_budget_or_default(memory_budget)
    options = RunOptions(
        budget, device, on_progress=on_progress or (lambda _: None), threads=threads_from_environment()
    )
    with coded_faults(), exact_arithmetic():
        return sharing.convert(Recipe.parse(recipe), options, spread_bytes_from_environment(), ShelfBoard)


def plan(recipe: RecipeLike, *, memory_budget: int | str | None = None) -> Plan:
    """What `convert` would do or refuse, from metadata. Nothing is written, and the output may be left out."""
    options = RunOptions(memory_budget_or_default(memory_budget), "cpu", threads=threads_from_environment())
    with coded_faults(), exact_arithmetic():
        return conversion.plan(conversion.prepare(Recipe.parse(recipe), options))


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    steps: Sequence[Mapping[str, Any]] = (),
    *,
    dtype: str | torch.dtype | None = None,
    allow: Sequence[str] = (),
) -> dict[str, torch.Tensor]:
    """A whole state dict in memory, after the steps. Tied names share one tensor."""
    with coded_faults(), exact_arithmetic():
        recipe = Recipe.parse({"source": source, "steps": list(steps), "output": {"dtype": dtype}, "allow": allow})
        storage = Storage()
        model = Transformed(recipe.absolute(), storage, as_folder=False)
        evaluator = Evaluator(CPU, model.findings, model.leeway)
        loaded: dict[LazyTensor, torch.Tensor] = {}
        for name, tensor in model.checkpoint.tensors.items():
            if tensor not in loaded:
                loaded[tensor] = _materialize(Values(name, tensor), evaluator)
        storage.require_unchanged()
        model.after_write()
    for warning in model.findings.warnings:
        warnings.warn(warning, stacklevel=2)
    return {name: loaded[tensor] for name, tensor in model.checkpoint.tensors.items()}


def _materialize(piece: Values, evaluator: Evaluator) -> torch.Tensor:
    value = torch.empty(piece.tensor.shape, dtype=piece.tensor.dtype.in_torch)
    for block in cut(OutputFile(piece.name, [piece]), _LOAD_BLOCK):
        data = bits_of(value).view("u1")[block.offset : block.offset + block.size]
        fill_block(block, data, new_buffer, evaluator)
    return value
