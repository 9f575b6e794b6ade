"""Replaces tensors with another checkpoint's."""

from collections.abc import Collection, Mapping
from functools import cache

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import Graft
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.ties import ties_of
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.steps.context import StepContext, implements, select
from ckptforge_workers.steps.norms import require_unfolded
from ckptforge_workers.tensors import LazyTensor, dtypes, retype

_WIDER_INTEGERS = (dtypes.int16, dtypes.int32, dtypes.int64)


@implements(Graft)
def graft(checkpoint: Checkpoint, step: Graft, context: StepContext) -> Checkpoint:
    old = checkpoint.tensors
    donor = _with_implied_head(context.open(step.donor), checkpoint, step.prefix)
    given = {step.prefix + name: donor[name] for name in (select(donor, step.match) if step.match else donor)}
    if not step.add:
        _require_known(given, old)
    require_unfolded({name: old[name] for name in given if name in old})
    retype_once = cache(retype)  # so that the donor's ties hold
    for name, tensor in given.items():
        if name in old:
            _require_fit(name, tensor, old[name])
            given[name] = retype_once(tensor, old[name].dtype, pinned=old[name].pinned)
    return checkpoint.with_tensors({**old, **_followers(checkpoint, given), **given})


def _with_implied_head(donor: Checkpoint, target: Checkpoint, prefix: str) -> Mapping[str, LazyTensor]:
    """A tied donor's files leave its head out, and a target with a head of its own would keep the old one."""
    view = view_of(donor)
    if not (view.model and view.head and view.head in view.implied and prefix + view.head in target.tensors):
        return donor.tensors
    if ties_of(view_of(target), [prefix + view.head]):
        return donor.tensors
    return {**donor.tensors, view.head: view.tensors[view.head]}


def _followers(checkpoint: Checkpoint, given: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Tied names are one tensor in the loaded model, so they follow. A head alone never overwrites the embedding."""
    view, old = view_of(checkpoint), checkpoint.tensors
    leaders = {view.placement.renames.get(name, name): name for name in given if name in old}
    leaders.pop(view.head or "", None)
    successors = {old[name]: given[name] for name in leaders.values()}
    followers = {name: successors[tensor] for name, tensor in old.items() if tensor in successors}
    for tied in ties_of(view, leaders):
        leader = given[next(leaders[name] for name in tied if name in leaders)]
        followers |= {name: leader for live in tied for name in view.sources.get(live, [live]) if name in old}
    return followers


def _require_known(names: Collection[str], target: Mapping[str, LazyTensor]) -> None:
    unknown = [name for name in names if name not in target]
    if unknown:
        prefixes = [name.removesuffix(unknown[0]) for name in target if name.endswith(f".{unknown[0]}")]
        hint = f" It has that name under '{prefixes[0]}'." if prefixes else did_you_mean(unknown[0], target)
        advice = "Narrow `match`, give a `prefix`, or set `add: true` for new tensors."
        raise ConversionError("tensor_not_found", f"The source has no {listing(unknown)} to replace.{hint} {advice}")


def _require_fit(name: str, new: LazyTensor, old: LazyTensor) -> None:
    if new.shape != old.shape:
        message = f"{name} is {list(new.shape)} in the donor and {list(old.shape)} in the source."
        raise ConversionError("shape_mismatch", f"{message} Use a donor of the same size, or narrow `match`.")
    integers = new.dtype in _WIDER_INTEGERS and old.dtype in _WIDER_INTEGERS
    widens = integers and new.dtype.itemsize < old.dtype.itemsize
    if not (new.dtype == old.dtype or widens or (is_plain_float(new) and is_plain_float(old))):
        message = f"{name} is {new.dtype.name} in the donor and {old.dtype.name} in the source"
        raise ConversionError("unsupported_feature", f"{message}, and cannot be converted. Leave it out with `match`.")
