"""The elimination rule of the paper's Algorithm 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from l1sel.data.sample import Sample
from l1sel.selection.config import RaceConfig
from l1sel.selection.scores import Comparison, Scores, find_leaders
from l1sel.utils.arrays import compute_loss_scale


@dataclass(frozen=True)
class RadiusRule:
    """Eliminates a candidate whose interval lies wholly above the leader's."""

    slow: float  # the radius is slow / sqrt(rows) + fast / rows
    fast: float
    total_rows: int

    @classmethod
    def from_config(cls, config: RaceConfig, sample: Sample) -> "RadiusRule":
        variance = compute_loss_scale(sample.y, sample.task.classifies)
        default = 8 * variance if sample.task.kind == "regression" else 10
        radius = default if config.radius is None else config.radius
        slow, fast = radius if isinstance(radius, Sequence) else (radius, 0.0)
        return cls(slow, fast, len(sample))

    def compare_candidates(self, scores: Scores, costs: Tensor) -> Comparison:
        loss, row_count = scores.train_loss.mean(1), scores.train_loss.shape[1]
        band = torch.full_like(loss, 2 * (self.slow / math.sqrt(row_count) + self.fast / row_count))
        difference = loss - loss[find_leaders(loss, costs)]
        objective = loss + scores.penalty if row_count == self.total_rows else loss
        return Comparison(loss, band, difference <= band, find_leaders(objective, costs))
