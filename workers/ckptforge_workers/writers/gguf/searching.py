"""Finds the scales of K-quants: round each group onto a few grids, fit each by least squares, and keep the best.

Large values count for more, as they do in llama.cpp. Groups are laid along the last axis, where sums are fastest.
"""

from __future__ import annotations

from ckptforge_workers.tensors.on_demand import torch

_STRETCHES = (0, -0.9, -0.7, -0.5, -0.25, 0.25, 0.5, 0.7, 0.9)  # of a grid, in steps


def inverse(scale: torch.Tensor) -> torch.Tensor:
    """Zero for a scale of zero."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


def peaks(groups: torch.Tensor) -> torch.Tensor:
    """The value of each row that is furthest from zero."""
    return groups.gather(1, groups.abs().max(1, keepdim=True).indices)


def best_scales(groups: torch.Tensor, middle: int) -> torch.Tensor:
    """For each row, as a scale times codes from `-middle` to `middle - 1`."""
    peak = peaks(groups).view(-1)
    values = groups.T.contiguous() * inverse(-peak)
    _, squares, overlap = _sums(values, values.square(), values, middle, range(-middle, middle))
    scale = overlap * inverse(squares)
    return _best(scale * overlap, scale)[0] * -peak


def best_scales_and_floors(groups: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, as a scale times codes from 0 to `top`, plus a floor that is not above zero."""
    size = groups.abs().amax(1)
    values = groups.T.contiguous() * inverse(size)
    weights = values.abs().add_(values.square().mean(0).sqrt_())
    lowest = values.amin(0).clamp_(max=0)
    spread = (values - lowest).mul_(inverse(values.amax(0) - lowest))
    codes, squares, overlap = _sums(values, weights, spread, top, range(top + 1))
    total, value_sum = weights.sum(0), (weights * values).sum(0)
    determinant = total * squares - codes.square()
    floor = (squares * value_sum - codes * overlap) / determinant
    # Where all codes are the same, the fit has no one answer.
    floor = floor.where(determinant > 1e-5 * total * squares, lowest).clamp_(max=0)
    scale = ((overlap - floor * codes) * inverse(squares)).clamp_(min=0)
    gain = scale * (2 * overlap - scale * squares - 2 * floor * codes) + floor * (2 * value_sum - floor * total)
    scale, floor = _best(gain, scale, floor)
    return scale * size, floor * size


def _sums(values: torch.Tensor, weights: torch.Tensor, spread: torch.Tensor, steps: int, valid: range) -> torch.Tensor:
    """Weighted, for each grid and group: of the codes, of their squares, and of their products with the values."""
    sums = values.new_empty(3, len(_STRETCHES), values.shape[1])
    codes, weighted = torch.empty_like(values), torch.empty_like(values)
    for grid, stretch in enumerate(_STRETCHES):
        torch.mul(spread, steps + stretch, out=codes).round_().clamp_(valid[0], valid[-1])
        torch.mul(weights, codes, out=weighted)
        torch.sum(weighted, 0, out=sums[0, grid])
        torch.sum(codes.mul_(weighted), 0, out=sums[1, grid])
        torch.sum(weighted.mul_(values), 0, out=sums[2, grid])
    return sums


def _best(gain: torch.Tensor, *candidates: torch.Tensor) -> list[torch.Tensor]:
    """Those of the grid that takes the most off each group's squared error."""
    grid = gain.max(0, keepdim=True).indices
    return [candidate.gather(0, grid)[0] for candidate in candidates]
