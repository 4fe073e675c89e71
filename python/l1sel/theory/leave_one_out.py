"""The L_q-stability of a returned head, estimated by replacing one row at a time."""

from dataclasses import dataclass

import torch
from tabulate import tabulate
from torch import Tensor

from l1sel.refit.problem import HeadProblem
from l1sel.reporting.result import Selection
from l1sel.theory import bounds
from l1sel.theory.checks import require_at_least, require_count
from l1sel.utils.arrays import create_permutation
from l1sel.utils.openmp import limit_threads_after_fork

MAX_POINTS = 2000  # held-out rows by default; each adds a loss to every refit
MAX_CHUNK_VALUES = 2**23  # bounds the row indices and weights in one call of the solver


@dataclass(frozen=True, repr=False, eq=False)
class Stability:
    """Estimates from one sample. A bound computed from them is an estimate too, not a guarantee."""

    rows: int  # that the returned head was fitted on
    losses: Tensor  # (refits, points); any two refits' samples differ in one row
    observed_gap: float | None  # held-out loss minus training loss, if rows were held out

    def gamma(self, q: float = 2) -> float:
        """Return the L_q norm of a new row's loss change when one training row is replaced."""
        return _compute_norm(self.losses - self.losses.roll(1, 0), q)

    def moment(self, q: float = 2) -> float:
        """Return the L_q norm of a new row's loss."""
        return _compute_norm(self.losses, q)

    def moment_bound(self, q: float = 2) -> float:
        """Return a bound on the L_q norm of population loss minus training loss."""
        return bounds.moment_bound(self.rows, q, self.gamma(q), self.moment(q))

    def gap_bound(self, delta: float = 0.05) -> float:
        """Return a bound on |population loss - training loss|, with probability 1 - `delta`."""
        q = bounds.order(delta)
        return bounds.gap_bound(self.rows, delta, self.gamma(q), self.moment(q))

    def __repr__(self) -> str:
        table = [
            ("stability, q = 2", self.gamma(), "an estimate"),
            ("L2 norm of the loss", self.moment(), "an estimate"),
            ("95 % bound on the gap", self.gap_bound(), "a theorem applied to estimates"),
        ]
        if self.observed_gap is not None:
            table.append(("held-out less training loss", self.observed_gap, "measured"))
        refits, points = self.losses.shape
        title = (
            f"A head fitted on {self.rows:,} rows; {refits:,} refits, evaluated on {points:,} rows."
        )
        return f"{title}\n{tabulate(table, tablefmt='plain', floatfmt='.3g')}"


@limit_threads_after_fork()
def stability(
    result: Selection, *, refits: int = 128, points: int | None = None, seed: int = 0
) -> Stability:
    """Estimate how the loss of `result`'s head changes when one training row is replaced.

    `points` rows (a tenth, and at most 2,000) are set aside as new rows. Each refit leaves out one
    of the others, so any two refits differ by one replacement. The winner, its penalty and its
    pull stay as they were chosen.
    """
    if not isinstance(result, Selection):
        raise TypeError(f"result must be a Selection, not {type(result).__name__}")
    problem, rows = result.problem, result.rows
    if problem is None:
        raise ValueError("result.problem is None: the winner was scored as it is, without a refit")
    points = min(MAX_POINTS, max(1, rows // 10)) if points is None else points
    require_count(1, points=points)
    require_count(2, refits=refits)
    if rows - points < 3:
        raise ValueError(f"too few rows: points={points} must leave at least 3 of {rows} rows")

    held_out, train = (
        create_permutation(rows, seed).to(problem.owner.device).split([points, rows - points])
    )
    observations = torch.isin(problem.owner, train).nonzero()[:, 0]
    owner = problem.owner[observations]
    chunk_size = max(1, MAX_CHUNK_VALUES // (len(problem.owner) + problem.head.weight.numel()))
    losses = []
    for left_out in train[:refits].split(chunk_size):
        weight, bias = problem.refit([observations[owner != row] for row in left_out])
        losses.append(_compute_row_losses(problem, weight, bias, rows)[:, held_out])
    gap = result.after.loss - float(problem.compute_losses(*problem.head).mean())
    return Stability(rows, torch.cat(losses).cpu(), gap if result.held_out else None)


def _compute_row_losses(problem: HeadProblem, weight: Tensor, bias: Tensor, rows: int) -> Tensor:
    """Sum the losses of each row's tokens, which are not independent of each other."""
    token_losses = problem.compute_losses(weight, bias)
    sums = token_losses.new_zeros((len(token_losses), rows)).index_add_(
        1, problem.owner, token_losses
    )
    return sums * (rows / len(problem.owner))


def _compute_norm(values: Tensor, q: float) -> float:
    require_at_least(1, q=q)
    largest = float(values.abs().max())  # factored out, or a high power would underflow
    return largest and largest * float((values / largest).abs().pow(q).mean()) ** (1 / q)
