"""Where transformers loads a quantized model otherwise than the plain one that has passed the gate."""

from collections.abc import Collection
from functools import partial

from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.families import traits_of
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.quantization.schemes.table import SCHEMES
from ckptforge_workers.tensors import dtypes, retype
from ckptforge_workers.tensors.dtypes import DType


def require_loadable(view: View, scheme: str, weights: Collection[str], findings: Findings) -> None:
    """Another loader may well take what is refused here."""
    traits = traits_of(view.checkpoint.config.get("model_type"))
    has_experts = any(".experts." in name for name in weights)
    unloadable = {*traits.unloadable_as, *(traits.experts_unloadable_as if has_experts else ())}
    if view.model and view.model.cuts_weights:
        unloadable |= {name for name, each in SCHEMES.items() if not each.loads_cut_weights}
    if view.model and scheme in unloadable:
        others = " or ".join(other for other in SCHEMES if other not in unloadable)
        message = f"transformers cannot run {view.model.class_name} in {scheme}. Use {others}."
        findings.refuse("unloadable", message, "unsupported_feature")


def with_loaded_dtypes(view: View, dtype: DType, output_dtype: DType | None) -> Checkpoint:
    """Each weight in the dtype that it has once the plain model is loaded in `dtype`."""
    checkpoint = view.checkpoint
    if view.model is None:
        return checkpoint
    wide = view.model.float32_when_loaded_in(dtype)
    changes: dict[DType, list[str]] = {}
    for name, live in view.placement.renames.items():
        tensor, wanted = checkpoint.tensors[name], dtypes.float32 if live in wide else dtype
        written = tensor.dtype if tensor.pinned else output_dtype or tensor.dtype
        if "weight" in live and is_plain_float(tensor) and written != wanted:
            changes.setdefault(wanted, []).append(name)
    for wanted, names in changes.items():
        checkpoint = checkpoint.with_changed(names, partial(retype, dtype=wanted, pinned=True))
    return checkpoint
