import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptforge import limits
from ckptforge.storage import Storage
from ckptforge.storage.folder import FolderStore
from ckptforge_workers import convert, load
from ckptforge_workers.readers.dcp import records
from ckptforge_workers.readers.dcp.entries import DistributedCheckpoint
from ckptforge_workers.readers.dcp.metadata import Metadata
from ckptforge_workers.tensors import constant, narrow
from ckptforge_workers.tensors.dtypes import dtype_of
from ckptforge_workers.tensors.mosaic import Box, Mosaic, tiling_of
from tests.support.checks import assert_identical, read_model, refused
from tests.support.synthetic_fsdp import chunk_values, save_fsdp, shares
from tests.workers.readers.saving import grid, save_dcp

SHAPES = {f"layers.{layer}.{name}": shape for layer in range(4) for name, shape in [("w", (700, 3)), ("norm", (70,))]}
RANKS = 100


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    return save_fsdp(tmp_path_factory.mktemp("fsdp"), SHAPES, RANKS)


def test_many_ranks_take_few_instructions_and_a_small_window(fsdp, monkeypatch):
    monkeypatch.setattr(records, "WINDOW_BYTES", 2**17)
    monkeypatch.setattr(limits, "DCP_PICKLE_OBJECTS", 10 * 3 * len(SHAPES) * RANKS)  # a chunk is made of about 60
    assert (fsdp / ".metadata").stat().st_size > 2 * records.WINDOW_BYTES
    expected = {
        name: torch.cat([chunk_values((count, *rest)) for _, count in shares(rows, RANKS)])
        for name, (rows, *rest) in SHAPES.items()
    }
    assert_identical(load(fsdp), expected)


def _far_into_the_files(saved):
    for number, place in enumerate(saved.storage_data.values()):
        place.offset = 7 ** (number % 22)


def _sharing_sizes(saved):
    """A pickle refers back to an object that it has written before."""
    first = saved.state_dict_metadata["model.layers.0.w"].chunks
    saved.state_dict_metadata["model.layers.3.w"].chunks = list(first)
    for chunk, earlier in zip(saved.state_dict_metadata["model.layers.2.w"].chunks, first, strict=True):
        chunk.offsets = earlier.offsets


def _with_megatrons_plans(saved):
    saved.all_local_plans = [list(entry.chunks) for entry in list(saved.state_dict_metadata.values())[:-1]]


@pytest.mark.parametrize(
    ("edit", "protocol"), [(_far_into_the_files, 4), (_sharing_sizes, 5), (_with_megatrons_plans, 4), (id, 2)]
)
def test_metadata_is_read_as_pythons_pickle_reads_it(fsdp, tmp_path, monkeypatch, edit, protocol):
    monkeypatch.setattr(records, "WINDOW_BYTES", 2**17)
    saved = pickle.loads((fsdp / ".metadata").read_bytes())
    edit(saved)
    (tmp_path / "m").write_bytes(pickle.dumps(saved, protocol))
    metadata = Metadata(Storage().require_file(str(tmp_path / "m")))
    found = {
        (name, box.corner, box.shape): (metadata.file_names[place.file], place.offset, place.length)
        for name in metadata.tensors
        for box, place in metadata.chunks(name).items()
    }
    expected = {
        (index.fqn, index.offset, sizes): (place.relative_path, place.offset, place.length)
        for index, place in saved.storage_data.items()
        if 0 not in (sizes := saved.state_dict_metadata[index.fqn].chunks[index.index].sizes)
    }
    assert found == expected


@given(edges=st.lists(st.sets(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=4), data=st.data())
def test_any_range_of_any_grid(edges, data):
    whole = torch.arange(torch.Size(map(max, edges)).numel()).view(*map(max, edges))
    cells = data.draw(st.permutations(grid(*([0, *sorted(axis)] for axis in edges))))
    boxes = tuple(Box(tuple(edge.start for edge in cell), tuple(whole[cell].shape)) for cell in cells)
    mosaic = Mosaic(
        tiling_of(tuple(whole.shape), boxes), dtype_of(whole), lambda at: constant(whole[cells[at]].clone())
    )
    start = data.draw(st.integers(0, whole.numel() - 1))
    stop = data.draw(st.integers(start + 1, whole.numel()))
    assert mosaic.read(start, stop).tolist() == list(range(start, stop))
    assert sum(end - first for _, first, end in mosaic.inputs(start, stop)) == stop - start
    assert tiling_of(tuple(whole.shape), boxes[1:]) is None


def test_an_overlap_does_not_make_up_for_a_gap():
    assert tiling_of((2, 2), (Box((0, 0), (1, 2)), Box((0, 0), (2, 1)))) is None
    assert tiling_of((4,), (Box((0,), (2,)), Box((3,), (2,)))) is None


def test_one_layer_of_a_stack_reads_only_itself(tmp_path):
    stack = torch.randn(8, 64, 256)
    save_dcp(tmp_path, {"w": stack, "note": "text"}, {"w": grid([0, 4, 8], [0, 64], [0, 100, 256])})
    storage = Storage()
    saved = DistributedCheckpoint.find(storage.folder(str(tmp_path)))
    assert (saved.objects, saved.load_object("note")) == (["note"], "text")
    layer, before = narrow(saved.tensors(["w"])["w"], 0, 5, 1), storage.bytes_read
    assert torch.equal(layer.load(), stack[5:6])
    assert storage.bytes_read - before < 1.05 * layer.nbytes


def test_an_odd_chunk_is_noticed_by_a_read_from_its_middle(tmp_path):
    table = torch.arange(48.0).view(8, 6)
    save_dcp(
        tmp_path, {"w": table}, {"w": grid([0, 4, 8], [0, 6])}, lambda it, at: it if at[0] else it.T.contiguous().T
    )
    tensor = DistributedCheckpoint.find(Storage().folder(str(tmp_path))).tensors(["w"])["w"]
    assert tensor.read(7, 30).tolist() == list(range(7, 30))


def test_a_flipped_bit_in_a_chunk_that_is_read_in_pieces(tmp_path):
    table = torch.randn(600, 1000)
    data = save_dcp(tmp_path / "in", {"w": table}, {"w": grid([0, 600], [0, 400, 1000])}) / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(table[300, 1:3].numpy().tobytes(), bytes(8)))
    with refused("corrupt_checkpoint", "checksum"):
        convert({"source": tmp_path / "in", "output": tmp_path / "out"})


def test_requests_for_columns_do_not_grow_with_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(FolderStore, "remote", True)
    requests, read_into = [], FolderStore.read_into
    monkeypatch.setattr(FolderStore, "read_into", lambda *arguments: requests.append(read_into(*arguments)))
    counts = []
    for rows in (64, 2**16):
        state = {"w": torch.randn(rows, 2**20 // rows)}
        folder = save_dcp(
            tmp_path / f"in{rows}", state, {"w": grid([0, rows], range(0, 2**20 // rows + 1, 2**18 // rows))}
        )
        requests.clear()
        manifest = convert({"source": folder, "output": tmp_path / str(rows)})
        assert_identical(read_model(tmp_path / str(rows)), state)
        assert manifest.stats.bytes_read < 1.05 * state["w"].nbytes
        counts.append(len(requests))
    assert max(counts) < 25
