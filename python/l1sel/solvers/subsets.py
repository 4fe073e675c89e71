"""Chooses which weights to keep, for units that share a Gram matrix. Shapes as in least_squares."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

RHO_RANGE = 0.06, 1.5  # of the ADMM penalty parameter, for a Gram matrix with a unit diagonal


def mask_top_k(scores: Tensor, count: int) -> Tensor:
    """Return the mask of exactly the `count` largest `scores`, or of all if there are fewer."""
    flat = scores.flatten()
    kept = flat.topk(max(0, min(count, len(flat))), sorted=False).indices
    return torch.zeros_like(flat, dtype=torch.bool).index_fill_(0, kept, True).view(scores.shape)


class SparsityPattern(NamedTuple):
    """N:M sparsity: `kept` weights of every `size` in a row."""

    kept: int
    size: int

    def compute_mask(self, scores: Tensor) -> Tensor:
        """Return the mask of the `kept` largest `scores` in each block along the last axis."""
        blocks = scores.reshape(-1, self.size)
        kept = blocks.topk(self.kept, sorted=False).indices
        return torch.zeros_like(blocks, dtype=torch.bool).scatter_(1, kept, True).view(scores.shape)


class Admm:
    """The alternating direction method of multipliers, with a penalty rho that rises in stages."""

    def __init__(self, gram: Tensor, ridge: Tensor, steps: int) -> None:
        self.scale = (gram.diagonal(dim1=1, dim2=2)[:, None] + ridge).sqrt()
        system = gram / self.scale / self.scale.mT
        self.steps = steps
        low, high = RHO_RANGE
        stage_count = max(2, round(math.sqrt(steps) / 2))  # each costs an inverse
        self.stages = []
        for stage in range(stage_count):
            rho = low * (high / low) ** ((stage + 0.5) / stage_count)
            system.diagonal(dim1=1, dim2=2).fill_(1 + rho)
            self.stages.append((rho, torch.cholesky_inverse(torch.linalg.cholesky(system))))

    def solve(
        self, cross: Tensor, start: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return sparse weights near a minimiser, and their mask.

        `choose` maps the weights' magnitudes, scaled by those of their inputs, to a mask.
        """
        cross, sparse = cross / self.scale, start * self.scale
        dual = torch.zeros_like(sparse)
        for step in range(self.steps):
            rho, inverse = self.stages[step * len(self.stages) // self.steps]
            dense = (cross - dual).add_(sparse, alpha=rho) @ inverse
            dense.add_(dual, alpha=1 / rho)
            mask = choose(dense.abs())
            sparse = dense * mask
            dual = dense.sub_(sparse).mul_(rho)
        return sparse / self.scale, mask
