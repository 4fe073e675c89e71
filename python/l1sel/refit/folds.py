"""Cross-validation: heads fitted without some rows, and their losses on those rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from l1sel.data.losses import get_record_width
from l1sel.data.sample import Sample, multiply_weights
from l1sel.refit.losses import Heads, ProblemBatch
from l1sel.refit.objective import Objective, Strength, Targets
from l1sel.refit.temperature import fit_scales

EPOCH_FOLDS, FINAL_FOLDS = 2, 5  # two eliminate as well as five, and cost no more than one fit
# Relative duality gaps. The true error is about the gap squared, far below the sampling noise.
EPOCH_GAP, FINAL_GAP = 0.1, 0.01
MAX_TRIAL_PASSES = 120  # further solver passes no longer change a fold's loss
SCALE_ROWS = 2048  # to fit a head's scale; with fewer, its noise disturbs the race


class Folds:
    """Folds of the first `row_count` rows of a sample. Heads are indexed (folds, candidates)."""

    def __init__(
        self, objective: Objective, sample: Sample, row_count: int, enough_rows: float = math.inf
    ) -> None:
        """Use only as many folds as it takes to validate on `enough_rows` rows."""
        self.objective, self.sample, self.row_count = objective, sample, row_count
        self.is_final, self.task = row_count == len(sample), sample.task
        self.targets, self._row_factors = self._get_targets(row_count)
        self.y = self.targets.y
        count = min(row_count, sample.group_count, FINAL_FOLDS if self.is_final else EPOCH_FOLDS)
        fold = sample.assign_folds(row_count, count)
        used = range(math.ceil(count * min(1, enough_rows / row_count)))
        self.train_sets = [(fold != number).nonzero()[:, 0] for number in used]
        self.validation_sets = [(fold == number).nonzero()[:, 0] for number in used]
        # The union of the validation sets, or None if that is every observation.
        self.validated_indices = None if len(used) == count else (fold < len(used)).nonzero()[:, 0]

    def _get_targets(self, row_count: int) -> tuple[Targets, Tensor | None]:
        """Return the targets of the first `row_count` rows, and any importance weights."""
        sample, stop = self.sample, self.sample.count_observations(row_count)
        draw, y = sample.draw, sample.y[:stop]
        weights = None if sample.weights is None else sample.weights[:stop]
        if draw is None or row_count <= draw.pilot_rows:
            count = sample.distinct_count * (stop / len(sample.y))
            return Targets(y, multiply_weights(weights, None), count), None
        factors = draw.get_loss_weights(row_count).to(y.device)
        weights = multiply_weights(weights, factors[sample.observation_rows[:stop]])
        count = sample.distinct_count * float(draw.weights[:row_count].sum())
        return Targets(y, weights, count), factors

    def rescale_heads(self, problems: ProblemBatch) -> ProblemBatch:
        """Return `problems` with temperature scaling applied to each original softmax head."""
        if not self.task.softmax or problems.original_head is None or self.task.loss:
            return problems
        (y, weights, _), _ = self._get_targets(min(self.row_count, SCALE_ROWS))
        stop = min(len(y), SCALE_ROWS)
        scale = fit_scales(
            problems.features[:, :stop],
            problems.original_head,
            y[:stop],
            None if weights is None else weights[:stop],
            min(stop, self.sample.group_count * len(self.sample.y) / len(self.sample)),
        )
        weight, bias = problems.original_head
        rescaled = Heads(weight * scale[:, None, None], bias * scale[:, None])
        return replace(problems, original_head=rescaled, scale=scale)

    def fit_heads(
        self,
        problems: ProblemBatch,
        strengths: tuple[Strength, Strength],
        start: Heads | None,
        gap: float | None = None,
    ) -> Heads:
        """Fit each candidate on each training set at `strengths`, the penalty and the pull."""
        objective, gap = self.objective, gap or (FINAL_GAP if self.is_final else EPOCH_GAP)
        batch = objective.build_batch(
            problems, self.targets, self.train_sets, strengths, gap, start
        )
        if batch.softmax:
            batch.max_iterations = MAX_TRIAL_PASSES
        fit = objective.solve(batch, trial=True)
        parts = fit.weight.to(problems.features.dtype), fit.bias  # the solver has rounded to that
        heads = Heads(*(part.unflatten(0, (len(self.train_sets), -1)) for part in parts))
        return objective.preserve_rare_classes(problems, heads)

    def compute_losses(self, problems: ProblemBatch, trials: Sequence[Heads]) -> Tensor:
        """Return (candidates, trials, rows) losses, each row under the heads of its own fold."""
        return self.reduce_to_rows(self.compute_records(problems, trials, False)[:, :, 0])

    def reduce_to_rows(self, losses: Tensor) -> Tensor:
        """Return per-row losses from per-observation `losses`, with any importance weights."""
        losses = self.sample.reduce_to_rows(losses)
        return losses if self._row_factors is None else losses * self._row_factors

    def compute_records(
        self, problems: ProblemBatch, trials: Sequence[Heads], with_predictions: bool = True
    ) -> Tensor:
        """Return (candidates, trials, record width, validated observations) records."""
        task, y = self.task, self.y
        shape = (
            len(problems),
            len(trials),
            get_record_width(task) if with_predictions else 1,
            len(y),
        )
        table = y.new_empty(shape, dtype=torch.float64)
        weights, biases = (torch.stack(parts, 2) for parts in zip(*trials, strict=True))
        for rows, weight, bias in zip(self.validation_sets, weights, biases, strict=True):
            given_y = self.sample.raw_y[rows] if task.loss else None
            features, heads = problems.features.index_select(1, rows), Heads(weight, bias)
            part = problems.measure_heads(task, features, heads, y[rows], given_y, with_predictions)
            table.scatter_(3, rows.expand_as(part), part)
        return table if self.validated_indices is None else table[..., self.validated_indices]

    def get_baselines(self, problems: ProblemBatch) -> Heads:
        """Return the original heads for every fold or, without any, the best constant heads."""
        heads = problems.original_head
        weight, bias = heads or (torch.zeros_like(problems.mask), self._fit_constant_bias())
        parts = weight.to(problems.features.dtype), bias.expand(len(problems), -1)
        return Heads(*(part.expand(len(self.validation_sets), *part.shape) for part in parts))

    def _fit_constant_bias(self) -> Tensor:
        if self.y.ndim == 1:
            return (self.y.bincount(minlength=self.task.fitted_outputs) + 0.5).double().log()
        if self.task.kind == "multilabel":
            return ((self.y.sum(0) + 0.5) / (len(self.y) + 1)).logit()
        return (self.y.sum(0) + 0.5).log() if self.task.softmax else self.y.mean(0)
