"""SFDA (Shao et al., 2022)."""

import math
from typing import Any

import torch
from torch import Tensor

from l1sel.baselines.inputs import check_matrix, check_targets, compact_labels, sum_by_class
from l1sel.utils.openmp import limit_threads_after_fork


@limit_threads_after_fork()
def sfda(features: Any, y: Any) -> float:
    """Return the mean probability of the true class under a regularised Fisher discriminant.

    It is measured after each row of the (n, d) `features` is mixed with the other classes' means.
    """
    features = check_matrix(features)
    labels = compact_labels(check_targets(y, features, "classification"))
    features = features - features[0]  # changes no probability, and avoids cancellation
    means, scatter = _compute_class_moments(features, labels)
    shrinkage = max(math.exp(-5 * _estimate_top_eigenvalue(scatter)), 1e-10)

    # The second softmax, of probabilities, is in the authors' code.
    first = _compute_posterior(features, labels, means, scatter, shrinkage)
    confidence = first.softmax(0).gather(0, labels[None])
    other_means = (means.sum(0) - means) / (len(means) - 1)
    mixed = other_means.index_select(0, labels).lerp_(features, confidence.T)
    means, scatter = _compute_class_moments(mixed, labels)
    second = _compute_posterior(mixed, labels, means, scatter, shrinkage)
    return float(second.gather(0, labels[None]).mean())


def _compute_class_moments(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means and the within-class covariance."""
    means = sum_by_class(features, labels) / labels.bincount()[:, None]
    within = means.index_select(0, labels).sub_(features)
    return means, within.T @ within / len(features)


def _estimate_top_eigenvalue(scatter: Tensor) -> float:
    """Use five power iterations as the authors do, since the score depends on their error."""
    vector = scatter.sum(1)
    for _ in range(5):
        vector = torch.nn.functional.normalize(scatter @ vector, dim=0, eps=1e-300)
    return float((scatter @ vector).norm())


def _compute_posterior(
    features: Tensor, labels: Tensor, means: Tensor, scatter: Tensor, shrinkage: float
) -> Tensor:
    """Return the (classes, n) class probabilities of a shrunk linear discriminant."""
    # The floor keeps the system regular if no feature varies within a class.
    scale = max(float(scatter.diagonal().mean()), 1e-14 * float(means.square().mean())) or 1.0
    covariance = (1 - shrinkage) * scatter
    covariance.diagonal().add_(shrinkage * scale)
    weight = torch.linalg.solve(covariance, means.T).T
    bias = labels.bincount().double().log() - (weight * means).sum(1) / 2
    return torch.addmm(bias[:, None], weight, features.T).softmax(0)
