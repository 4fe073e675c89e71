"""The rule that accepts a refit or a repair in place of the original network.

`old` and `new` are the two models' records (`l1sel.data.losses`), with candidates on the leading
axes. They cover the observations `indices` of `sample`, or all of them for None. Those must share
no duplicate or group with the observations that the new model was fitted on.
"""

from collections.abc import Iterator
from statistics import NormalDist

import torch
from torch import Tensor

from l1sel.data.losses import (
    compute_balanced_correctness,
    compute_correctness,
    compute_mean_and_error,
)
from l1sel.data.sample import Sample

SIGNIFICANCE_Z_SCORE = 2.0  # the standard errors by which two models differ significantly
# Adjacent rows may share a source, such as a writer, and a gain on a few sources says little about
# others. So the gain must also pass this z-score among this many contiguous segments of the rows.
SEGMENT_Z_SCORE, SEGMENT_COUNT = 2.5, 10
MAX_ACCURACY_DROP = 0.005  # tolerated at most, even where chance could explain more
MAX_ERROR_INCREASE = 0.02  # the same for one output's squared error, relative to that error


def is_improvement(
    sample: Sample,
    old: Tensor,
    new: Tensor,
    indices: Tensor | None = None,
    missing_class_count: int | None = None,
) -> Tensor:
    """Return, by candidate, whether the loss falls significantly and no other metric degrades.

    `new` may have unlearned `missing_class_count` classes; by default, those without rows.
    """
    weights, units = _select_rows(sample.weights, indices), _select_rows(sample.unit_ids, indices)
    count = old.shape[-1] if units is None else len(units.unique())
    gains = old[..., 0, :] - new[..., 0, :]
    gain, error = compute_mean_and_error(gains, weights, units)
    segments = _select_rows(sample.assign_folds(len(sample), SEGMENT_COUNT), indices)
    _, segment_error = compute_mean_and_error(gains, weights, segments)
    margin = (SIGNIFICANCE_Z_SCORE * error).maximum(SEGMENT_Z_SCORE * segment_error)
    # The gain must remain significant if the new model mispredicts one more row.
    outlier_loss = sample.task.misclassification_loss or 4 * new[..., 0, :].abs().mean(-1)
    accepted = gain - outlier_loss / count > (1 + 6 / count) * margin
    if accepted.any():
        for drop, error, limit in _compare_metrics(sample, old, new, indices, missing_class_count):
            accepted &= (drop <= error.minimum(torch.as_tensor(limit).to(error))).all(-1)
    return accepted & (count > 1)


def is_worse(sample: Sample, old: Tensor, new: Tensor, indices: Tensor | None = None) -> bool:
    """Return whether `new` is significantly worse than `old` on any metric."""
    changes = _compare_metrics(sample, old, new, indices, missing_class_count=0)
    return any((drop > SIGNIFICANCE_Z_SCORE * error).any() for drop, error, _ in changes)


def _compare_metrics(
    sample: Sample,
    old: Tensor,
    new: Tensor,
    indices: Tensor | None,
    missing_class_count: int | None,
) -> Iterator[tuple[Tensor, Tensor, Tensor | float]]:
    """Yield each metric's (..., parts) degradation, its standard error and its tolerated limit."""
    task, y = sample.task, _select_rows(sample.y, indices)
    units = _select_rows(sample.unit_ids, indices)
    plain = _select_rows(sample.natural_weights, indices)
    balanced = _select_rows(sample.balanced_weights, indices)
    assert y is not None

    def estimate_mean(values: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        return compute_mean_and_error(values[..., None, :], weights, units)

    loss_increase = new[..., 0, :] - old[..., 0, :]
    yield *estimate_mean(loss_increase, plain), 0.0
    if task.kind == "regression" and task.outputs > 1:
        old_errors, new_errors = old[..., 1:, :].square(), new[..., 1:, :].square()
        increase, error = compute_mean_and_error(new_errors - old_errors, plain, units)
        # A Bonferroni correction: among many outputs, some lose a standard error by chance.
        z_score = max(1, -NormalDist().inv_cdf(0.16 / task.outputs))
        yield increase, z_score * error, MAX_ERROR_INCREASE * old_errors.mean(-1)
    if not task.classifies:
        return
    before, after = compute_correctness(task, old, y), compute_correctness(task, new, y)
    yield *estimate_mean(before - after, plain), MAX_ACCURACY_DROP
    if task.kind == "multilabel":
        drop = compute_balanced_correctness(old, y) - compute_balanced_correctness(new, y)
        yield *estimate_mean(drop, plain), MAX_ACCURACY_DROP
    elif balanced is not None:
        yield *estimate_mean(loss_increase, balanced), 0.0
        hidden_recall = 0.0
        if missing_class_count is None:
            missing_class_count, hidden_recall = (
                sample.missing_class_count,
                sample.recall_uncertainty,
            )
        # A refit unlearns the classes without rows. They count as half as common as the rest.
        unlearned_fraction = missing_class_count / task.fitted_outputs / 2
        drop = before - after * (1 - unlearned_fraction) + hidden_recall
        yield *estimate_mean(drop, balanced), MAX_ACCURACY_DROP


def _select_rows(values: Tensor | None, indices: Tensor | None) -> Tensor | None:
    return values if values is None or indices is None else values[indices]
