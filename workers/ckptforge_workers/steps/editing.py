"""Steps that select, rename and retype tensors."""

from copy import deepcopy

from ckptforge.errors import ConversionError
from ckptforge.patterns import Pattern
from ckptforge.recipe.steps.editing import Cast, Drop, Keep, Rename, SetConfig, StripPrefix
from ckptforge.text import listing
from ckptforge_workers.checkpoint import CONFIG, Checkpoint
from ckptforge_workers.heads import EMBEDDING_NAME, HEAD_NAME
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements, select
from ckptforge_workers.steps.pairing import require_plain_float
from ckptforge_workers.tensors import retype
from ckptforge_workers.tensors.dtypes import BY_NAME


@implements(Keep)
def keep(checkpoint: Checkpoint, step: Keep, context: StepContext) -> Checkpoint:
    return checkpoint.with_tensors((name, checkpoint.tensors[name]) for name in select(checkpoint.tensors, step.match))


@implements(Drop)
def drop(checkpoint: Checkpoint, step: Drop, context: StepContext) -> Checkpoint:
    dropped = set(select(checkpoint.tensors, step.match))
    return checkpoint.with_tensors(item for item in checkpoint.tensors.items() if item[0] not in dropped)


@implements(Rename)
def rename(checkpoint: Checkpoint, step: Rename, context: StepContext) -> Checkpoint:
    select(checkpoint.tensors, step.match)
    pattern = Pattern(step.match)
    return checkpoint.with_tensors((pattern.sub(step.to, name), tensor) for name, tensor in checkpoint.tensors.items())


@implements(StripPrefix)
def strip_prefix(checkpoint: Checkpoint, step: StripPrefix, context: StepContext) -> Checkpoint:
    if not any(name.startswith(step.prefix) for name in checkpoint.tensors):
        raise NothingSelected(f"No name starts with '{step.prefix}'. Names: {listing(checkpoint.tensors)}.")
    if not step.prefix.endswith(".") and any(name.startswith(f"{step.prefix}.") for name in checkpoint.tensors):
        raise ConversionError("invalid_recipe", f"Names would start with a dot. Use the prefix '{step.prefix}.'.")
    return checkpoint.with_tensors((name.removeprefix(step.prefix), item) for name, item in checkpoint.tensors.items())


@implements(Cast)
def cast(checkpoint: Checkpoint, step: Cast, context: StepContext) -> Checkpoint:
    names = select(checkpoint.tensors, step.match) if step.match else checkpoint.tensors
    floats = {checkpoint.tensors[name] for name in names if checkpoint.tensors[name].is_float}
    if not floats:
        raise NothingSelected(f"None of the selected tensors holds floats: {listing(names)}.")
    if not step.match and checkpoint.config.get("quantization_config"):
        for name, tensor in checkpoint.tensors.items():
            if tensor.is_float:
                require_plain_float(name, tensor)
    # Tied names are one tensor in the loaded model, so a cast of one is a cast of all.
    with_ties = [name for name, tensor in checkpoint.tensors.items() if tensor in floats]
    return checkpoint.with_changed(with_ties, lambda tensor: retype(tensor, BY_NAME[step.dtype], pinned=True))


@implements(SetConfig)
def set_config(checkpoint: Checkpoint, step: SetConfig, context: StepContext) -> Checkpoint:
    config = checkpoint.json(CONFIG)
    if config is None:
        raise NothingSelected(
            f"The source has no {CONFIG} to change. Put one beside it, or give a `base` that has one."
        )
    for dotted, value in step.values.items():
        *path, key = dotted.split(".")
        if not all((*path, key)):
            raise ConversionError("invalid_recipe", f"The key '{dotted}' has an empty part. Remove the stray dot.")
        section = config
        for part in path:
            if section.get(part) is None:
                section[part] = {}
            section = section[part]
            if not isinstance(section, dict):
                raise ConversionError("invalid_recipe", f"Cannot set {dotted}: {part} in {CONFIG} is not a mapping.")
        section[key] = deepcopy(value)  # a later key may reach into it, and the recipe must stay as written
    changed = checkpoint.with_json(CONFIG, config)
    if checkpoint.config_ties_head and not changed.config_ties_head:
        context.final_checks.append(lambda final: _warn_of_missing_head(final, context))
    return changed


def _warn_of_missing_head(checkpoint: Checkpoint, context: StepContext) -> None:
    names = checkpoint.tensors
    if (
        not checkpoint.config_ties_head
        and any(map(EMBEDDING_NAME.search, names))
        and not any(map(HEAD_NAME.search, names))
    ):
        context.warn("The config no longer ties the head, and none is stored. Add one with `graft` and `add: true`.")
