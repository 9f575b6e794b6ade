"""Megatron's `torch` format: one mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt for each rank that holds other weights."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from ckptforge import limits
from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import MEGATRON_RANK_FILE, MEGATRON_RANK_FOLDER
from ckptforge_workers.readers.megatron.names import (
    EMBEDDING,
    FINAL_NORM,
    GATE,
    GATED,
    HEAD,
    UP,
    Key,
    Names,
    Piece,
    Save,
    halves,
    is_value_head,
)
from ckptforge_workers.readers.megatron.options import PARALLEL_SIZES, Options
from ckptforge_workers.readers.state_dicts import bind_tensors
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.tensors import LazyTensor, concat, strided

_CHUNK = re.compile(r"model([0-9]{1,4})?")  # numbered where there are virtual stages
_BY_ROWS = re.compile(r".*(word_embeddings|output_layer|linear_qkv|linear_fc1)\..*")
_BY_COLUMNS = ("self_attention.linear_proj.weight", "mlp.linear_fc2.weight")
# What the files of one save agree on. The two counts tell runs apart that were saved at the same step.
_ALIKE = (*PARALLEL_SIZES.values(), "num_layers", "consumed_train_samples", "skipped_train_samples")
Chunk = dict[Key, LazyTensor]  # one virtual stage of one rank, with its own numbers for layers and experts


class Grid(NamedTuple):
    """The ranks of a stage are numbered once, and divided up twice: for the dense layers, and for the experts."""

    tensor: int
    pipeline: int
    expert: int
    expert_tensor: int

    @property
    def expert_ranks(self) -> int:
        return self.expert * self.expert_tensor

    @property
    def ranks(self) -> int:
        """Those of a stage that hold all of its weights between them."""
        return max(self.tensor, self.expert_ranks)

    def folder_name(self, stage: int, rank: int) -> str:
        numbers = [f"{rank % self.tensor:02}"]
        numbers += [f"{stage:03}"] if self.pipeline > 1 else []
        numbers += [f"{rank // self.expert_tensor % self.expert:03}"] if self.expert > 1 else []
        return "_".join(["mp_rank", *numbers])


@dataclass
class _Rank:
    file: File
    chunks: list[Chunk]


def read_rank_files(folder: Folder) -> Save | None:
    """None when `folder` has no such ranks."""
    present = [name for name in folder.folder_names if MEGATRON_RANK_FOLDER.fullmatch(name)]
    have_weights = (MEGATRON_RANK_FILE in inner.file_names for inner in map(folder.folder, present) if inner)
    # Beside a distributed save, they may hold only a dataloader's state.
    if not present or (".metadata" in folder.file_names and not any(have_weights)):
        return None
    _require_one_layout(folder, present)
    ranks = _RankFiles(folder, present)
    return Save(ranks.options, ranks.facts(), ranks.step, list(ranks.pieces()), ranks.names)


def _require_one_layout(folder: Folder, present: list[str]) -> None:
    """Saving a step again writes over only the files of the same names, and nothing says which came last."""
    layouts = {name.count("_"): name for name in sorted(present, reverse=True)}
    kinds = [*sorted(layouts.values()), *{".metadata"}.intersection(folder.file_names)]
    if len(kinds) > 1:
        message = f"{folder.uri} holds two saves, with {kinds[0]} and with {kinds[1]}."
        raise ConversionError("corrupt_checkpoint", f"{message} Move the files of the earlier one away.")


class _RankFiles:
    def __init__(self, folder: Folder, present: list[str]) -> None:
        self._folder = folder
        self.names = Names(folder.uri)
        self._first = TorchFile(self._file(min(present)))
        root = _root(self._first)
        self.step = root.get("iteration")
        self.options = Options(root.get("args"), folder.uri)
        self.options.require_ordinary()
        self._grid = grid = self._recorded_grid() if self.options else self._grid_by_names(present)
        limits.require_within(grid.pipeline * grid.ranks, limits.SHARDS, f"The number of ranks in {folder.uri}")
        wanted = {grid.folder_name(stage, rank) for stage in range(grid.pipeline) for rank in range(grid.ranks)}
        if missing := sorted(wanted.difference(present)):
            raise self._lacking(missing)

    def facts(self) -> dict[str, int]:
        grid = self._grid
        sizes = {"tensor_parallel": grid.tensor, "pipeline_parallel": grid.pipeline}
        sizes |= {"expert_parallel": grid.expert} if grid.expert > 1 else {}
        return sizes | self.options.parallel_sizes

    def _recorded_grid(self) -> Grid:
        sizes = self.options.parallel_sizes
        tensor, pipeline, expert = (sizes.get(f"{kind}_parallel", 1) for kind in ("tensor", "pipeline", "expert"))
        grid = Grid(tensor, pipeline, expert, sizes.get("expert_tensor_parallel", tensor))
        if grid.tensor % grid.expert_tensor:
            message = f"{self._folder.uri} has an expert_tensor_parallel_size that does not divide the tensor-parallel"
            advice = "Save it with --ckpt-format torch_dist."
            raise ConversionError("unsupported_feature", f"{message} one, so its ranks wrote over each other. {advice}")
        return grid

    def _grid_by_names(self, present: list[str]) -> Grid:
        """A lost last rank then shows only in the shapes."""
        numbers = [[*map(int, name.split("_")[2:]), 0, 0][:3] for name in present]
        tensor, pipeline, expert = (max(column) + 1 for column in zip(*numbers, strict=True))
        if expert == 1 and any(FINAL_NORM in chunk for chunk in _chunks(self._first)):
            pipeline, expert = 1, pipeline  # the first rank has the last layer, so the second number is no stage
        return Grid(tensor, pipeline, expert, tensor)

    def _file(self, name: str) -> File:
        inner = self._folder.folder(name)
        if not (file := inner and inner.file(MEGATRON_RANK_FILE)):
            raise self._lacking([f"{name}/{MEGATRON_RANK_FILE}"])
        return file

    def _lacking(self, names: list[str]) -> ConversionError:
        message = f"{self._folder.uri} lacks {listing(names)}."
        return ConversionError("incomplete_checkpoint", f"{message} Copy the files of every node into one folder.")

    def pieces(self) -> Iterator[Piece]:
        grid = self._grid
        places = list(product(range(grid.pipeline), range(grid.ranks)))
        ranks = self._folder.read_each(lambda place: self._open(*place), places)
        stages = [ranks[first : first + grid.ranks] for first in range(0, len(ranks), grid.ranks)]
        first_layer, has_ended = 0, False
        for virtual in range(len(stages[0][0].chunks)):
            for stage, ranks in enumerate(stages):
                keys = ranks[0].chunks[virtual]
                layers = max((key.layer + 1 for key in keys if key.layer is not None), default=0)
                if layers and has_ended:
                    message = f"{ranks[0].file.uri} has layers after the final norm: its stages are in another order."
                    raise ConversionError("unsupported_feature", f"{message} Save it with --ckpt-format torch_dist.")
                has_ended |= Key(FINAL_NORM) in keys
                for piece in (*self._dense(ranks, virtual), *self._experts(ranks, virtual)):
                    if piece.layer is not None:
                        yield piece._replace(layer=first_layer + piece.layer)
                    elif piece.role != EMBEDDING or stage == virtual == 0:  # a stage with MTP layers has a copy
                        yield piece
                first_layer += layers
                for rank in ranks:
                    rank.chunks[virtual].clear()

    def _open(self, stage: int, rank: int) -> _Rank:
        """Binds only what no earlier rank has: with expert parallelism, most files repeat the dense layers."""
        saved = TorchFile(self._file(self._grid.folder_name(stage, rank)))
        self._require_same_save(saved)
        chunks = []
        for entries in _chunks(saved):
            keys = self.names.keys(name for name, value in entries.items() if value is not None)
            holders = {False: self._grid.tensor, True: self._grid.expert_ranks}
            own = {name: entries[name] for name, key in keys.items() if rank < holders[key.in_expert]}
            tensors = bind_tensors(saved, own)[0]
            chunks.append({keys[name]: tensors[name] for name in own if name in tensors})
            if len(chunks[-1]) != len(own) or any(key.in_layer and key.layer is None for key in chunks[-1]):
                message = f"{saved.file.uri} does not hold one tensor for each of a model's weights."
                raise ConversionError("corrupt_checkpoint", message)
        return _Rank(saved.file, chunks)

    def _require_same_save(self, saved: TorchFile) -> None:
        root, first = _root(saved), self._first
        options = Options(root.get("args"), saved.file.uri)
        pairs = {"step": (root.get("iteration"), self.step)}
        pairs |= {name: (options.count(name), self.options.count(name)) for name in _ALIKE}
        pairs["virtual stages"] = len(_chunks(saved)), len(_chunks(first))
        for name, values in pairs.items():
            ours, theirs = (value if isinstance(value, int | str) else None for value in values)
            if ours != theirs:
                raise _not_one_save(f"{saved.file.uri} has {name} {ours}, but {first.file.uri} has {name} {theirs}.")

    def _dense(self, ranks: list[_Rank], virtual: int) -> Iterator[Piece]:
        for key, parts in _parts(ranks[: self._grid.tensor], virtual, in_expert=False).items():
            yield from _joined(key, None, parts)

    def _experts(self, ranks: list[_Rank], virtual: int) -> Iterator[Piece]:
        grid = self._grid
        by_key = _parts(ranks[: grid.expert_ranks], virtual, in_expert=True)
        if any(key.expert is None for key in by_key):
            by_key = dict(self._ungrouped(by_key, ranks[0].chunks[virtual]))
        local = max((key.expert + 1 for key in by_key if key.expert is not None), default=0)
        for key, parts in by_key.items():
            assert key.expert is not None
            for rank in range(grid.expert):
                own = parts[rank * grid.expert_tensor : (rank + 1) * grid.expert_tensor]
                yield from _joined(key, rank * local + key.expert, own)

    def _ungrouped(self, by_key: dict[Key, list[LazyTensor]], dense: Chunk) -> Iterator[tuple[Key, list[LazyTensor]]]:
        """The grouped_gemm package keeps a rank's experts one after another, each with its inputs first."""
        for key, parts in by_key.items():
            router = dense.get(Key("mlp.router.weight", True, key.layer))
            experts, width = router.shape if router and router.ndim == 2 else (0, 0)
            local = experts // self._grid.expert
            if key.role not in ("mlp.weight1", "mlp.weight2") or not local * width or parts[0].numel % (local * width):
                message = f"The experts in {self._folder.uri} are grouped in an unknown way ({key.role})."
                raise ConversionError("unsupported_feature", f"{message} Save it with --ckpt-format torch_dist.")
            size = parts[0].numel // local
            shape = (size // width, width) if key.role == "mlp.weight1" else (width, size // width)
            for expert in range(local):
                apart = key._replace(role=f"mlp.linear_fc{key.role[-1]}.weight", expert=expert)
                yield apart, [strided(part, expert * size, shape, (1, shape[0])) for part in parts]


def _root(saved: TorchFile) -> dict[Any, Any]:
    if not isinstance(saved.root, dict) or not _chunks(saved):
        raise ConversionError("unsupported_format", f"{saved.file.uri} holds no `model`, as Megatron's files do.")
    return saved.root


def _chunks(saved: TorchFile) -> list[dict[str, Any]]:
    named = ((_CHUNK.fullmatch(str(name)), value) for name, value in saved.root.items())
    chunks = {int(found[1] or 0): value for found, value in named if found and isinstance(value, dict)}
    if any("language_model" in chunk for chunk in chunks.values()):
        message = f"{saved.file.uri} holds one of Megatron's legacy models (use_legacy_models)."
        raise ConversionError("unsupported_feature", f"{message} Convert it to Megatron-Core with Megatron-LM's tools.")
    return [{str(name): value for name, value in chunks[number].items()} for number in sorted(chunks)]


def _parts(ranks: Sequence[_Rank], virtual: int, *, in_expert: bool) -> dict[Key, list[LazyTensor]]:
    """Megatron gives all ranks of a stage the same shapes."""
    chunks = [{key: part for key, part in rank.chunks[virtual].items() if key.in_expert == in_expert} for rank in ranks]
    layouts = [{key: (part.shape, part.dtype) for key, part in chunk.items()} for chunk in chunks]
    for rank, layout in zip(ranks, layouts, strict=True):
        if layout != layouts[0]:
            raise _not_one_save(f"{rank.file.uri} has other tensors than {ranks[0].file.uri}.")
    return {key: [chunk[key] for chunk in chunks] for key in chunks[0]}


def _joined(key: Key, expert: int | None, parts: list[LazyTensor]) -> Iterator[Piece]:
    if key.role in GATED:  # each rank has its own gate rows, then its own up rows
        gates, ups = zip(*(halves(part, key.role) for part in parts), strict=True)
        yield Piece(key.role + GATE, key.layer, expert, concat(gates))
        yield Piece(key.role + UP, key.layer, expert, concat(ups))
        return
    is_repeated = key.role == HEAD and is_value_head(parts[0])
    axis = 1 if key.role in _BY_COLUMNS else 0 if _BY_ROWS.fullmatch(key.role) and not is_repeated else None
    yield Piece(key.role, key.layer, expert, parts[0] if axis is None or axis >= parts[0].ndim else concat(parts, axis))


def _not_one_save(finding: str) -> ConversionError:
    return ConversionError("corrupt_checkpoint", f"{finding} They are not from one save. Copy one save again.")
