"""Input validation and linear algebra that the scores share."""

from typing import Any

import torch
from torch import Tensor

from l1sel.data.targets import Kind, infer_task_from_targets
from l1sel.utils.arrays import as_class_labels, as_tensor, require_finite


def check_matrix(values: Any, name: str = "features", dtype: torch.dtype = torch.float64) -> Tensor:
    matrix = as_tensor(values, name)
    if matrix.ndim != 2 or len(matrix) < 2 or matrix.shape[1] == 0:
        raise ValueError(f"{name} must be a matrix of 2 rows or more, not {tuple(matrix.shape)}")
    require_finite(matrix, name)
    return matrix.to(dtype)


def check_targets(y: Any, features: Tensor, task: Kind | None) -> Tensor:
    """Return `y` as float64 (n, outputs) regression targets, or as int64 (n,) labels."""
    if task not in (None, "classification", "regression"):
        raise ValueError(f"task must be 'classification' or 'regression', not {task!r}")
    y = as_tensor(y, "y").to(features.device)
    if y.shape[:1] != features.shape[:1]:
        raise ValueError(f"lengths differ: y is {tuple(y.shape)} for {len(features)} rows")
    inferred = infer_task_from_targets(y, task)
    if inferred.soft:
        raise ValueError(f"y must hold one label per row or one-hot rows, not {tuple(y.shape)}")
    y = inferred.encode_targets(y)[:, 0]
    if not y.is_floating_point() and bool((as_class_labels(y, None) == y[0]).all()):
        raise ValueError(f"y has only one class, {int(y[0])}; a score needs at least two")
    return y


def compact_labels(labels: Tensor) -> Tensor:
    """Renumber `labels` from 0, skipping the classes that do not occur."""
    return (labels.bincount() > 0).cumsum(0)[labels] - 1


def sum_by_class(features: Tensor, labels: Tensor) -> Tensor:
    sums = features.new_zeros((int(labels.max()) + 1, features.shape[1]))
    return sums.index_add_(0, labels, features)


def compute_spectrum(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenpairs of FᵀF that are not rounding noise, smallest first."""
    values, vectors = torch.linalg.eigh(features.T @ features)
    significant = values > 1e-12 * values[-1]
    return values[significant], vectors[:, significant]
