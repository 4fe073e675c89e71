"""The per-row losses that a race sees, and the comparisons that every elimination rule makes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.sources.base import FailureLog


class Scores(NamedTuple):
    """Losses that are weighted so that their mean estimates the mean over all rows."""

    keys: list[Hashable]  # the requested candidates that did not fail
    train_loss: Tensor  # (keys, rows), under a head that was fitted on the row
    validation_loss: Tensor  # the same, under a head that was not
    penalty: Tensor  # (keys,): added to the mean loss to choose the winner

    def select_candidates(self, indices: list[int]) -> "Scores":
        if indices == list(range(len(self.keys))):
            return self
        index = torch.tensor(indices, dtype=torch.int64, device=self.train_loss.device)
        validation = self.validation_loss[index]
        train = validation if self.train_loss is self.validation_loss else self.train_loss[index]
        return Scores([self.keys[i] for i in indices], train, validation, self.penalty[index])


class Scorer(Protocol):
    """Scores on all rows are in the sample's original order; those on fewer follow the draw."""

    failures: FailureLog

    def score(self, keys: Sequence[Hashable], row_count: int) -> Scores:
        """Return the losses of `keys` on the first `row_count` rows, and forget other keys."""

    def score_all_rows(self, keys: Sequence[Hashable]) -> Scores:
        """Return the final losses of `keys` ahead of the race."""

    def reorder_rows(self, draw: ImportanceOrder) -> None:
        """Evaluate the rows after the pilot in the order of `draw`."""


class Comparison(NamedTuple):
    """The outcome of one epoch. The first axis of each field is the candidate."""

    loss: Tensor
    band: Tensor  # the margin of error of its difference from its leader's loss
    keep: Tensor
    leader: Tensor  # the index of the candidate that it is compared with


class EliminationRule(Protocol):
    def compare_candidates(self, scores: Scores, costs: Tensor) -> Comparison:
        """Compare each candidate with its leader: the best of those that cost no more."""


def find_leaders(loss: Tensor, costs: Tensor) -> Tensor:
    """Return, by candidate, the first index of the lowest loss among those that cost no more."""
    ranked, costs = loss.argsort(stable=True), costs.to(loss.device)
    cheapest = costs[ranked].cummin(0).values
    return ranked[torch.searchsorted(-cheapest, -costs)]
