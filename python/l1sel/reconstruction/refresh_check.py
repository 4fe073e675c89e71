"""Decides whether refreshed BatchNorm statistics are better than a model's original ones.

Statistics of rows that lack some classes damage an accurate network, and there is no dense network
to compare with.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from l1sel.data.rows import Inputs, call_model, clone_inputs
from l1sel.models.cloning import weight_sharing_copy
from l1sel.reconstruction.batches import validate_forward
from l1sel.reconstruction.passes import prepare_batch
from l1sel.utils.arrays import are_probabilities, is_binary

# With the right statistics, a BatchNorm's normalised input has a mean square near 1, even on rows
# of one class. A factor beyond this shows stale statistics. docs/repair.md has the measurements.
MAX_MEAN_SQUARE_FACTOR = 1.5


def find_rejection_reason(
    original: nn.Module, refreshed: nn.Module, batches: Sequence[Inputs], labels: Sequence[Tensor]
) -> str | None:
    """Return why the statistics of `original` should stay, or None to accept `refreshed`."""
    old_fit, old_confidence = _score_model(original, batches, labels)
    new_fit, new_confidence = _score_model(refreshed, batches, labels)
    if old_fit is not None and new_fit is not None:
        return None if new_fit > old_fit else "new ones fit the labels of these rows no better"
    if new_confidence >= old_confidence or _has_stale_statistics(original, batches):
        return None
    return (
        "they match these rows, and new ones lower the model's confidence, as happens when the "
        "rows lack classes; pass labels to decide by accuracy"
    )


def _score_model(
    model: nn.Module, batches: Sequence[Inputs], labels: Sequence[Tensor]
) -> tuple[float | None, float]:
    """Return the summed fit to the labels (None if no output matches them) and confidence."""
    fits, confidence = [], 0.0
    for batch, y in zip(batches, labels, strict=True):
        outputs = [z.double().cpu() for z in validate_forward(model, batch, "model") if z.ndim]
        scores = (_score_fit(z, y) for z in outputs)
        fits.append(next((score for score in scores if score is not None), None))
        confidence += sum(map(_score_confidence, outputs))
    valid_fits = [fit for fit in fits if fit is not None]
    return sum(valid_fits) if len(valid_fits) == len(fits) else None, confidence


def _score_fit(output: Tensor, y: Tensor) -> float | None:
    """Count the correct predictions, or negate the squared error. None if the shapes differ."""
    if not y.numel():
        return None
    if output.numel() == y.numel():
        y = y.reshape(output.shape)
        if y.ndim > 1 and are_probabilities(y):
            return float((output.argmax(-1) == y.argmax(-1)).sum())
        if is_binary(y):
            threshold = 0.5 if ((output >= 0) & (output <= 1)).all() else 0
            return float(((output > threshold) == y.bool()).sum())
        return -float((output - y.double()).square().sum().nan_to_num(math.inf))
    if output.ndim < 2 or not torch.equal(y, y.long().to(y)):
        return None
    for axis in (-1, 1):
        predicted = output.argmax(axis)
        if predicted.squeeze().shape == y.squeeze().shape:
            return float((predicted.flatten() == y.flatten()).sum())
    return None


def _score_confidence(output: Tensor) -> float:
    """Sum the probabilities of the predicted classes, with the classes on the second axis."""
    if output.ndim == 1 or output.shape[1] == 1:
        return float(output.abs().sigmoid().sum())
    return float(output.softmax(1).amax(1).sum())


def _has_stale_statistics(model: nn.Module, batches: Sequence[Inputs]) -> bool:
    totals: dict[nn.Module, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def record_squares(layer: _BatchNorm, args: tuple[Tensor, ...]) -> None:
        if args and layer.running_mean is not None and layer.running_var is not None:
            deviations = args[0].movedim(1, -1).float() - layer.running_mean
            squares = deviations.square() / (layer.running_var + layer.eps)
            totals[layer] += float(squares.sum()), squares.numel()

    model = weight_sharing_copy(model, forward_only=True)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.register_forward_pre_hook(record_squares)
    for batch in batches:
        call_model(model, clone_inputs(prepare_batch(model, batch)))
    return any(
        not 1 / MAX_MEAN_SQUARE_FACTOR <= total / count <= MAX_MEAN_SQUARE_FACTOR
        for total, count in totals.values()
    )
