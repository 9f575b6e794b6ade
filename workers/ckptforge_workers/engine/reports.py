"""What a step changed and what a model holds, for people to read."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ckptforge.schemas.manifest import ModelSummary, StepReport
from ckptforge.schemas.messages import group_by_layer
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization import packed_names
from ckptforge_workers.quantization.encoding import Encoded
from ckptforge_workers.tensors import LazyTensor

_MOST_LABELS = 200
_MOST_MODULES = 24


def report_step(op: str, before: Checkpoint, after: Checkpoint) -> StepReport:
    old, new = before.tensors, after.tensors
    gone = {old[name] for name in old if name not in new}
    arrived = {new[name] for name in new if name not in old}
    names = {
        "changed": [name for name in new if name in old and new[name] is not old[name]],
        "renamed": [name for name in new if name not in old and new[name] in gone],
        "added": [name for name in new if name not in old and new[name] not in gone],
        "removed": [name for name in old if name not in new and old[name] not in arrived],
    }
    files = sorted(name for name in {*before.files, *after.files} if before.files.get(name) != after.files.get(name))
    phrases = [f"{verb} {len(found):,} tensor{'s' * (len(found) > 1)}" for verb, found in names.items() if found]
    phrases += [f"updated {', '.join(files)}"] if files else []
    summary = "; ".join(phrases) or "changed nothing"
    labels = {verb: folded(found) for verb, found in names.items()}
    return StepReport.model_validate(
        {"op": op, "summary": f"{summary[0].upper()}{summary[1:]}.", "files": files, **labels}
    )


def folded(names: Iterable[str]) -> list[str]:
    labels = list(group_by_layer(names))
    return labels[:_MOST_LABELS] + ([f"and {len(labels) - _MOST_LABELS:,} more"] if len(labels) > _MOST_LABELS else [])


def summarize(checkpoint: Checkpoint) -> ModelSummary:
    """A tie counts once, under its first name."""
    first_names = {tensor: name for name, tensor in reversed(list(checkpoint.tensors.items()))}
    by_dtype: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    for tensor, name in first_names.items():
        by_dtype[_type_name(tensor)] += tensor.nbytes
        modules[name.removesuffix(".weight").removesuffix(".bias")] += tensor.nbytes
    groups = group_by_layer(modules).items()
    by_module = Counter({label: sum(modules[name] for name in members) for label, members in groups})
    largest = dict(by_module.most_common(_MOST_MODULES))
    if rest := by_module.total() - sum(largest.values()):
        largest["(others)"] = rest
    return ModelSummary(
        tensors=len(checkpoint.tensors),
        parameters=_parameters(checkpoint, first_names),
        bytes_by_dtype=dict(by_dtype.most_common()),
        bytes_by_module=largest,
    )


def _type_name(tensor: LazyTensor) -> str:
    return tensor.scheme if isinstance(tensor, Encoded) and not tensor.is_float else tensor.dtype.name


def _parameters(checkpoint: Checkpoint, first_names: Mapping[LazyTensor, str]) -> int:
    """A weight that this job quantizes counts as it did before, and its scales not at all."""
    encoded = {name: tensor.parameters for tensor, name in first_names.items() if isinstance(tensor, Encoded)}
    packed = packed_names(checkpoint) if encoded else ()
    return sum(encoded.get(name, 0 if name in packed else tensor.numel) for tensor, name in first_names.items())
