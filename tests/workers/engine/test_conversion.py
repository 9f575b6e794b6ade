"""The three calls, made one by one."""

from contextlib import closing
from typing import get_args

import pytest

from ckptforge import Recipe
from ckptforge.recipe.output import Output
from ckptforge_workers.engine.conversion import RunOptions, commit, prepare, write_files
from ckptforge_workers.writers.formats import WRITERS
from tests.support.checks import EXAMPLE, refused
from tests.support.crew import convert_unshared


def recipe(output, **fields):
    return Recipe.parse({"source": EXAMPLE, "output": {"uri": output, "max_shard_size": "15kB", **fields}})


def prepared_for(output, **fields):
    return closing(prepare(recipe(output, **fields), RunOptions(2**24, "cpu")))


def test_files_written_one_at_a_time_in_any_order_give_the_same_output(tmp_path):
    whole = convert_unshared(recipe(tmp_path / "whole"), RunOptions(2**24, "cpu"))
    with prepared_for(tmp_path / "out") as prepared:
        assert not (tmp_path / "out").exists()
        receipts = [receipt for name in reversed(prepared.files) for receipt in write_files(prepared, [name])]
        assert not list((tmp_path / "out").glob("model*"))
        assert commit(prepared, receipts).files == whole.files


@pytest.mark.parametrize("fault", ["missing", "foreign"])
def test_a_commit_needs_its_own_receipt_for_every_file(tmp_path, fault):
    with prepared_for(tmp_path / "out") as prepared:
        first, *others = write_files(prepared, prepared.files)
        with refused("internal_error", "not published"):
            commit(prepared, others if fault == "missing" else [first._replace(digest="another"), *others])
    assert not (tmp_path / "out").exists()


def test_the_digest_tells_preparations_apart(tmp_path):
    digests = []
    for dtype in ("float16", "float16", "bfloat16"):
        with prepared_for(tmp_path / "out", dtype=dtype) as prepared:
            digests.append(prepared.blueprint.digest)
    assert digests[0] == digests[1] != digests[2]


def test_every_format_of_a_recipe_has_its_writer():
    assert set(get_args(Output.model_fields["format"].annotation)) == WRITERS.keys()
