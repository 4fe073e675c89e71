"""Newton's method on the dual of one pulled softmax problem, on the slots of a `LogitMap`.

The dual has one probability for each row and class, and the head follows from it in closed form.
Only a few rows matter to each class, and in many dimensions those are nearly orthogonal. So the
dual's Hessian is close to its diagonal, and conjugate gradients need only a few products with it.
docs/solvers.md has the formulas.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.solvers.logit_maps import LogitMap

NEWTON_FORCING = 0.03  # inexact Newton: CG stops at this fraction of its first squared residual
OBJECTIVE_FLOOR = 1e-6  # as in csrc/core/certificate.h
MIN_LOG_PROBABILITY = -40.0  # smaller probabilities would lead to slow subnormal numbers
MIN_PROBABILITY = math.exp(MIN_LOG_PROBABILITY)


class DualProblem(NamedTuple):
    """A softmax over each row's slots, whose logits are `logit_map`'s plus `logit_offsets`."""

    x: Tensor  # (n, columns)
    squared_x: Tensor
    logit_map: LogitMap
    logit_offsets: Tensor | float
    targets: Tensor  # (n, slots) probabilities
    row_weights: Tensor  # (n, 1): each row's weight in the mean loss
    allowed: Tensor  # (outputs, columns): 1 where a weight may be nonzero, else 0
    penalty: Tensor  # (columns,)
    anchor: Tensor  # (outputs, columns), zero where no weight is allowed
    pull: float


class Bounds(NamedTuple):
    objective: float  # of the head
    gap: float  # between that and the dual's value

    @property
    def dual(self) -> float:
        return self.objective - self.gap

    @property
    def relative_gap(self) -> float:
        return self.gap / (self.objective + OBJECTIVE_FLOOR)

    def get_target_gap(self, tolerance: float) -> float:
        return tolerance * (self.objective + OBJECTIVE_FLOOR)


class Workspace:
    """Reusable named buffers, since page faults on new memory cost more than the arithmetic."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._buffers: dict[str, Tensor] = {}

    def get_buffer(self, name: str, rows: int, columns: int) -> Tensor:
        size = rows * columns
        if len(self._buffers.get(name, ())) < size:
            self._buffers[name] = torch.empty(size, dtype=self.dtype, device=self.device)
        return self._buffers[name][:size].view(rows, columns)


class DualNewton:
    """Call `solve`, and then read `head`, `log_q` and `passes`. A pass is two products."""

    def __init__(self, problem: DualProblem, workspace: Workspace) -> None:
        self.problem, self.passes = problem, 0
        self.threshold = problem.penalty / problem.pull

        def get_row_buffer(name: str) -> Tensor:
            return workspace.get_buffer(name, *problem.targets.shape)

        self.head = workspace.get_buffer("head", *problem.anchor.shape)
        self.scratch_head = workspace.get_buffer("scratch head", *problem.anchor.shape)
        self.log_q = get_row_buffer("log_q")  # Q holds the dual's probabilities
        self.mass = get_row_buffer("mass")  # Q, times the row weights
        self.mismatch = get_row_buffer("mismatch")  # the head's log-probabilities, minus `log_q`
        self.preconditioner = get_row_buffer("preconditioner")
        self.step = get_row_buffer("step")
        self.direction = get_row_buffer("direction")
        self.scratch = get_row_buffer("scratch")

    def solve(self, start: Tensor, target_gap: float, reduction: float, max_passes: int) -> Bounds:
        """Go from Q = `start` to a gap of `target_gap`, or of `reduction` times the first."""
        bounds = self._evaluate(torch.clamp(start, min=MIN_PROBABILITY, out=self.scratch).log_())
        # A gap of more than one nat per row says little about the distance to the optimum.
        target_gap = max(target_gap, reduction * min(bounds.gap, 1))
        rounding = 100 * torch.finfo(self.head.dtype).eps
        while self.passes < max_passes and bounds.gap > target_gap:
            self._find_step(bounds, target_gap, max_passes - 1)
            self.direction, self.log_q = self.log_q, self.direction
            origin, min_dual = self.direction, bounds.dual - rounding * bounds.objective
            while True:
                bounds = self._evaluate(self._damp_step().add_(origin))
                if bounds.dual >= min_dual or self.passes >= max_passes:
                    break
                self.step /= 3
        return bounds

    def _evaluate(self, logits: Tensor) -> Bounds:
        """Move to the dual point with these `logits`, compute its head, and return its bounds."""
        x, _, logit_map, offsets, targets, row_weights, allowed, _, anchor, pull = self.problem
        self.passes += 1
        log_q = torch.log_softmax(logits, 1, out=self.log_q).clamp_(min=MIN_LOG_PROBABILITY)
        mass = torch.exp(log_q, out=self.mass).mul_(row_weights)
        residual = torch.addcmul(mass, targets, row_weights, value=-1, out=self.scratch)
        gradient = logit_map.multiply_transposed(x, residual, self.scratch_head)
        head = torch.addcmul(anchor, gradient, allowed, value=-1 / pull, out=self.head)
        clipped = torch.clamp(head, -self.threshold, self.threshold, out=self.scratch_head)
        head -= clipped
        penalty = pull * _dot(clipped, head)
        offset = torch.sub(head, anchor, out=self.scratch_head)
        logits = logit_map.multiply(x, head, self.scratch).add_(offsets)
        log_p = torch.log_softmax(logits, 1, out=self.mismatch)
        loss = -_dot(torch.mul(targets, log_p, out=self.scratch).sum(1), row_weights)
        # The gap is the mean divergence of the dual's probabilities from the head's.
        gap = float(compute_divergence(log_p.sub_(log_q), mass, self.scratch).sum())
        return Bounds(loss + penalty + pull / 2 * _dot(offset, offset), gap)

    def _find_step(self, bounds: Bounds, target_gap: float, max_passes: int) -> None:
        """Solve for the change of `log_q` that cancels `mismatch`, by conjugate gradients.

        The system is symmetric under the inner product that `mass` weights.
        """
        x, logit_map, pull = self.problem.x, self.problem.logit_map, self.problem.pull
        mass, direction, scratch = self.mass, self.direction, self.scratch
        preconditioner = self.preconditioner
        # Far from the optimum, weights at zero may yet enter, so they count in part.
        entering = min(1, bounds.relative_gap)
        root = self.head.sign_().abs_().lerp_(self.problem.allowed, math.sqrt(entering))
        support = torch.mul(root, root, out=self.scratch_head)
        # The preconditioner is the inverse of the Hessian's diagonal.
        logit_map.multiply(self.problem.squared_x, support, preconditioner)
        preconditioner.mul_(mass).div_(pull).add_(1).reciprocal_()
        row_sums = torch.mul(mass, preconditioner, out=scratch).sum(1, keepdim=True)

        step, residual = self.step.zero_(), self.mismatch
        rho = initial_rho = 0.0
        while self.passes < max_passes:
            # A shift of one row's logits changes nothing. This one keeps its probabilities' sum.
            weighted = torch.mul(residual, mass, out=scratch)
            residual -= weighted.mul_(preconditioner).sum(1, keepdim=True) / row_sums
            predicted_gap = _dot(torch.mul(residual, mass, out=scratch), residual) / 2
            previous_rho, rho = rho, _dot(scratch.mul_(preconditioner), residual)
            if not previous_rho:
                initial_rho = rho
                torch.mul(residual, preconditioner, out=direction)
            elif rho < NEWTON_FORCING * initial_rho or predicted_gap < target_gap / 2:
                break
            else:
                direction.mul_(rho / previous_rho).addcmul_(residual, preconditioner)
            self.passes += 1
            weighted_direction = torch.mul(direction, mass, out=scratch)
            change = logit_map.multiply_transposed(x, weighted_direction, self.scratch_head)
            change.mul_(root)
            curvature = _dot(weighted_direction, direction) + _dot(change, change) / pull
            if not curvature > 0:
                break
            change.mul_(root)
            step_size = rho / curvature
            step.add_(direction, alpha=step_size)
            residual.sub_(direction, alpha=step_size)
            residual.sub_(logit_map.multiply(x, change, scratch), alpha=step_size / pull)
        # Small probabilities have little weight in that inner product, and move no logit either.
        step.addcmul_(residual.mul_(preconditioner), preconditioner)

    def _damp_step(self) -> Tensor:
        """Return `step`, damped where a probability would outgrow Newton's linear model."""
        increase = torch.clamp(self.step, min=0, out=self.scratch)
        coupling = torch.neg(self.preconditioner, out=self.mismatch).add_(1).clamp_(min=1e-7)
        return torch.minimum(self.step, increase.div_(coupling).log1p_(), out=increase)


def compute_divergence(mismatch: Tensor, mass: Tensor, out: Tensor) -> Tensor:
    """Write the terms of KL(Q || P) to `out`, from `mismatch` = log(P / Q) and Q's `mass`."""
    return torch.expm1(mismatch, out=out).sub_(mismatch).mul_(mass)


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.view(-1) @ b.view(-1))
