"""Turns block-diagonal and Monarch weights into ordinary matrices."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache, partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.patterns import Pattern
from ckptforge.recipe.steps.surgery import DensifyBlockdiag
from ckptforge.schemas.messages import listing
from ckptforge.storage.file_names import CONFIG
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.quantization import require_plain_float
from ckptforge_workers.steps.context import StepContext, implements, select
from ckptforge_workers.steps.pairing import require_bias_fits, substitute
from ckptforge_workers.tensors import LazyTensor, concat, map_rows, map_whole, narrow, reshape
from ckptforge_workers.tensors.arithmetic import TILE_ELEMENTS
from ckptforge_workers.tensors.dtypes import common_dtype
from ckptforge_workers.tensors.on_demand import torch

# Rank alone would not do: convolutions and M2's filters are 3-D too.
_DEFAULT_MATCH = (
    r"(^|\.)encoder\.layer\.\d+\.(mlp\.(fc1|fc2|gated_layers|wo)|(intermediate|output)\.dense)\.weight$|\.blkdiag[12]$"
)
_FACTOR = re.compile(r"(.*\.|)blkdiag[12]")


@implements(DensifyBlockdiag)
def densify_blockdiag(checkpoint: Checkpoint, step: DensifyBlockdiag, context: StepContext) -> Checkpoint:
    tensors = checkpoint.tensors
    matched = select(tensors, step.match or _DEFAULT_MATCH)
    layers = dict(_layer_of(name, tensors) for name in matched if tensors[name].ndim == 3)
    rules = [(Pattern(rule.match), rule.shape) for rule in step.shapes]
    if not layers:
        context.findings.warn("already_dense", f"The selected weights are already dense: {listing(matched)}.")
    elif idle := [f"'{pattern.text}'" for pattern, _ in rules if not any(map(pattern.search, layers.values()))]:
        context.findings.warn(
            "idle_pattern", f"In `shapes`, {listing(idle)} matched none of {listing(layers.values())}."
        )
    successors: dict[str, dict[str, LazyTensor]] = {}
    dense_once = cache(_dense)
    for stored, name in layers.items():
        factors = tuple(tensors[factor] for factor in stored)
        rows, columns = _true_shape(name, factors, next((size for rule, size in rules if rule.search(name)), None))
        bias = f"{name.removesuffix('weight')}bias"
        if bias in tensors:
            require_bias_fits(bias, tensors[bias], rows, "If the layer was padded, give its true size in `shapes`.")
        successors |= {factor: {} for factor in stored} | {stored[0]: {name: dense_once(factors, rows, columns)}}
    checkpoint = substitute(checkpoint, successors)
    if "use_monarch_mlp" in checkpoint.config:
        return checkpoint.with_json(CONFIG, {**checkpoint.config, "use_monarch_mlp": False})
    return checkpoint


def _layer_of(name: str, tensors: Mapping[str, LazyTensor]) -> tuple[tuple[str, ...], str]:
    """The stored names that make one dense weight, and that weight's name."""
    factor = _FACTOR.fullmatch(name)
    stored: tuple[str, ...] = (f"{factor[1]}blkdiag1", f"{factor[1]}blkdiag2") if factor else (name,)
    for part in stored:
        if part not in tensors:
            message = f"{part}, the other Monarch factor of {name}, is missing. Give the source a `base` that has it."
            raise ConversionError("incomplete_checkpoint", message)
        require_plain_float(part, tensors[part])
        if tensors[part].ndim != 3 or not tensors[part].numel:
            raise ConversionError("shape_mismatch", f"{part} is {list(tensors[part].shape)}, not a stack of blocks.")
    if not factor:
        return stored, name
    first, second = (tensors[part].shape for part in stored)
    if first[0] * first[1] != second[0] * second[2]:
        message = f"{stored[0]} gives {first[0] * first[1]} features, but {stored[1]} takes {second[0] * second[2]}."
        raise ConversionError("shape_mismatch", f"{message} They are not the factors of one layer.")
    return stored, f"{factor[1]}weight"


def _true_shape(name: str, factors: tuple[LazyTensor, ...], wanted: tuple[int, int] | None) -> tuple[int, int]:
    (row_blocks, height, _), (column_blocks, _, width) = factors[-1].shape, factors[0].shape
    padded = row_blocks * height, column_blocks * width
    if wanted and (-(-wanted[0] // row_blocks), -(-wanted[1] // column_blocks)) != (height, width):
        message = f"`shapes` gives {name} as {list(wanted)}, but padding that to whole blocks is not {list(padded)}."
        raise ConversionError("shape_mismatch", f"{message} Give the layer's output and input features, in that order.")
    return wanted or padded


def _dense(factors: tuple[LazyTensor, ...], rows: int, columns: int) -> LazyTensor:
    if len(factors) == 1:
        return _block_diagonal(factors[0], rows, columns)
    return _monarch(factors[0], factors[1], (rows, columns))


def _block_diagonal(blocks: LazyTensor, rows: int, columns: int) -> LazyTensor:
    count, height, width = blocks.shape

    def spread(numbers: slice, tile: torch.Tensor) -> torch.Tensor:
        homes = torch.arange(numbers.start, numbers.stop, device=tile.device) // height
        return _in_their_blocks(tile, homes, count)[:, :columns]

    return map_rows(spread, [narrow(reshape(blocks, (count * height, width)), 0, 0, rows)], shape=(rows, columns))


def _in_their_blocks(rows: torch.Tensor, homes: torch.Tensor, count: int) -> torch.Tensor:
    """Rows of a block-diagonal matrix, from their own values and the number of each one's block."""
    spread = rows.new_zeros(len(rows), count, rows.shape[1])
    spread[torch.arange(len(rows), device=rows.device), homes] = rows
    return spread.flatten(1)


def _monarch(first: LazyTensor, second: LazyTensor, shape: tuple[int, int]) -> LazyTensor:
    """Each band of rows needs all of the first factor. Bands of about its size keep rereading it cheap."""
    (rows, columns), (count, height, _) = shape, second.shape
    band = -(-max(TILE_ELEMENTS, first.numel) // (count * columns))
    dtype = common_dtype([factor.dtype for factor in (first, second) if factor.pinned] or [first.dtype, second.dtype])
    cuts = [_rows_of_blocks(second, start, min(band, height - start)) for start in range(0, height, band)]
    multiply = partial(_monarch_rows, columns=columns)
    bands = [map_whole(multiply, [first, cut], shape=(cut.shape[1] * count, columns), dtype=dtype) for cut in cuts]
    return narrow(concat(bands), 0, 0, rows)


def _rows_of_blocks(blocks: LazyTensor, start: int, length: int) -> LazyTensor:
    """As `narrow` on axis 1, which would read every block whole."""
    return concat([narrow(narrow(blocks, 0, block, 1), 1, start, length) for block in range(blocks.shape[0])])


def _monarch_rows(first: torch.Tensor, second: torch.Tensor, columns: int) -> torch.Tensor:
    """The permutation between the factors deals the first one's rows to the second one's blocks in turn."""
    middle = first.flatten(0, 1)
    homes = torch.arange(len(middle), device=first.device) // first.shape[1]
    products = []
    for turn, block in enumerate(second):
        dealt = slice(turn, None, len(second))
        products.append(block @ _in_their_blocks(middle[dealt], homes[dealt], len(first))[:, :columns])
    return torch.stack(products, 1)
