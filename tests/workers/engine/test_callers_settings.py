"""A conversion inside a training process neither depends on its torch settings nor changes them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model

from ckptforge_workers import load
from ckptforge_workers.quantization.schemes import bnb_codes
from ckptforge_workers.tensors.on_demand import exact_arithmetic, make_thread_exact
from tests.support.checks import assert_identical, read_model, save_model
from tests.workers.quantization.kit import DEQUANTIZE, FIXTURES, llama, quantize
from tests.workers.steps.kit import saved

MATMULS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "float16": lambda: default_dtype(torch.float16),
    "float64": lambda: default_dtype(torch.float64),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "meta": lambda: torch.device("meta"),
    "inference": torch.inference_mode,
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("jobs"), llama().float()
    plain = saved(model, root / "plain")
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    adapter = saved(get_peft_model(model, config), root / "adapter")
    mxfp4 = read_model(FIXTURES / "mxfp4/input")
    tiny = {name: torch.full_like(item, 127 - 30) for name, item in mxfp4.items() if name.endswith("scales")}
    save_model(root / "mxfp4", mxfp4 | tiny)
    (root / "mxfp4/config.json").write_bytes((FIXTURES / "mxfp4/input/config.json").read_bytes())
    jobs = [
        (plain, [quantize("nf4")]),
        (plain, [DEQUANTIZE | {"loaded_as": {"scheme": "fp4", "match": "proj", "double_quant": True}}]),
        (plain, [{"op": "merge_lora", "adapter": adapter}]),
        (root / "mxfp4", [DEQUANTIZE]),
    ]
    return [(job, load(*job)) for job in jobs]


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_do_not_depend_on(jobs, setting):
    bnb_codes.nearest_in.cache_clear()
    bnb_codes._dynamic.cache_clear()
    for job, expected in jobs:
        with SETTINGS[setting]():
            got = load(*job)
        assert_identical(got, expected)


def test_conversions_that_overlap_each_have_one_thread_and_give_the_callers_back():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, ExitStack() as undoing:
        undoing.callback(torch.set_num_threads, torch.get_num_threads())

        def threads():
            return [caller.submit(torch.get_num_threads).result() for caller in (first, second)]

        first.submit(torch.set_num_threads, 3).result()
        assert threads() == [3, 3]
        one, other = exact_arithmetic(), exact_arithmetic()
        first.submit(one.__enter__).result()
        second.submit(other.__enter__).result()
        during = threads()
        first.submit(one.__exit__, None, None, None).result()
        between = threads()
        with ThreadPoolExecutor(1, initializer=make_thread_exact) as maker:
            in_a_new_thread = maker.submit(torch.get_num_threads).result()
        second.submit(other.__exit__, None, None, None).result()
        assert (during, between, in_a_new_thread, threads()) == ([1, 1], [3, 1], 1, [3, 3])


@pytest.mark.parametrize("precisions", [("tf32", "none"), ("ieee", "bf16"), ("none", "none")])
def test_each_backend_gets_its_own_precision_back(precisions):
    with ExitStack() as undoing:
        for backend, precision in zip(MATMULS, precisions, strict=True):
            undoing.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = precision
        with exact_arithmetic():
            assert [backend.fp32_precision for backend in MATMULS] == ["ieee", "ieee"]
        assert tuple(backend.fp32_precision for backend in MATMULS) == precisions
