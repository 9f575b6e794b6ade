import warnings

import pytest
import torch

pytest.register_assert_rewrite("tests.workers.steps.lora.models")

from tests.workers.steps.lora.models import Run, llama  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", module="peft")  # pytest restores the filters
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # tiny models only lose time to more
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def run(tmp_path):
    return Run.of(tmp_path, llama())
