import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checks import save_model
from tests.workers.steps.kit import Run, build, reshaping_chain, saved


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each has tensors of several tiles, and comes with its result at the default budget."""
    root = tmp_path_factory.mktemp("budgets")
    sizes = {"vocab_size": 6001, "hidden_size": 96, "num_hidden_layers": 1, "tie_word_embeddings": True}
    first, second = (saved(build("LlamaForCausalLM", seed=n, **sizes), root / str(n)) for n in range(2))
    blocks = {"a.blkdiag1": torch.randn(8, 8, 90), "a.blkdiag2": torch.randn(8, 70, 8), "b": torch.randn(5, 99, 131)}
    densify = {"op": "densify_blockdiag", "match": "."}
    jobs = [(first, *reshaping_chain(second)), (save_model(root / "blocks", blocks), densify)]
    return [(job, Run(*job, output={"dtype": "bfloat16"}).manifest.files) for job in jobs]


@settings(max_examples=8)
@given(budget=st.integers(4096, 2**16) | st.integers(2**20, 2**25))
def test_a_chain_gives_the_same_bytes_at_any_budget(jobs, budget):
    for job, files in jobs:
        assert Run(*job, output={"dtype": "bfloat16"}, memory_budget=budget).manifest.files == files
