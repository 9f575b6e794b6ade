"""A quantized checkpoint as the plain model that it stands for."""

from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.quantization.decoding import Decoding, decoded
from ckptforge_workers.tensors import LazyTensor, strided
from ckptforge_workers.tensors.passes import loaded_together


def as_plain(checkpoint: Checkpoint) -> Decoding:
    """With what only the model can tell: which layers are `[in, out]`, and which have no bias."""
    decoding = decoded(checkpoint)
    plain = decoding.checkpoint
    view = view_of(plain, as_known=True)
    if view.model is None:
        return decoding
    if decoding.method.outputs_first:
        renames = view.placement.renames
        flipped = [name for name in decoding.kinds if renames.get(name) in view.model.inputs_first]
        plain = plain.with_changed(flipped, transposed)
    # AutoGPTQ gives every layer a bias.
    spare = [name for name in view.leftover if name.endswith(".bias") and f"{name[:-4]}weight" in decoding.kinds]
    biases = loaded_together(plain.tensors[name] for name in spare)
    return decoding._replace(checkpoint=plain.without(name for name in spare if not biases[plain.tensors[name]].any()))


def transposed(weight: LazyTensor) -> LazyTensor:
    return strided(weight, 0, weight.shape[::-1], (1, weight.shape[1])) if weight.ndim == 2 else weight
