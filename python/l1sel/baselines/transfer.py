"""Transfer Score (Yang et al., 2024)."""

import math
from typing import Any

import torch
from torch import Tensor

from l1sel.baselines.inputs import check_matrix
from l1sel.utils.arrays import as_tensor, create_permutation, require_finite
from l1sel.utils.openmp import limit_threads_after_fork

ROWS_PER_PROBE = 20  # the Hopkins statistic samples 5 % of the rows
MAX_CHUNK_DISTANCES = 2**19  # so that a chunk fits the CPU's cache


@limit_threads_after_fork()
def transfer_score(features: Any, weight: Any, bias: Any = None, *, seed: int = 0) -> float:
    """Score how clustered the features are, and how confident and uniform the existing head is.

    It needs no labels. `features` is (n, d); `weight` (K, d) and `bias` (K,) are the classifier's
    last layer. `seed` draws the points of the Hopkins statistic.
    """
    features = check_matrix(features)
    weight = check_matrix(weight, "weight").to(features.device)
    bias = weight.new_zeros(len(weight)) if bias is None else as_tensor(bias, "bias").to(weight)
    if weight.shape[1] != features.shape[1] or bias.shape != weight.shape[:1]:
        actual = f"{tuple(weight.shape)} and {tuple(bias.shape)}"
        raise ValueError(f"weight and bias must be (K, {features.shape[1]}) and (K,), not {actual}")
    require_finite(bias, "bias")
    if len(features) < ROWS_PER_PROBE:
        raise ValueError(f"too few rows: features needs {ROWS_PER_PROBE}, not {len(features)}")
    information = _compute_information(torch.addmm(bias[:, None], weight, features.T).softmax(0))
    clustering = _compute_hopkins(features, seed)
    return clustering + information / math.log(len(weight)) - _compute_angle_error(weight)


def _compute_information(probabilities: Tensor) -> float:
    """Return the mutual information of rows and classes, from (classes, n) `probabilities`."""
    marginal = probabilities.mean(1)
    conditional = probabilities.xlogy(probabilities + 1e-5).sum(0).mean()
    return float(conditional - marginal.xlogy(marginal + 1e-6).sum())


def _compute_angle_error(weight: Tensor) -> float:
    """Return the mean squared deviation of the angles between classes from a regular simplex."""
    classes, unit = len(weight), torch.nn.functional.normalize(weight, eps=1e-300)
    errors = (unit @ unit.T).clamp(-1, 1).acos() - math.acos(-1 / (classes - 1))
    return float(errors.fill_diagonal_(0).square().sum()) / (classes * (classes - 1))


def _compute_hopkins(features: Tensor, seed: int) -> float:
    """Return about 0.5 for rows uniform in their bounding box, and nearly 1 for clusters."""
    count = len(features) // ROWS_PER_PROBE
    indices = create_permutation(len(features), seed)[:count].to(features.device)
    generator = torch.Generator().manual_seed(int(seed) + 1)
    draws = torch.rand((count, features.shape[1]), generator=generator, dtype=torch.float64)
    features = features - features.amin(0)
    uniform = _sum_distances(draws.to(features.device) * features.amax(0), features)
    observed = _sum_distances(features[indices], features, indices)
    return uniform / (uniform + observed) if uniform else 0.5


def _sum_distances(points: Tensor, features: Tensor, indices: Tensor | None = None) -> float:
    """Sum each point's distance to its nearest row, other than its row in `indices`."""
    norms, step = features.square().sum(1), max(64, MAX_CHUNK_DISTANCES // len(features))
    nearest = points.square().sum(1)
    for start in range(0, len(points), step):
        chunk = slice(start, start + step)
        squares = torch.addmm(norms, points[chunk], features.T, alpha=-2)
        if indices is not None:
            squares.scatter_(1, indices[chunk, None], math.inf)
        nearest[chunk] += squares.amin(1)
    return float(nearest.clamp(min=0).sqrt().sum())
