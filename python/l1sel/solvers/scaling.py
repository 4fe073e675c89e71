"""Standardised columns in torch, as csrc/core/scaling.h defines them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scaling(NamedTuple):
    """A standardised column is (x - centre) / scale. Each field is (..., 1, d)."""

    centre: Tensor
    scale: Tensor  # 0 for a column that is zero once centred
    penalty: Tensor  # the factor on the problem's penalty, for the unstandardised weight


class Moments(NamedTuple):
    std: Tensor
    mean: Tensor


def compute_moments(values: Tensor, weights: Tensor | None) -> Moments:
    """Return the standard deviation and mean of each column of (..., n, d), as (..., 1, d)."""
    fractions = values.new_ones(values.shape[-2]) if weights is None else weights
    fractions = (fractions / fractions.sum()).to(values.dtype)[None]
    first = values[..., :1, :]
    centred = values - first  # so that a constant column has a variance of exactly 0
    offset = fractions @ centred
    return Moments((fractions @ centred.sub_(offset).square_()).sqrt(), first + offset)


def compute_scaling(
    x: Tensor, weights: Tensor | None, intercept: Tensor | bool, resolution: float
) -> Scaling:
    """With a positive `resolution` the penalty is on standardised weights; see batch.h."""
    std, mean = compute_moments(x, weights)
    centre = mean * intercept
    varies = std > max(resolution, 1e-15) * mean.abs()
    scale = std.where(varies, (mean - centre).abs())
    return Scaling(centre, scale, std if resolution else torch.ones_like(std))
