import pytest
import torch

from ckptforge_workers.tensors import Layout, PerBlock, blockwise, constant, dtypes, map_blocks, map_rows


@pytest.mark.parametrize("tile", [4, 9, 2**18])
def test_every_range_of_a_ragged_tensor_meets_its_own_shared_values(tile, monkeypatch):
    monkeypatch.setattr(blockwise, "TILE_ELEMENTS", tile)
    words = torch.arange(22, dtype=torch.int32) + 2**30  # float32 cannot tell these apart
    offsets = torch.tensor([100, 200], dtype=torch.int32)
    sources = [PerBlock(constant(words), 4), PerBlock(constant(offsets), 1, blocks=4)]
    tensor = map_blocks(lambda _, word, offset: word + offset, sources, Layout((2, 11), dtypes.int32, 4))
    want = words + offsets.repeat_interleave(16)[:22]
    for start in range(22):
        for stop in range(start + 1, 23):
            assert torch.equal(tensor.read(start, stop), want[start:stop])


def test_a_computed_source_arrives_in_its_dtype():
    third = map_rows(lambda _, rows: rows / 3, [constant(torch.ones(2, 2, dtype=torch.bfloat16))])
    tensor = map_blocks(lambda _, tile: tile.float(), [PerBlock(third, 2)], Layout((4,), dtypes.float32, 2))
    assert tensor.load().tolist() == [0.333984375] * 4
