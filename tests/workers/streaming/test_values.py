"""Rounding, values that are not finite, and the three ways to run a recipe."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from ckptforge_workers import convert, load, plan
from ckptforge_workers.findings import Findings
from ckptforge_workers.streaming.evaluator import Evaluator
from ckptforge_workers.streaming.files import Values
from ckptforge_workers.streaming.non_finite import Leeway
from ckptforge_workers.tensors import constant, map_rows
from ckptforge_workers.tensors.lazy import Reading
from tests.support.checks import EXAMPLE, assert_identical, contents, refused, save_model
from tests.workers.steps.kit import Run, allowed, build, pickled, reshaping_chain, saved

BUDGETS = [4096, 2**27]


def with_values(*values, size=3000):
    tensor = torch.ones(size)
    tensor[torch.linspace(0, size - 1, len(values)).long()] = torch.tensor(values)
    return tensor


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nan_and_infinity_in_the_source_are_refused_unless_allowed(tmp_path, dtype, budget):
    mask = with_values(torch.nan, -torch.inf)
    source = save_model(tmp_path / "in", {"mask": mask, "large": torch.full((3000,), 6e4)})
    run = allowed("non_finite", "non_finite", "mask", source, output={"dtype": dtype}, memory_budget=budget)
    torch.testing.assert_close(run.tensors["mask"].float(), mask, equal_nan=True)


def test_only_a_buffer_may_hold_infinity(tmp_path):
    bounds = {"clip.input_min": torch.tensor(-torch.inf), "attn.bias": torch.full((1, 1, 2, 2), -torch.inf)}
    assert not Run(save_model(tmp_path / "bounds", bounds)).warnings
    with refused("non_finite", "fc.bias"):
        Run(save_model(tmp_path / "weight", {"fc.bias": with_values(torch.inf)}))


@pytest.mark.parametrize("budget", BUDGETS)
def test_an_overflow_is_refused_even_beside_a_stored_nan(tmp_path, budget):
    source = save_model(tmp_path / "in", {"w": with_values(torch.nan, 7e4)})
    before = contents(tmp_path)
    with refused("non_finite", "w holds 70000", "float16"):
        Run(source, output={"dtype": "float16"}, allow="non_finite", memory_budget=budget)
    assert contents(tmp_path) == before
    with refused("non_finite", "w holds 70000"):
        load(source, dtype="float16", allow=["non_finite"])


def test_infinity_that_arithmetic_makes_is_refused(tmp_path):
    source, other = (save_model(tmp_path / name, {"w": with_values(x)}) for name, x in (("a", 3e38), ("b", -3e38)))
    with refused("non_finite", "Computing w"):
        Run(source, {"op": "average", "others": [other], "weights": [2, -1]})


def filled(tensor, evaluator):
    data = torch.empty(tensor.nbytes, dtype=torch.uint8)
    evaluator.fill(Values("w", tensor), Reading(tensor, 0, tensor.numel), data.numpy())
    return data.view(tensor.dtype.in_torch)


def test_a_step_that_breaks_its_plan_writes_nothing():
    floats_for_integers = map_rows(lambda _, tile: tile, [constant(torch.arange(4))])
    with refused("internal_error", "not its plan"):
        filled(floats_for_integers, Evaluator("cpu", Findings(), Leeway()))


@pytest.mark.parametrize(
    ("error", "falls_back"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 MiB"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_only_a_full_device_falls_back_to_the_cpu(error, falls_back):
    findings = Findings()
    evaluator = Evaluator("cuda:0", findings, Leeway())
    with (
        mock.patch("torch.cuda.set_device"),
        mock.patch("torch.cuda.Stream", side_effect=error),
        nullcontext() if falls_back else pytest.raises(type(error)),
    ):
        assert filled(map_rows(lambda _, tile: -tile, [constant(torch.ones(2))]), evaluator).tolist() == [-1, -1]
    assert (len(findings.warnings), evaluator.device) == ((1, "cpu") if falls_back else (0, "cuda:0"))


@pytest.fixture
def chain(tmp_path):
    first, second = (build("LlamaForCausalLM", seed=seed, tie_word_embeddings=True) for seed in range(2))
    return pickled(first, tmp_path / "in"), reshaping_chain(saved(second, tmp_path / "other"))


def test_load_gives_what_convert_writes(chain):
    source, steps = chain
    assert_identical(load(source, steps, dtype="bf16"), Run(source, *steps, output={"dtype": "bf16"}).tensors)


def test_load_keeps_ties_through_a_cast(chain):
    loaded = load(chain[0], dtype=torch.float16)
    assert loaded["lm_head.weight"] is loaded["model.embed_tokens.weight"]


@pytest.mark.parametrize("output", [{"max_shard_size": "4kB"}, {"format": "torch"}, {"dtype": "bfloat16"}])
@pytest.mark.parametrize("with_steps", [False, True])
def test_a_plan_has_the_files_and_bytes_of_the_real_run(tmp_path, chain, output, with_steps):
    source, steps = chain if with_steps else (EXAMPLE, [])
    recipe = {"source": source, "steps": steps, "output": {"uri": tmp_path / "out", **output}}
    planned = plan(recipe)
    assert not (tmp_path / "out").exists()
    done = convert(recipe)
    on_disk = {name: len(data) for name, data in contents(tmp_path / "out").items() if name != "ckptforge.json"}
    assert {file.name: file.size for file in planned.files} == {file.name: file.size for file in done.files} == on_disk
    assert planned.stats.bytes_written == done.stats.bytes_written == sum(on_disk.values())
    assert (planned.steps, planned.warnings) == (done.steps, done.warnings)
    # A plan does not see the gaps that joined reads skip over, nor the pass that takes an embedding's mean.
    assert planned.stats.bytes_read == pytest.approx(done.stats.bytes_read, rel=0.15 if with_steps else 0.01)
