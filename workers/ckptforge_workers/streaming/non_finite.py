"""Where infinity or NaN is no sign of a diverged run."""

import re
from typing import NamedTuple

from ckptforge_workers.description.view import View
from ckptforge_workers.quantization import packed_names

_MASK_OR_BOUND = re.compile(r"mask|clamp|clip|bound|(^|_)(min|max|inf)(_|$)")


class Leeway(NamedTuple):
    infinite: frozenset[str] = frozenset()  # buffers that may hold infinity by design
    opaque: frozenset[str] = frozenset()  # packed codes that only pose as floats


def leeway_of(view: View) -> Leeway:
    tensors, renames = view.checkpoint.tensors, view.placement.renames

    def may_be_infinite(name: str) -> bool:
        leaf = name.rpartition(".")[2]
        if view.model and name in renames:
            return renames[name] in view.model.buffers and not re.match("running_|weight|bias", leaf)
        return bool(_MASK_OR_BOUND.search(leaf)) or (leaf == "bias" and tensors[name].ndim > 2)

    packed = packed_names(view.checkpoint)
    opaque = (name for name in packed if name.endswith(".weight") and tensors[name].dtype.itemsize > 1)
    return Leeway(frozenset(filter(may_be_infinite, tensors)), frozenset(opaque))
