"""Least squares for units that share a Gram matrix and differ in which inputs they may read.

Each unit's weights w minimise w'Gw / 2 - c'w + sum(ridge * w^2) / 2, where c is its row of `cross`.
`gram` is (groups, inputs, inputs), `ridge` is (groups, 1, inputs), and the other tensors are
(groups, units, inputs). One step for all units is one matrix product, on any device.
"""

import itertools

import torch
from torch import Tensor

GRAM_PANEL_WIDTH = 192  # above this many columns, computing only one triangle is faster


def compute_gram_matrix(x: Tensor) -> Tensor:
    """Return x.mT @ x / rows for `x` of (groups, rows, inputs), multiplying only one triangle."""
    groups, rows, width = x.shape
    gram = x.new_empty(groups, width, width)
    panel_count = min(8, -(-width // GRAM_PANEL_WIDTH))
    for start, stop in itertools.pairwise(width * i // panel_count for i in range(panel_count + 1)):
        panel = x[..., start:stop].mT @ x[..., start:] / rows
        gram[:, start:stop, start:] = panel
        gram[:, stop:, start:stop] = panel[..., stop - start :].mT
    return gram


def solve_masked_least_squares(
    gram: Tensor, cross: Tensor, ridge: Tensor, mask: Tensor, steps: int
) -> Tensor:
    """Return the minimiser that is zero outside `mask`, after `steps` of conjugate gradients."""
    mask = mask.to(cross.dtype)
    inverse_diagonal = 1 / (gram.diagonal(dim1=1, dim2=2)[:, None] + ridge)
    weights, residual = torch.zeros_like(cross), cross * mask
    direction = residual * inverse_diagonal
    rho = _dot(residual, direction)
    # A unit stops at the limit of the precision, where further steps would only amplify rounding.
    min_rho = rho * torch.finfo(cross.dtype).eps ** 1.5
    for _ in range(steps):
        active = rho > min_rho
        product = (direction @ gram).addcmul_(direction, ridge).mul_(mask)
        curvature = _dot(direction, product)
        step_size = (rho / curvature).where(active & (curvature > 0), 0)
        weights.addcmul_(direction, step_size)
        residual.addcmul_(product, step_size, value=-1)
        scaled = residual * inverse_diagonal
        previous_rho, rho = rho, _dot(residual, scaled)
        direction = scaled.addcmul_(direction, (rho / previous_rho).where(active, 0))
    return weights


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)
