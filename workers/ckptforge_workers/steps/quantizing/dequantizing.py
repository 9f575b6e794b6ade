"""From quantized weights to plain ones."""

from collections import Counter
from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.steps.quantization import Dequantize, LoadedAs
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.quantized import as_plain, transposed
from ckptforge_workers.description.view import View
from ckptforge_workers.quantization import is_plain_float, quantized_by, require_plain_float
from ckptforge_workers.quantization.as_loaded import through_4_bits, through_int8
from ckptforge_workers.steps.context import NothingSelected, StepContext, implements, select
from ckptforge_workers.tensors import LazyTensor, dtypes, retype
from ckptforge_workers.tensors.dtypes import BY_NAME, DType

_DTYPES = ("float32", "bfloat16", "float16")


@implements(Dequantize)
def dequantize(checkpoint: Checkpoint, step: Dequantize, context: StepContext) -> Checkpoint:
    if quantized_by(checkpoint):
        plain, kinds, _ = as_plain(checkpoint)
        found = Counter(kinds.values())
        stated = BY_NAME[step.dtype] if step.dtype else None
        plain = _in_dtype(plain, stated or _own_dtype(plain, set(kinds)), keep_float32=not stated)
    elif step.loaded_as:
        plain, found = _as_loaded(checkpoint, step.loaded_as)
        plain = _in_dtype(plain, BY_NAME[step.dtype], keep_float32=False) if step.dtype else plain
    else:
        raise NothingSelected("The source is not quantized. Leave this step out, or give `loaded_as`.")
    context.details["dequantized"] = dict(found)
    return replace(plain, dequantized_from=frozenset(found))


def _own_dtype(plain: Checkpoint, decoded: set[str]) -> DType:
    """The config's; else that of the tensors that were never quantized."""
    stated = (section.get(key) for section in text_sections(plain.config)[::-1] for key in ("dtype", "torch_dtype"))
    if name := next((name for name in stated if name in _DTYPES), None):
        return BY_NAME[name]
    others = [tensor for name, tensor in plain.tensors.items() if name not in decoded and is_plain_float(tensor)]
    return max(others, key=lambda tensor: tensor.numel).dtype if others else dtypes.bfloat16


def _in_dtype(plain: Checkpoint, dtype: DType, *, keep_float32: bool) -> Checkpoint:
    """Unless told, what a loader holds in float32 whatever the model's dtype, such as a router's bias, stays so."""
    view = view_of(plain, as_known=True)
    exact = view.model.in_float32 if view.model and keep_float32 else frozenset()
    kept = {name for name, live in view.placement.renames.items() if live in exact and plain.tensors[name].verbatim}
    floats = [name for name, item in plain.tensors.items() if item.is_float and not item.pinned and name not in kept]
    return plain.with_changed(floats, lambda tensor: retype(tensor, dtype))


def _quantized_by_run(view: View, pattern: str) -> list[str]:
    tables = view.model.tables if view.model else {}  # bitsandbytes never takes those
    names = [name for name in select(view.tensors, pattern) if view.tensors[name].ndim == 2 and name not in tables]
    fused = {name for live, sources in view.sources.items() if ".experts." in live for name in sources if name != live}
    if "experts" not in pattern and (experts := [name for name in names if name in fused]):
        message = f"'{pattern}' also finds {listing(experts, 2)}. transformers 4 quantized experts, and 5 does not."
        advice = "Use a pattern that leaves them out, and add one with `experts` in it if the run quantized them."
        raise ConversionError("ambiguous_input", f"{message} {advice}")
    return names


def _as_loaded(checkpoint: Checkpoint, loaded: LoadedAs) -> tuple[Checkpoint, Counter[str]]:
    view = view_of(checkpoint, as_known=True)
    names = dict.fromkeys(name for pattern in loaded.match for name in _quantized_by_run(view, pattern))

    def rounded(name: str) -> LazyTensor:
        weight = view.tensors[name]
        require_plain_float(name, weight)
        is_flipped = view.model and name in view.model.inputs_first
        held = retype(transposed(weight) if is_flipped else weight, BY_NAME.get(loaded.dtype or "", weight.dtype))
        if loaded.scheme == "int8":
            result = through_int8(held)
        else:
            result = through_4_bits(held, loaded.scheme, double=loaded.double_quant)
        return retype(transposed(result) if is_flipped else result, weight.dtype, pinned=weight.pinned)

    changes = {name: rounded(name) for name in names}
    return view.with_values(changes), Counter({loaded.scheme: len(changes)})
