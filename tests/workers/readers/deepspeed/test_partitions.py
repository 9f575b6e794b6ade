"""Any tensors, cut over any number of ranks, come back whatever the memory budget."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptforge_workers import convert
from tests.support.checks import EXAMPLE, assert_identical, read_model
from tests.support.synthetic_zero import digest, layer_shapes, write_random_zero3, write_zero
from tests.workers.readers.deepspeed.kit import FIXTURES, random_tensors, read, widened

small = st.lists(st.integers(0, 9), max_size=3).map(tuple)
large = st.tuples(st.integers(40, 90), st.integers(40, 90))  # several blocks of the smaller budgets
shapes = st.lists(st.one_of(small, small, large), min_size=1, max_size=7)


@pytest.mark.parametrize("stage", [1, 2, 3])
@given(
    trained=shapes,
    frozen=st.lists(small, max_size=3),
    ranks=st.integers(1, 13),
    groups=st.integers(1, 3),
    alignment=st.sampled_from([1, 8]),
    keep_padding=st.booleans(),
    budget=st.sampled_from(["16KiB", "100KiB", "64MiB"]),
)
def test_partitions_are_joined_exactly(stage, trained, frozen, ranks, groups, alignment, keep_padding, budget):
    trained = random_tensors(trained)
    frozen = {f"frozen.{name}": tensor.bfloat16() for name, tensor in random_tensors(frozen, 1).items()}
    with tempfile.TemporaryDirectory() as folder:
        options = {"frozen": frozen, "groups": groups, "alignment": alignment, "keep_padding": keep_padding}
        write_zero(folder, trained, stage, ranks, **options)
        convert({"source": folder, "output": {"uri": f"{folder}/out"}}, memory_budget=budget)
        assert_identical(read_model(Path(folder, "out")), trained | frozen)


def test_stage_3_rounds_any_shape_for_the_module(tmp_path):
    trained = random_tensors([(), (0, 3), (600, 601)])
    write_zero(tmp_path, trained, 3, 3)
    assert_identical(
        read(tmp_path, weights="module"), {name: item.bfloat16().float() for name, item in trained.items()}
    )


def zero_to_fp32(folder, **options):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    return widened(get_fp32_state_dict_from_zero_checkpoint(str(folder), **options))


@pytest.mark.parametrize("folder", [EXAMPLE, FIXTURES / "release-0.14-stage3"], ids=lambda folder: folder.name)
@pytest.mark.parametrize("trainable_only", [False, True])
def test_real_checkpoints_agree_with_zero_to_fp32(folder, trainable_only):
    ours = read(folder, trainable_only=trainable_only)
    theirs = zero_to_fp32(folder, exclude_frozen_parameters=trainable_only)
    # That script turns integer and bool buffers into floats.
    assert_identical({name: item.float() for name, item in ours.items()}, {n: t.float() for n, t in theirs.items()})


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("ranks", [1, 3, 11])
def test_synthetic_checkpoints_agree_with_zero_to_fp32(stage, ranks, tmp_path):
    trained = random_tensors([(5, 7), (2,), (3, 4, 5), (1,), (31,)])
    write_zero(tmp_path, trained, stage, ranks, frozen={"frozen": torch.arange(9.0).bfloat16()}, groups=2)
    assert_identical(read(tmp_path), zero_to_fp32(tmp_path))


def test_the_random_writers_hashes_agree_with_zero_to_fp32(tmp_path):
    hashes = write_random_zero3(tmp_path, layer_shapes(9, 300), 11)
    assert {name: digest(tensor) for name, tensor in zero_to_fp32(tmp_path).items()} == hashes
