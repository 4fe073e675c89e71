"""The default elimination rule: a sequential test against candidates that have run on all rows."""

import logging
import math
from collections.abc import Hashable, Iterator
from statistics import NormalDist

import torch
from torch import Tensor

from l1sel.data.deduplication import SCRATCH_VALUES
from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.data.losses import compute_mean_and_error
from l1sel.selection.betting_test import BettingTest
from l1sel.selection.config import RaceConfig
from l1sel.selection.refit_forecast import Forecast, forecast_losses
from l1sel.selection.scores import Comparison, Scorer, Scores, find_leaders

logger = logging.getLogger(__name__)

# These two set the cost of a race. The proof holds at any value.
CONTROLS_PER_ROOT = 0.2  # times √candidates: each costs a full pass, and lowers every test's noise
MIN_RIVAL_WORK = 1.2  # the rows that a challenger's rivals have run, over those that it lacks


class SequentialRule:
    """Eliminates a candidate once it is shown not to beat its incumbent by the tolerance.

    A candidate is complete once it has run on all rows. A candidate's incumbent is the best
    complete one that costs no more. The first epoch is the pilot, which only chooses the controls:
    the first candidates to complete, whose mean losses set the order of the remaining rows.
    """

    def __init__(self, scorer: Scorer, config: RaceConfig, total_rows: int, groups: Tensor | None):
        self.scorer, self.config, self.total_rows, self.groups = scorer, config, total_rows, groups
        self._final_losses: dict[Hashable, Tensor] = {}  # of the complete candidates, by row
        self._test: BettingTest | None = None

    def compare_candidates(self, scores: Scores, costs: Tensor) -> Comparison:
        losses = scores.validation_loss
        means, is_final = losses.mean(1), losses.shape[1] == self.total_rows
        leaders, keep = find_leaders(means, costs), torch.ones_like(means, dtype=torch.bool)
        band = self._compute_margins(losses, leaders, is_final)
        if is_final:
            keep = means - means[leaders] <= band
        elif self._test is None:
            self._start_test(scores)
        else:
            keep, leaders = self._run_test(self._test, scores, costs.to(means.device))
        return Comparison(means, band, keep, leaders)

    def _compute_margins(self, losses: Tensor, leaders: Tensor, is_final: bool) -> Tensor:
        """Return the half-width of a confidence interval for each difference from the leader."""
        groups = self.groups.to(losses.device) if is_final and self.groups is not None else None
        errors = [
            compute_mean_and_error(losses[chunk] - losses[leaders[chunk]], None, groups)[1]
            for chunk in _split_chunks(losses)
        ]
        return -NormalDist().inv_cdf(self.config.delta / 2) * torch.cat(errors)

    def _start_test(self, pilot: Scores) -> None:
        """Complete the best candidates of the `pilot`, and draw the order of the remaining rows."""
        count = max(1, round(CONTROLS_PER_ROOT * math.sqrt(len(pilot.keys))))
        for indices in pilot.validation_loss.mean(1).argsort(stable=True).split(count):
            self._complete_candidates([pilot.keys[index] for index in indices.tolist()])
            if self._final_losses:
                control = torch.stack(list(self._final_losses.values())).mean(0)
                pilot_rows = pilot.validation_loss.shape[1]
                draw = ImportanceOrder.from_losses(control, pilot_rows, int(self.config.seed))
                self.scorer.reorder_rows(draw)
                self._test = BettingTest(draw, control[draw.order])
                return

    def _complete_candidates(self, keys: list[Hashable]) -> None:
        logger.debug("running %r on all rows", keys)
        scores = self.scorer.score_all_rows(keys)
        self._final_losses.update(zip(scores.keys, scores.validation_loss, strict=True))

    def _run_test(self, test: BettingTest, scores: Scores, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Return which candidates are kept, and the index of each one's incumbent."""
        totals, incumbents, forecast = self._forecast_losses(test.draw, scores, costs)
        keep = self._test_candidates(test, forecast, totals, incumbents)
        challengers = self._choose_challengers(test, forecast.losses, totals, costs, keep)
        if challengers:
            self._complete_candidates([scores.keys[index] for index in challengers])
            totals, incumbents, forecast = self._forecast_losses(test.draw, scores, costs)
            keep = self._test_candidates(test, forecast, totals, incumbents)
        return keep, incumbents

    def _forecast_losses(
        self, draw: ImportanceOrder, scores: Scores, costs: Tensor
    ) -> tuple[Tensor, Tensor, Forecast]:
        """Return each candidate's total loss (inf unless complete), incumbent and forecast."""
        row_count, device = scores.train_loss.shape[1], scores.train_loss.device
        totals, final_losses = torch.full_like(costs, torch.inf), {}
        for index, key in enumerate(scores.keys):
            if key in self._final_losses:
                totals[index] = self._final_losses[key].sum()
                final_losses[index] = self._final_losses[key][draw.order[:row_count]]
        incumbents = find_leaders(totals, costs)
        baselines = incumbents.where(totals[incumbents].isfinite(), totals.argmin())
        loss_weights = draw.get_loss_weights(row_count).to(device)
        forecast = forecast_losses(scores, loss_weights, baselines, final_losses, self.total_rows)
        return totals, incumbents, forecast

    def _test_candidates(
        self, test: BettingTest, forecast: Forecast, totals: Tensor, incumbents: Tensor
    ) -> Tensor:
        """Return whether each candidate is complete, or may still beat its incumbent."""
        best, tolerance = totals[incumbents], self.config.tolerance
        thresholds = best * (1 - best.sign() * tolerance / (1 + tolerance)) + forecast.uncertainty
        # Only a custom loss can be negative. The lowest one seen then stands for its lower bound.
        min_loss = min(0.0, forecast.min_loss, float(test.control.min()))
        wealth = [
            test.compute_peak_wealth(forecast.losses[chunk], thresholds[chunk], min_loss)
            for chunk in _split_chunks(forecast.losses)
        ]
        return totals.isfinite() | (torch.cat(wealth) < 1 / self.config.delta)

    def _choose_challengers(
        self, test: BettingTest, losses: Tensor, totals: Tensor, costs: Tensor, keep: Tensor
    ) -> list[int]:
        """Return those that lead by over a standard error, and have enough rivals to eliminate."""
        row_count = losses.shape[1]
        probabilities = test.draw.get_probabilities(row_count).to(losses.device)
        terms = (losses - test.control[:row_count]).div_(probabilities)
        estimates = test.control.sum() + terms.sum(1)
        errors = (terms.square_() @ (1 - probabilities)).sqrt()
        is_open = keep & totals.isinf()
        leaders = find_leaders((estimates + errors).where(is_open, totals), costs)
        rival_rows = row_count * leaders[is_open].bincount(minlength=len(losses))
        is_chosen = is_open & (rival_rows >= MIN_RIVAL_WORK * (self.total_rows - row_count))
        return is_chosen.nonzero()[:, 0].tolist()


def _split_chunks(losses: Tensor) -> Iterator[slice]:
    """Yield ranges of candidates whose temporaries fit in the scratch memory."""
    step = max(1, SCRATCH_VALUES // 8 // losses.shape[1])
    return (slice(start, start + step) for start in range(0, len(losses), step))
