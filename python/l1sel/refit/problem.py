"""The winner's own fitting problem, which a result keeps so that it can be solved again."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from l1sel.refit.losses import Heads
from l1sel.refit.strategies import EXACT_GAP, FinalFit, FixedPenaltyStrategy


@dataclass(frozen=True, repr=False, eq=False)
class HeadProblem:
    strategy: FixedPenaltyStrategy
    fit: FinalFit
    owner: Tensor  # the row of each observation
    given_y: Tensor | None  # the targets as the caller passed them, for the caller's loss

    @property
    def head(self) -> Heads:
        return self.fit.head

    @property
    def y(self) -> Tensor:
        return self.fit.targets.y

    @property
    def features(self) -> Tensor:
        """The (observations, width) inputs of the head."""
        return self.fit.problems.features[0]

    def refit(self, row_sets: Sequence[Tensor]) -> Heads:
        """Return the minimiser of the same objective on each set of observation indices."""
        fit, strategy = self.fit, self.strategy
        start = Heads(*(part.expand(len(row_sets), *part.shape) for part in fit.head))
        if fit.strengths is None:
            return start.at((slice(None), 0))
        row_sets = [rows.to(self.y.device).long().contiguous() for rows in row_sets]
        if not all(len(rows) and 0 <= rows.min() <= rows.max() < len(self.y) for rows in row_sets):
            raise ValueError(f"row_sets must hold nonempty sets of indices in 0..{len(self.y) - 1}")
        batch = strategy.build_batch(
            fit.problems, fit.targets, row_sets, fit.strengths, EXACT_GAP, start
        )
        batch.tolerance = EXACT_GAP / 1000  # these fits differ by far less than EXACT_GAP
        solution = strategy.solve_nearby(batch)
        heads = Heads(solution.weight[:, None], solution.bias[:, None])
        return strategy.preserve_rare_classes(fit.problems, heads).at((slice(None), 0))

    def compute_losses(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the (heads, observations) losses under the heads `weight` and `bias`."""
        problems, heads = self.fit.problems, Heads(weight[None], bias[None])
        task = self.strategy.task
        return problems.measure_heads(task, problems.features, heads, self.y, self.given_y)[0, :, 0]
