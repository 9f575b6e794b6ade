import shutil

import pytest

from tests.workers.quantization.kit import FIXTURES, WIDE, llama
from tests.workers.steps.kit import saved


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return saved(llama(), tmp_path_factory.mktemp("small") / "plain")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return saved(llama(WIDE, tie_word_embeddings=True), tmp_path_factory.mktemp("wide") / "plain")


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The fixtures, where outputs may be written beside them."""
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("stored") / "copy")
