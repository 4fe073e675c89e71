"""M-FAC (Frantar, Kurtic and Alistarh, 2021): Optimal Brain Surgeon on a block Fisher matrix."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from l1sel.pruning.plan import Settings
from l1sel.pruning.unstructured.blocks import (
    compute_batch_size,
    factorize_damped,
    solve_cholesky,
    solve_lower,
)
from l1sel.pruning.unstructured.gradients import GradientSampler
from l1sel.pruning.unstructured.simple import count_target_zeros


def prune_mfac(
    gradients: GradientSampler, sparsities: list[float], settings: Settings
) -> Iterator[Tensor]:
    dense, steps, count = gradients.weights.dense, settings.mfac_steps, settings.mfac_gradients
    batches = gradients.draw_row_indices(steps * count, settings.mfac_batch).split(count)
    gradients.progress.start_bar(batches[0].numel() * (1 + (steps - 1) * len(sparsities)))

    def estimate_fisher(weights: Tensor, step: int) -> BlockFisher:
        sample = gradients.compute_gradients(weights, batches[step])
        return BlockFisher(weights, sample, settings.mfac_block, settings.mfac_damping)

    def count_zeros(sparsity: float, step: int) -> int:
        if step + 1 < steps:
            sparsity = 1 - (1 - sparsity) ** ((step + 1) / steps)
        return count_target_zeros(sparsity, dense)

    # Every sparsity starts at the dense weights, so they share the first step's curvature.
    starts = list(map(estimate_fisher(dense, 0).prune, [count_zeros(s, 0) for s in sparsities]))
    for sparsity, weights in zip(sparsities, starts, strict=True):
        for step in range(1, steps):
            weights = estimate_fisher(weights, step).prune(count_zeros(sparsity, step))
        yield weights


class BlockFisher:
    """Holds H = damping * I + G'G / m for each run of `block_size` nonzero weights.

    Each H is factored in the smaller of its two forms. A common scale changes neither the ranking
    nor the update, so it works with mH.
    """

    def __init__(self, weights: Tensor, gradients: Tensor, block_size: int, damping: float) -> None:
        self.weights, self.gradients, self.nonzero = weights, gradients, weights.nonzero()[:, 0]
        self.block_size = max(1, min(block_size, len(self.nonzero)))
        self.use_woodbury = len(gradients) < self.block_size
        block_bytes = 8 * len(gradients) * self.block_size
        self.chunk_size = self.block_size * compute_batch_size(block_bytes, weights.device)
        self.factors, diagonals = [], []
        for columns in self.nonzero.split(self.chunk_size):
            g = self._split_blocks(gradients.index_select(1, columns))
            gram = g @ g.mT if self.use_woodbury else g.mT @ g
            factor, ridge = factorize_damped(gram, len(gradients) * damping)
            self.factors.append((factor, ridge))
            if self.use_woodbury:
                diagonals.append((1 - solve_lower(factor, g).square_().sum(1)) / ridge)
            else:
                diagonals.append(torch.cholesky_inverse(factor).diagonal(dim1=1, dim2=2))
        self.diagonal = torch.cat(diagonals).flatten()[: len(self.nonzero)]  # of the inverse

    def prune(self, zero_count: int) -> Tensor:
        """Return the weights with `zero_count` zeros, and the others updated to compensate."""
        count = zero_count - (len(self.weights) - len(self.nonzero))
        if count <= 0:
            return self.weights
        w = self.weights[self.nonzero].double()
        chosen = (w.square() / self.diagonal).topk(count, largest=False, sorted=False).indices
        rhs = torch.zeros_like(w).index_copy_(0, chosen, -(w / self.diagonal)[chosen])
        w = (w + self._apply_inverse(rhs)).index_fill_(0, chosen, 0)
        return self.weights.index_copy(0, self.nonzero, w.to(self.weights.dtype))

    def _apply_inverse(self, vector: Tensor) -> Tensor:
        parts, size = [], self.chunk_size
        chunks = zip(self.nonzero.split(size), vector.split(size), self.factors, strict=True)
        for columns, values, (factor, ridge) in chunks:
            v = self._split_blocks(values[None]).mT
            if self.use_woodbury:
                g = self._split_blocks(self.gradients.index_select(1, columns))
                parts.append((v - g.mT @ solve_cholesky(factor, g @ v)) / ridge[..., None])
            else:
                parts.append(solve_cholesky(factor, v))
        return torch.cat(parts).flatten()[: len(vector)]

    def _split_blocks(self, matrix: Tensor) -> Tensor:
        """Return (blocks, rows, block_size). Zeros pad the last block, and affect no column."""
        missing = -matrix.shape[1] % self.block_size
        if missing:
            matrix = nn.functional.pad(matrix, (0, missing))
        blocks = matrix.view(len(matrix), matrix.shape[1] // self.block_size, self.block_size)
        return blocks.transpose(0, 1).to(torch.float64, memory_format=torch.contiguous_format)
