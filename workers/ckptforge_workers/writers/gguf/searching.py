"""Finds the scales of K-quants: round each group onto a few grids, fit each by least squares, and keep the best.

Large values count for more, as they do in llama.cpp. Groups are laid along the last axis, where sums are fastest.
"""

import torch

_STRETCHES = [tenths / 10 for tenths in range(-9, 10, 2)]  # of a grid, in steps


def inverse(scale: torch.Tensor) -> torch.Tensor:
    """Zero for a scale of zero."""
    return scale.reciprocal().nan_to_num_(0, 0, 0)


def peaks(groups: torch.Tensor) -> torch.Tensor:
    """The value of each row that is furthest from zero."""
    return groups.gather(1, groups.abs().argmax(1, keepdim=True))


def best_scales(groups: torch.Tensor, middle: int) -> torch.Tensor:
    """For each row, as a scale times codes from `-middle` to `middle - 1`."""
    peak = peaks(groups).view(-1)
    values = groups.T.contiguous() * inverse(-peak)
    weights = values.square()
    weighted = weights * values
    best_gain, best = torch.zeros_like(peak), torch.zeros_like(peak)
    for stretch in (0, *_STRETCHES):
        codes = (values * (middle + stretch)).round_().clamp_(max=middle - 1, min=-middle)
        overlap = (weighted * codes).sum(0)
        scale = overlap * inverse(codes.square_().mul_(weights).sum(0))
        gain = scale * overlap
        best = scale.where(gain > best_gain, best)
        best_gain = gain.maximum(best_gain)
    return best * -peak


def best_scales_and_floors(groups: torch.Tensor, top: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, as a scale times codes from 0 to `top`, plus a floor that is not above zero."""
    values = groups.T.contiguous()
    size = values.abs().amax(0)
    values = values * inverse(size)
    weights = values.abs().add_(values.square().mean(0).sqrt_())
    lowest = values.amin(0).clamp_(max=0)
    spread = (values - lowest).mul_(inverse(values.amax(0) - lowest))
    total, value_sum = weights.sum(0), (weights * values).sum(0)
    best_gain, best_scale, best_floor = torch.zeros_like(size), torch.zeros_like(size), lowest
    for stretch in (0, *_STRETCHES):
        codes = (spread * (top + stretch)).round_().clamp_(max=top)
        weighted = weights * codes
        code_sum, square_sum, overlap = weighted.sum(0), codes.mul_(weighted).sum(0), weighted.mul_(values).sum(0)
        determinant = total * square_sum - code_sum.square()
        # Where all codes are the same, the fit has no one answer.
        floor = (square_sum * value_sum - code_sum * overlap) / determinant
        floor = floor.where(determinant > 1e-5 * total * square_sum, lowest).clamp_(max=0)
        scale = ((overlap - floor * code_sum) * inverse(square_sum)).clamp_(min=0)
        gain = scale * (2 * overlap - scale * square_sum - 2 * floor * code_sum) + floor * (
            2 * value_sum - floor * total
        )
        is_better = gain > best_gain
        best_scale, best_floor = scale.where(is_better, best_scale), floor.where(is_better, best_floor)
        best_gain = gain.maximum(best_gain)
    return best_scale * size, best_floor * size
