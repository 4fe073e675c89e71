"""The race, which eliminates candidates on a growing sample. It sees only per-row losses."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from l1sel.selection.scores import EliminationRule, Scorer, Scores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Epoch:
    """One round of the race. The lists run in parallel.

    `band` is the margin of error of a candidate's difference from the lowest loss. In the last
    epoch, `kept` marks those within it: the finalists that are statistically tied with the winner.
    """

    rows: int
    keys: list[Hashable]
    loss: list[float]
    band: list[float]
    kept: list[bool]

    @property
    def survivors(self) -> set[Hashable]:
        return {key for key, kept in zip(self.keys, self.kept, strict=True) if kept}


class Race:
    """Eliminates trailing candidates, and reinstates them if their leader fails."""

    def __init__(
        self,
        scorer: Scorer,
        costs: Mapping[Hashable, float],
        epoch_sizes: Sequence[int],
        rule: EliminationRule,
        on_epoch: Callable[[int], object],
    ) -> None:
        """`costs` has each candidate's cost. If all are equal, there is one winner.

        `on_epoch` gets the number of survivors before an epoch.
        """
        self.scorer, self.costs, self.rule, self.on_epoch = scorer, costs, rule, on_epoch
        self.epoch_sizes = list(epoch_sizes)
        self.history: list[Epoch] = []
        self._eliminated_by: dict[Hashable, Hashable] = {}

    def run(self) -> list[Hashable]:
        """Return the best candidate at each cost, the winner first. If one fails, call again."""
        total = self.epoch_sizes[-1]
        while True:
            keys = self._get_survivors()
            done = self.history[-1].rows if self.history else 0
            row_count = next((n for n in self.epoch_sizes if n > done and len(keys) > 1), total)
            self.on_epoch(len(keys))
            scores = self.scorer.score(keys, row_count)
            if not scores.keys:
                continue
            leaders = self._eliminate_candidates(scores, row_count)
            if row_count == total and set(self._get_survivors()) == set(scores.keys):
                return leaders

    def _get_survivors(self) -> list[Hashable]:
        """Return the candidates that have not failed or lost to one that still works, in order."""
        failures = self.scorer.failures
        eliminated_by = self._eliminated_by.items()
        self._eliminated_by = {key: by for key, by in eliminated_by if by not in failures}
        keys = [key for key in self.costs if key not in failures and key not in self._eliminated_by]
        failures.require_survivors(keys)
        return keys

    def _eliminate_candidates(self, scores: Scores, row_count: int) -> list[Hashable]:
        """Apply the rule and record the epoch. Return the leaders, the most costly first."""
        keys, is_final = scores.keys, row_count == self.epoch_sizes[-1]
        costs = torch.tensor([self.costs[key] for key in keys], dtype=torch.float64)
        result = self.rule.compare_candidates(scores, costs)
        leaders = {key: keys[i] for key, i in zip(keys, result.leader.tolist(), strict=True)}
        if is_final and costs.any():  # ties are reported against the overall winner
            result = self.rule.compare_candidates(scores, torch.zeros_like(costs))
        kept, loss, band = (part.tolist() for part in (result.keep, result.loss, result.band))
        self.history = [epoch for epoch in self.history if epoch.rows < row_count]
        self.history.append(Epoch(row_count, keys, loss, band, kept))
        logger.info("%d of %d candidates remain after %d rows", sum(kept), len(keys), row_count)
        if not is_final:
            losers = {key: leaders[key] for key, keep in zip(keys, kept, strict=True) if not keep}
            earlier = {key: losers.get(by, by) for key, by in self._eliminated_by.items()}
            self._eliminated_by = earlier | losers
        return sorted(set(leaders.values()), key=self.costs.__getitem__, reverse=True)
