"""The pruners that need no data. Existing zeros count towards the sparsity."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def count_target_zeros(sparsity: float, weights: Tensor) -> int:
    return round(sparsity * len(weights))


def prune_randomly(
    dense: Tensor, sparsities: list[float], draws: int, seed: int
) -> Iterator[Tensor]:
    nonzero = dense.nonzero()[:, 0]
    for sparsity in sparsities:
        zero_count = count_target_zeros(sparsity, dense)
        missing = max(0, zero_count - (len(dense) - len(nonzero)))
        for draw in range(draws):
            # A separate generator, so that a draw depends on neither the device nor the others.
            generator = np.random.default_rng([seed % 2**64, zero_count, draw])
            chosen = torch.from_numpy(generator.choice(len(nonzero), missing, replace=False))
            yield dense.index_fill(0, nonzero[chosen.to(dense.device)], 0)


def prune_by_magnitude(dense: Tensor, sparsities: list[float]) -> Iterator[Tensor]:
    order = dense.abs().argsort(stable=True)
    for sparsity in sparsities:
        yield dense.index_fill(0, order[: count_target_zeros(sparsity, dense)], 0)
