"""From the names that a model has in memory to those that `save_pretrained` writes."""

from collections.abc import Iterator

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import StandardNames
from ckptforge.text import listing
from ckptforge_workers.checkpoint import CONFIG, Checkpoint
from ckptforge_workers.naming import Spelling, is_adapter_tensor, unwrap
from ckptforge_workers.naming.experts import expert_names, split_experts
from ckptforge_workers.naming.families import model_types
from ckptforge_workers.naming.other_families import NOT_IN_THE_TABLE
from ckptforge_workers.steps.context import StepContext, implements
from ckptforge_workers.tensors import LazyTensor


@implements(StandardNames)
def standard_names(checkpoint: Checkpoint, step: StandardNames, context: StepContext) -> Checkpoint:
    if not model_types(checkpoint.config):
        message = f"The names depend on the model_type in {CONFIG}, and the source has none."
        raise ConversionError("ambiguous_input", f"{message} Put the config beside it, or give a `base` that has one.")
    if factors := [name for name in checkpoint.tensors if is_adapter_tensor(name)]:
        message = (
            f"An adapter's tensors have no standard names: {listing(factors, 3)}. Put merge_lora before this step."
        )
        raise ConversionError("unsupported_feature", message)
    unknown = [kind for kind in model_types(checkpoint.config) if kind in NOT_IN_THE_TABLE]
    if checkpoint.config.get("use_swiglu_ffn"):  # DINOv2's largest size
        unknown.append("SwiGLU layers")
    if unknown:
        context.warn(f"transformers renames some tensors of {unknown[0]} in ways unknown here. They keep their names.")
    spelling = Spelling(checkpoint.config)
    return checkpoint.with_tensors(
        item for name, tensor in checkpoint.tensors.items() for item in _as_saved(name, tensor, spelling)
    )


def _as_saved(name: str, tensor: LazyTensor, spelling: Spelling) -> Iterator[tuple[str, LazyTensor]]:
    saved = spelling.on_disk(unwrap(name))
    experts = range(tensor.shape[0] if tensor.ndim == 3 and tensor.numel else 0)
    layout = spelling.experts
    if layout and (parts := [part for expert in experts for part in expert_names(saved, layout, expert)]):
        yield from split_experts(name, tensor, parts).items()
    else:
        yield saved, tensor
