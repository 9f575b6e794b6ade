"""The GPU path against a stand-in for torch.cuda. The arithmetic on a real one is in steps/test_gpu.py."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from ckptforge_workers import convert
from ckptforge_workers.engine.runtime import choose_device
from ckptforge_workers.tensors import constant, map_whole
from tests.support.checks import assert_identical, read_model, refused, save_model


class TwoGpus:
    """Values stay on the CPU. `touched` has each GPU that was a thread's current one when it asked for something."""

    def __init__(self, patch):
        self.kernel_fault = self.pinning_fault = None
        self.touched, self.pinned = set(), []
        self._thread = threading.local()
        self._empty, self._ones, self._to = torch.empty, torch.ones, torch.Tensor.to
        calls = {"is_available": lambda: True, "device_count": lambda: 2, "Stream": lambda _: None}
        calls |= {"set_device": self._set, "device": self._within, "stream": lambda _: nullcontext(self._touch())}
        calls |= {"get_device_name": lambda _: "stand-in"}
        for name, call in calls.items():
            patch.setattr(torch.cuda, name, call)
        patch.setattr(torch, "empty", self._allocate)
        patch.setattr(torch, "ones", self._run_kernel)
        patch.setattr(torch.Tensor, "to", lambda tensor, *to, **options: self._move(tensor, *to, **options))

    def _set(self, device):
        self._thread.index = device.index

    def _touch(self):
        self.touched.add(getattr(self._thread, "index", 0))

    @contextmanager
    def _within(self, device):
        before = getattr(self._thread, "index", 0)
        self._set(device)
        try:
            yield
        finally:
            self._thread.index = before

    def _allocate(self, *shape, pin_memory=False, **options):
        if pin_memory:
            self._touch()
            if self.pinning_fault:
                raise RuntimeError(self.pinning_fault)
            self.pinned.append(1 << (shape[0] - 1).bit_length())  # as torch's allocator rounds
        return self._empty(*shape, **options)

    def _run_kernel(self, *shape, device=None, **options):
        if device and self.kernel_fault:
            raise RuntimeError(self.kernel_fault)
        return self._ones(*shape, **options)

    def _move(self, tensor, *to, **options):
        return self._to(tensor, *["cpu" if isinstance(item, torch.device) else item for item in to], **options)


@pytest.fixture
def gpus(monkeypatch):
    return TwoGpus(monkeypatch)


@pytest.fixture
def cast(tmp_path):
    weight = torch.randn(3000, 1001)
    recipe = {
        "source": save_model(tmp_path / "in", {"w": weight}),
        "output": {"uri": tmp_path / "out", "dtype": "bf16"},
    }

    def run(**options):
        manifest = convert(recipe, **options)
        assert_identical(read_model(tmp_path / "out"), {"w": weight.bfloat16()})
        return manifest.stats.device

    return run


def test_a_job_on_the_second_gpu_leaves_the_first_alone(gpus, cast):
    assert cast(device="cuda:1") == "cuda:1"
    assert gpus.touched == {1}


def test_pinned_memory_keeps_to_the_budget(gpus, cast):
    cast(device="cuda", memory_budget="5MiB")
    assert 0 < sum(gpus.pinned) <= 5 * 2**20


def test_a_job_goes_on_without_pinned_memory(gpus, cast):
    gpus.kernel_fault = gpus.pinning_fault = "CUDA error: out of memory"
    assert cast(device="cuda") == "cuda:0"


def test_a_gpu_that_torch_cannot_run_is_passed_over_or_refused(gpus, cast, caplog):
    gpus.kernel_fault = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors..."
    with refused("unsupported_feature", "cuda:1", "no kernel image"):
        cast(device="cuda:1")
    assert choose_device("auto") == "cpu"
    assert "no kernel image" in caplog.text


def test_auto_takes_a_gpu_only_for_arithmetic(gpus, cast, tmp_path):
    assert (cast(device="auto"), gpus.touched) == ("cpu", set())
    recipe = {"source": tmp_path / "in", "steps": [{"op": "average", "others": [tmp_path / "out"]}]}
    assert convert(recipe | {"output": tmp_path / "mean"}).stats.device == "cuda:0"


def test_whole_tensors_take_turns_on_a_device_that_is_not_the_cpu():
    inside, most = [], []

    def solve(value):
        inside.append(value)
        time.sleep(0.02)
        most.append(len(inside))
        return inside.pop()

    tensor = map_whole(solve, [constant(torch.ones(2, 2))])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: tensor.read(0, 4, torch.device("meta")), range(4)))
    assert most == [1] * 4
