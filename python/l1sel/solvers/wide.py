"""Solves batches of wide softmax heads with torch's matrix products, on the device they are on."""

import math

import numpy as np
import torch
from torch import Tensor

from l1sel.solvers.batch import Batch, RowSet, Solution
from l1sel.solvers.dual import Workspace
from l1sel.solvers.dual_rounds import DualRounds, PulledProblem
from l1sel.solvers.scaling import Scaling, compute_scaling

MIN_WIDE_WEIGHTS = 20_000  # smaller heads go straight to the compiled solver
# Above either ratio, the dual is ill-conditioned.
MAX_ROWS_PER_WEIGHT = 0.05
MAX_ROWS_PER_FEATURE = 5
MAX_DUAL_PASSES = 300  # after this many, the compiled solver takes over
CHUNK_COLUMNS = 128  # bounds the float64 copies of the features


def is_wide(batch: Batch) -> bool:
    """Return whether the dual solver is faster. It needs a pull, and few rows per weight."""
    width = max(stack.shape[2] for stack in batch.stacks)
    if not batch.softmax or batch.outputs * width < MIN_WIDE_WEIGHTS or not np.all(batch.pull):
        return False
    rows = max(len(batch.y if rows is None else rows) for rows in batch.row_sets)
    return rows <= width * min(MAX_ROWS_PER_FEATURE, MAX_ROWS_PER_WEIGHT * batch.outputs)


def solve_wide(batch: Batch) -> Solution:
    """Solve `batch` on its dual. A problem on which `DualRounds` stops stays uncertified."""
    solution = batch.allocate_solution()
    # float32 cannot resolve a smaller gap.
    use_float32 = batch.stacks[0].dtype == torch.float32 and np.min(batch.tolerance) >= 1e-6
    workspace = Workspace(torch.float32 if use_float32 else torch.float64, batch.y.device)
    candidates = [x for stack in batch.stacks for x in stack]
    for row_set_index, rows in enumerate(batch.build_row_sets()):
        y = rows.select_rows(batch.y)
        y = y if y.ndim == 1 else y.to(workspace.dtype)
        for candidate, x in enumerate(candidates):
            index = row_set_index * len(candidates) + candidate
            _WideProblem(batch, index, candidate, x, rows, workspace).solve(y, solution)
    return solution


class _WideProblem:
    """Problem `index` of a batch. Converts its heads to and from standardised features."""

    def __init__(
        self,
        batch: Batch,
        index: int,
        candidate: int,
        x: Tensor,
        rows: RowSet,
        workspace: Workspace,
    ) -> None:
        self.batch, self.index, self.candidate = batch, index, candidate
        self.rows, self.workspace, self.width = rows, workspace, x.shape[1]
        self.intercept = bool(_get_scalar(batch.intercept, candidate))
        row_count = len(x if rows.rows is None else rows.rows)
        self.x = workspace.get_buffer("x", row_count, self.width + 1)
        self.x[:, -1] = self.intercept
        parts = []
        destinations = self.x[:, :-1].split(CHUNK_COLUMNS, 1)
        for chunk, destination in zip(x.split(CHUNK_COLUMNS, 1), destinations, strict=True):
            values = rows.select_rows(chunk).to(torch.float64, copy=True)
            scaling = compute_scaling(values, rows.weights, self.intercept, batch.resolution)
            destination.copy_(values.sub_(scaling.centre).mul_(_invert_scale(scaling.scale)))
            parts.append(scaling)
        self.scaling = Scaling(*(torch.cat(field, 1)[0] for field in zip(*parts, strict=True)))
        self.allowed = workspace.get_buffer("allowed", batch.outputs, self.width + 1)
        self.allowed[:, :-1] = 1 if batch.mask is None else self._get_head(batch.mask, index)
        self.allowed[:, :-1] *= (self.scaling.scale > 0).to(workspace.dtype)
        self.allowed[:, -1] = self.intercept

    def solve(self, y: Tensor, solution: Solution) -> None:
        batch, index = self.batch, self.index
        if not self.x.sum().isfinite():
            solution.objective[index] = solution.gap[index] = math.nan
            return
        penalty = self.x.new_zeros(self.width + 1)
        factors: Tensor | int = 1
        if batch.factors is not None:
            factors = self._get_head(batch.factors[..., None, :], index)[0]
        per_unit = self.scaling.penalty * _invert_scale(self.scaling.scale)
        penalty[:-1] = _get_scalar(batch.penalty, index) * factors * per_unit
        weights = self.x.new_ones(len(y)) if self.rows.weights is None else self.rows.weights
        row_weights = (weights / len(y)).clamp(min=1e-15).to(self.x.dtype)[:, None]
        anchor = self._standardise_head("anchor", batch.anchor, self.candidate)
        pull = _get_scalar(batch.pull, index)
        problem = PulledProblem(self.x, y, row_weights, self.allowed, penalty, anchor, pull)

        solver = DualRounds(problem, self.workspace)
        start = batch.start and self._standardise_head("head", batch.start, index)
        # Half of the tolerance is left for rounding the weights to the caller's precision.
        max_passes = min(batch.max_iterations, MAX_DUAL_PASSES)
        bounds = solver.solve(start, _get_scalar(batch.tolerance, index) / 2, max_passes)
        solution.iterations[index] = solver.passes
        if not math.isfinite(bounds.dual):  # an overflow; NaN would blame the features
            solution.objective[index] = solution.gap[index] = math.inf
            return

        weight = solution.weight[index, :, : self.width]
        inverse = _invert_scale(self.scaling.scale).to(self.x.dtype)
        weight.copy_(solver.head[:, :-1].mul_(inverse).to(batch.stacks[0].dtype))
        # Computed from the rounded weights, the bias cancels their error on uncentred features.
        solution.bias[index] = solver.head[:, -1] - weight @ self.scaling.centre
        solution.objective[index], solution.gap[index] = bounds.objective, bounds.relative_gap

    def _get_head(self, heads: Tensor, index: int) -> Tensor:
        """Return entry `index` of a tensor that broadcasts to (problems, outputs, max_width)."""
        head = heads if heads.ndim < 3 else heads[index % len(heads)]
        return head.expand(self.batch.outputs, self.batch.max_width)[:, : self.width]

    def _standardise_head(
        self, name: str, heads: tuple[Tensor, Tensor] | None, index: int
    ) -> Tensor:
        head = self.workspace.get_buffer(name, self.batch.outputs, self.width + 1)
        if heads is None:
            return head.zero_()
        weights, biases = heads
        weight, biases = self._get_head(weights, index), torch.atleast_2d(biases)
        head[:, :-1].copy_(weight).mul_(self.scaling.scale.to(head.dtype))
        bias = biases[index % len(biases)].to(head.device)
        head[:, -1] = bias + weight.double() @ self.scaling.centre
        return head.mul_(self.allowed)


def _get_scalar(values: float | np.ndarray, index: int) -> float:
    return float(np.take(values, index, mode="wrap"))


def _invert_scale(scale: Tensor) -> Tensor:
    return scale.reciprocal().where(scale > 0, 0)
