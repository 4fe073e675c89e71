"""Second-order estimates of the change in loss from dropping or adding each weight."""

import torch
from torch import Tensor

from l1sel.solvers.batch import Batch, Solution
from l1sel.solvers.scaling import compute_moments

MAX_HESSIAN_MACS = 2e10  # for one problem's Hessian blocks; above it, only diagonals are used
MAX_CHUNK_VALUES = 2**24  # bounds the temporary tensors


def compute_saliency(batch: Batch, fit: Solution) -> Tensor:
    """Return the loss added by dropping each nonzero weight, or saved by adding each zero one."""
    result, start = torch.zeros_like(fit.weight), 0
    row_set_count = len(batch.row_sets)
    intercepts = torch.as_tensor(batch.intercept, device=batch.y.device)
    intercepts = intercepts.expand(batch.size // row_set_count).repeat(row_set_count)
    for row_set in batch.build_row_sets():
        y = row_set.select_rows(batch.y)
        for stack in batch.stacks:
            width = stack.shape[2]
            size = len(y) * (width + batch.outputs) + batch.outputs * width**2
            for x in stack.split(max(1, MAX_CHUNK_VALUES // size)):
                chunk = slice(start, start + len(x))
                start += len(x)
                result[chunk, :, :width] = _compute_chunk(
                    row_set.select_rows(x, 1).double(),
                    y,
                    row_set.weights,
                    batch.softmax,
                    fit.weight[chunk, :, :width],
                    fit.bias[chunk],
                    intercepts[chunk, None, None],
                )
    return result.nan_to_num_(0)


def _compute_chunk(
    x: Tensor,
    y: Tensor,
    row_weights: Tensor | None,
    softmax: bool,
    weight: Tensor,
    bias: Tensor,
    intercept: Tensor,
) -> Tensor:
    _, rows, width = x.shape
    logits = torch.baddbmm(bias[..., None], weight, x.mT)
    if softmax:
        probs = logits.softmax(1)
        target = y if y.ndim == 2 else torch.nn.functional.one_hot(y, weight.shape[1])
        residual, curvature = probs - target.T, probs * (1 - probs) + 1e-12
    else:
        residual, curvature = 2 * (logits - y.T), torch.full_like(logits[:, :1], 2)
    if row_weights is not None:
        residual, curvature = residual * row_weights, curvature * row_weights
    x = x - compute_moments(x, row_weights).mean * intercept
    gradient, support = residual @ x / rows, weight != 0
    # An unpenalised bias absorbs each feature's mean.
    mass, sums = curvature.sum(2, keepdim=True), curvature @ x * intercept
    diagonal = (curvature @ x.square() - sums.square() / mass).clamp(min=0) / rows
    schur_diagonal = diagonal
    if (rows * curvature.shape[1] + width * weight.shape[1]) * width**2 <= MAX_HESSIAN_MACS:
        blocks = torch.stack([(x.mT * part[:, None]) @ x for part in curvature.unbind(1)], 1)
        blocks -= sums[..., None] * (sums / mass)[..., None, :]
        scale = (diagonal * rows).rsqrt().where(diagonal > 0, 0)
        correlations = blocks * scale[..., None] * scale[..., None, :]
        schur_diagonal = diagonal * _compute_residual_variance(correlations, support)
    gain = (gradient.square() / schur_diagonal).where(schur_diagonal > 0, 0)
    return (weight.square() * schur_diagonal).where(support, gain) / 2


def _compute_residual_variance(correlations: Tensor, support: Tensor) -> Tensor:
    """Return the fraction of each column's variance that the rest of `support` does not explain."""
    damping = 1e-8
    inside = correlations * support[..., None]
    padding = torch.diag_embed(1 + (damping - 1) * support.double())
    inverse = torch.linalg.inv_ex(inside * support[..., None, :] + padding).inverse
    outside = 1 - (inside * (inverse @ inside)).sum(-2)
    return (1 / inverse.diagonal(dim1=-2, dim2=-1)).where(support, outside).clamp(min=damping)
