"""How far the opening of a checkpoint of many files has come."""

from ckptforge_workers import convert
from tests.support.checks import EXAMPLE


def test_rank_files_and_shards_are_counted_as_they_are_opened(tmp_path):
    def shares_read(source, output):
        seen = []
        recipe = {"source": source, "output": {"uri": output, "max_shard_size": "15kB"}}
        manifest = convert(recipe, on_progress=seen.append)
        assert not any(progress.bytes_done for progress in seen if progress.phase == "reading")
        return [progress.share_read for progress in seen if progress.share_read], manifest

    shares, manifest = shares_read(EXAMPLE, tmp_path / "sharded")
    assert shares == [0.5, 1] * 2  # each rank has its frozen tensors in one file, and its masters in another
    count = sum(file.name.endswith(".safetensors") for file in manifest.files)
    assert shares_read(tmp_path / "sharded", tmp_path / "again")[0] == [done / count for done in range(1, count + 1)]
