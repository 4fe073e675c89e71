"""Keeps a refitted head predicting the classes that have too few rows to be fitted."""

import torch
from torch import Tensor

from l1sel.data.deduplication import SCRATCH_VALUES
from l1sel.refit.folds import SCALE_ROWS
from l1sel.refit.losses import Heads

# A refit enlarges the other classes' logits, several times over if pruning had shrunk them.
MAX_SCALE = 8.0
BISECTION_COUNT = 8  # resolves the scale to 1/32


def restore_classes(features: Tensor, original: Heads, fitted: Heads, is_rare: Tensor) -> Heads:
    """Return `fitted` with the `original` weights and biases of the rare classes, rescaled.

    The scale is the largest at which a rare class takes no more probability from the rows than the
    average frequent class takes wrongly, so a damaged `original` cannot undo the refit. A head for
    which no scale meets that limit stays as it was fitted.

    Args:
        features: (candidates, observations, width).
        original: (candidates,) heads.
        fitted: (row sets, candidates) heads.
        is_rare: (classes,) mask.
    """
    features = features[:, :SCALE_ROWS]
    batch_size = max(1, SCRATCH_VALUES // (features.shape[1] * fitted.bias[:, 0].numel()))
    scales = []
    for start in range(0, len(features), batch_size):
        batch = slice(start, start + batch_size)
        fitted_logits = _compute_logits(features[batch], fitted.at((slice(None), batch)))
        rare_logits = _compute_logits(features[batch], original.at((batch, is_rare)))
        scales.append(_search_scales(fitted_logits, rare_logits, is_rare))
    scale = torch.cat(scales, 1)[..., None]
    is_restored = is_rare & (scale > 0)
    weight = (scale[..., None] * original.weight).to(fitted.weight)
    bias = (scale * original.bias).to(fitted.bias)
    return Heads(
        weight.where(is_restored[..., None], fitted.weight), bias.where(is_restored, fitted.bias)
    )


def _compute_logits(features: Tensor, heads: Heads) -> Tensor:
    """Return (..., candidates, classes, observations) logits."""
    return heads.weight.to(features) @ features.mT + heads.bias.to(features)[..., None]


def _search_scales(fitted_logits: Tensor, rare_logits: Tensor, is_rare: Tensor) -> Tensor:
    """Return the (row sets, candidates) scales of `rare_logits`, or 0 where none is found."""
    frequent_logit = fitted_logits[..., ~is_rare, :].logsumexp(-2)

    def compute_rare_mass(logits: Tensor) -> Tensor:
        return (logits.logsumexp(-2) - frequent_logit).sigmoid().mean(-1)

    error_rate = 1 - fitted_logits.softmax(-2).amax(-2).mean(-1)
    max_mass = compute_rare_mass(fitted_logits[..., is_rare, :])
    max_mass += error_rate * is_rare.sum() / (~is_rare).sum()
    scale = torch.zeros_like(max_mass)
    for exponent in range(1, BISECTION_COUNT + 1):
        larger = scale + MAX_SCALE / 2**exponent
        is_allowed = compute_rare_mass(larger[..., None, None] * rare_logits) <= max_mass
        scale = larger.where(is_allowed, scale)
    return scale
