"""What a head minimises: the loss, the penalty, the pull and the mask, in one solver call."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from l1sel.data.sample import Sample
from l1sel.refit.config import RefitConfig
from l1sel.refit.losses import Heads, ProblemBatch
from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch, Solution
from l1sel.solvers.groups import solve_group_bridge
from l1sel.sources.base import Candidate, CandidateMetadata
from l1sel.utils.arrays import compute_loss_scale

BASE_PENALTY = 0.1  # the initial L1 penalty, times the square root of the number of observations
# A feature that is nonzero on fewer rows would take any weight that fits them, so it gets none.
MIN_ACTIVE_ROWS = 5

Strength = float | np.ndarray  # for all candidates, or for each


class Targets(NamedTuple):
    y: Tensor
    weights: Tensor | None
    effective_count: float  # the equivalent number of independent observations


class Objective:
    """The Lasso on standardised features. The classes in strategies.py override parts of it."""

    is_anchored = True  # whether the pull is towards the original head, and not towards zero
    drops_rare_features = False

    def __init__(self, config: RefitConfig, sample: Sample) -> None:
        self.config, self.task = config, sample.task
        task, variance = self.task, compute_loss_scale(sample.y, sample.task.classifies)
        self.default_penalty = BASE_PENALTY * math.sqrt(variance)
        if task.softmax:  # a weight's gradient shrinks with the frequency of its class
            self.default_penalty *= min(1, math.sqrt(10 / task.outputs))
        self.penalty = float(self.default_penalty if config.penalty is None else config.penalty)

    def build_problems(
        self,
        candidates: Sequence[Candidate],
        metadata: Sequence[CandidateMetadata],
        features: Tensor,
        heads: Heads | None,
    ) -> ProblemBatch:
        """Return the problems of `candidates`, whose original heads are `heads`."""
        outputs, fitted = self.task.outputs, self.task.fitted_outputs
        widths = np.array([each.width for each in metadata])
        columns = torch.from_numpy(np.arange(features.shape[2]) < widths[:, None, None])
        mask = columns.to(features.device).repeat(1, fitted, 1)
        mask[:, : fitted - outputs] = False
        # A feature that varies by a few units in the last place is a constant with rounding noise.
        epsilon = torch.finfo(metadata[0].dtype).eps
        problems = ProblemBatch(
            features,
            widths,
            np.array([each.has_bias for each in metadata]),
            mask,
            heads and self.to_solver_form(heads),
            features.new_ones(len(metadata)),
            epsilon * (16 if epsilon < 1e-6 else 0.5),
            metadata[0].output_dtype,
            [candidate.output_builder for candidate in candidates] if self.task.loss else [],
        )
        return self.apply_constraints(problems)

    def apply_constraints(self, problems: ProblemBatch) -> ProblemBatch:
        mask, heads = problems.mask, problems.original_head
        if heads is not None and not self.config.regrow:
            mask &= heads.weight != 0
        if self.task.softmax and self.task.outputs == 2:
            # Only the difference of two logits matters, and one row of weights is sparser.
            mask[:, 0] &= ~mask[:, 1]
            heads = heads and Heads(heads.weight - heads.weight[:, :1] * mask[:, 1:], heads.bias)
        if self.drops_rare_features:
            min_rows = min(max(2, problems.features.shape[1] // 100), MIN_ACTIVE_ROWS)
            mask &= problems.features.sign().abs_().sum(1, keepdim=True) >= min_rows
        return replace(problems, original_head=heads)

    def preserve_rare_classes(self, problems: ProblemBatch, heads: Heads) -> Heads:
        """Return the fitted (row sets, candidates) `heads` as the strategy would deliver them."""
        return heads

    def to_solver_form(self, heads: Heads) -> Heads:
        """Return `heads` in float64. A single logit gets a class of zeros before it."""
        missing = self.task.fitted_outputs - self.task.outputs
        weight, bias = (part.double() for part in heads)
        return Heads(pad(weight, (0, 0, missing, 0)), pad(bias, (missing, 0)))

    def build_batch(
        self,
        problems: ProblemBatch,
        targets: Targets,
        row_sets: Sequence[Tensor | None],
        strengths: tuple[Strength, Strength],
        gap: float,
        start: Heads | None,
    ) -> Batch:
        """Return the batch of each candidate on each row set. `start` is (sets, candidates)."""
        set_count = len(row_sets)
        penalty, pull = (np.tile(np.broadcast_to(s, len(problems)), set_count) for s in strengths)
        return Batch(
            problems.split_by_width(),
            targets.y,
            self.task.classifies,
            self.task.fitted_outputs,
            penalty / math.sqrt(targets.effective_count),
            problems.intercept,
            row_sets,
            problems.mask.repeat(set_count, 1, 1),
            start and (start.weight.flatten(0, 1), start.bias.flatten(0, 1)),
            problems.resolution,
            # Under a pull the gap overstates the true error less, so a loose one is tightened.
            np.where((pull >= 1) & (gap > 1e-3), gap / 10, gap),
            pull=pull / targets.effective_count,
            anchor=problems.original_head if self.is_anchored and pull.any() else None,
            width=problems.features.shape[2],
            row_weights=targets.weights,
        )

    def solve(self, batch: Batch, trial: bool) -> Solution:
        """Solve `batch`. A `trial` is not verified, since its losses are recomputed anyway."""
        batch = replace(batch, verify=not trial)
        if self.task.kind == "multilabel":
            return _solve_each_label(batch)
        return solve_group_bridge(batch) if self.config.group else solve_batch(batch)


def _solve_each_label(batch: Batch) -> Solution:
    """Solve a multilabel `batch` as one binary problem for each label."""

    def select_label(heads: tuple[Tensor, Tensor] | None, label: int) -> Heads | None:
        if heads is None:
            return None
        weight, bias = heads
        return Heads(pad(weight[:, [label]], (0, 0, 1, 0)), pad(bias[:, [label]], (1, 0)))

    assert batch.mask is not None
    fits = []
    for label, positive in enumerate(batch.y.T):
        y = torch.stack([1 - positive, positive], 1)
        mask = pad(batch.mask[:, [label]], (0, 0, 1, 0))
        start, anchor = select_label(batch.start, label), select_label(batch.anchor, label)
        fits.append(
            solve_batch(replace(batch, y=y, outputs=2, mask=mask, start=start, anchor=anchor))
        )
    weight, bias, objective, gap, iterations = (torch.stack(p, 1) for p in zip(*fits, strict=True))
    return Solution(
        weight[:, :, 1], bias.diff()[..., 0], objective.sum(1), gap.amax(1), iterations.amax(1)
    )
