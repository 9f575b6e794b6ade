"""Finds the class that a checkpoint's tensors are for, and the way to read their names."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.client import Undescribed
from ckptforge_workers.description.leftovers import COMPUTED, LAYER, sort_leftovers
from ckptforge_workers.description.model import Family, Model, family_of, model_of
from ckptforge_workers.description.view import View
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.quantization import quantized_by

_MOST_ROOTS = 6


def view_of(
    checkpoint: Checkpoint,
    *,
    essential: Collection[str] | None = None,
    deliberate: Collection[str] = (),
    as_known: bool = False,
) -> View:
    """The config's class, unless another of its type is what the tensors were saved from.

    That other must use all `essential` tensors that the config's does: by default, all. `deliberate` names were chosen
    by a step, and are not taken for wrapped ones. `as_known` takes custom code for the known model of its type.
    """
    if evidence := quantized_by(checkpoint):
        return View(checkpoint, undescribed=Undescribed(f"the weights are quantized ({evidence})"))
    try:
        family = family_of(checkpoint.config)
        view = _best_class(checkpoint, family, essential, deliberate)
    except Undescribed as reason:
        custom = checkpoint.config.get("auto_map")
        bare = Undescribed(reason.reason, reason.invalid)  # a traceback would keep every caller's variables alive
        return View(checkpoint, undescribed=Undescribed("the model has custom code") if custom else bare)
    is_custom = checkpoint.config.get("auto_map") or (checkpoint.config.get("architectures") and not family.named)
    if is_custom and not as_known and _has_own_layout(view):
        return View(checkpoint, undescribed=Undescribed("the model has custom code, with a layout of its own"))
    return view


def _has_own_layout(view: View) -> bool:
    """Other layers than the known model's, or all of those under a head of its own. Mere gaps are no layout."""
    assert view.model
    within, spare = sort_leftovers(view)
    lacks_only_head = not any(name.startswith(f"{view.model.prefix}.") or LAYER.match(name) for name in view.missing)
    is_other = len(spare) > len(view.shapes) or bool(view.missing and spare and lacks_only_head)
    return bool(within) or is_other or any(map(LAYER.match, view.misshapen))


def view_as(checkpoint: Checkpoint, model: Model, deliberate: Collection[str] = ()) -> View:
    """Where two readings fit alike, as for a conversion that keeps names and shapes, the kind of file decides."""
    names = _offered(checkpoint, model)
    plain = {name: name if name in deliberate else unwrap(name) for name in names}
    best: View | None = None
    for bare in ({}, {name: short for name, short in plain.items() if short != name}):
        for view in _readings(checkpoint, model, names, bare) if bare or not best else ():
            best = view if best is None or _score(view) > _score(best) else best
            if len(best.leftover) == len(checkpoint.tensors) - len(names) and not best.misshapen:
                return best
    assert best
    if not best.missing:
        return best
    rooted = [
        max(_readings(checkpoint, model, names, _without(root, plain, deliberate)), key=_score)
        for root in _roots(plain.values())
    ]
    top = max(map(_score, rooted), default=_score(best))
    winners = [view for view in rooted if _score(view) == top > _score(best)]
    # Two models side by side, such as a student and its teacher, are for the user to choose between.
    return winners[0] if len({frozenset(view.leftover) for view in winners}) == 1 else best


def as_loaded(checkpoint: Checkpoint, model: Model) -> View:
    """Just what `from_pretrained` would do."""
    shapes = {name: checkpoint.tensors[name].shape for name in _offered(checkpoint, model)}
    return View(checkpoint, model, model.as_loaded(shapes, {name: name for name in shapes}))


def with_class(checkpoint: Checkpoint, class_name: str) -> Checkpoint:
    return checkpoint.with_json(CONFIG, {**checkpoint.config, "architectures": [class_name]})


def with_true_class(
    checkpoint: Checkpoint, base: View, trained: Collection[str], known: View | None = None
) -> Checkpoint:
    """For a base that `trained` tensors were put into: the class that uses those, without the base's old head.

    `known` is the trained model, if it was whole by itself.
    """
    view = view_of(checkpoint, essential=trained)
    if not (view.model and base.model) or view.model.class_name == base.model.class_name:
        return checkpoint
    if known and known.model and not known.missing:
        view = view_as(checkpoint, known.model)
    assert view.model
    return with_class(without_old_head(view, base, trained), view.model.class_name)


def without_old_head(view: View, base: View, trained: Collection[str] = ()) -> Checkpoint:
    old_head = set(view.leftover).intersection({*base.checkpoint.tensors, *base.implied}).difference(trained)
    return view.checkpoint.without(old_head)


def _offered(checkpoint: Checkpoint, model: Model) -> list[str]:
    return [name for name in checkpoint.tensors if name in model.shapes or not is_adapter_tensor(name)]


def _readings(checkpoint: Checkpoint, model: Model, names: list[str], bare: Mapping[str, str]) -> Iterator[View]:
    told = {bare.get(name, name): name for name in reversed(names)}
    told = dict(reversed(told.items()))
    shapes = {name: checkpoint.tensors[name].shape for name in names}
    for by_loader in (checkpoint.as_saved, not checkpoint.as_saved):
        placement = model.as_loaded(shapes, told) if by_loader else model.as_in_memory(told)
        twins = {name: told[short] for name, short in bare.items() if told[short] != name}
        twins = {name: placement.renames[twin] for name, twin in twins.items() if twin in placement.renames}
        yield View(checkpoint, model, replace(placement, renames={**placement.renames, **twins}), bare)


def _score(view: View) -> tuple[int, int]:
    return len(view.shapes) - len(view.misshapen), len(view.sources)


def _roots(names: Collection[str]) -> list[str]:
    """The attributes under which a training module may hold the model."""
    counts = Counter(".".join(name.split(".")[:depth]) + "." for name in names for depth in (1, 2, 3))
    common = [root for root, count in counts.most_common(_MOST_ROOTS) if 5 * count >= len(names)]
    return [root for root in common if not any(segment.isdigit() for segment in root.split("."))]


def _without(root: str, plain: Mapping[str, str], deliberate: Collection[str]) -> dict[str, str]:
    return {name: short if name in deliberate else unwrap(short.removeprefix(root)) for name, short in plain.items()}


def _best_class(
    checkpoint: Checkpoint, family: Family, essential: Collection[str] | None, deliberate: Collection[str]
) -> View:
    named, failure = None, Undescribed("transformers has no model class for the config")
    try:
        named = view_as(checkpoint, model_of(checkpoint.config, family.named), deliberate) if family.named else None
    except Undescribed as reason:
        if not reason.invalid or family.named in family.classes:  # else it is another type's class
            raise
    wanted = set(checkpoint.tensors if essential is None else essential)
    if named and not named.missing and not _has_head(named, wanted.intersection(sort_leftovers(named).spare)):
        return named
    views = []
    for name in family.classes:
        if name != family.named:
            try:
                views.append(view_as(checkpoint, model_of(checkpoint.config, name), deliberate))
            except Undescribed as reason:
                failure = reason
                continue
            if not (views[-1].missing or views[-1].misshapen or views[-1].leftover or _is_stripped(views[-1])):
                break

    def merit(view: View) -> tuple[int, ...]:
        faults = len(wanted.intersection(view.leftover)) + len(view.missing)
        shapes = view.model.shapes if view.model else {}  # the rows may be labels that the config has yet to learn
        return (
            not _is_stripped(view),
            -faults,
            -sum(view.shapes[name][1:] != shapes[name][1:] for name in view.misshapen),
        )

    if named is None:
        if not views:
            raise failure
        best = max(views, key=merit)
        bodies = [view for view in views if _is_stripped(view) and not view.missing and view.leftover]
        # With no class named, and heads that are no class's, the body is all that can be vouched for.
        is_foreign = best.missing and bodies and len(bodies[0].leftover) <= len(best.leftover)
        return bodies[0] if is_foreign else best
    return max((view for view in views if _is_truer(view, named, wanted, family)), key=merit, default=named)


def _has_head(view: View, names: Collection[str]) -> bool:
    """A pooler is none: it is stored with many a model that has no use for it."""
    weights = (name for name in names if view.checkpoint.tensors[name].is_float and not COMPUTED.search(name))
    return any("pooler." not in name for name in weights)


def _is_stripped(view: View) -> bool:
    """Whether it is the base model out of a checkpoint that had a head, which is lost if not stored."""
    assert view.model
    prefix = f"{view.model.prefix}."
    return any(view.bare.get(name, name).endswith(prefix + live) for name, live in view.placement.renames.items())


def _is_truer(view: View, named: View, wanted: set[str], family: Family) -> bool:
    assert view.model
    assert named.model
    left, named_left = wanted.intersection(view.leftover), wanted.intersection(named.leftover)
    if view.missing or not left <= named_left or _is_stripped(view):
        return False
    if left < named_left:
        # Published checkpoints keep heads from pretraining that their class has no use for.
        has_head = _has_head(named, named_left - left)
        return bool(named.missing) or (has_head and not view.model.class_name.endswith("ForPreTraining"))
    # With nothing more placed, the tensors may as well be the named class's with some lost. Only bare names tell.
    return bool(named.missing) and view.model.class_name == family.tasks.get("BASE") and _lacks_prefix(named)


def _lacks_prefix(view: View) -> bool:
    assert view.model
    prefix = f"{view.model.prefix}."
    renames = view.placement.renames.items()
    return any(live.startswith(prefix) and not view.bare.get(name, name).startswith(prefix) for name, live in renames)
