"""CHITA (Benbaki et al., 2023): a sparse ridge regression on the gradients A.

It minimises Q(w) = |A(dense - w) - shift|^2 / 2 + ridge * |w - dense|^2 / 2 over sparse w.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from l1sel.pruning.plan import Settings
from l1sel.pruning.unstructured.blocks import (
    compute_batch_size,
    factorize_damped,
    solve_cholesky,
    solve_lower,
    solve_upper,
)
from l1sel.pruning.unstructured.gradients import GradientSampler
from l1sel.pruning.unstructured.simple import count_target_zeros, prune_by_magnitude


def prune_chita(
    gradients: GradientSampler, sparsities: list[float], settings: Settings
) -> Iterator[Tensor]:
    dense = gradients.weights.dense
    batches = gradients.draw_row_indices(settings.chita_gradients, settings.chita_batch)
    gradients.progress.start_bar(batches.numel())
    shift = 1 / settings.chita_batch if settings.chita_first_order else 0.0
    ridge = len(batches) * settings.chita_ridge
    problem = SparseRidgeProblem(gradients.compute_gradients(dense, batches), dense, ridge, shift)
    if settings.chita_block:
        supports = torch.stack([w != 0 for w in prune_by_magnitude(dense, sparsities)], 1)
        yield from problem.solve_blocks(supports, gradients.weights.sizes, settings.chita_block).T
    else:
        for sparsity in sparsities:
            nonzero_count = len(dense) - count_target_zeros(sparsity, dense)
            weights = problem.run_thresholding(nonzero_count, settings.chita_iterations)
            yield problem.solve_on_support(weights != 0)


@dataclass
class SparseRidgeProblem:
    """The objective Q of the module docstring. `a` is (gradients, weights)."""

    a: Tensor
    dense: Tensor
    ridge: float
    shift: float

    def solve_blocks(self, supports: Tensor, layer_sizes: list[int], block_size: int) -> Tensor:
        """Return each block's minimiser of Q on nested `supports`, as (weights, supports)."""
        result, start = self.dense.new_empty(supports.shape), 0
        for block_count, length in self._batch_blocks(layer_sizes, block_size):
            span, shape = slice(start, start + block_count * length), (block_count, length)
            a = self.a[:, span].unflatten(1, shape).transpose(0, 1).double()
            dense = self.dense[span].view(*shape, 1).double()
            solution = self._solve_batch(a, dense, supports[span].view(*shape, -1))
            result[span] = solution.flatten(0, 1)
            start = span.stop
        return result

    def _batch_blocks(self, layer_sizes: list[int], block_size: int) -> Iterator[tuple[int, int]]:
        """Yield each batch's block count and length. A layer's last block takes the remainder."""
        for size in filter(None, layer_sizes):
            block_count = max(1, size // block_size)
            length = size // block_count
            step = compute_batch_size(8 * len(self.a) * length, self.a.device)
            for remaining in range(block_count - 1, 0, -step):
                yield min(step, remaining), length
            yield 1, size - (block_count - 1) * length

    def _solve_batch(self, a: Tensor, dense: Tensor, supports: Tensor) -> Tensor:
        residual = a @ (dense * ~supports) - self.shift
        # In this order each support is a prefix, so its factor is a corner of the largest one's.
        width = int(supports.sum(1).max())
        order = supports.sum(2).topk(width).indices
        inside = supports.take_along_dim(order[..., None], 1)
        a = a.gather(2, order[:, None].expand(-1, a.shape[1], -1))
        if width <= a.shape[1]:
            factor, _ = factorize_damped(a.mT @ a, self.ridge)
            change = solve_upper(factor, solve_lower(factor, a.mT @ residual) * inside)
        else:  # Woodbury's form is the smaller
            changes = []
            for support, rhs in zip(inside.unbind(2), residual.split(1, 2), strict=True):
                part = a * support[:, None]
                factor, _ = factorize_damped(part @ part.mT, self.ridge)
                changes.append(part.mT @ solve_cholesky(factor, rhs))
            change = torch.cat(changes, 2)
        return (dense * supports).scatter_add_(1, order[..., None].expand_as(change), change)

    def solve_on_support(self, support: Tensor) -> Tensor:
        """Return the minimiser of Q on `support`. Only a chunk of A is in float64 at a time."""
        count = len(self.a)
        step = max(count, compute_batch_size(8 * count, self.a.device))
        chunks = support.nonzero()[:, 0].split(step)
        gram = self.a.new_zeros((count, count), dtype=torch.float64)
        for columns in chunks:
            part = self.a.index_select(1, columns).double()
            gram.addmm_(part, part.T)
        weights = self.dense * support
        factor, _ = factorize_damped(gram, self.ridge)
        dual = solve_cholesky(factor, -self._compute_residual(weights).double()[:, None])
        for columns in chunks:
            weights[columns] += (dual.T @ self.a.index_select(1, columns).double())[0]
        return weights

    def run_thresholding(self, nonzero_count: int, iterations: int) -> Tensor:
        """Run iterative hard thresholding, with the exact step while the support is unchanged."""
        nonzero_count = min(nonzero_count, int(self.dense.count_nonzero()))
        start = self.dense - self._compute_gradient(self.dense) / self._lipschitz_constant
        w = self._keep_largest(start, nonzero_count)
        value = self._compute_objective(w)
        for _ in range(iterations if nonzero_count else 0):
            previous_value, gradient, support = value, self._compute_gradient(w), w != 0
            inner = gradient * support
            norm = inner.square().sum()
            optimum = float(norm / ((self.a @ inner).square().sum() + self.ridge * norm))
            closing_rate = (gradient - inner).abs().max() + w.sign() * gradient
            # The step at which the support first changes.
            limit = float(
                (w.abs() / closing_rate).where(support & (closing_rate > 0), math.inf).min()
            )
            steps = [optimum] if optimum < limit else [2**i * limit / 1.0001 for i in range(5)]
            start = w
            for step in filter(math.isfinite, steps):
                trial = self._keep_largest(start - step * gradient, nonzero_count)
                trial_value = self._compute_objective(trial)
                if not trial_value < value:
                    break
                w, value = trial, trial_value
            if previous_value - value <= 1e-7 * max(value, 1):
                break
        return w

    @cached_property
    def _lipschitz_constant(self) -> float:
        return 1.05 * (float(torch.linalg.eigvalsh(self.a @ self.a.T)[-1]) + self.ridge)

    def _compute_residual(self, w: Tensor) -> Tensor:
        return self.a @ (w - self.dense) + self.shift

    def _compute_objective(self, w: Tensor) -> float:
        penalty = self.ridge * w.dist(self.dense) ** 2
        return float(self._compute_residual(w).square().sum() + penalty) / 2

    def _compute_gradient(self, w: Tensor) -> Tensor:
        """Return the gradient of Q, with zeros where `dense` is zero so that those stay zero."""
        gradient = self._compute_residual(w) @ self.a + self.ridge * (w - self.dense)
        return gradient * (self.dense != 0)

    @staticmethod
    def _keep_largest(w: Tensor, nonzero_count: int) -> Tensor:
        index = w.abs().topk(nonzero_count, sorted=False).indices
        return torch.zeros_like(w).index_copy_(0, index, w[index])
