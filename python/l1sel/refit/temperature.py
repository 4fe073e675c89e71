"""Temperature scaling, which calibrates a classifier's head and changes no prediction.

Pruning shrinks logits. A refit on few rows would lower the loss just by undoing that, and so be
accepted even if its accuracy is lower.
"""

import torch
from torch import Tensor

from l1sel.data.deduplication import SCRATCH_VALUES
from l1sel.refit.losses import Heads

MIN_SCALE_GAIN = 4.0  # in log-likelihood; chance gives that much once in 200 times
MAX_SCALE = 16.0  # a head that needs a scale below its inverse is no better than chance
MAX_NEWTON_STEPS = 12  # enough to reach either limit, since a step may halve or triple the scale


def fit_scales(
    features: Tensor, heads: Heads, y: Tensor, weights: Tensor | None, count: float
) -> Tensor:
    """Return each candidate's scale: 1, unless `count` independent rows favour another."""
    weights = features.new_ones(len(y)) if weights is None else weights.to(features.dtype)
    weights = weights / weights.sum()
    step = max(1, SCRATCH_VALUES // (len(y) * heads.bias.shape[1]))
    scales = []
    for x, weight, bias in zip(*(part.split(step) for part in (features, *heads)), strict=True):
        z = torch.baddbmm(bias[..., None].to(x.dtype), weight.to(x.dtype), x.mT)
        scales.append(_solve_scales(z - z.mean(1, keepdim=True), y, weights, count))
    return torch.cat(scales).double()


def _solve_scales(z: Tensor, y: Tensor, weights: Tensor, count: float) -> Tensor:
    """Minimise the loss by Newton's method, given centred (m, classes, n) logits `z`."""
    true_logits = z.gather(1, y.expand(len(z), 1, -1)) if y.ndim == 1 else z * y.T.to(z.dtype)

    def compute_mean(values: Tensor) -> Tensor:
        return (values * weights).sum(1)

    # Platt's smoothing, so that the scale stays finite for a head without errors.
    target_logit = compute_mean(true_logits.sum(1)) * (1 - 1 / (count + 2))

    def compute_loss(scale: Tensor) -> Tensor:
        return compute_mean((scale[:, None, None] * z).logsumexp(1)) - scale * target_logit

    scale = torch.ones_like(target_logit)
    is_active = torch.ones_like(scale, dtype=torch.bool)
    for _ in range(MAX_NEWTON_STEPS):
        weighted = (scale[:, None, None] * z).softmax(1).mul_(z)
        expected = weighted.sum(1)
        curvature = compute_mean(weighted.mul_(z).sum(1) - expected.square()).clamp(min=1e-30)
        step = (target_logit - compute_mean(expected)) / curvature
        updated = (scale + step).clamp(scale / 2, 3 * scale)
        previous, scale = scale, updated.clamp(1 / MAX_SCALE, MAX_SCALE).where(is_active, scale)
        is_active = (scale - previous).abs() > 0.05 * previous
        if not is_active.any():
            break
    gain = (compute_loss(torch.ones_like(scale)) - compute_loss(scale)) * count
    return scale.where((scale > 1 / MAX_SCALE) & (gain > MIN_SCALE_GAIN), 1)
