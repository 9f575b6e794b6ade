import pytest
import torch

from ckptforge_workers.quantization import encoding
from ckptforge_workers.quantization.encoding import Coded, Encoded, errors_of
from ckptforge_workers.tensors import Layout, constant, dtypes
from tests.support.checks import refused


def rounded(values):
    def kernel(blocks):
        codes = blocks.round().to(torch.int8)
        return Coded(codes, codes.float)

    return Encoded("weight", constant(values), "whole", kernel, 8, Layout(values.shape, dtypes.int8, 8))


def test_the_figures_are_the_worst_and_the_mean_of_the_weights():
    weights = {"a": torch.full((3, 7), 1.25), "b": torch.full((9,), 2.0), "zeros": torch.zeros(4)}
    written = {name: rounded(values) for name, values in weights.items()}
    assert all(torch.equal(written[name].load(), weights[name].round().to(torch.int8)) for name in weights)
    figures = errors_of([*written.items(), ("plain", constant(torch.ones(2)))])
    assert (figures.tensors, figures.worst_tensor) == (3, "a")
    assert (figures.worst_relative_error, figures.mean_relative_error) == (0.2, 0.0667)


def test_the_error_does_not_depend_on_how_reads_are_cut(monkeypatch):
    monkeypatch.setattr(encoding, "TILE_ELEMENTS", 32)
    values = 9 * torch.randn(1001, generator=torch.Generator().manual_seed(0))
    whole, in_parts = rounded(values), rounded(values)
    whole.load()
    for start in reversed(range(0, 1001, 13)):
        in_parts.read(start, start + 13)
    assert whole.error == in_parts.error == pytest.approx(float(values.round().dist(values) / values.norm()), rel=0.2)


def test_integer_codes_cannot_hide_a_nan():
    with refused("non_finite", "weight holds NaN"):
        rounded(torch.tensor([1.0, torch.nan])).load()
