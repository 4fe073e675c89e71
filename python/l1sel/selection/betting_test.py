"""The sequential test that a candidate's total loss is above a threshold. See docs/method.md."""

from dataclasses import dataclass

import torch
from torch import Tensor

from l1sel.data.importance_sampling import ImportanceOrder

# The fractions of the wealth that are bet on each row. The wealth is their mixture, so that it
# grows almost as fast as under the best one.
BET_FRACTIONS = 0.1, 0.3, 0.6, 0.95


@dataclass(frozen=True)
class BettingTest:
    draw: ImportanceOrder
    control: Tensor  # (rows,) in the order of `draw`: known losses that resemble the candidates'

    def compute_peak_wealth(self, losses: Tensor, thresholds: Tensor, min_loss: float) -> Tensor:
        """Return the highest wealth that each candidate reaches; inf if its total must be higher.

        `losses` is (candidates, drawn rows). If a candidate's total over all rows is at most its
        threshold and it has no loss below `min_loss`, it reaches 1/δ with probability at most δ.
        """
        control, weights = self.control, self.draw.weights.to(losses.device)
        drawn = slice(self.draw.pilot_rows, losses.shape[1])
        # Before each draw: the remaining rows' weight, and how far below 0 an estimate can be.
        remaining_weight = weights.flip(0).cumsum(0).flip(0)[drawn]
        max_ratio = ((control - min_loss) / weights).flip(0).cummax(0).values.flip(0)[drawn]
        offset = remaining_weight * max_ratio

        differences = losses - control[: drawn.stop]
        earlier = (differences.cumsum(1) - differences)[:, drawn]
        # The offset estimate of the remaining rows' total difference, and its mean under the null.
        estimates = differences[:, drawn] * (remaining_weight / weights[drawn]) + offset
        null_means = (thresholds[:, None] - control.sum() + offset) - earlier
        returns = estimates.clamp_(min=0).div_(null_means).sub_(1)

        wealth = torch.zeros_like(returns)
        for fraction in BET_FRACTIONS:
            wealth += (fraction * returns).add_(1).cumprod_(1)
        peaks = wealth.amax(1) / len(BET_FRACTIONS)
        return peaks.where(null_means.amin(1) > 0, torch.inf)
