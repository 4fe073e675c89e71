"""Runs one race among the candidates of a pool, and refits those that lead it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from l1sel.pipeline.final_refit import FinalRefit, RefitResult
from l1sel.pipeline.pool import Pool
from l1sel.pipeline.split import Split
from l1sel.selection.job import Job
from l1sel.selection.race import Epoch, Race
from l1sel.selection.radius_rule import RadiusRule
from l1sel.selection.scores import EliminationRule
from l1sel.selection.sequential_rule import SequentialRule


@dataclass
class RaceRunner:
    pool: Pool
    job: Job
    split: Split
    prune_unused: bool
    history: list[Epoch] = field(default_factory=list)
    _refits: dict[Hashable, RefitResult] = field(default_factory=dict)
    _scored_keys: list[Hashable] = field(default_factory=list)  # whose fits the evaluator holds

    def run(self, costs: Mapping[Hashable, float]) -> list[Hashable]:
        """Return the best key up to each of `costs`. The first is the best, and is refitted."""
        job, evaluator = self.job, self.pool.evaluator
        evaluator.start_job(job, list(costs))
        on_epoch = self.pool.progress.begin_epoch
        race = Race(evaluator, costs, job.epoch_sizes, self._create_rule(), on_epoch)
        # A leader can still fail, on the hold-out. The race then continues without it.
        while True:
            leaders = race.run()
            self.history, self._scored_keys = race.history, race.history[-1].keys
            if self.refit_candidate(leaders[0]):
                return leaders

    def refit_candidate(self, key: Hashable) -> RefitResult | None:
        """Refit candidate `key` on all rows. Return None on CandidateError."""
        if key in self._refits:
            return self._refits[key]
        pool, evaluator = self.pool, self.pool.evaluator
        if key not in self._scored_keys:  # the race eliminated it, so its features are incomplete
            self._scored_keys = evaluator.score([key], len(self.job.sample)).keys
        finalist = evaluator.get_finalist(key) if key in self._scored_keys else None
        if finalist is not None:
            with evaluator.failures.capture_errors(key):
                candidate = pool.source.open(key)
                on_holdout = pool.holdout_source.open(key) if pool.holdout_source else candidate
                self._refits[key] = FinalRefit(
                    self.job, self.split, key, candidate, on_holdout, finalist, self.prune_unused
                ).run()
        return self._refits.get(key)

    def _create_rule(self) -> EliminationRule:
        config, sample = self.job.race_config, self.job.sample
        if config.method == "paper":
            return RadiusRule.from_config(config, sample)
        return SequentialRule(self.pool.evaluator, config, len(sample), sample.groups)
