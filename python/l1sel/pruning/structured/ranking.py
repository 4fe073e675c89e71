"""Orders a group's units by their importance to the layers that read them.

A layer that loses some inputs is refitted on the others by least squares. With its Gram matrix
factored in the order of the units, the fit and the error at every width come from one factor.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from l1sel.reconstruction.storage import ActivationBudget

ELIMINATION_FRACTION = 1 / 16  # of the remaining units per step, since each step updates an inverse


@dataclass
class UnitRegression:
    """The least-squares problem of one layer that reads the group."""

    gram: Tensor  # (inputs, inputs), with its ridge
    weights: Tensor  # (outputs, inputs)
    importance: Tensor  # (outputs, 1): what each output's error is multiplied by
    input_indices: Tensor  # (units, inputs per unit)

    def factorize(self, indices: Tensor) -> Tensor:
        """Return the Cholesky factor of `gram`, with its inputs in the order of `indices`."""
        return torch.linalg.cholesky(self.gram.index_select(0, indices).index_select(1, indices))


class NestedFits:
    """A layer's refitted weights and errors when it keeps only the first units of `order`."""

    def __init__(
        self, regression: UnitRegression, order: Tensor, budget: ActivationBudget | None = None
    ) -> None:
        """The factor and the rotated weights are stored within `budget`, and beyond it on disk."""
        self.input_indices = regression.input_indices[order]
        indices = self.input_indices.flatten()
        factor = regression.factorize(indices)
        rotated_weights = regression.weights[:, indices] @ factor
        budget = budget or ActivationBudget(math.inf)
        self._stored = budget.store(factor), budget.store(rotated_weights)
        gains = (rotated_weights * regression.importance).square().sum(0)
        gains = gains.view_as(self.input_indices).sum(1)
        # By the number of units kept, from none to all.
        self.errors = torch.cat([gains.double().flip(0).cumsum(0).flip(0), gains.new_zeros(1)])

    def solve_weights(self, width: int) -> Tensor:
        """Return the refit on the first `width` units, with zeros on the other inputs."""
        indices = self.input_indices[:width].flatten()
        count = len(indices)
        factor, rotated_weights = (stored.read()[0] for stored in self._stored)
        fitted = torch.linalg.solve_triangular(
            factor[:count, :count], rotated_weights[:, :count], upper=False, left=False
        )
        return torch.zeros_like(rotated_weights).index_copy_(1, indices, fitted)


class SubsetFits:
    """A layer's refitted weights on any subset of its inputs. Each costs a factorisation."""

    def __init__(self, gram: Tensor, weights: Tensor, budget: ActivationBudget) -> None:
        self._stored = budget.store(gram), budget.store(weights)

    def solve_weights(self, is_kept: Tensor) -> Tensor:
        """Return the refit on the inputs in the mask `is_kept`, with zeros on the others."""
        gram, weights = (stored.read()[0] for stored in self._stored)
        rows, fitted = gram[is_kept], torch.zeros_like(weights)
        factor = torch.linalg.cholesky(rows[:, is_kept])
        fitted[:, is_kept] = torch.cholesky_solve(rows @ weights.T, factor).T
        return fitted


def rank_units(regressions: list[UnitRegression]) -> Tensor:
    """Return the units' indices by decreasing importance, found by backward elimination."""
    indices = regressions[0].input_indices
    remaining = torch.arange(len(indices), device=indices.device)
    states = [_EliminationState(regression) for regression in regressions]
    removed = []
    while len(remaining) > 1:
        costs = torch.stack([state.compute_removal_costs() for state in states]).sum(0)
        ranking = costs.argsort(stable=True)
        count = max(1, int(ELIMINATION_FRACTION * len(remaining)))
        removed_units, kept_units = ranking[:count], ranking[count:]
        for state in states:
            state.remove_units(removed_units, kept_units)
        removed.append(remaining[removed_units])
        remaining = remaining[kept_units]
    return torch.cat([*removed, remaining]).flip(0)


class _EliminationState:
    """A layer's inverse Gram matrix and refitted weights, on the remaining units."""

    def __init__(self, regression: UnitRegression) -> None:
        indices = regression.input_indices.flatten()
        self.inputs_per_unit = regression.input_indices.shape[1]
        self.inverse = torch.cholesky_inverse(regression.factorize(indices)).contiguous()
        self.weights = (regression.weights * regression.importance).T[indices]

    def compute_removal_costs(self) -> Tensor:
        """Return, for each unit, the increase in error if it alone were removed."""
        shape = len(self.inverse) // self.inputs_per_unit, self.inputs_per_unit
        blocks = self.inverse.view(*shape, *shape).diagonal(dim1=0, dim2=2)
        weights = self.weights.view(*shape, -1)
        return (torch.linalg.inv(blocks.movedim(-1, 0)) * (weights @ weights.mT)).sum((1, 2))

    def remove_units(self, removed_units: Tensor, kept_units: Tensor) -> None:
        offsets = torch.arange(self.inputs_per_unit, device=removed_units.device)
        removed = (self.inputs_per_unit * removed_units[:, None] + offsets).flatten()
        kept = (self.inputs_per_unit * kept_units[:, None] + offsets).flatten()
        rows = self.inverse.index_select(0, removed)
        coupling = rows.index_select(1, kept)
        shift = torch.linalg.solve(rows.index_select(1, removed), coupling).T
        self.weights = self.weights[kept].addmm_(shift, self.weights[removed], alpha=-1)
        kept_block = self.inverse.index_select(0, kept).index_select(1, kept)
        self.inverse = kept_block.addmm_(shift, coupling, alpha=-1)
