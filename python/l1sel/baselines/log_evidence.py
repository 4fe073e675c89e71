"""LogME (You et al., 2021 and 2022)."""

import math
from typing import Any

import numpy as np

from l1sel.baselines.inputs import (
    check_matrix,
    check_targets,
    compact_labels,
    compute_spectrum,
    sum_by_class,
)
from l1sel.data.targets import Kind
from l1sel.utils.openmp import limit_threads_after_fork

MAX_ITERATIONS = 11  # of the fixed-point update, which ends earlier once it converges


@limit_threads_after_fork()
def logme(features: Any, y: Any, *, task: Kind | None = None) -> float:
    """Return the log evidence per row of a Bayesian linear model from (n, d) `features` to `y`.

    `y` holds class labels or regression targets, distinguished as in `select_features`.
    """
    features = check_matrix(features)
    y = check_targets(y, features, task)
    if y.is_floating_point():
        moments, totals = y.T @ features, y.square().sum(0)
    else:
        y = compact_labels(y)
        moments, totals = sum_by_class(features, y), y.bincount().double()
    values, vectors = compute_spectrum(features)
    explained = (moments @ vectors).square() / values
    unexplained = (totals - explained.sum(1)).clamp(min=0)
    # The rest is many steps on small arrays, where numpy has less overhead.
    parts = (part.cpu().numpy() for part in (values, explained, unexplained))
    return float(_compute_evidence(len(features), *parts).mean())


def _compute_evidence(
    rows: int, values: np.ndarray, explained: np.ndarray, unexplained: np.ndarray
) -> np.ndarray:
    """Return each target's evidence at the fixed point of the prior and noise precisions."""
    ridge = np.ones(len(explained))
    for _ in range(MAX_ITERATIONS):
        shrinkage = values / (values + ridge[:, None])
        effective_rank = shrinkage.sum(1)
        norm = (shrinkage**2 * explained / values).sum(1)
        residual = unexplained + ((1 - shrinkage) ** 2 * explained).sum(1)
        alpha, beta = effective_rank / (norm + 1e-5), (rows - effective_rank) / (residual + 1e-5)
        converged = abs(alpha / beta - ridge) <= 1e-3 * ridge
        if converged.all():
            break
        ridge = np.where(converged, ridge, alpha / beta)
    # Summed over the rank and not the width, so that dead units do not move the score.
    log_determinant = np.log1p(beta[:, None] * values / alpha[:, None]).sum(1)
    fit = rows * np.log(beta / (2 * math.pi)) - beta * residual - alpha * norm
    return (fit - log_determinant) / (2 * rows)
