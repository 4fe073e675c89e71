"""Chooses the winner's penalty and pull by cross-validation on its features."""

from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.data.losses import compute_mean_and_error
from l1sel.refit.acceptance import SIGNIFICANCE_Z_SCORE, is_improvement
from l1sel.refit.folds import Folds
from l1sel.refit.losses import Heads, ProblemBatch
from l1sel.refit.regularization_search import PULLS

GRID_RATIO = 3.0  # between adjacent penalties or pulls
TUNING_GAP = 1e-3  # each fit starts from a neighbour, and under a looser gap would stay there
MAX_PENALTY_STEPS = 10  # in one direction, a factor of 59,000
MIN_RELATIVE_GAIN = 1e-3  # the search over pulls stops when a step lowers the loss by less

_get_sparsity_key = attrgetter("size", "loss")


class Trial(NamedTuple):
    penalty: float
    pull: float
    heads: Heads  # (folds, 1)
    losses: Tensor
    loss: float
    size: tuple[int, int]  # over all folds: features in use (0 unless group=True), nonzero weights


@dataclass
class RegularizationTuner:
    folds: Folds
    problem: ProblemBatch  # the winner alone
    trials: list[Trial] = field(default_factory=list)  # not significantly worse than the best

    def choose_trial(self, penalty: float, pull: float, start: Heads) -> Trial | None:
        """Return the sparsest near-best trial that beats the original head, or None."""
        first = self._run_trial(penalty, pull, start)
        is_pull_free = self.folds.objective.config.pull is None
        if self.problem.original_head and is_pull_free and pull > PULLS[0]:
            self._search_pull(first, GRID_RATIO)
            if self._best is first:
                self._search_pull(first, 1 / GRID_RATIO)
        center = self._best
        # Under a strong pull the penalty has little effect, so no other one would be accepted.
        if center.pull > PULLS[2] and not self._beats_original(center):
            return None
        self._raise_penalty(center)
        if self._best is center and center.pull <= PULLS[2]:
            self._lower_penalty(center)
        sparsest = min(self.trials, key=_get_sparsity_key)
        if any(sparsest.size):
            self._run_trial(sparsest.penalty * GRID_RATIO**0.5, sparsest.pull, sparsest.heads)
        return next(filter(self._beats_original, sorted(self.trials, key=_get_sparsity_key)), None)

    @property
    def _best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    def _is_near_best(self, trial: Trial) -> bool:
        return not self._has_higher_loss(trial, self._best, SIGNIFICANCE_Z_SCORE)

    def _search_pull(self, trial: Trial, factor: float) -> None:
        while PULLS[0] <= trial.pull * factor <= GRID_RATIO * PULLS[-1]:
            previous, pull = trial, trial.pull * factor
            trial = self._run_trial(self.folds.objective.penalty / max(1, pull), pull, trial.heads)
            if trial.loss >= (1 - MIN_RELATIVE_GAIN) * previous.loss:
                return

    def _raise_penalty(self, trial: Trial) -> None:
        # A penalty moves a weight by about penalty * sqrt(n) / pull. Skip the negligible ones.
        base, count = self.folds.objective.penalty, self.folds.targets.effective_count
        min_penalty = min(base * trial.pull / count**0.5 / GRID_RATIO**2, base)
        for _ in range(MAX_PENALTY_STEPS):
            penalty = max(trial.penalty * GRID_RATIO, min_penalty)
            trial = self._run_trial(penalty, trial.pull, trial.heads)
            if not any(trial.size) or not self._is_near_best(trial):
                return

    def _lower_penalty(self, trial: Trial) -> None:
        # The weakest pull is a floor that the data did not choose, so it falls with the penalty.
        is_weakest = trial.pull == PULLS[0] and self.folds.objective.config.pull is None
        for _ in range(MAX_PENALTY_STEPS):
            previous, pull = trial, trial.pull / GRID_RATIO if is_weakest else trial.pull
            trial = self._run_trial(trial.penalty / GRID_RATIO, pull, trial.heads)
            # Another step would gain about a ninth of this one.
            if not self._has_higher_loss(previous, trial, 1.5 * SIGNIFICANCE_Z_SCORE):
                return

    def _beats_original(self, trial: Trial) -> bool:
        if self.problem.original_head is None:
            return True
        old, new = self._original_records, self._compute_records(trial.heads)
        return bool(is_improvement(self.folds.sample, old, new, self.folds.validated_indices))

    @cached_property
    def _original_records(self) -> Tensor:
        return self._compute_records(self.folds.get_baselines(self.problem))

    def _compute_records(self, heads: Heads, with_predictions: bool = True) -> Tensor:
        return self.folds.compute_records(self.problem, [heads], with_predictions)[0, 0]

    def _estimate_mean(self, values: Tensor) -> tuple[float, float]:
        """Return the mean of `values` on the validated observations, and its standard error."""
        folds = self.folds
        rows = slice(None) if folds.validated_indices is None else folds.validated_indices
        columns = folds.targets.weights, folds.sample.unit_ids
        mean, error = compute_mean_and_error(
            values, *(None if t is None else t[rows] for t in columns)
        )
        return float(mean), float(error)

    def _has_higher_loss(self, first: Trial, second: Trial, z_score: float) -> bool:
        """Return whether the loss of `first` is higher by over `z_score` paired standard errors."""
        if first.loss <= second.loss:
            return False
        difference, error = self._estimate_mean(first.losses - second.losses)
        return difference > z_score * error

    def _run_trial(self, penalty: float, pull: float, start: Heads) -> Trial:
        heads = self.folds.fit_heads(self.problem, (penalty, pull), start, TUNING_GAP)
        losses, is_nonzero = self._compute_records(heads, False)[0], heads.weight != 0
        feature_count = int(is_nonzero.any(-2).sum()) if self.folds.objective.config.group else 0
        loss, _ = self._estimate_mean(losses.nan_to_num(torch.inf))
        trial = Trial(penalty, pull, heads, losses, loss, (feature_count, int(is_nonzero.sum())))
        self.trials.append(trial)
        self.trials = list(filter(self._is_near_best, self.trials))  # wide heads take much memory
        return trial
