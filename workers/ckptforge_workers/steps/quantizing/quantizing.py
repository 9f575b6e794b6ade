"""From plain weights to quantized ones, with the config that tells a loader so."""

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.quantization import Quantize
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.quantized import transposed
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.quantization import quantized_by, require_plain_float
from ckptforge_workers.quantization.declaration import KEY, undeclared
from ckptforge_workers.quantization.schemes.table import SCHEMES
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements
from ckptforge_workers.steps.quantizing.choosing import choose
from ckptforge_workers.steps.quantizing.loading import require_loadable, with_loaded_dtypes
from ckptforge_workers.tensors import LazyTensor, dtypes, retype


@implements(Quantize)
def quantize(checkpoint: Checkpoint, step: Quantize, context: StepContext) -> Checkpoint:
    _require_plain_model(checkpoint)
    scheme = SCHEMES[step.scheme]
    view = view_of(checkpoint)
    choice = choose(view, scheme, step.ignore, context.findings)
    if not choice.weights:
        needs = f" It needs sizes that {scheme.multiple_of} divides; fp8_dynamic does not." * (scheme.multiple_of > 1)
        raise NothingSelected(f"The model has no linear layer that {step.scheme} can quantize.{needs}")
    require_loadable(view, step.scheme, choice.weights, context.findings)
    weights = {name: _as_written(name, checkpoint.tensors[name], context) for name in choice.weights}
    dtype = max(weights.values(), key=lambda weight: weight.numel).dtype
    if scheme.loads_as_stored:
        checkpoint = with_loaded_dtypes(view, dtype, context.output_dtype)
    tensors: list[tuple[str, LazyTensor]] = []
    for name, tensor in checkpoint.tensors.items():
        if name in weights:
            weight = transposed(weights[name]) if name in choice.inputs_first else weights[name]
            tensors += scheme.encode(name, weight).items()
        else:
            tensors.append((name, tensor))
    context.details.update(scheme=step.scheme, tensors_quantized=len(weights))
    settings = scheme.declare(choice.plain_modules, dtype)
    return undeclared(checkpoint).with_tensors(tensors).with_json(CONFIG, {**checkpoint.config, KEY: settings})


def _require_plain_model(checkpoint: Checkpoint) -> None:
    if sign := quantized_by(checkpoint):
        message = f"The source is quantized already (it has {sign}). Put a `dequantize` step first."
        raise ConversionError("unsupported_feature", message)
    if factors := list(filter(is_adapter_tensor, checkpoint.tensors)):
        message = f"An adapter's tensors cannot be quantized: {listing(factors, 2)}. Put merge_lora before this step."
        raise ConversionError("unsupported_feature", message)
    if CONFIG not in checkpoint.files:
        message = f"Only {CONFIG} can tell a loader that weights are quantized, and the source has none."
        raise ConversionError("ambiguous_input", f"{message} Put the config beside it, or give a `base` that has one.")


def _as_written(name: str, weight: LazyTensor, context: StepContext) -> LazyTensor:
    """In the dtype that it would have had unquantized, so that one job gives the same bytes as two."""
    require_plain_float(name, weight)
    dtype = weight.dtype if weight.pinned else context.output_dtype or weight.dtype
    return retype(weight, dtypes.float32 if dtype == dtypes.float64 else dtype)
