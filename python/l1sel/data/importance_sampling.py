"""A random order of rows in which those with a high loss come early."""

from typing import NamedTuple

import torch
from torch import Tensor

# Accurate networks differ most where their losses are high. The exponent is below 1, and a part of
# the mass is uniform, so that a fault on rows with a low loss is still drawn.
LOSS_EXPONENT, UNIFORM_FRACTION = 0.9, 0.1


class ImportanceOrder(NamedTuple):
    """Weighted sampling without replacement, by sorting exponential variables over the weights."""

    order: Tensor  # a permutation of the sample's positions
    pilot_rows: int  # leading rows that were already evaluated, and stay first
    weights: Tensor  # in that order; they sum to 1
    sort_keys: Tensor  # ascending

    @classmethod
    def from_losses(cls, losses: Tensor, pilot_rows: int, seed: int) -> "ImportanceOrder":
        """Draw the rows after the first `pilot_rows` with weights that grow with `losses`."""
        sizes = (losses - losses.min().clamp(max=0)).cpu() ** LOSS_EXPONENT
        uniform = 1 / len(sizes)
        weights = (sizes / sizes.sum()).nan_to_num(uniform)
        weights = (1 - UNIFORM_FRACTION) * weights + UNIFORM_FRACTION * uniform
        generator = torch.Generator().manual_seed(seed)
        sort_keys = torch.empty_like(weights).exponential_(generator=generator) / weights
        sort_keys[:pilot_rows] = 0
        sort_keys, order = sort_keys.sort(stable=True)
        return cls(order, pilot_rows, weights[order], sort_keys)

    def get_probabilities(self, row_count: int) -> Tensor:
        """Return the inclusion probability of each of the first `row_count` rows."""
        probabilities = -(-self.weights[:row_count] * self.sort_keys[row_count]).expm1()
        probabilities[: self.pilot_rows] = 1
        return probabilities

    def get_loss_weights(self, row_count: int) -> Tensor:
        """Return the factors that make a mean over `row_count` rows estimate the mean over all."""
        return row_count / len(self.order) / self.get_probabilities(row_count)
