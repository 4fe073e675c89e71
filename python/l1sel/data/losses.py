"""Per-observation losses and predictions, and their means with standard errors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from l1sel.data.targets import Task


def compute_task_losses(task: Task, z: Tensor, y: Tensor) -> Tensor:
    """Return (..., n) losses of (..., outputs, n) outputs `z`, the layout that reduces fastest."""
    if task.kind == "regression":
        return (z - y.T).square_().sum(-2)
    if task.kind == "embedding":
        cosine = (functional.normalize(z.double(), dim=-2) * functional.normalize(y).T).sum(-2)
        return (1 - cosine).clamp(min=0)
    if task.kind == "multilabel":
        return functional.softplus(z).sub_(z * y.T.to(z.dtype)).mean(-2)
    if y.ndim == 2:
        return z.log_softmax(-2).mul_(y.T.to(z.dtype)).sum(-2).neg_()
    return z.log_softmax(-2).gather(-2, y.expand(*z.shape[:-2], 1, -1)).squeeze(-2).neg_()


def get_record_width(task: Task) -> int:
    return 1 + (1 if task.predicts_class else task.outputs)  # a custom task has no outputs


def compute_records(task: Task, z: Tensor, y: Tensor) -> Tensor:
    """Return (..., record width, n): the loss, then the class, labels, embedding or residuals."""
    if task.predicts_class:
        details = z.max(-2, keepdim=True).indices
    elif task.kind == "embedding":
        details = z
    else:
        details = z > 0 if task.kind == "multilabel" else z - y.T
    return torch.cat([compute_task_losses(task, z, y).unsqueeze(-2).double(), details.double()], -2)


def get_regression_outputs(records: Tensor, y: Tensor) -> Tensor:
    """Return a regressor's (n, outputs) predictions, rounded so that equal ones stay equal."""
    return (records[1:].T + y).float()


def compute_correctness(task: Task, records: Tensor, y: Tensor) -> Tensor:
    """Return (..., n) fractions of correct predictions, from the `records` of a classifier."""
    if task.kind == "multilabel":
        return (records[..., 1:, :] == (y.T > 0.5)).double().mean(-2)
    return (records[..., 1, :] == (y if y.ndim == 1 else y.argmax(1))).double()


def compute_balanced_correctness(records: Tensor, y: Tensor) -> Tensor:
    """Return (..., n) scores whose mean weights each label's positives and negatives equally."""
    truth = y.T > 0.5
    positive_rate = truth.double().mean(1, keepdim=True)
    value_count = 1.0 + ((positive_rate > 0) & (positive_rate < 1))
    frequencies = torch.where(truth, positive_rate, 1 - positive_rate)
    return ((records[..., 1:, :] == truth) / (value_count * frequencies)).mean(-2)


def compute_custom_losses(task: Task, output: Any, y: Tensor) -> Tensor:
    """Return the caller's loss for each row. Its errors are not attributed to a candidate."""
    assert task.loss is not None
    values = task.loss(output, y)
    if not isinstance(values, Tensor) or values.numel() != len(y):
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"loss must return one value per row (reduction='none'): got {actual} for {len(y)} rows"
        )
    return values.reshape(-1).double()


def compute_mean_and_error(
    values: Tensor, weights: Tensor | None = None, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the mean over the last axis, and its standard error clustered by `units`."""
    fractions = 1 / values.shape[-1] if weights is None else weights / weights.sum()
    mean = (values * fractions).sum(-1)
    deviations, count = (values - mean[..., None]) * fractions, values.shape[-1]
    if units is not None:
        sizes = units.bincount()
        totals = deviations.new_zeros((*values.shape[:-1], len(sizes)))
        deviations, count = totals.index_add_(-1, units, deviations), int(sizes.count_nonzero())
    return mean, (deviations.square().sum(-1) * count / max(1, count - 1)).sqrt()
