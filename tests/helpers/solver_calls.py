"""A mark, a call and an optimality assertion that cover both `lasso` and `multinomial`."""

import numpy as np
import pytest
import torch

import l1sel
from l1sel.solvers.batch import Batch
from tests.helpers import reference_solvers
from tests.helpers.reference_solvers import make_problem

both_solvers = pytest.mark.parametrize("kind", ["lasso", "multinomial"])


def run_solver(kind, x, y, penalty, device, **options):
    """Call the solver named `kind`, with the features and targets moved to `device`."""
    x = [part.to(device) for part in x]
    return getattr(l1sel, kind)(x, y.to(device), penalty, **options)


def assert_optimal(fits, index, x, y, penalty, reference):
    """Assert that fit `index` converged to within 1e-5 of the objective of `reference`."""
    actual = reference_solvers.compute_objective(
        x, y, penalty, fits.weight[index], fits.bias[index]
    )
    assert fits.converged[index]
    assert fits.weight[index].any()
    assert actual <= reference_solvers.compute_objective(x, y, penalty, *reference) * (1 + 1e-5)
    assert float(fits.objective[index]) == pytest.approx(actual, rel=1e-5)


def make_wide_batch(
    n=40, d=30, outputs=12, soft=False, device="cpu", dtype=torch.float32, logit_scale=1
):
    """Return four problems: two feature widths on each of two row subsets.

    A large `logit_scale` concentrates the anchor's and the targets' probabilities on few classes.
    """
    x, y = make_problem("multinomial", n, d, outputs)
    x = (x * torch.linspace(0.5, 3, d)).to(device, dtype)
    x[:, 1] = 0.7
    if soft:
        y = logit_scale * (3 * torch.eye(outputs)[y] + torch.randn(n, outputs))
        y = y.double().softmax(1)
    mask = torch.rand(2, outputs, d) < 0.8
    mask[1, :, -3:] = False
    anchor = logit_scale * torch.randn(2, outputs, d) * mask / d**0.5, torch.randn(2, outputs)
    return Batch(
        [x[None], x[None, :, :-3]],
        y.to(device),
        True,
        outputs,
        np.array([0.01, 0.001, 0.0, 0.02]),
        np.array([True, False]),
        [None, torch.arange(1, n, 2, device=device)],
        mask.repeat(2, 1, 1).to(device),
        resolution=1e-6,
        factors=(0.5 + torch.rand(4, d)).double().to(device),
        pull=np.array([0.01, 0.1, 1.0, 30.0]),
        anchor=tuple(part.double().to(device) for part in anchor),
        row_weights=(torch.randint(5, (n,)) ** 3).double().to(device),
    )
