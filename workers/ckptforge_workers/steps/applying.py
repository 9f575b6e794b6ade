"""Runs a step. Every module of this package is loaded, and registers its own."""

from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from ckptforge.recipe.steps.base import Step
from ckptforge_workers import steps
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.steps.context import FUNCTIONS, NothingSelected, StepContext


@cache
def load_steps() -> None:
    for module in walk_packages(steps.__path__, f"{steps.__name__}."):
        import_module(module.name)


def apply_step(checkpoint: Checkpoint, step: Step, context: StepContext) -> Checkpoint:
    load_steps()
    try:
        return FUNCTIONS[type(step)](checkpoint, step, context)
    except NothingSelected as nothing:
        if not step.optional:
            raise
        context.findings.warn("skipped", f"Skipped. {nothing}")
        return checkpoint
