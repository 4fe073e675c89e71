"""The race stage: admits the candidates within the budget, and finds the best at each cost."""

import logging
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from l1sel.options import Options
from l1sel.pipeline.budgets import Budget, BudgetConfig
from l1sel.pipeline.pool import Pool
from l1sel.pipeline.race_runner import RaceRunner
from l1sel.pipeline.reference import Reference
from l1sel.pipeline.split import Split
from l1sel.pipeline.timing import time_candidates
from l1sel.refit.config import RefitConfig
from l1sel.selection.config import RaceConfig
from l1sel.selection.job import Job

logger = logging.getLogger(__name__)


class LastScore(NamedTuple):
    row_count: int
    loss: float


@dataclass
class RaceResult:
    runner: RaceRunner
    budget: Budget
    costs: dict[Hashable, float]  # of the admitted candidates
    leaders: list[Hashable]  # the best up to each cost, the best of all first

    def get_last_scores(self) -> dict[Hashable, LastScore]:
        """Return each candidate's score in the last epoch that it ran."""
        return {
            key: LastScore(epoch.rows, loss)
            for epoch in self.runner.history
            for key, loss in zip(epoch.keys, epoch.loss, strict=True)
        }

    def rank_candidates(self) -> list[Hashable]:
        """Return the keys that have not failed, by most rows and then by lowest loss."""
        scores, failures = self.get_last_scores(), self.runner.pool.evaluator.failures
        keys = [key for key in scores if key not in failures]
        return sorted(keys, key=lambda key: (-scores[key].row_count, scores[key].loss))


def run_race(pool: Pool, split: Split, reference: Reference | None, options: Options) -> RaceResult:
    """Race `pool` on the training rows. The best leader is refitted; the others are not yet."""
    max_macs = max((each.macs or 0 for each in pool.metadata.values()), default=0)
    configs = options.create_config(RaceConfig), options.create_config(RefitConfig)
    has_refits = any(each.width for each in pool.metadata.values())
    job = Job(split.train, *configs, max_macs, has_refits)
    budget_config = options.create_config(BudgetConfig)
    ms = time_candidates(pool, split.train, reference) if budget_config.needs_timing else {}
    budget = Budget(budget_config, job, pool.metadata, ms)
    costs = budget.admit_candidates(pool.get_valid_keys())
    runner = RaceRunner(pool, job, split, options.prune_unused)
    leaders = runner.run(costs)
    logger.info(
        "%r leads %d candidates after %d epochs", leaders[0], len(costs), len(runner.history)
    )
    return RaceResult(runner, budget, costs, leaders)
