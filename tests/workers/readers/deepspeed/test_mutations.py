"""Pickled states with any value changed or removed are read, or refused with a code."""

import copy
import random
from contextlib import suppress

import pytest
import torch

from ckptforge import ConversionError
from tests.workers.readers.deepspeed.kit import copy_of, opened

JUNK = [
    *(None, True, -1, 0, 1, 3, 2**62, 2**70, 0.5, float("nan"), "", "(", "gain", b"x", 1j),
    *([], {}, [[]], [None], [0], ["x"], (2**62, 2**62), {0: 0}, {"x": {}}, [{"x": [2]}], {"x": "x"}, range(3)),
    *(torch.ones(0), torch.ones(2, 3).t(), torch.tensor(7), torch.tensor(1j), torch.ones(2).to_sparse()),
]
MUTATIONS = 150


def mutate(content, rng):
    """Walks down from the top, so that a key near it is hit as often as all the leaves under another."""
    node = content
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.25:
            break
        node = node[key]
    action = rng.random()
    if action < 0.2:
        del node[key]
    elif action < 0.3 and isinstance(node, dict):
        node[rng.choice([0, None, "", "0.weight", f"{key}x"])] = node.pop(key)
    else:
        node[key] = rng.choice(JUNK)


@pytest.mark.parametrize(
    "name", ["stage2", "stage3", "moe", "pipeline", "autotp", "autotp-universal", "universal-stage3"]
)
def test_mutated_states_give_only_coded_errors(name, tmp_path):
    folder, tag = copy_of(name, tmp_path)
    rng = random.Random(name)
    originals = {path: torch.load(path, weights_only=False) for path in sorted(tag.rglob("*.pt"))}
    paths = [path for path, content in originals.items() if isinstance(content, dict) and content]
    weights = [6 if "module" in originals[path] else 1 for path in paths]
    readable = 0
    for path in rng.choices(paths, weights, k=MUTATIONS):
        intact, content = path.read_bytes(), copy.deepcopy(originals[path])
        mutate(content, rng)
        torch.save(content, path)
        with suppress(ConversionError):
            checkpoint = opened(folder, weights=rng.choice(["master", "module"]), trainable_only=rng.random() < 0.2)
            for tensor in checkpoint.tensors.values():
                assert tensor.load().shape == tensor.shape
            readable += 1
        path.write_bytes(intact)
    assert 0 < readable < MUTATIONS
