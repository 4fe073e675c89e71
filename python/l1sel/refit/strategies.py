"""The four ways to fit a head: tuned, at a fixed penalty, within a budget, and as in the paper."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.data.losses import compute_correctness
from l1sel.data.sample import Sample
from l1sel.refit.acceptance import is_improvement
from l1sel.refit.config import RefitConfig
from l1sel.refit.folds import Folds
from l1sel.refit.losses import Heads, ProblemBatch
from l1sel.refit.objective import BASE_PENALTY, Objective, Targets
from l1sel.refit.rare_classes import restore_classes
from l1sel.refit.regularization_search import (
    PULLS,
    Evaluation,
    LevelStrengths,
    search_regularization,
)
from l1sel.refit.tuning import GRID_RATIO, RegularizationTuner
from l1sel.solvers.batch import Batch, Solution
from l1sel.solvers.budget import SupportSearch
from l1sel.utils.arrays import compute_loss_scale

logger = logging.getLogger(__name__)

LOW_LOSS_FRACTION = 0.25  # of the chance-level loss; below it, the search starts at a strong pull
MIN_ROWS_PER_CLASS = 2  # with fewer, no refit can be shown to beat a working head
EXACT_GAP = 1e-5  # the relative duality gap of the returned head, far below the sampling noise
# The log-likelihood that a rescaled head forfeits in the race: on few rows, shrunken logits are the
# best evidence of damage.
RESCALING_COST = 16.0
MAX_STANDARDIZED_WEIGHT = 25.0  # in logits per standard deviation; more marks a separable class


class WarmStart(NamedTuple):
    """The result of the previous epoch."""

    levels: Tensor
    heads: Heads  # (folds, candidates)


class FinalFit(NamedTuple):
    """The winner's fit on all rows."""

    problems: ProblemBatch  # the winner alone
    targets: Targets
    strengths: tuple[float, float] | None  # penalty and pull; None if the original head was kept
    head: Heads  # (1,), in the form of `Objective.to_solver_form`
    gap: float
    fold_heads: Heads  # (folds, 1): the cross-validation fits at the same strengths
    notes: tuple[str, ...] = ()


class FixedPenaltyStrategy(Objective):
    """The Lasso at the caller's penalty, which always replaces the head."""

    may_keep_original = False  # whether the data decide if the head is replaced
    always_regrows = False  # whether zero weights may become nonzero even with regrow=False

    def get_strengths(self, problems: ProblemBatch, levels: np.ndarray) -> LevelStrengths:
        """Return the penalty and the pull at each of `levels`."""
        return np.full(len(levels), self.penalty), np.full(len(levels), self.config.pull or 0.0)

    def evaluate(
        self, folds: Folds, problems: ProblemBatch, previous: WarmStart | None
    ) -> Evaluation:
        """Cross-validate `problems`. The final epoch ignores `previous`, to be path-independent."""
        levels = np.zeros(len(problems), np.int64)
        start = None if previous is None or folds.is_final else previous.heads
        get_strengths = partial(self.get_strengths, problems)
        return search_regularization(folds, problems, get_strengths, levels, start, False)[0]

    def fit_winner(
        self, folds: Folds, problems: ProblemBatch, level: int, start: Heads
    ) -> FinalFit:
        """Fit one candidate on all rows, from the `level` and `start` heads of its final epoch."""
        strengths = self._get_level_strengths(problems, level)
        return self.fit_exactly(problems, folds.targets, strengths, start)

    def _get_level_strengths(self, problems: ProblemBatch, level: int) -> tuple[float, float]:
        penalties, pulls = self.get_strengths(problems, np.array([level]))
        return float(penalties[0]), float(pulls[0])

    def fit_exactly(
        self, problems: ProblemBatch, targets: Targets, strengths: tuple[float, float], start: Heads
    ) -> FinalFit:
        batch = self.build_batch(
            problems, targets, [None], strengths, EXACT_GAP, start.at(slice(1))
        )
        fit = self.solve(batch, trial=False)
        head = self.preserve_rare_classes(problems, Heads(fit.weight, fit.bias).at(None)).at(0)
        return FinalFit(problems, targets, strengths, head, float(fit.gap[0]), start)

    def solve_nearby(self, batch: Batch) -> Solution:
        """Solve `batch`, whose rows differ little from those that its start was fitted on."""
        return self.solve(batch, trial=False)


class TunedStrategy(FixedPenaltyStrategy):
    """Cross-validation chooses the penalty and the pull, and may keep the original head."""

    may_keep_original = drops_rare_features = True

    def __init__(self, config: RefitConfig, sample: Sample) -> None:
        super().__init__(config, sample)
        task = self.task
        self.chance_loss = variance = compute_loss_scale(sample.y, task.classifies)
        if task.classifies:
            self.chance_loss = math.log(task.fitted_outputs if task.softmax else 2)
        self.rare_classes = sample.rare_classes if task.softmax and not task.class_weight else None
        self.output_scales = None  # the relative standard deviations of several regression outputs
        if task.kind == "regression" and task.outputs > 1:
            scales = sample.y.std(0, correction=0) / math.sqrt(variance)
            self.output_scales = scales.where(scales > 0, 1)

    def solve(self, batch: Batch, trial: bool) -> Solution:
        """Solve with standardised outputs, or the shared penalty would zero a small output."""
        scales = self.output_scales
        if scales is None:
            return super().solve(batch, trial)

        def standardize_heads(heads: tuple[Tensor, Tensor] | None) -> Heads | None:
            if heads is None:
                return None
            weight, bias = heads
            return Heads(weight / scales[:, None], bias / scales)

        start, anchor = standardize_heads(batch.start), standardize_heads(batch.anchor)
        fit = super().solve(replace(batch, y=batch.y / scales, start=start, anchor=anchor), trial)
        return fit._replace(weight=fit.weight * scales[:, None], bias=fit.bias * scales)

    def preserve_rare_classes(self, problems: ProblemBatch, heads: Heads) -> Heads:
        original, is_rare = problems.original_head, self.rare_classes
        if original is None or is_rare is None or not is_rare.any():
            return heads
        return restore_classes(problems.features, original, heads, is_rare)

    def get_strengths(self, problems: ProblemBatch, levels: np.ndarray) -> LevelStrengths:
        """A higher level keeps the fit closer to the original head or, without one, to zero."""
        fixed_pull = self.config.pull
        pull = np.full(len(levels), PULLS[0] if fixed_pull is None else fixed_pull)
        if problems.original_head is None:
            return self.penalty * GRID_RATIO**levels, pull
        pull = np.take(PULLS, levels) if fixed_pull is None else pull
        return self.penalty / pull.clip(min=1), pull  # a strong pull regularises enough by itself

    def evaluate(
        self, folds: Folds, problems: ProblemBatch, previous: WarmStart | None
    ) -> Evaluation:
        problems = self._rescale_heads(folds, problems)
        is_skipped = self._cannot_improve(folds, problems)
        if not is_skipped.any():
            return self._evaluate_refits(folds, problems, previous)
        baselines = folds.get_baselines(problems)
        losses = folds.compute_losses(problems, [baselines])[:, 0]
        losses = self._add_rescaling_cost(folds, problems, losses)
        heads = Heads(*(part.clone() for part in baselines))
        evaluation = Evaluation.from_losses(losses, heads)._replace(train_loss=losses.clone())
        indices = np.flatnonzero(~is_skipped).tolist()
        if indices:
            refitted = self._evaluate_refits(folds, problems.take(indices), None)
            for field, values in zip(evaluation, refitted, strict=True):
                field[indices] = values
        return evaluation

    def _evaluate_refits(
        self, folds: Folds, problems: ProblemBatch, previous: WarmStart | None
    ) -> Evaluation:
        # In early epochs, a stronger penalty would hide what a wide head gains from more rows.
        is_searching = self.config.pull is None if problems.original_head else folds.is_final
        if previous is None or folds.is_final:
            levels, start = self._choose_initial_levels(folds, problems) * is_searching, None
        else:
            levels, start = previous.levels.numpy().copy(), previous.heads
        result, original_may_win = search_regularization(
            folds, problems, partial(self.get_strengths, problems), levels, start, is_searching
        )
        if problems.original_head is None:
            return result
        # The loss is convex, so the original head can only be better where a step towards it was.
        needs_test = folds.is_final or folds.sample.missing_class_count > 0
        indices = np.flatnonzero(original_may_win | needs_test).tolist()
        if indices:
            subset, refitted = problems.take(indices), result.validation_loss[indices]
            baselines = folds.get_baselines(subset)
            if needs_test:
                heads = result.heads.at((slice(None), indices))
                old, new = folds.compute_records(subset, [baselines, heads]).unbind(1)
                rows = None if folds.is_final else torch.arange(len(folds.y), device=old.device)
                original = folds.reduce_to_rows(old[:, 0])
                is_accepted = is_improvement(folds.sample, old, new, rows)[:, None]
            else:
                original = folds.compute_losses(subset, [baselines])[:, 0]
                is_accepted = (refitted.mean(1) < original.mean(1))[:, None]
            original = self._add_rescaling_cost(folds, subset, original)
            result.validation_loss[indices] = refitted.where(is_accepted, original)
            if needs_test:
                result.train_loss[indices] = result.train_loss[indices].where(is_accepted, original)
        return result._replace(train_loss=result.validation_loss) if folds.is_final else result

    def _choose_initial_levels(self, folds: Folds, problems: ProblemBatch) -> np.ndarray:
        """Avoid level 0, the slowest to fit, for a head that is wide or already accurate."""
        rows_per_weight = 1 if problems.original_head else 4
        is_wide = rows_per_weight * problems.mask.sum((1, 2)) > len(folds.sample.y)
        is_accurate = torch.zeros_like(is_wide)
        if problems.original_head is not None:
            loss = folds.compute_losses(problems, [folds.get_baselines(problems)])[:, 0].mean(1)
            is_accurate = loss < LOW_LOSS_FRACTION * self.chance_loss
        middle = len(PULLS) // 2
        high = middle if folds.is_final else middle + 1
        return np.where(is_accurate.cpu(), high, middle * is_wide.cpu().numpy())

    def _rescale_heads(self, folds: Folds, problems: ProblemBatch) -> ProblemBatch:
        return folds.rescale_heads(problems) if self.config.pull is None else problems

    def _cannot_improve(self, folds: Folds, problems: ProblemBatch) -> np.ndarray:
        """Return, by candidate, whether its head works and the rows are too few to beat it."""
        has_enough_rows = folds.sample.distinct_count >= MIN_ROWS_PER_CLASS * self.task.outputs
        if has_enough_rows or not self.task.softmax or problems.original_head is None:
            return np.zeros(len(problems), bool)
        old = folds.compute_records(problems, [folds.get_baselines(problems)])[:, 0]
        return (compute_correctness(self.task, old, folds.y).mean(1) > 1 / 3).cpu().numpy()

    @staticmethod
    def _add_rescaling_cost(folds: Folds, problems: ProblemBatch, losses: Tensor) -> Tensor:
        """Return rescaled heads' `losses` plus RESCALING_COST, or the unscaled losses if lower."""
        if (problems.scale == 1).all():
            return losses
        (weight, bias), scale = folds.get_baselines(problems), problems.scale[:, None]
        heads = Heads((weight / scale[..., None]).to(weight.dtype), bias / scale)
        unscaled = folds.compute_losses(problems, [heads])[:, 0]
        penalized = losses + RESCALING_COST / folds.targets.effective_count
        return penalized.where((penalized.mean(1) < unscaled.mean(1))[:, None], unscaled)

    def fit_winner(
        self, folds: Folds, problems: ProblemBatch, level: int, start: Heads
    ) -> FinalFit:
        problems, sample = self._rescale_heads(folds, problems), folds.sample
        penalty, pull = self._get_level_strengths(problems, level)
        if not self._cannot_improve(folds, problems)[0]:
            weightings = [sample.weights]
            # A network that was trained on the rows' class proportions may need them unbalanced.
            if sample.weights is not sample.natural_weights and problems.original_head is not None:
                weightings.append(sample.natural_weights)
            for weights in weightings:
                folds.targets = folds.targets._replace(weights=weights)
                if trial := RegularizationTuner(folds, problems).choose_trial(penalty, pull, start):
                    strengths = trial.penalty, trial.pull
                    logger.info("refitting the head with penalty=%.3g, pull=%.3g", *strengths)
                    return self.fit_exactly(problems, folds.targets, strengths, trial.heads)
        logger.info("keeping the original head: no refit is significantly better")
        assert problems.original_head is not None
        baselines = folds.get_baselines(problems)
        return FinalFit(problems, folds.targets, None, problems.original_head, 0.0, baselines)


class BudgetStrategy(FixedPenaltyStrategy):
    """The lowest loss with at most `max_nonzero` weights. The penalty only starts the search."""

    is_anchored, drops_rare_features = False, True

    def __init__(self, config: RefitConfig, sample: Sample) -> None:
        super().__init__(replace(config, penalty=None, pull=PULLS[0], max_nonzero=None), sample)
        self.weight_budget = int(config.max_nonzero or 0)

    def solve(self, batch: Batch, trial: bool) -> Solution:
        budget = SupportSearch(replace(batch, verify=not trial), self.weight_budget)
        return budget.search_coarse() if trial else budget.search_fine()

    def solve_nearby(self, batch: Batch) -> Solution:
        return SupportSearch(batch, self.weight_budget).search_local()

    def fit_winner(
        self, folds: Folds, problems: ProblemBatch, level: int, start: Heads
    ) -> FinalFit:
        fit = self.fit_exactly(problems, folds.targets, (self.penalty, 0.0), start)
        standardized = fit.head.weight[0] * problems.features[0].std(0, correction=0)
        if not self.task.softmax or float(standardized.abs().max()) <= MAX_STANDARDIZED_WEIGHT:
            return fit._replace(strengths=(0.0, 0.0))
        note = (
            f"With max_nonzero={self.weight_budget} a class is separable, so the loss has no "
            "minimum. A weak pull towards zero keeps the head finite; more rows would avoid that."
        )
        fit = self.fit_exactly(problems, folds.targets, (self.penalty, PULLS[0]), start)
        return fit._replace(strengths=(0.0, PULLS[0]), notes=(note,))


class PaperStrategy(FixedPenaltyStrategy):
    """Raw features, no bias, every weight free, the last class fixed at zero, and no folds."""

    always_regrows = True

    def __init__(self, config: RefitConfig, sample: Sample) -> None:
        super().__init__(config, sample)
        if config.penalty is None:
            self.penalty = BASE_PENALTY if self.task.softmax else 5 * self.default_penalty

    def apply_constraints(self, problems: ProblemBatch) -> ProblemBatch:
        if self.task.softmax and self.task.outputs > 1:
            problems.mask[:, -1] = False
        return replace(problems, resolution=0.0, intercept=np.zeros(len(problems), bool))

    def evaluate(
        self, folds: Folds, problems: ProblemBatch, previous: WarmStart | None
    ) -> Evaluation:
        strengths, start = (self.penalty, 0.0), previous and previous.heads
        batch = self.build_batch(problems, folds.targets, [None], strengths, EXACT_GAP, start)
        fit = self.solve(batch, trial=False)
        heads = Heads(fit.weight[:, None], fit.bias[:, None])
        given_y = folds.sample.raw_y[: len(folds.y)] if self.task.loss else None
        records = problems.measure_heads(self.task, problems.features, heads, folds.y, given_y)
        loss = folds.reduce_to_rows(records[:, 0, 0])
        penalty = fit.weight.abs().sum((1, 2)) * (self.penalty / math.sqrt(len(folds.y)))
        return Evaluation(loss, loss, penalty, torch.zeros(len(loss), dtype=torch.int64), *heads)


def create_strategy(config: RefitConfig, sample: Sample) -> FixedPenaltyStrategy:
    if sample.task.kind == "multilabel" and (config.max_nonzero or config.group):
        option = "group=True" if config.group else f"max_nonzero={config.max_nonzero}"
        raise ValueError(f"{option} is not supported for task='multilabel'")
    if config.method == "paper":
        return PaperStrategy(config, sample)
    if config.max_nonzero:
        return BudgetStrategy(config, sample)
    return (TunedStrategy if config.penalty is None else FixedPenaltyStrategy)(config, sample)
