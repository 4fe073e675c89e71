"""Replays a race in many row orders. Final losses are stored; the early epochs' fits are real."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.data.sample import Sample
from l1sel.pipeline.race_runner import RaceRunner
from l1sel.selection.evaluator import Evaluator
from l1sel.selection.job import Job
from l1sel.selection.race import Race
from l1sel.selection.scores import Scores
from l1sel.selection.sequential_rule import SequentialRule


@dataclass
class StoredPool:
    job: Job
    evaluator: Evaluator
    losses: Tensor  # (candidates, rows), cross-validated on all rows


class Outcome(NamedTuple):
    excess: float  # of the winner's loss over the lowest, as a fraction
    evaluated_fraction: float  # of all pairs of a candidate and a row


class ReplayScorer:
    """Scores the candidates of `stored`, keyed by index, on its rows shuffled by `seed`."""

    def __init__(self, stored: StoredPool, seed: int) -> None:
        job, self.evaluator = stored.job, stored.evaluator
        order = torch.randperm(len(job.sample), generator=torch.Generator().manual_seed(seed))
        sample = Sample(job.sample.source, job.sample.order[order])
        sample.fold_ranks = job.sample.fold_ranks[order]
        self.job = replace(job, sample=sample, race_config=replace(job.race_config, seed=seed))
        self.losses, self.failures = stored.losses[:, order], self.evaluator.failures
        self.row_counts = torch.zeros(len(self.losses), dtype=torch.int64)
        self.draw: ImportanceOrder | None = None
        self.evaluator.start_job(self.job, [])

    def score_all_rows(self, keys: Sequence[int]) -> Scores:
        self.row_counts[keys] = self.losses.shape[1]
        losses = self.losses[keys]
        return Scores(list(keys), losses, losses, torch.zeros(len(keys)))

    def reorder_rows(self, draw: ImportanceOrder) -> None:
        self.draw = draw
        self.evaluator.reorder_rows(draw)

    def score(self, keys: Sequence[int], row_count: int) -> Scores:
        if row_count == self.losses.shape[1]:
            return self.score_all_rows(keys)
        self.row_counts[keys] = self.row_counts[keys].clamp(min=row_count)
        if self.job.has_refits:
            return self.evaluator.score(keys, row_count)
        rows = torch.arange(row_count) if self.draw is None else self.draw.order[:row_count]
        losses = self.losses[torch.tensor(keys)[:, None], rows]
        if self.draw is not None:
            losses *= self.draw.get_loss_weights(row_count)
        return Scores(list(keys), losses, losses, torch.zeros(len(keys)))


def store_pool(run_selection: Callable[[], object], macs: int = 0) -> StoredPool:
    """Score all candidates of `run_selection`, which are keyed by index, on all rows.

    Replays use the epochs of a network that has `macs` multiply-adds per row.
    """
    stored, original_run = [], RaceRunner.run

    def record_losses(runner: RaceRunner, costs: dict[Hashable, float]) -> list[Hashable]:
        job, evaluator, keys = runner.job, runner.pool.evaluator, list(costs)
        evaluator.start_job(job, keys)
        losses = evaluator.score(keys, len(job.sample)).validation_loss
        stored.append(StoredPool(replace(job, macs=macs), evaluator, losses))
        return original_run(runner, {keys[0]: 0.0})

    with mock.patch.object(RaceRunner, original_run.__name__, record_losses):
        run_selection()
    return stored[0]


@torch.no_grad()
def replay_race(scorer: ReplayScorer) -> Outcome:
    job, means = scorer.job, scorer.losses.mean(1)
    rule = SequentialRule(scorer, job.race_config, len(job.sample), None)
    costs = dict.fromkeys(range(len(means)), 0.0)
    winner = Race(scorer, costs, job.epoch_sizes, rule, lambda _: None).run()[0]
    evaluated_fraction = int(scorer.row_counts.sum()) / scorer.losses.numel()
    return Outcome(float(means[winner] / means.min()) - 1, evaluated_fraction)


def count_misses(pools: Sequence[StoredPool], run_count: int) -> int:
    """Return the number of races whose winner is worse than the best by over the tolerance."""
    outcomes = [
        replay_race(ReplayScorer(pools[seed % len(pools)], seed)) for seed in range(run_count)
    ]
    return sum(outcome.excess > pools[0].job.race_config.tolerance for outcome in outcomes)
