"""What steps need to put tensors of several modules, or of several checkpoints, together."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization import is_plain_float
from ckptforge_workers.tensors import LazyTensor, concat, narrow


def _require_stackable(parts: Mapping[str, LazyTensor]) -> None:
    tensors = list(parts.values())
    described = listing(f"{name} ({part.dtype.name} {list(part.shape)})" for name, part in parts.items())
    if any(not part.ndim or part.shape[1:] != tensors[0].shape[1:] for part in tensors):
        raise ConversionError("shape_mismatch", f"Only the number of rows may differ between {described}.")
    if len({part.dtype for part in tensors}) > 1 and not all(map(is_plain_float, tensors)):
        raise ConversionError("unsupported_feature", f"No one dtype suits {described}. Use an unquantized checkpoint.")


class Rows:
    """Cuts and stacks rows. Equal requests get one object, so that what was tied stays tied."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[LazyTensor, ...], LazyTensor] = {}
        self._narrow = cache(narrow)

    def cut(self, tensor: LazyTensor, sizes: Sequence[int]) -> list[LazyTensor]:
        starts = accumulate(sizes, initial=0)
        return [self._narrow(tensor, 0, start, size) for start, size in zip(starts, sizes, strict=False)]

    def stack(self, parts: Mapping[str, LazyTensor]) -> LazyTensor:
        """Floats of several dtypes take the narrowest that holds them all."""
        key = tuple(parts.values())
        if key not in self._stacks:
            _require_stackable(parts)
            self._stacks[key] = concat(key)
        return self._stacks[key]


def require_bare(module: str, members: Iterable[str]) -> None:
    """`members` are the names of a module's tensors, without the module's own."""
    if others := [f"{module}.{member}" for member in members if member not in ("weight", "bias")]:
        message = f"{module} holds more than a weight and a bias, and the step cannot carry {listing(others, 3)} along."
        raise ConversionError("unsupported_feature", f"{message} Merge adapters first, and quantize afterwards.")


def substitute(checkpoint: Checkpoint, successors: Mapping[str, Mapping[str, LazyTensor]]) -> Checkpoint:
    """Each named tensor gives its place to its successors, which may be none."""
    groups = (successors.get(name, {name: tensor}) for name, tensor in checkpoint.tensors.items())
    return checkpoint.with_tensors(item for group in groups for item in group.items())


def require_bias_fits(name: str, bias: LazyTensor, rows: int, advice: str = "") -> None:
    if bias.shape[:1] != (rows,):
        message = f"{name} is {list(bias.shape)}, but its weight has {rows} rows. {advice}"
        raise ConversionError("shape_mismatch", message.rstrip())
