"""Row weights, against repeated rows, the reference solvers and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Lasso, LogisticRegression

import l1sel
from l1sel.solvers import backends
from l1sel.solvers.batch import Batch
from l1sel.solvers.budget import SupportSearch
from l1sel.solvers.groups import solve_group_bridge
from l1sel.solvers.saliency import compute_saliency
from tests.helpers import reference_solvers
from tests.helpers.solver_calls import both_solvers, run_solver


def make_batch_pair(kind, device, n=150, d=9, outputs=3):
    """One batch with integer weights from 0 to 4, and one that lists each row that many times."""
    x, y = reference_solvers.make_problem(
        "lasso" if kind == "lasso" else "multinomial", n, d, outputs
    )
    if kind == "soft":
        y = (2 * torch.eye(outputs)[y] + torch.randn(n, outputs)).double().softmax(1)
    counts = torch.randint(5, (n,))
    x[counts > 0, 0] = 0.7  # constant on the rows that count
    x, counts = x[None].to(device), counts.to(device)
    y = y.to(device, torch.float64 if kind == "lasso" else None)
    batch = Batch([x], y, kind != "lasso", outputs, 0.01, True, resolution=1e-6, tolerance=1e-6)
    batch.mask = torch.rand(1, outputs, d, device=device) < 0.9
    repeats = torch.arange(n, device=device).repeat_interleave(counts)
    repeated = replace(batch, stacks=[x[:, repeats]], y=y[repeats])
    return replace(batch, row_weights=counts.double()), repeated, repeats


def assert_same_fits(actual, expected, rtol=2e-6):
    torch.testing.assert_close(actual.objective, expected.objective, rtol=rtol, atol=0)
    torch.testing.assert_close(actual.weight, expected.weight, rtol=0, atol=5e-3)


@pytest.mark.parametrize("kind", ["lasso", "multinomial", "soft"])
@pytest.mark.parametrize("shape", [(150, 9, 3), (140, 12, 14), (24, 260, 2)])
def test_integer_weights_equal_repeated_rows_in_every_row_set(device, kind, shape):
    weighted, repeated, repeats = make_batch_pair(kind, device, *shape)
    n, d, outputs = shape
    common = {"pull": 0.01, "anchor": (torch.randn(1, outputs, d) / 9, torch.randn(1, outputs))}
    common["anchor"] = tuple(part.to(device) for part in common["anchor"])
    odd, odd_repeats = torch.arange(1, n, 2, device=device), (repeats % 2).nonzero()[:, 0]
    actual = backends.solve_batch(replace(weighted, row_sets=[None, odd], **common))
    expected = backends.solve_batch(replace(repeated, row_sets=[None, odd_repeats], **common))
    assert (actual.gap <= 1e-6).all()
    assert not actual.weight[..., 0].any()
    assert_same_fits(actual, expected)


@both_solvers
def test_saliency_budgets_and_groups_count_a_weight_as_repeats(kind):
    weighted, repeated, _ = make_batch_pair(kind, "cpu")
    fit = backends.solve_batch(repeated)
    torch.testing.assert_close(compute_saliency(weighted, fit), compute_saliency(repeated, fit))
    assert_same_fits(solve_group_bridge(weighted), solve_group_bridge(repeated), rtol=1e-4)
    actual, expected = (SupportSearch(batch, 6).search_fine() for batch in (weighted, repeated))
    torch.testing.assert_close(actual.objective, expected.objective, rtol=1e-5, atol=0)


@both_solvers
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_from_one_to_a_thousand_match_the_reference_in_few_passes(device, kind, intercept):
    x, y = reference_solvers.make_problem(kind, n=700, d=20, outputs=5)
    weights = 1000 ** torch.rand(700)
    fits = run_solver(kind, [x], y, 0.01, device, sample_weight=weights, intercept=intercept)
    unweighted = run_solver(kind, [x], y, 0.01, device, intercept=intercept)
    reference = reference_solvers.solve_fista(x, y, 0.01, 5, intercept, row_weights=weights)
    actual = reference_solvers.compute_objective(x, y, 0.01, fits.weight[0], fits.bias[0], weights)
    assert fits.converged[0]
    assert actual <= reference_solvers.compute_objective(x, y, 0.01, *reference, weights) * (
        1 + 1e-5
    )
    assert float(fits.objective[0]) == pytest.approx(actual, rel=1e-5)
    assert fits.iterations[0] <= 2 * unweighted.iterations[0]


def test_weights_match_scikit_learn(device):
    x, y = reference_solvers.make_problem("lasso", outputs=3)
    weights = 10 ** torch.rand(300).double()
    fits = run_solver("lasso", [x], y, 0.1, device, sample_weight=weights.numpy())
    model = Lasso(0.05, tol=1e-12).fit(x.double(), y.double(), weights.numpy())
    np.testing.assert_allclose(fits.weight[0].cpu(), model.coef_, atol=2e-4)

    labels = y.argmax(1)
    fits = run_solver("multinomial", [x], labels, 0.01, device, sample_weight=weights)
    alpha = 0.01 * float(weights.sum())
    model = LogisticRegression(alpha=alpha, l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5)
    expected = model.fit(x.double(), labels, weights.numpy()).predict_proba(x.double())
    logits = x @ fits.weight[0].cpu().T + fits.bias[0].cpu()
    np.testing.assert_allclose(logits.softmax(1), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1], r"must be \(3,\)"),
        ([1, -1, 1], "negative"),
        ([0, 0, 0], "all zero"),
        ([1, np.nan, 1], "NaN"),
    ],
)
def test_bad_weights_are_rejected(weights, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        l1sel.lasso(torch.randn(1, 3, 2), torch.randn(3), 0.1, sample_weight=weights)
