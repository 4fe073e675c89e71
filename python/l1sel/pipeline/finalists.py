"""Turns a leader of the race into a returned model, by the refit and repair stages."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from l1sel.pipeline.final_refit import RefitResult
from l1sel.pipeline.race import RaceResult
from l1sel.pipeline.repair import RepairConfig, RepairPolicy, RepairStage


@dataclass
class Finalists:
    """Works on demand, since a repair is slow and `max_drop` needs only some of the leaders."""

    race: RaceResult
    repair_config: RepairConfig
    repair_policy: RepairPolicy = RepairPolicy.REQUIRE_GAIN
    _results: dict[Hashable, RefitResult | None] = field(default_factory=dict)

    def finalize(self, key: Hashable) -> RefitResult | None:
        """Return candidate `key` refitted and, if that is accepted, repaired. None if it fails."""
        if key not in self._results:
            refit = self.race.runner.refit_candidate(key)
            if refit is not None:
                refit = self._repair(key, refit)
                self._record_time(refit)
            self._results[key] = refit
        return self._results[key]

    def _repair(self, key: Hashable, refit: RefitResult) -> RefitResult:
        count, costs = self.repair_config.candidate_count, self.race.costs
        if count == 0:
            return refit
        # The next best candidates of the same cost may gain more from a repair than `key` does.
        ranking = self.race.rank_candidates()
        rivals = [other for other in ranking if other != key and costs[other] == costs[key]]
        stage = RepairStage(self.race.runner, self.repair_config, self.repair_policy)
        return stage.run(refit, [key, *rivals][:count])

    def _record_time(self, refit: RefitResult) -> None:
        result = refit.result
        if ms := self.race.budget.ms.get(result.winner):
            result.before = result.before and replace(result.before, ms=ms)
            result.after = replace(result.after, ms=ms)
