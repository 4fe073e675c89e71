"""Computes a model's metrics, with confidence intervals that stay valid on few rows."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from l1sel.data.losses import (
    compute_balanced_correctness,
    compute_correctness,
    compute_mean_and_error,
    get_regression_outputs,
)
from l1sel.data.sample import Sample
from l1sel.reporting.fidelity import compute_neighbor_overlap, compute_rank_errors
from l1sel.reporting.records import Metrics
from l1sel.sources.base import CandidateMetadata

Z = 1.96  # the normal quantile of a two-sided 95 % interval


def compute_metrics(sample: Sample, records: Tensor, metadata: CandidateMetadata) -> Metrics:
    """Return the metrics of a model from its `records` of every observation in `sample`."""
    task, count, losses = sample.task, sample.group_count, records[0]
    loss, error = map(float, compute_mean_and_error(losses, sample.class_weights, sample.unit_ids))
    # A small sample may miss the rows with a large loss, so the interval allows for one more.
    worst = task.misclassification_loss or 4 * abs(loss)
    extra = max(worst, float(sample.reduce_to_rows(losses).max())) / count
    interval = _compute_gamma_interval(loss, error, extra)
    sizes = metadata.nonzero or 0, metadata.head_nonzero
    error = max(error, worst / count)
    metrics = Metrics(
        loss, None, *sizes, error, None, interval, macs=metadata.macs, bytes=metadata.bytes
    )
    if task.kind == "embedding":
        overlap = compute_neighbor_overlap(records[1:].T, sample.y)
        return replace(metrics, cosine=1 - loss, neighbor_overlap=overlap)
    if task.kind == "regression" and task.has_teacher:
        return _add_teacher_metrics(metrics, sample, get_regression_outputs(records, sample.y))
    if not task.classifies:
        return metrics
    correct = compute_correctness(task, records, sample.y)
    accuracy, std = map(float, compute_mean_and_error(correct, None, sample.unit_ids))
    accuracy = min(accuracy, 1.0)  # a sum of rounded fractions may exceed it
    # Predictions within a group or a row are correlated, which lowers the effective sample size.
    effective_count = accuracy * (1 - accuracy) / std**2 if std > 1e-12 else count
    prediction_count = len(correct) * (1 if task.predicts_class else task.outputs)
    low, high = _compute_wilson_interval(accuracy, min(effective_count, prediction_count))
    # Errors that are spread evenly over few groups do not exclude a group that is wholly wrong, or
    # wholly right. Wilson's bound for the fraction of groups of an unobserved kind covers that.
    observed = count / (count + Z**2)
    low, high = min(low, accuracy * observed), max(high, 1 - (1 - accuracy) * observed)
    recall = precision = balanced = None
    if task.softmax:
        recalls = _compute_class_accuracies(sample.labels, correct, task.fitted_outputs)
        recall, balanced = _convert_to_list(recalls), float(recalls.nanmean())
        precisions = _compute_class_accuracies(records[1].long(), correct, task.fitted_outputs)
        precision = _convert_to_list(precisions)
    elif task.kind == "multilabel":
        balanced = float(compute_balanced_correctness(records, sample.y).mean())
    max_error = max(accuracy - low, high - accuracy) / Z
    return replace(
        metrics,
        accuracy=accuracy,
        accuracy_error=max_error,
        accuracy_interval=[low, high],
        balanced_accuracy=balanced,
        recall=recall,
        precision=precision,
        agreement=accuracy if task.has_teacher else None,
        perplexity=compute_perplexity(loss) if task.kind == "causal_lm" else None,
    )


def compute_perplexity(loss: float) -> float:
    """Return the exponential of a mean cross-entropy; infinity if it overflows."""
    return float(torch.tensor(loss, dtype=torch.float64).exp())


def _add_teacher_metrics(metrics: Metrics, sample: Sample, outputs: Tensor) -> Metrics:
    """Return `metrics` with the figure that compares a regressor's `outputs` with a teacher's."""
    task, y = sample.task, sample.y
    if task.may_be_logits:
        return replace(metrics, agreement=float((outputs.argmax(1) == y.argmax(1)).double().mean()))
    if task.outputs == 1 and not task.per_token and (y != y[0]).any():
        errors = compute_rank_errors(outputs[:, 0], y[:, 0])
        return replace(metrics, rank_correlation=1 - float(errors.mean()))
    return metrics


def _compute_wilson_interval(fraction: float, count: float) -> list[float]:
    center = (fraction * count + Z**2 / 2) / (count + Z**2)
    half_width = Z * math.sqrt(count * fraction * (1 - fraction) + Z**2 / 4) / (count + Z**2)
    return [max(0.0, center - half_width), min(1.0, center + half_width)]


def _compute_gamma_interval(mean: float, error: float, extra: float) -> list[float]:
    """Return Fay and Feuer's interval for a skewed mean. The upper bound adds `extra` to it."""
    if mean <= 0:
        return [mean - Z * error, mean + Z * (error + extra)]

    def compute_quantile(mean: float, error: float, z: float) -> float:
        spread = error / mean / 3  # by Wilson and Hilferty's cube root
        return mean * max(0.0, 1 - spread**2 + z * spread) ** 3

    upper = compute_quantile(mean + extra, math.hypot(error, extra), Z)
    return [compute_quantile(mean, error, -Z), upper]


def _compute_class_accuracies(classes: Tensor, correct: Tensor, count: int) -> Tensor:
    return classes.bincount(correct, count) / classes.bincount(minlength=count)


def _convert_to_list(fractions: Tensor) -> list[float | None]:
    return [None if math.isnan(fraction) else fraction for fraction in fractions.tolist()]
