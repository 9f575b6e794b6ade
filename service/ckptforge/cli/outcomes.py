"""A manifest or a plan, in a few lines."""

from collections.abc import Mapping
from typing import Any

from ckptforge.cli.terminal import at_most, note, say
from ckptforge.schemas.manifest import Manifest, Plan
from ckptforge.schemas.messages import format_size, listing

_MOST_LINES = 12


def show_outcome(outcome: Manifest | Plan, recipe: Mapping[str, Any]) -> None:
    """`recipe` has the whole locations, which a manifest leaves out."""
    model, stats = outcome.model, outcome.stats
    say(f"Source  {recipe['source']['uri']} ({outcome.source_format})")
    for step in outcome.steps:
        say(f"Step    {step.op}: {step.summary}")
        if isinstance(outcome, Plan):
            marks = {"~": step.changed, ">": step.renamed, "+": step.added, "-": step.removed}
            _show_some([f"{mark} {label}" for mark, labels in marks.items() for label in labels])
    say(f"Model   {model.tensors:,} tensors, {model.parameters:,} parameters, {' and '.join(model.bytes_by_dtype)}")
    if model.left_out:
        say(f"Tied    {listing(model.left_out)}: left out, for the loader to tie again")
    if isinstance(outcome, Manifest) and outcome.quantization:
        say(f"Weights {outcome.quantization}")
    if outcome.check:
        say(f"Check   {outcome.check}")
    say(f"Output  {recipe['output']['uri'] or '(not chosen)'}")
    _show_some([f"{format_size(file.size):>9}  {file.name}" for file in outcome.files])
    read, written, peak = map(format_size, (stats.bytes_read, stats.bytes_written, stats.peak_memory))
    if isinstance(outcome, Manifest):
        took = f"{outcome.stats.seconds:.1f} s on {outcome.stats.device}"
        say(f"Read {read} and wrote {written} in {took}, with at most {peak} of memory.")
    else:
        say(f"Dry run: would read {read} and write {written}, with about {peak} of memory.")
    for warning in outcome.warnings:
        note(f"warning: {warning}")


def _show_some(lines: list[str]) -> None:
    for line in at_most(lines, _MOST_LINES):
        say(f"        {line}")
