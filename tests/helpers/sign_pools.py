"""Pools of features whose population loss is known exactly."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import l1sel
from l1sel import theory

DELTA = 0.1
BEST_LOSS = 0.5


@dataclass(frozen=True)
class SignPool:
    """Signals and features are ±1. A feature with correlation r to its signal has loss 1 - r²."""

    size: int
    epsilon: float

    @property
    def agreement(self) -> Tensor:
        """Each candidate's correlation. The best is last, so that it never wins by a tie."""
        losses = [BEST_LOSS + 1.001 * self.epsilon] * (self.size - 1) + [BEST_LOSS]
        return (1 - torch.tensor(losses)).sqrt()

    def draw_rows(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Return features of shape (size, row_count, 2), and their targets."""
        first, second = torch.randint(2, (2, row_count)) * 2.0 - 1
        flipped = torch.rand(self.size, row_count) > (1 + self.agreement[:, None]) / 2
        features = torch.stack([first.expand(self.size, -1), second * (1 - 2 * flipped)], 2)
        return features, first + second

    def compute_excess_loss(self, result: l1sel.Selection) -> float:
        """Return the population loss of the selected head, minus `BEST_LOSS`."""
        first, second = result.weight[0].tolist()
        agreement = float(self.agreement[result.winner])
        loss = (1 - first) ** 2 + 1 - 2 * second * agreement + second**2
        return loss + float(result.bias) ** 2 - BEST_LOSS

    def selection_misses(self, row_count: int, **options: Any) -> bool:
        """Select on new rows, and return whether the excess loss is above `epsilon`."""
        result = l1sel.select_features(
            *self.draw_rows(row_count), **{"task": "regression", **options}
        )
        return self.compute_excess_loss(result) > self.epsilon

    def make_plan(self) -> theory.Plan:
        """Return the theorem's plan. The features are uncorrelated (ψ = 1); residuals are ≤ 2."""
        assumptions = theory.Regression(
            feature_bound=1,
            head_bound=math.sqrt(2 - BEST_LOSS),
            target_bound=2,
            noise_variance=4,
            width=2,
            support_ratio=2,
        )
        return theory.Plan(assumptions, self.size, epochs=5, delta=DELTA)
