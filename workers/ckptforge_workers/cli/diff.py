"""`ckptforge diff`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from ckptforge.cli.terminal import JsonFlag, at_most, note, progress_bar, reporting_errors, say, say_json
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import group_by_layer

if TYPE_CHECKING:
    from ckptforge_workers.engine.comparison import Comparison

_DIFFER, _NOT_COMPARED = 1, 2
_MOST_LINES = 20
_SOURCE = "A checkpoint: a path, s3:// or hf://, or a recipe's source as JSON."


def diff(
    a: Annotated[str, typer.Argument(help=_SOURCE)],
    b: Annotated[str, typer.Argument(help="Another, which --rtol is relative to.")],
    atol: Annotated[float, typer.Option(help="The absolute tolerance.")] = 0.0,
    rtol: Annotated[float, typer.Option(help="The relative tolerance.")] = 0.0,
    as_json: JsonFlag = False,
) -> None:
    """Compare the tensors of two checkpoints of any format.

    Floats agree where |a - b| <= atol + rtol * |b|. Exit status: 0 they agree, 1 they differ, 2 they could not be
    compared.

    \b
    ckptforge diff runs/exp7/checkpoint-500 models/exp7 --rtol 0.004
    ckptforge diff '{uri: runs/exp7, weights: module}' s3://models/exp7
    """
    with reporting_errors(as_json, _NOT_COMPARED), progress_bar() as show:
        if not all(math.isfinite(tolerance) and tolerance >= 0 for tolerance in (atol, rtol)):
            raise ConversionError("invalid_recipe", "--atol and --rtol must be finite, and 0 or more.")
        from ckptforge.recipe.documents import parse_document
        from ckptforge_workers.engine.comparison import compare

        first, second = (parse_document(text) if text.startswith("{") else text for text in (a, b))
        found = compare(first, second, atol=atol, rtol=rtol, on_progress=show)
    if as_json:
        say_json({"agree": found.agree, "atol": atol, "rtol": rtol, **asdict(found)})
    else:
        _show(found)
    raise typer.Exit(0 if found.agree else _DIFFER)


def _show(found: "Comparison") -> None:
    sections = {
        "Only in A": list(group_by_layer(found.only_in_a)),
        "Only in B": list(group_by_layer(found.only_in_b)),
        "Left out on one side, and compared through its tie": [f"{a} = {b}" for a, b in found.tied.items()],
        "Shapes": list(_folded_pairs(found.shapes)),
        "Dtypes": list(_folded_pairs(found.dtypes, all_of=found.compared + len(found.shapes))),
        "Config": [f"{key}: {a!r:.100} in A, {b!r:.100} in B" for key, (a, b) in found.config.items()],
        "Values, largest difference first": list(_folded_values(found)),
    }
    for title, lines in sections.items():
        if lines:
            say("\n  ".join([f"{title}:", *at_most(lines, _MOST_LINES)]))
    beyond = sum(bool(difference.beyond_tolerance) for difference in found.values.values())
    counts = {
        "equal": found.compared - len(found.values),
        "within tolerance": len(found.values) - beyond,
        "with other values": beyond,
        "with another shape": len(found.shapes),
        "only in A": len(found.only_in_a),
        "only in B": len(found.only_in_b),
    }
    tally = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    say(f"The checkpoints {'agree' if found.agree else 'differ'}. Tensors: {tally or 'none'}.")
    for warning in found.warnings:
        note(f"warning: {warning}")


def _folded_pairs(pairs: Mapping[str, tuple[object, object]], all_of: int | None = None) -> Iterator[str]:
    by_change: dict[str, list[str]] = {}
    for name, (in_a, in_b) in pairs.items():
        by_change.setdefault(f"{in_a} in A, {in_b} in B", []).append(name)
    for change, names in by_change.items():
        labels = ["every tensor"] if len(names) == all_of else group_by_layer(names)
        yield from (f"{label}: {change}" for label in labels)


def _folded_values(found: "Comparison") -> Iterator[str]:
    from ckptforge_workers.engine.comparison import Difference

    groups = group_by_layer(found.values).items()
    sums = [(label, sum((found.values[name] for name in names), Difference())) for label, names in groups]
    # What fails the comparison comes first, so that it is never among the lines left off.
    sums.sort(key=lambda item: (not item[1].non_finite, not item[1].beyond_tolerance, -item[1].max_abs))
    for label, total in sums:
        remark = f"{total.beyond_tolerance:,} of {total.elements:,} beyond tolerance"
        remark += f", {total.non_finite:,} of them NaN or infinite" if total.non_finite else ""
        yield f"{total.max_abs:9.3g}  {label}" + (f"  ({remark})" if total.beyond_tolerance else "")
