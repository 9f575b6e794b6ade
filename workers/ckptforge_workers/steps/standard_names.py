"""From the names that a model has in memory to those that `save_pretrained` writes."""

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.surgery import StandardNames
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.naming import is_adapter_tensor, unwrap
from ckptforge_workers.quantization import quantized_by
from ckptforge_workers.steps.context import StepContext, implements


@implements(StandardNames)
def standard_names(checkpoint: Checkpoint, step: StandardNames, context: StepContext) -> Checkpoint:
    if not isinstance(checkpoint.config.get("model_type"), str):
        message = f"The names depend on the model_type in {CONFIG}, and the source has none."
        raise ConversionError("ambiguous_input", f"{message} Put the config beside it, or give a `base` that has one.")
    view = view_of(checkpoint, as_known=True)
    if factors := list(filter(is_adapter_tensor, view.leftover)):
        message = f"An adapter's tensors have no standard names: {listing(factors, 3)}."
        raise ConversionError("unsupported_feature", f"{message} Put merge_lora before this step.")
    if view.model:
        return view.as_saved()
    if view.undescribed and (view.undescribed.invalid or quantized_by(checkpoint)):
        message = f"The standard names cannot be worked out: {view.undescribed.reason}."
        raise ConversionError("unsupported_feature", message)
    # transformers renames nothing in a model that it does not have.
    return checkpoint.with_tensors((unwrap(name), tensor) for name, tensor in checkpoint.tensors.items())
