"""The linear algebra that M-FAC and CHITA share. Blocks are solved in batches, in float64."""

import torch
from torch import Tensor

from l1sel.execution.runner import BATCH_BYTES

MIN_RELATIVE_RIDGE = 1e-13  # of a Gram matrix's trace; a smaller ridge would be lost to rounding


def compute_batch_size(item_bytes: float, device: torch.device) -> int:
    """Return how many items of `item_bytes` fit a CPU's cache, or fill a GPU."""
    return max(1, int(BATCH_BYTES[device.type != "cpu"] / item_bytes))


def factorize_damped(gram: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Return the Cholesky factors of `gram + ridge * I` and the ridges used. Overwrites `gram`."""
    diagonal = gram.diagonal(dim1=-2, dim2=-1)
    ridges = (MIN_RELATIVE_RIDGE * diagonal.sum(-1, keepdim=True)).clamp(min=ridge)
    diagonal += ridges
    return torch.linalg.cholesky(gram), ridges


def solve_lower(factor: Tensor, rhs: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, rhs, upper=False)


def solve_upper(factor: Tensor, rhs: Tensor) -> Tensor:
    """Solve with the transpose of the lower triangular `factor`."""
    return torch.linalg.solve_triangular(factor.mT, rhs, upper=True)


def solve_cholesky(factor: Tensor, rhs: Tensor) -> Tensor:
    return solve_upper(factor, solve_lower(factor, rhs))
