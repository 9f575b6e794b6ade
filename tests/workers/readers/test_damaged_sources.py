"""Damage that a source's own checksums show, and a source that is swapped for one that looks the same."""

import os
import random
import shutil
import zipfile
import zlib
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from ckptforge.storage import Storage
from ckptforge_workers import convert, load
from ckptforge_workers.tensors.checksums import Checksum, check_together, partly_read
from tests.support.checks import EXAMPLE, assert_identical, read_model, refused
from tests.support.servers import ROOT
from tests.support.synthetic_zero import write_zero


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def flip_in(path, tensor):
    """The lowest bit of the first value, so that only a checksum can tell."""
    flip(path, path.read_bytes().index(tensor.numpy().tobytes()))


@pytest.mark.parametrize("budget", [4096, None])
@pytest.mark.parametrize("shape", ["plain", "transposed", "two views"])
def test_one_flipped_bit_is_refused(tmp_path, shape, budget):
    values = torch.randn(100, 100)
    tensors = {"plain": {"a": values}, "transposed": {"a": values.T}, "two views": {"a": values[:70], "b": values[30:]}}
    torch.save(tensors[shape], source := tmp_path / "weights.pt")
    convert({"source": source, "output": tmp_path / "sound"}, memory_budget=budget)
    flip_in(source, values[50])
    with refused("corrupt_checkpoint", "weights.pt", "checksum"):
        convert({"source": source, "output": {"uri": tmp_path / "out", "dtype": "bf16"}}, memory_budget=budget)
    assert not (tmp_path / "out").exists()


def test_a_flipped_bit_in_a_bucket(strict, tmp_path):
    shutil.copytree(EXAMPLE, source := tmp_path / "source")
    rank = next(source.rglob("*rank_1*optim_states.pt"))
    with zipfile.ZipFile(rank) as archive:
        stored = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    flip(rank, rank.read_bytes().index(max(stored, key=len)))
    for path in source.rglob("*.*"):
        strict.put(str(path.relative_to(tmp_path)), path.read_bytes())
    with refused("corrupt_checkpoint", rank.name, "checksum"):
        load("s3://runs/source/global_step3")


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("budget", [4096, None])
def test_padding_does_not_keep_a_zero_partition_from_being_checked(tmp_path, stage, budget):
    weights = {name: torch.randn(1000) for name in "abcd"}  # which three ranks cannot share evenly
    tag = write_zero(tmp_path / "source", weights, stage=stage, ranks=3)
    flip_in(last := next(tag.glob("*rank_2*optim_states.pt")), weights["d"][-8:])
    with refused("corrupt_checkpoint", last.name, "checksum"):
        convert({"source": tag, "output": tmp_path / "out"}, memory_budget=budget)


@pytest.mark.parametrize("budget", [4096, None])
def test_a_flipped_bit_in_a_frozen_tensor(tmp_path, budget):
    frozen = {name: torch.randn(9000).bfloat16() for name in "bc"}
    tag = write_zero(tmp_path / "source", {"a": torch.randn(9)}, stage=3, ranks=3, frozen=frozen)
    convert({"source": tag, "output": tmp_path / "sound"}, memory_budget=budget)
    flip_in(last := next(tag.glob("*rank_2*model_states.pt")), frozen["c"][-8:].view(torch.int16))
    with refused("corrupt_checkpoint", last.name, "checksum"):
        convert({"source": tag, "output": tmp_path / "out"}, memory_budget=budget)


@pytest.mark.parametrize("budget", [4096, None])
def test_a_flipped_bit_in_a_distributed_checkpoint(tmp_path, budget):
    source = shutil.copytree(ROOT / "tests/workers/readers/fixtures/fsdp2-two-ranks", tmp_path / "source")
    flip_in(source / "__1_0.distcp", max(load(source).values(), key=torch.numel).flatten()[-8:])
    with refused("corrupt_checkpoint", "__1_0.distcp", "checksum"):
        convert({"source": source, "output": tmp_path / "out"}, memory_budget=budget)


def test_a_file_saved_without_checksums_and_damage_to_what_is_not_read_pass(tmp_path):
    weights, unused = {"a": torch.randn(99)}, torch.randn(99)
    torch.save({"model": weights, "optimizer": {"state": [unused]}}, tmp_path / "a.pt")
    flip_in(tmp_path / "a.pt", unused)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weights, tmp_path / "b.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("a.pt", "b.pt"):
        assert_identical(load(tmp_path / name), weights)


@given(st.lists(st.tuples(st.integers(0, 59), st.integers(1, 60))), st.booleans())
def test_ranges_combine_in_any_order_and_with_any_overlap(ranges, is_damaged):
    data = memoryview(random.Random(0).randbytes(60))
    checksum = Checksum(Storage().file(__file__), 7, 60, zlib.crc32(data) ^ is_damaged, "it")

    def read_all():
        for start, length in [*ranges, (30, 30), (0, 30)]:
            piece = data[start : start + length]
            checksum.add(7 + start, [piece[:3], piece[3:]])

    if is_damaged:
        with refused("corrupt_checkpoint"):
            read_all()
    else:
        read_all()


@given(st.lists(st.tuples(st.integers(0, 59), st.integers(1, 59))), st.booleans())
def test_ranges_that_different_processes_have_read_combine_too(ranges, is_damaged):
    file, parts = Storage().file(__file__), []
    data = memoryview(file.read(7, 60))
    for start, length in [*ranges, (30, 30), (0, 30)]:
        storage = Storage()
        checksum = Checksum(storage.file(__file__), 7, 60, zlib.crc32(data) ^ is_damaged, "it")
        checksum.add(7 + start, [data[start : start + length]])
        parts += partly_read(storage)
    with refused("corrupt_checkpoint") if is_damaged else nullcontext():
        check_together(parts, file.storage)


class Swappable:
    """Two shards, and a conversion that calls `change` once, after about half of the first has been written."""

    def __init__(self, folder):
        self.folder = folder
        self.weights = {name: torch.randn(20_000) for name in "ab"}
        self.shards = [folder / f"source/model-0000{number}-of-00002.safetensors" for number in (1, 2)]
        self.shards[0].parent.mkdir()
        for shard, name in zip(self.shards, "ab", strict=True):
            save_file({name: self.weights[name]}, shard)

    def swap(self, number, values, in_place):
        shard, other = self.shards[number], self.folder / "other"
        save_file({"ab"[number]: values}, other)
        shutil.copystat(shard, other)
        (shutil.copy2 if in_place else os.replace)(other, shard)

    def convert(self, change):
        changes = [change]

        def once(progress):
            if progress.bytes_done > 40_000 and changes:
                changes.pop()()

        convert({"source": self.shards[0].parent, "output": self.folder / "out"}, memory_budget=4096, on_progress=once)
        assert not changes
        return read_model(self.folder / "out")


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("differs", ["everywhere", "in two values", "in a shard that is not yet read"])
def test_a_source_swapped_for_one_of_the_same_size_and_time_is_noticed(tmp_path, in_place, differs):
    source, number = Swappable(tmp_path), int("not yet" in differs)
    values = source.weights["ab"[number]].clone()
    values[[1000, 19_000] if "two" in differs else ...] += 1
    with refused("source_changed", source.shards[number].name):
        source.convert(lambda: source.swap(number, values, in_place))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", ["linked", "linked and unlinked", "copied", "made read-only"])
def test_links_and_copies_are_no_change(tmp_path, change):
    source = Swappable(tmp_path)

    def act():
        if change.startswith("linked"):
            (tmp_path / "link").hardlink_to(source.shards[0])
        if change.endswith("unlinked"):
            (tmp_path / "link").unlink()
        if change == "copied":
            source.swap(0, source.weights["a"], in_place=False)
        if change == "made read-only":
            source.shards[0].chmod(0o444)

    assert_identical(source.convert(act), source.weights)
