"""Finding position tables, and putting new rows in their place."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import did_you_mean, listing
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description import sizes
from ckptforge_workers.description.view import View
from ckptforge_workers.steps.context import NothingSelected
from ckptforge_workers.tensors import LazyTensor, concat, constant, narrow, reshape, retype
from ckptforge_workers.tensors.on_demand import torch

LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "n_ctx")  # where no description says which it is
_TABLE_NAME = re.compile(
    r"(^|\.)(position_embeddings(\.weight)?|(position_embedding|wpe|embed_positions)\.weight"
    r"|pos_embed|positional_embedding|pos_encoder\.pe)$"
)


@dataclass(frozen=True)
class Table:
    """`[N, D]`, `[1, N, D]` or `[N, 1, D]`, all of which store their N rows one after another."""

    name: str
    tensor: LazyTensor

    @property
    def is_laid_out_in_rows(self) -> bool:
        shape = self.tensor.shape
        return self.tensor.numel > 0 and (len(shape) == 2 or (len(shape) == 3 and 1 in shape[:2]))

    @property
    def width(self) -> int:
        return self.tensor.shape[-1]

    @property
    def rows(self) -> int:
        return self.tensor.numel // self.width

    @property
    def module(self) -> str:
        """What the names of the table's siblings start with."""
        return re.sub(r"[^.]*$", "", self.name.removesuffix(".weight"), count=1)

    def cut(self, row: int) -> tuple[LazyTensor, LazyTensor]:
        """The rows before `row` and the rest, as matrices."""
        matrix = reshape(self.tensor, (self.rows, self.width))
        return narrow(matrix, 0, 0, row), narrow(matrix, 0, row, self.rows - row)

    def require_room_for(self, rows: int) -> None:
        limits.require_within(rows, limits.POSITIONS, f"The number of rows that {self.name} would have")

    def replaced(self, checkpoint: Checkpoint, prefix: LazyTensor, positions: LazyTensor) -> Checkpoint:
        """The checkpoint with these rows under each of the table's names, and `position_ids` to match."""
        matrix = concat([prefix, positions]) if prefix.numel else positions
        rows, shape = matrix.shape[0], list(self.tensor.shape)
        shape[1 if len(shape) == 3 and shape[0] == 1 else 0] = rows
        new = retype(reshape(matrix, shape), self.tensor.dtype, pinned=self.tensor.pinned)
        changed = {name: new for name, tensor in checkpoint.tensors.items() if tensor is self.tensor}
        buffers = {f"{Table(name, new).module}position_ids" for name in changed} & checkpoint.tensors.keys()
        for name in {f"{Table(name, new).module}token_type_ids" for name in changed} & checkpoint.tensors.keys():
            changed[name] = constant(torch.zeros(1, rows, dtype=torch.int64))
        for name in buffers:
            skipped = self.rows - checkpoint.tensors[name].numel  # where the ids start after the reserved rows
            changed[name] = constant(torch.arange(skipped if skipped == prefix.shape[0] else 0, rows)[None])
        return checkpoint.with_tensors({**checkpoint.tensors, **changed})


def candidates(checkpoint: Checkpoint) -> list[Table]:
    """The tensors that are named like position tables. Tied names count once."""
    tensors = checkpoint.tensors.items()
    return _distinct([Table(name, tensor) for name, tensor in tensors if tensor.is_float and _TABLE_NAME.search(name)])


def described_as(view: View, table: Table) -> str | None:
    """Its name in memory, if the config's model has such a table."""
    live = view.placement.renames.get(table.name)
    return live if view.model and live and view.model.shapes[live][-1:] == (table.width,) else None


def tables_of(view: View, live_names: Iterable[str]) -> list[Table]:
    stored = {name for live in live_names for name in view.sources.get(live, ())}
    tables = (Table(name, tensor) for name, tensor in view.checkpoint.tensors.items() if name in stored)
    return _distinct([table for table in tables if table.tensor.is_float and table.is_laid_out_in_rows])


def followers(view: View, table: Table, live_names: Iterable[str]) -> list[Table]:
    """Tables that one field sizes along with this one, and that nobody would know to name: an MAE's decoder's."""
    others = (other for other in tables_of(view, live_names) if other.tensor is not table.tensor)
    return [other for other in others if other.rows == table.rows and not _TABLE_NAME.search(other.name)]


def find_tables(view: View, names: list[str] | None) -> list[Table]:
    checkpoint = view.checkpoint
    tables = _distinct([_named(checkpoint, name) for name in names]) if names else [_only_candidate(view)]
    for table in tables:
        if not (table.tensor.is_float and table.is_laid_out_in_rows):
            found = f"{table.name} is {table.tensor.dtype.name} of shape {list(table.tensor.shape)}."
            message = f"{found} A position table holds floats, as [N, D], [1, N, D] or [N, 1, D]."
            raise ConversionError("shape_mismatch", message)
    return tables


def _distinct(tables: list[Table]) -> list[Table]:
    first: dict[LazyTensor, Table] = {}
    for table in tables:
        first.setdefault(table.tensor, table)
    return list(first.values())


def _named(checkpoint: Checkpoint, name: str) -> Table:
    if name not in checkpoint.tensors:
        likely = [table.name for table in candidates(checkpoint)]
        hint = f" Position tables: {listing(likely)}." if likely else did_you_mean(name, checkpoint.tensors)
        raise NothingSelected(f"No tensor is named '{name}'.{hint}")
    return Table(name, checkpoint.tensors[name])


def _only_candidate(view: View) -> Table:
    found = candidates(view.checkpoint)
    if not found and view.model:
        lengths = {path: size for path, size in sizes.filled(view.model).items() if path[-1] in LENGTH_FIELDS}
        longer = {path: size + 1 for path, size in lengths.items() if type(size) is int}
        found = tables_of(view, sizes.following(view.model, longer)) if longer else []
    if not found:
        raise NothingSelected(
            "No tensor is named like a learned position table; if one is, name it in `tensors`. A rotary model has "
            "none, and is extended through `rope_parameters` (or `rope_scaling`) with a set_config step."
        )
    if len(found) > 1:
        names = listing((table.name for table in found), most=32)
        raise ConversionError("ambiguous_input", f"There are several position tables: {names}. Choose with `tensors`.")
    return found[0]
