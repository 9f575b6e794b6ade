import shutil

import pytest

from tests.workers.writers.gguf.kit import tiny


@pytest.fixture(scope="session")
def _llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny(folder)
    return folder


@pytest.fixture
def llama(_llama, tmp_path):
    """A folder that the test may change."""
    return shutil.copytree(_llama, tmp_path / "in")
