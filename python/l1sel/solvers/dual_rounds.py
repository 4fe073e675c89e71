"""Solves one pulled softmax problem on its dual, in rounds on the probabilities that matter.

With many classes, nearly all probabilities are too small to move their own logits. A round fixes
their contribution to the head with one dense product, runs Newton's method on the others with
sparse products, and certifies the result with a second dense product.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.solvers.dual import (
    MIN_LOG_PROBABILITY,
    MIN_PROBABILITY,
    Bounds,
    DualNewton,
    DualProblem,
    Workspace,
    compute_divergence,
)
from l1sel.solvers.logit_maps import DenseLogitMap, LogitMap, SparseLogitMap, put_values

START_STIFFNESS = 8  # a row that moves its own logits this much starts with half of its residual
MIN_COUPLING = 0.02  # a probability is active if it moves its own logit this much
MAX_DENSITY = 0.15  # above this fraction of nonzeros, a dense product is faster than a sparse one
ROUND_REDUCTION = 0.01  # of the gap in one round; the fixed probabilities would undo more
SLOW_REDUCTION = 0.3  # a round that keeps more of the gap has fixed too many probabilities
PADDING_LOGIT = -1e3  # below a row's log-sum-exp, so that padding has no probability


class PulledProblem(NamedTuple):
    """One problem on standardised features. The bias is the last column of `x` and of a head."""

    x: Tensor  # (n, columns)
    y: Tensor  # (n,) labels, or (n, outputs) probabilities
    row_weights: Tensor  # (n, 1): each row's weight in the mean loss
    allowed: Tensor  # (outputs, columns): 1 where a weight may be nonzero, else 0
    penalty: Tensor  # (columns,)
    anchor: Tensor  # (outputs, columns), zero where no weight is allowed
    pull: float


class DualRounds:
    """Call `solve`, and then read `head` and `passes`, which counts those of `DualNewton`."""

    def __init__(self, problem: PulledProblem, workspace: Workspace) -> None:
        self.problem, self.workspace, self.passes = problem, workspace, 0
        x, shape = problem.x, (len(problem.x), len(problem.anchor))
        self.squared_x = torch.mul(x, x, out=workspace.get_buffer("squared x", *x.shape))
        squared_norms = self.squared_x.sum(1, keepdim=True)
        self.weighted_norms = problem.row_weights * squared_norms.sqrt()
        # How far a row's residual of 1 moves its own logit.
        self.stiffness = problem.row_weights * squared_norms / problem.pull
        self.head = problem.anchor
        self.unshrunk_head = workspace.get_buffer("unshrunk head", *problem.anchor.shape)
        self.q = workspace.get_buffer("q", *shape)  # the dual's probabilities
        self.p = workspace.get_buffer("p", *shape)  # those of `head`
        # These two are idle while `DualNewton` runs, so they share its memory.
        self.log_p = workspace.get_buffer("mismatch", *shape)
        self.scratch = workspace.get_buffer("scratch", *shape)

    def solve(self, start: Tensor | None, tolerance: float, max_passes: int) -> Bounds:
        """Return the bounds of `head`, whose relative gap is within `tolerance` unless it stops.

        It stops after `max_passes`, or at a sparse head with dense probabilities, on which the
        working sets of the compiled solver are faster.
        """
        bounds = Bounds(self._initialise(start), math.inf)
        min_coupling = MIN_COUPLING
        while self.passes < max_passes and bounds.gap > bounds.get_target_gap(tolerance):
            largest = torch.maximum(self.q, self.p, out=self.scratch) if self.passes else self.q
            active = largest > min_coupling / self.stiffness
            limits = bounds.get_target_gap(tolerance) / 2, max_passes - self.passes
            previous_gap = bounds.gap
            if _is_sparse(active):
                bounds = self._run_sparse_round(SparseLogitMap(active, self.q.dtype), *limits)
            elif self.passes and _is_sparse(self.head):
                break
            else:
                bounds = self._run_dense_round(*limits)
            if bounds.gap > SLOW_REDUCTION * previous_gap:
                min_coupling /= 10
        return bounds

    def _initialise(self, start: Tensor | None) -> float:
        """Set Q to the start's probabilities, or a mix with the targets. Return its objective."""
        self.head = self.problem.anchor if start is None else start
        objective = self._evaluate_head()
        # The more a row's residual moves its own logits, the less of that residual will remain.
        remaining = 1 / (1 + self.stiffness / START_STIFFNESS)
        _add_targets(torch.mul(self.p, remaining, out=self.q), self.problem.y, 1 - remaining)
        if start is not None and self._estimate_dual(self.p) > self._estimate_dual(self.q):
            self.q.copy_(self.p)
        return objective

    def _estimate_dual(self, q: Tensor) -> float:
        """Return the dual's value at `q`, up to a constant and too coarsely for a certificate."""
        threshold = self.problem.penalty / self.problem.pull
        magnitudes = self._compute_unshrunk_head(q).abs_().sub_(threshold).clamp_(min=0)
        entropy = -torch.xlogy(q, q, out=self.scratch).mul_(self.problem.row_weights).sum()
        return float(entropy - self.problem.pull / 2 * magnitudes.square_().sum())

    def _compute_unshrunk_head(self, q: Tensor) -> Tensor:
        """Return the head that the probabilities `q` imply, before soft-thresholding."""
        x, y, row_weights, allowed, _, anchor, pull = self.problem
        residual = _add_targets(torch.mul(q, row_weights, out=self.scratch), y, -row_weights)
        gradient = torch.mm(residual.T, x, out=self.unshrunk_head)
        return torch.addcmul(anchor, gradient, allowed, value=-1 / pull, out=gradient)

    def _evaluate_head(self) -> float:
        """Set `p`, `log_p` and `log_sums` to those of `head`, and return its objective."""
        x, y, row_weights, _, penalty, anchor, pull = self.problem
        logits = torch.mm(x, self.head.T, out=self.scratch)
        log_p = torch.log_softmax(logits, 1, out=self.log_p)
        self.log_sums = logits[:, :1] - log_p[:, :1]
        torch.clamp(log_p, min=MIN_LOG_PROBABILITY, out=self.p).exp_()
        terms = log_p.gather(1, y[:, None]) if y.ndim == 1 else torch.mul(y, log_p, out=logits)
        objective = -terms.mul_(row_weights).sum()
        objective += torch.abs(self.head, out=self.unshrunk_head).sum(0) @ penalty
        offset = torch.sub(self.head, anchor, out=self.unshrunk_head)
        return float(objective + pull / 2 * offset.square_().sum())

    def _create_newton(
        self, logit_map: LogitMap, logit_offsets: Tensor | float, targets: Tensor, anchor: Tensor
    ) -> DualNewton:
        """Return a solver on which the slots `targets` imply the unshrunk head `anchor`."""
        x, _, row_weights, allowed, penalty, _, pull = self.problem
        features = x, self.squared_x, logit_map, logit_offsets
        problem = DualProblem(*features, targets, row_weights, allowed, penalty, anchor, pull)
        return DualNewton(problem, self.workspace)

    def _run_dense_round(self, target_gap: float, max_passes: int) -> Bounds:
        anchor = self._compute_unshrunk_head(self.q)
        newton = self._create_newton(DenseLogitMap(), 0.0, self.q, anchor)
        gap = newton.solve(self.q, target_gap, 0.0, max_passes).gap
        self.head, self.passes = newton.head, self.passes + newton.passes
        torch.exp(newton.log_q, out=self.q)
        return Bounds(self._evaluate_head(), gap)

    def _run_sparse_round(
        self, logit_map: SparseLogitMap, target_gap: float, max_passes: int
    ) -> Bounds:
        """Solve for the active probabilities. Slot 0 holds the sum of each row's inactive ones."""
        pairs, slots = logit_map.pair_indices, logit_map.slot_indices
        start = logit_map.extract_slots(self.q)
        inactive_log_p = logit_map.extract_slots(self.p)[:, :1].clamp(min=MIN_PROBABILITY).log()
        offsets = (self.log_sums + PADDING_LOGIT).repeat(1, start.shape[1])
        put_values(offsets, slots, 0)[:, :1] = self.log_sums + inactive_log_p
        if self.head is self.problem.anchor:
            # The first guess of the inactive probabilities is not worth a dense product.
            _add_targets(self.q.zero_(), self.problem.y, torch.ones_like(self.log_sums))
            targets, anchor = logit_map.extract_slots(self.q), self.head
        else:
            if self.passes:  # an inactive probability is optimal at that of the head
                self.q, self.p = self.p, self.q
            targets = start
            anchor = self._compute_unshrunk_head(put_values(self.q, pairs, start.take(slots)))
        newton = self._create_newton(logit_map, offsets, targets, anchor)
        newton.solve(start, target_gap, ROUND_REDUCTION, max_passes)
        self.head, self.passes = newton.head, self.passes + newton.passes
        solution = newton.log_q.exp()
        objective = self._evaluate_head()
        head_error = self._normalise_inactive(pairs, solution[:, :1])
        put_values(self.q, pairs, solution.take(slots))
        mismatch = self.log_p.sub_(torch.log(self.q, out=self.scratch))
        divergence = compute_divergence(mismatch, self.q, self.scratch).sum(1)
        return Bounds(objective, float(divergence @ self.problem.row_weights[:, 0]) + head_error)

    def _normalise_inactive(self, pairs: Tensor, totals: Tensor) -> float:
        """Change Q outside `pairs` to add up to `totals` (n, 1), and zero it inside.

        The head that Q implies then differs from `head`. Return the gap that this may add: the
        pull times half of their squared distance, bounded by the triangle inequality.
        """
        # A move towards P trades divergence for that distance, and this fraction balances them.
        fraction = 1 / (1 + float((totals * self.stiffness).sum()) / self.q.shape[1])
        moved = torch.lerp(self.q, self.p, fraction, out=self.scratch)
        put_values(moved.clamp_(min=MIN_PROBABILITY), pairs, 0)
        moved.mul_(totals / moved.sum(1, keepdim=True).clamp_(min=MIN_PROBABILITY))
        distances = self.weighted_norms.T @ put_values(self.q, pairs, 0).sub_(moved).abs_()
        torch.clamp(moved, min=MIN_PROBABILITY, out=self.q)
        return float(distances.square_().sum()) / (2 * self.problem.pull)


def _is_sparse(values: Tensor) -> bool:
    return int(values.count_nonzero()) <= MAX_DENSITY * values.numel()


def _add_targets(values: Tensor, y: Tensor, factor: Tensor) -> Tensor:
    if y.ndim == 1:
        return values.scatter_add_(1, y[:, None], factor)
    return values.addcmul_(y, factor)
