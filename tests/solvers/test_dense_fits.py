"""Fits with few zero weights: the corrected certificate, complete working sets, shuffled sweeps."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import l1sel
from tests.helpers import reference_solvers
from tests.helpers.solver_calls import assert_optimal


def make_dense_problem(row_count, width, class_count):
    """Return features, and labels sampled from a head that uses all of them."""
    x = torch.randn(row_count, width)
    logits = x @ torch.randn(width, class_count) / width**0.5
    return x, torch.multinomial(logits.softmax(1), 1)[:, 0]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("width", [20, 140])  # the second spans two blocks of the Cholesky factor
def test_a_tiny_penalty_is_certified_soon_after_the_optimum_is_reached(width):
    x, y = make_dense_problem(2000, width, 5)
    x[:, 3], x[:, 7] = 1.5, 0
    fits = l1sel.multinomial([x], y, 2e-6, max_iterations=14)
    assert_optimal(fits, 0, x, y, 2e-6, reference_solvers.solve_fista(x, y, 2e-6, 5, steps=300))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**31),
    class_count=st.integers(2, 6),
    penalty=st.sampled_from([3e-6, 1e-4, 3e-3]),
    tolerance=st.sampled_from([1e-1, 1e-2, 1e-4]),
    options=st.sets(st.sampled_from(["mask", "sample_weight", "soft", "intercept"])),
)
def test_the_corrected_gap_bounds_the_true_error(seed, class_count, penalty, tolerance, options):
    torch.manual_seed(seed)
    x, y = make_dense_problem(400, 10, class_count)
    x, intercept = x.double(), "intercept" in options
    mask = torch.rand(class_count, 10) < 0.8 if "mask" in options else None
    weights = torch.rand(400).double() if "sample_weight" in options else None
    if "soft" in options:
        y = (2 * torch.eye(class_count)[y] + torch.randn(400, class_count)).double().softmax(1)
    settings = {"intercept": intercept, "mask": mask}
    fits = l1sel.multinomial(
        [x], y, penalty, sample_weight=weights, tolerance=tolerance, **settings
    )
    optimum = reference_solvers.solve_fista(
        x, y, penalty, class_count, steps=150, softmax=True, row_weights=weights, **settings
    )

    def compute_objective(weight, bias):
        loss = reference_solvers.compute_mean_loss(x, y, weight, bias, True, weights)
        return loss + penalty * weight.abs().sum()

    actual = compute_objective(fits.weight[0], fits.bias[0])
    assert fits.converged[0]
    assert actual - compute_objective(*optimum) <= fits.gap[0] * actual + 1e-12


def test_a_support_too_large_for_hessian_blocks_reaches_the_optimum():
    x, y = make_dense_problem(1000, 500, 3)
    fits = l1sel.multinomial([x], y, 2e-3)
    assert fits.weight.count_nonzero() > 3 * 200
    assert_optimal(fits, 0, x, y, 2e-3, reference_solvers.solve_fista(x, y, 2e-3, 3, steps=500))


def test_a_dense_lasso_on_correlated_features_needs_few_sweeps():
    x = (torch.randn(3000, 24) @ torch.randn(24, 300)).relu()
    y = x @ torch.randn(300) / 50 + torch.randn(3000)
    fits = l1sel.lasso([x], y, 1e-3)
    assert fits.converged[0]
    assert fits.iterations[0] < 150
