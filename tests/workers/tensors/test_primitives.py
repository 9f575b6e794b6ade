"""Any composition of the lazy primitives equals the same operations in torch, over any range."""

import math
from itertools import pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptforge.storage import Storage
from ckptforge_workers import tensors as lazy
from ckptforge_workers.tensors import arithmetic, dtypes, passes
from ckptforge_workers.tensors.layout import span
from ckptforge_workers.tensors.lazy import Reading

DTYPES = [dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.float64]
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5, 7, 2, 3, 0]), max_size=3)
POOL = torch.randn(2**16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """For each dtype, a long stored tensor at an odd offset, and its values."""
    pools = {}
    for dtype in [*DTYPES, dtypes.int32, dtypes.int64]:
        values = (POOL if dtype.is_float else POOL * 1e8).to(dtype.in_torch)
        path = tmp_path_factory.mktemp("stored") / "bytes"
        path.write_bytes(b"odd" + values.view(torch.uint8).numpy().tobytes())
        pools[dtype] = lazy.Stored(Storage().file(str(path)), 3, values.shape, dtype), values
    return pools


class Composer:
    """Draws pairs of a lazy tensor and the values that it must have, exactly, held in float64."""

    def __init__(self, draw, stored, kinds):
        self.draw, self.stored, self.kinds = draw, stored, kinds

    def number(self, least, most):
        return self.draw(st.integers(least, most))

    def leaf(self, shape):
        tensor, values = self.stored[self.draw(st.sampled_from(self.kinds))]
        count, offset = math.prod(shape), self.number(0, 99)
        kind = self.draw(st.sampled_from(["window", "striped", "constant", "zeros"]))
        if kind == "zeros":
            return lazy.zeros(shape, tensor.dtype), torch.zeros(shape, dtype=torch.float64)
        if kind == "striped":
            starts, share = [0, 500, 1000], -(-count // 3)
            parts = [lazy.window(tensor, start, (60_000,)) for start in starts]
            shares = torch.cat([values[start + offset :][:share] for start in starts])
            return lazy.striped(parts, offset, shape), shares[:count].view(shape).double()
        value = values[offset : offset + count].view(shape)
        return lazy.constant(value) if kind == "constant" else lazy.window(tensor, offset, shape), value.double()

    def narrow(self, tensor, value):
        axis = self.number(0, tensor.ndim - 1)
        start = self.number(0, tensor.shape[axis] // 2)
        length = tensor.shape[axis] - start - self.number(0, (tensor.shape[axis] - start + 1) // 2)
        return lazy.narrow(tensor, axis, start, length), value.narrow(axis, start, length)

    def concat(self, tensor, value):
        axis = self.number(0, tensor.ndim - 1)
        other = self.leaf((*tensor.shape[:axis], self.number(0, 3), *tensor.shape[axis + 1 :]))
        tensors, values = zip(*self.draw(st.permutations([(tensor, value), other])), strict=True)
        return lazy.concat(tensors, axis), torch.cat(values, axis)

    def reshape(self, tensor, value):
        shape = self.draw(st.permutations([*tensor.shape, 1]))[:5] if tensor.ndim < 5 else [tensor.numel]
        return lazy.reshape(tensor, shape), value.reshape(shape)

    def strided(self, tensor, value):
        shape = self.draw(SHAPES)
        strides = [self.number(0, 6) for _ in shape]
        if span(shape, strides) > tensor.numel:
            shape, strides = tensor.shape[::-1], value.contiguous().stride()[::-1]
        offset = self.number(0, tensor.numel - span(shape, strides))
        return lazy.strided(tensor, offset, shape, strides), value.flatten().clone().as_strided(shape, strides, offset)

    def retype(self, tensor, value):
        dtype = self.draw(st.sampled_from(DTYPES)) if tensor.is_float else dtypes.int64
        return lazy.retype(tensor, dtype, pinned=tensor.is_float and self.draw(st.booleans())), value

    def map_rows(self, tensor, value):
        signs = 1 - 2 * (torch.arange(len(value)) % 2).unsqueeze(1)
        mapped = lazy.map_rows(lambda rows, tile: tile.mul_(signs[rows]).flip(1), [tensor])
        return mapped, (value.reshape(len(value), math.prod(value.shape[1:])) * signs).flip(1).view(value.shape)

    def map_whole(self, tensor, value):
        return lazy.map_whole(lambda whole: whole.mul_(2).flip(0), [tensor]), (value * 2).flip(0)

    def composition(self):
        tensor, value = self.leaf(self.draw(SHAPES))
        for _ in range(self.number(0, 5)):
            choices = [self.reshape, self.strided, self.retype]
            choices += [self.narrow, self.concat, self.concat] if tensor.ndim else []
            choices += [self.map_rows, self.map_whole] if tensor.ndim and tensor.is_float else []
            tensor, value = self.draw(st.sampled_from(choices))(tensor, value)
        return tensor, value


@settings(max_examples=400)
@given(data=st.data(), kinds=st.sampled_from([DTYPES, DTYPES[1:2], [dtypes.int32, dtypes.int64]]))
def test_compositions_equal_torch_over_any_range(stored, data, kinds):
    composer = Composer(data.draw, stored, kinds)
    with mock.patch.object(arithmetic, "TILE_ELEMENTS", composer.number(1, 30)):
        tensor, value = composer.composition()
    assert tensor.shape == value.shape
    cuts = sorted([0, composer.number(0, tensor.numel), composer.number(0, tensor.numel), tensor.numel])
    for start, stop in [(0, tensor.numel), *pairwise(cuts)]:
        got = tensor.read(start, stop)
        assert torch.equal(got.double(), value.flatten()[start:stop])
        assert got.dtype == tensor.dtype.in_torch or (tensor.is_float and not tensor.verbatim)
        assert tensor.numbers(start, stop).tolist() == got.to(tensor.dtype.in_torch).tolist()


def test_arithmetic_does_not_depend_on_the_range_where_dtypes_meet(stored):
    narrow, wide = (lazy.window(stored[dtype][0], 0, (8,)) for dtype in (dtypes.float32, dtypes.float64))
    with mock.patch.object(arithmetic, "TILE_ELEMENTS", 4):
        thirds = lazy.map_rows(lambda _, tile: tile / 3, [lazy.retype(lazy.concat([narrow, wide]), dtypes.float16)])
    assert torch.equal(thirds.read(0, 4), thirds.read(0, 16)[:4])


def test_a_pinned_dtype_survives_every_primitive(stored):
    pinned = lazy.retype(lazy.window(stored[dtypes.float32][0], 0, (4, 4)), dtypes.float16, pinned=True)
    results = [
        lazy.narrow(pinned, 1, 1, 2),
        lazy.reshape(pinned, (16,)),
        lazy.strided(pinned, 0, (4, 4), (1, 4)),
        lazy.concat([lazy.zeros((4, 1), dtypes.float32), pinned], 1),
        lazy.map_whole(torch.neg, [pinned]),
    ]
    assert {(result.dtype, result.pinned) for result in results} == {(dtypes.float16, True)}


def test_slices_of_stored_bytes_stay_verbatim_and_fetch_only_their_own(stored):
    table = lazy.reshape(stored[dtypes.float16][0], (256, 256))
    rows = lazy.concat([lazy.narrow(table, 0, 200, 2), lazy.narrow(table, 0, 3, 1)])
    assert rows.verbatim
    assert sum(len(buffer) for _, buffer in Reading(rows, 0, rows.numel).wanted()) == 3 * 256 * 2


def test_the_memory_of_a_tile_does_not_grow_with_the_number_of_sources():
    terms = [lazy.zeros((2**24,), dtypes.float32)] * 100
    total = lazy.map_rows(lambda _, *tiles: sum(tiles), terms)
    assert Reading(total, 0, total.grain).memory < 8 * 2**20


def test_row_tiles_cover_each_row_once(stored):
    tensor, values = stored[dtypes.float32]
    with mock.patch.object(passes, "_PASS_ELEMENTS", 5000):
        slices, tiles = zip(*lazy.row_tiles(lazy.reshape(tensor, (512, 128))), strict=True)
    assert len(tiles) > 1
    assert [row for rows in slices for row in range(512)[rows]] == list(range(512))
    assert torch.equal(torch.cat(tiles), values.view(512, 128))


def test_a_resident_value_is_made_once():
    make = mock.Mock(return_value=torch.ones(2))
    resident = lazy.Resident(make)
    assert [dtypes.dtype_of(resident.like(torch.zeros(1, dtype=dtype.in_torch))) for dtype in DTYPES] == DTYPES
    assert make.call_count == 1
