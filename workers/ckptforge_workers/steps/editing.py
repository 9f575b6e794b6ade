"""Steps that select, rename and retype tensors."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.recipe.patterns import Pattern
from ckptforge.recipe.steps.editing import Cast, Drop, Keep, Rename, SetConfig, StripPrefix
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.conventions import TIE_FLAG
from ckptforge_workers.description.fields import walk
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.meaning import with_defaults
from ckptforge_workers.description.rope import idle_rope_settings, with_rope_edits
from ckptforge_workers.quantization import packed_names
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements, select
from ckptforge_workers.tensors import retype
from ckptforge_workers.tensors.dtypes import BY_NAME


@implements(Keep)
def keep(checkpoint: Checkpoint, step: Keep, context: StepContext) -> Checkpoint:
    return checkpoint.with_tensors((name, checkpoint.tensors[name]) for name in select(checkpoint.tensors, step.match))


@implements(Drop)
def drop(checkpoint: Checkpoint, step: Drop, context: StepContext) -> Checkpoint:
    return checkpoint.without(select(checkpoint.tensors, step.match))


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
    packed, dtype = {name: checkpoint.tensors[name] for name in sorted(packed_names(checkpoint))}, BY_NAME[step.dtype]
    changed = {name: tensor for name, tensor in packed.items() if tensor in floats and tensor.dtype != dtype}
    if not step.match:
        floats -= set(packed.values())
    elif rounded := [name for name, tensor in changed.items() if tensor.dtype.itemsize >= dtype.itemsize]:
        message = f"This would round parts of quantized weights: {listing(rounded, 2)}."
        context.findings.refuse("unloadable", f"{message} Leave them out of `match`, or cast before quantizing.")
    # Tied names are one tensor in the loaded model, so a cast of one is a cast of all.
    with_ties = [name for name, tensor in checkpoint.tensors.items() if tensor in floats]
    return checkpoint.with_changed(with_ties, lambda tensor: retype(tensor, dtype, pinned=True))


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
                message = f"Cannot set {dotted}: {part} in {CONFIG} is not a mapping. Set it as a whole."
                raise ConversionError("invalid_recipe", message)
        section[key] = deepcopy(value)  # a later key may reach into it, and the recipe must stay as written
    keys = {path[-1] for path, _ in walk(step.values)} | set(step.values)
    if any("rope" in key for key in keys):
        edits = {tuple(dotted.split(".")): value for dotted, value in step.values.items()}
        config = with_rope_edits(checkpoint.config, config, edits)
        if "model_type" not in keys and "auto_map" not in config:
            _require_rope_read(checkpoint.config, config, step.values)
        context.final_checks.append(_require_rope_effect)
    changed = checkpoint.with_json(CONFIG, config)
    if any(key.endswith(TIE_FLAG) for key in keys):
        before, after = view_of(checkpoint), view_of(changed)
        heads = {name: before.tensors[name] for name in before.implied if name not in after.implied}
        return after.with_values(heads)  # what the tie stood for now has to be stored
    return changed


def _require_rope_read(before: Mapping[str, Any], after: Json, values: Json) -> None:
    """A model may keep rope settings for each kind of layer, or for each tower, and then ignores any others."""
    old, new = (dict(walk(with_defaults(config))) for config in (before, after))
    sections = [path[:-1] for path in old if path[-1] == "rope_type"]
    parents = {section[:-1] for section in sections}
    read = [(path[-1], value) for path, value in new.items() if path[:-2] in parents and "rope_parameters" in path]
    for parts, value in walk(values):
        path = tuple(".".join(parts).split("."))
        is_number = path[-1] in ("factor", "rope_theta") and any("rope" in key for key in path) and value is not None
        if is_number and read and path not in old and (path[-1], value) not in read:
            places = listing(".".join(section) for section in sections)
            message = f"{'.'.join(path)} would have no effect, because this model's rope settings are in {places}."
            raise ConversionError("invalid_recipe", f"{message} Set it there.")


def _require_rope_effect(checkpoint: Checkpoint) -> None:
    if idle := idle_rope_settings(checkpoint.config):
        message = f"{listing(idle)} would have no effect, because the rope_type is `default`."
        raise ConversionError(
            "invalid_recipe", f"{message} Set rope_type too, such as to `linear`, `dynamic` or `yarn`."
        )
