"""PARC (Bolya, Mittapalli and Hoffman, 2021)."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l1sel.baselines.inputs import check_matrix, check_targets, compute_spectrum
from l1sel.utils.arrays import create_permutation
from l1sel.utils.openmp import limit_threads_after_fork

PCA_COMPONENTS = 32  # part of the definition of the score


@limit_threads_after_fork()
def parc(features: Any, y: Any, *, rows: int | None = 500, seed: int = 0) -> float:
    """Return 100 times the rank correlation, over pairs of rows, of feature and label distances.

    Time and memory grow with the square of the rows, so it reads a sample of `rows` of them
    (`None` for all). The same `seed` draws the same sample for every candidate.
    """
    if rows is not None and not (isinstance(rows, Integral) and rows >= 3):
        raise ValueError(f"rows must be an integer, 3 or more, or None; not {rows!r}")
    features = check_matrix(features)
    labels = check_targets(y, features, "classification")
    sample = create_permutation(len(features), seed)[:rows].to(features.device)
    directions, classes = _whiten_rows(features[sample]), labels[sample].cpu().numpy()

    pairs = ~np.tri(len(classes), dtype=bool)
    similarity = (directions @ directions.T).cpu().numpy()
    values, same_class = similarity[pairs], similarity[pairs & (classes[:, None] == classes)]
    if len(same_class) in (0, len(values)):
        raise ValueError(f"y needs both equal and differing labels in {len(classes)} sampled rows")
    return 100 * _compute_spearman(values, same_class)


def _whiten_rows(features: Tensor) -> Tensor:
    """Return whitened rows whose dot products are their Pearson correlations."""
    features = features - features[0]  # so that a constant becomes exactly zero
    features -= features.mean(0)
    values, axes = compute_spectrum(features)
    values, axes = values[-PCA_COMPONENTS:], axes[:, -PCA_COMPONENTS:]
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    whitened = features @ (axes * signs / values.sqrt())
    return torch.nn.functional.normalize(whitened - whitened.mean(1, keepdim=True))


def _compute_spearman(values: np.ndarray, subset: np.ndarray) -> float:
    """Return Spearman's correlation of `values` with membership in `subset`. Sorts both in place.

    Sorting is many times faster than computing each value's rank.
    """
    values.sort()
    subset.sort()
    count, fraction = len(values), len(subset) / len(values)
    below, up_to = values.searchsorted(subset, "left"), values.searchsorted(subset, "right")
    shift = (
        float((below + up_to).mean() - count) / 2
    )  # the subset's mean rank minus the overall one
    _, repeats = np.unique(values[1:][values[1:] == values[:-1]], return_counts=True)
    if len(repeats) and repeats[0] == count - 1:
        return 0.0  # all values are tied
    variance = (count**2 - 1 - ((repeats + 1.0) ** 3 - repeats - 1).sum() / count) / 12
    return shift * math.sqrt(fraction / (1 - fraction) / variance)
