"""Predicts the losses that refitted heads will have once they are fitted on all rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.selection.scores import Scores

# The race's calibrated numbers; bench/selection/calibrate.py measures the resulting miss rates.
# While a baseline's validation loss exceeds its final loss L by f·L, a forecast may be too high by
# this times f²·L.
CONVERGENCE_FACTOR = 5.0
# A smaller train-validation gap than the baseline's marks a stronger pull, which raises both losses
# and may weaken with more rows. The forecast may be too high by this times the difference.
PULL_FACTOR = 2.0


class Forecast(NamedTuple):
    """Without refits, the losses are exact and the uncertainty is 0."""

    losses: Tensor  # (candidates, drawn rows), without importance weights
    uncertainty: Tensor  # (candidates,): by how much the final sum over all rows may be lower
    min_loss: float  # the lowest measured loss of a row


def forecast_losses(
    scores: Scores,
    loss_weights: Tensor,
    baselines: Tensor,
    final_losses: dict[int, Tensor],
    total_rows: int,
) -> Forecast:
    """Predict that each candidate's losses will change as those of its baseline did.

    `baselines` has a candidate index for each candidate. `final_losses` has, by such an index, the
    final losses on the rows of `scores`, whose importance weights are `loss_weights`.
    """
    min_loss = float((scores.validation_loss.amin(0) / loss_weights).min())
    if scores.train_loss is scores.validation_loss:
        losses = scores.train_loss / loss_weights
        return Forecast(losses, losses.new_zeros(len(losses)), min_loss)
    # A final loss lies between the training and the validation loss.
    losses = scores.train_loss.lerp(scores.validation_loss, 0.5).div_(loss_weights)
    validation = scores.validation_loss.mean(1)
    changes = {index: final - losses[index] for index, final in final_losses.items()}
    final_means = validation.clone()
    for index, change in changes.items():
        losses[baselines == index] += change
        final_means[index] = (final_losses[index] * loss_weights).mean()
    gaps = validation - scores.train_loss.mean(1)
    excess_gaps = gaps - gaps[baselines]
    # A head with a larger gap is wider, so it must trail under the training loss as well.
    spread = torch.maximum(excess_gaps / 2, -PULL_FACTOR * excess_gaps)
    decrease = (validation - final_means)[baselines].clamp(min=0)
    scale = final_means[baselines].abs().clamp(min=torch.finfo(losses.dtype).tiny)
    uncertainty = (spread + CONVERGENCE_FACTOR * decrease.square() / scale) * total_rows
    return Forecast(losses, uncertainty, min_loss)
