"""What has to follow the merged tensors for the model to load: the sizes in its config."""

from collections.abc import Collection

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.conventions import is_per_token
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.description.view import View
from ckptforge_workers.steps.vocabulary import resized_to, with_vocab_size
from ckptforge_workers.tensors import LazyTensor


def with_sizes(checkpoint: Checkpoint, base: View, replaced: Collection[str]) -> Checkpoint:
    """The numbers of tokens and labels are nowhere but in the shapes of what the adapter brought."""
    view = view_of(checkpoint, essential=())
    tables = [name for name in (base.embedding, base.head) if name in replaced and name in base.tensors]
    grown = [name for name in tables if name in view.tensors and view.tensors[name].shape != base.tensors[name].shape]
    if not grown:
        return sizes.with_fitted_sizes(view)
    old, new = base.tensors[grown[0]].shape[0], view.tensors[grown[0]].shape[0]
    if view.model:
        fields = sizes.vocabulary_fields(view.model)
        growth = new - view.model.shapes[grown[0]][0]
        shapes = view.model.shapes | sizes.following(view.model, {path: size + growth for path, size in fields.items()})
        wanted = {name: shapes[name] for name in view.live if name in base.tensors and name not in replaced}
    else:
        rows = {name: item.shape for name, item in checkpoint.tensors.items() if is_per_token(name)}
        wanted = {name: (new, *shape[1:]) for name, shape in rows.items() if shape[:1] == (old,)}
    behind = [name for name, shape in wanted.items() if view.tensors[name].shape != shape]
    changes: dict[str, LazyTensor] = {}
    for name in behind:
        twins = [twin for names in base.claimed_ties if name in names for twin in names if twin in replaced]
        if twins and len(wanted[name]) == 1:  # a head's bias under its second name
            changes[name] = view.tensors[twins[0]]
        elif view.model and name in view.model.buffers:  # PEFT never saves one, and transformers pads it with zeros
            changes[name] = resized_to(name, view.tensors[name], wanted[name], "zeros")
    if behind := [name for name in behind if name not in changes]:
        message = f"The adapter takes {grown[0]} from {old} to {new} rows, and has no such {listing(behind)}."
        raise ConversionError("shape_mismatch", f"{message} Put resize_vocab with size {new} before this step.")
    checkpoint = view.with_values(changes)
    return (
        sizes.with_fitted_sizes(view_of(checkpoint, essential=()))
        if view.model
        else with_vocab_size(checkpoint, old, new)
    )
