import gc
import os
import re

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import DUMMY_AWS, MissingProgram, PostgreSQL, Redis, free_port

pytest.register_assert_rewrite("tests.support.checks")

from tests.support.buckets import Prefix  # noqa: E402

pytest_plugins = ["tests.support.places", "tests.support.sharing"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Tests run side by side on tiny models, where torch's threads only spin and the collector only walks its objects.
os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(100_000)
os.environ.update(GOMAXPROCS="1", GOGC="400")  # the same for SeaweedFS
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # bitsandbytes would compile its kernels for each shape

# No test may reach a real account or a developer's own service.
for name in [name for name in os.environ if name.startswith(("AWS_", "CKPTFORGE_"))]:
    del os.environ[name]
os.environ.update(DUMMY_AWS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_itemcollected(item):
    if {"seaweedfs", "postgresql", "redis", "strict"} & set(item.fixturenames) or re.search(
        r"\b(s3|bucket|postgresql)\b", item.name
    ):
        item.add_marker(pytest.mark.server)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing server skips its tests on a developer's machine, and fails them in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgram) and os.environ.get("CI") != "true":
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {call.excinfo.value}")
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def bucket(seaweedfs, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweedfs.url)
    return Prefix(seaweedfs.client)


@pytest.fixture(scope="session")
def hub_model():
    """Call with a public model's name for its `hf://` location. Skips the test where the Hub does not serve it."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def locate(name):
        try:
            get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=10)
        except Exception as error:
            pytest.skip(f"{name} is out of reach on the Hub: {type(error).__name__}")
        return f"hf://{name}"

    return locate
