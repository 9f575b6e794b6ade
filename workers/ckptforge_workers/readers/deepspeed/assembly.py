"""Makes one state dict of the module, the masters and the frozen tensors, and finds what none of them has."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckptforge_workers.readers.deepspeed.experts import without_expert_number
from ckptforge_workers.readers.deepspeed.fields import Tensors
from ckptforge_workers.readers.deepspeed.files import not_one_save
from ckptforge_workers.readers.deepspeed.model_states import ModelStates
from ckptforge_workers.readers.torch_save.torch_pickle import TensorRef
from ckptforge_workers.tensors import LazyTensor, map_rows
from ckptforge_workers.tensors.dtypes import DType


@dataclass
class Assembled:
    tensors: Tensors = field(default_factory=dict)
    unsaved: list[str] = field(default_factory=list)  # named by the checkpoint, which has no values for them
    excluded: bool = False  # a tie points at a tensor that was left out


def assemble(
    states: Sequence[ModelStates], module: Tensors, stored: Tensors, aliases: dict[str, str], trainable_only: bool
) -> Assembled:
    """`stored` takes the place of what the module has, under every name of that tensor."""
    result, stage3 = Assembled(), states[0].stage == 3
    buffers = {without_expert_number(name) for stage in states for name in stage.buffers}
    trained = {name: None for stage in states for name in stage.trained}
    values = _without_placeholders(module, stored, buffers) if stage3 else module
    # A module that is registered twice is not in `shared_params`. Its two names are one view.
    views = {module[name]: tensor for name, tensor in stored.items() if name in values}
    twins = _placeholder_twins(states[0], stored) if stage3 else {}
    values = {name: views.get(tensor, tensor) for name, tensor in values.items()} | stored
    for alias, name in (twins | aliases).items():
        if alias in stored or alias not in module:
            continue
        if name in values and (stage3 or values[name].shape == module[alias].shape):
            values[alias] = values[name]
        elif name not in module and name not in trained:
            # Exclusion removes only the first name of a tied, frozen tensor.
            result.excluded = True
            if alias in values:
                values[name] = values[alias]
    result.tensors = {name: values[name] for name in (*module, *values) if name in values}
    absent = [name for name in dict.fromkeys((*module, *trained)) if name not in values]
    if trainable_only:
        kept = buffers | set(map(without_expert_number, trained))
        chosen = {tensor for name, tensor in values.items() if without_expert_number(name) in kept}
        result.tensors = {name: tensor for name, tensor in result.tensors.items() if tensor in chosen}
        result.unsaved = [name for name in absent if name in trained]
    else:
        result.unsaved = [name for name in absent if name in trained or aliases.get(name, name) in module]
    return result


def _without_placeholders(module: Tensors, stored: Tensors, buffers: set[str]) -> Tensors:
    # Early releases leave one element in a parameter's place, not none.
    single = any(name in module and module[name].shape == (1,) and stored[name].numel > 1 for name in stored)
    placeholders = ((0,), (1,)) if single else ((0,),)
    return {name: tensor for name, tensor in module.items() if name in buffers or tensor.shape not in placeholders}


def _placeholder_twins(states: ModelStates, stored: Tensors) -> dict[str, str]:
    """Each parameter has a placeholder of its own, so names that share one are names of one parameter."""
    sharers: dict[str, list[str]] = {}
    for name, entry in states.root["module"].named().items():
        if isinstance(entry.value, TensorRef) and entry.value.shape == (0,):
            sharers.setdefault(entry.value.storage.key, []).append(name)
    twins: dict[str, str] = {}
    for names in sharers.values():
        owners = [name for name in names if name in stored]
        if len(owners) == 1 and len({name.rpartition(".")[2] for name in names}) == 1:
            twins |= dict.fromkeys(names, owners[0])
    return twins


def require_module_shapes(module: Tensors, masters: Tensors, uri: str) -> None:
    for name, master in masters.items():
        if name in module and module[name].shape != master.shape:
            shapes = f"{list(module[name].shape)} in the module, but {list(master.shape)} for the optimizer"
            raise not_one_save(f"{name} in {uri} is {shapes}.")


def rounded(master: LazyTensor, dtype: DType | None) -> LazyTensor:
    """What the module held while it ran. Unlike a cast, this loses the precision whatever is written later."""
    if dtype is None or dtype == master.dtype:
        return master
    return map_rows(lambda _, values: values.to(dtype.in_torch), [master], rows=master.numel, dtype=dtype)
