"""The formulas against precomputed values, and stability against scikit-learn's refits."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from torch import nn

import l1sel
from l1sel import theory
from l1sel.theory import leave_one_out
from tests.helpers import sign_pools

E = math.e
REGRESSION = theory.Regression(
    feature_bound=2, head_bound=3, target_bound=4, noise_variance=0.5, width=7, support_ratio=1.5
)
CLASSIFICATION = theory.Classification(
    feature_bound=2, head_bound=3, classes=5, flatness=10, support_ratio=1.5
)
SPARSE = {"lipschitz": 2, "head_bound": 3, "sparse_convexity": 0.5, "convexity_failure": E**-50}


@pytest.mark.parametrize(
    ("assumptions", "a", "b", "big_c", "c"),
    [
        (REGRESSION, 128 * math.log(56_000), 5000 * math.log(8000), 60, 5),
        (CLASSIFICATION, 128 * math.log(8000), 92.6084 * math.log(8000), 960, 4),
    ],
)
def test_the_theorems_as_printed(assumptions, a, b, big_c, c):
    plan = theory.Plan(assumptions, candidates=50, epochs=4, delta=0.1)
    rows = 2 / 0.2**2 * (a * big_c * 0.2 + 18 * a + 2 * b + 12 * math.sqrt(a * b))
    assert plan.rows(0.2) == pytest.approx(rows, rel=1e-5)
    assert plan.penalty(900) == pytest.approx(math.sqrt(a) / 30)
    assert plan.radius(900) == pytest.approx(math.sqrt(b) / 30 + a * big_c / (c * 900), rel=1e-5)


@given(st.sampled_from([REGRESSION, CLASSIFICATION]), st.floats(0.01, 100), st.integers(1, 10**6))
def test_epsilon_inverts_rows(assumptions, epsilon, candidates):
    plan = theory.Plan(assumptions, candidates)
    rows = plan.rows(epsilon)
    assert plan.epsilon(rows) <= epsilon * (1 + 1e-14)
    assert plan.epsilon(rows - 1) > epsilon * (1 - 1e-14)


def test_the_papers_method_runs_on_a_plans_schedule():
    pool = sign_pools.SignPool(3, 0.3)
    plan, (features, y) = pool.make_plan(), pool.draw_rows(100_000)
    result = l1sel.select_features(features, y, **plan.options)
    assert [epoch.rows for epoch in result.history] == list(range(20_000, 100_001, 20_000))
    for epoch in result.history:
        assert epoch.band[0] == pytest.approx(2 * plan.radius(epoch.rows))
    lasso = Lasso(plan.penalty(100_000) / 2, fit_intercept=False).fit(features[2], y)
    np.testing.assert_allclose(result.weight[0], lasso.coef_, atol=1e-3)
    assert result.winner == 2
    assert 0 < pool.compute_excess_loss(result) < plan.epsilon(100_000)


def test_the_synthetic_pools_loss_is_its_true_loss():
    pool = sign_pools.SignPool(3, 0.2)
    result = l1sel.select_features(*pool.draw_rows(30), task="regression", method="paper")
    features, y = pool.draw_rows(200_000)
    loss = (features[result.winner] @ result.weight[0] + result.bias - y).square().mean()
    assert pool.compute_excess_loss(result) + sign_pools.BEST_LOSS == pytest.approx(
        float(loss), abs=0.01
    )


def test_the_bounds_and_rates_match_precomputed_values():
    # 4 sqrt(2 * 1.271 * 3 / 1000) * 2 + (8 * 1.271 * 3 * 10 + 2) * 0.001
    assert theory.moment_bound(1000, 3, 0.001, 2) == pytest.approx(0.698615 + 0.30704, rel=1e-5)
    assert theory.gap_bound(1000, E**-2, 0.001, 2) == pytest.approx(E * 1.005655, rel=1e-5)
    rate = theory.excess_risk_rate(1000, 3, 0.01, constant=5, optimisation_error=0.1)
    assert rate == pytest.approx(0.2 + 0.207233 + 0.015, rel=1e-5)
    rate = theory.support_stability_rate(1000, 3, **SPARSE)
    assert rate == pytest.approx(0.044 + 36 * 6.907755 / 50, rel=1e-5)
    # T = 2 log(4e) + 3 = 7.772589
    sizes = {"nonzero": 2, "weights": 8, "convexity": 0.25, "sparsity_cost": 0.1}
    rate = theory.sparse_excess_risk_rate(1000, E**-2, **sizes, **SPARSE, optimisation_error=0.1)
    assert rate == pytest.approx(345.92889 + 0.876037 + 0.111517 + 0.2, rel=1e-6)


def make_regression(rows, width=6):
    x = torch.randn(rows, width, dtype=torch.float64)
    return x, x[:, 0] - 2 * x[:, 1] + torch.randn(rows)


def make_classification(rows):
    x = torch.randn(rows, 4, dtype=torch.float64)
    return x, torch.multinomial((x[:, :2] @ torch.eye(2).double()).softmax(1), 1)[:, 0]


def make_squared_error(model, columns=slice(None)):
    def compute_losses(x, y, new_x, new_y):
        return (model.fit(x[:, columns], y).predict(new_x[:, columns]) - new_y) ** 2

    return compute_losses


def compute_log_loss(x, y, new_x, new_y):
    strength = 2 * len(y) / 200**0.5
    options = {"fit_intercept": False, "solver": "saga", "tol": 1e-10, "max_iter": 10_000}
    model = LogisticRegression(alpha=strength, l1_ratio=1, **options).fit(x, y)
    return -model.predict_log_proba(new_x)[np.arange(len(new_y)), new_y]


LASSO = Lasso(2 / 200**0.5 / 2, fit_intercept=False, tol=1e-12)
PAPER = {"method": "paper", "penalty": 2}


@pytest.mark.parametrize(
    ("draw", "options", "refit"),
    [
        (make_regression, PAPER, make_squared_error(LASSO)),
        (make_classification, PAPER, compute_log_loss),
        (make_regression, {"max_nonzero": 2}, make_squared_error(LinearRegression(), [0, 1])),
    ],
)
def test_each_refit_matches_scikit_learn(draw, options, refit):
    x, y = draw(200)
    result = l1sel.select_features([x], y, holdout=0, **options)
    estimate = theory.stability(result, refits=12, points=30, seed=5)
    x, y = result.problem.features.numpy(), result.problem.y.squeeze().numpy()
    order = torch.randperm(200, generator=torch.Generator().manual_seed(5)).numpy()
    samples = [np.delete(order[30:], left_out) for left_out in range(12)]
    expected = np.stack([refit(x[s], y[s], x[order[:30]], y[order[:30]]) for s in samples])
    for q in (2, 3.5):
        gamma = np.mean(abs(expected - np.roll(expected, 1, 0)) ** q) ** (1 / q)
        assert estimate.gamma(q) == pytest.approx(gamma, rel=0.01)
        assert estimate.moment(q) == pytest.approx(np.mean(expected**q) ** (1 / q), rel=1e-3)


@pytest.mark.parametrize("rows", [2000, 60_000])
def test_least_squares_has_its_known_stability(rows):
    """The change is 2 r x'(r1 x1 - r2 x2) / N, whose mean square is 8 d / N²."""
    x, y = make_regression(rows)
    result = l1sel.select_features([x], y, **PAPER | {"penalty": 0})
    points = min(2000, rows // 10)
    assert theory.stability(result).gamma() * (rows - points) == pytest.approx(48**0.5, rel=0.25)


def test_the_bound_covers_the_gap_and_is_called_an_estimate():
    x, y = make_regression(3000)
    result = l1sel.select_features([x], y)
    estimate = theory.stability(result)
    training = (result.problem.features @ result.weight[0] + result.bias - result.problem.y.T) ** 2
    assert estimate.observed_gap == pytest.approx(result.after.loss - float(training.mean()))
    q = math.log(E / 0.1)
    assert estimate.gap_bound(0.1) == pytest.approx(E * estimate.moment_bound(q))
    assert abs(estimate.observed_gap) < estimate.gap_bound(0.1) < estimate.gap_bound(0.01)
    assert 0 < estimate.gamma(2) < estimate.gamma(4) < estimate.gamma(5000) < math.inf
    assert re.search(r"2,700 rows.*bound.*estimates.*held-out", repr(estimate), re.DOTALL)


def test_the_size_of_a_batch_changes_nothing(monkeypatch):
    x, y = make_regression(60)
    result = l1sel.select_features([x], y, holdout=0)
    unchunked = theory.stability(result)
    monkeypatch.setattr(leave_one_out, "MAX_CHUNK_VALUES", 500)
    torch.testing.assert_close(theory.stability(result).losses, unchunked.losses)
    assert unchunked.losses.shape == (54, 6)
    assert unchunked.observed_gap is None
    assert theory.stability(result, seed=1).gamma() != unchunked.gamma()


def test_the_tokens_of_a_row_are_replaced_together():
    """So copies of a token, which hold nothing new, do not make the head look more stable."""
    x, y = make_regression(300)
    head, options = [nn.Linear(6, 1).double()], {"method": "paper", "penalty": 0}
    single = l1sel.select(head, (x, y), **options)
    copies = l1sel.select(head, (x[:, None].repeat(1, 5, 1), y[:, None].repeat(1, 5)), **options)
    assert len(copies.problem.owner) == 1500
    expected = theory.stability(single).gamma()
    assert theory.stability(copies).gamma() == pytest.approx(expected, rel=1e-3)


def test_a_head_that_was_kept_does_not_move():
    x = torch.randn(40, 30)
    head = nn.Linear(30, 1)
    result = l1sel.select([head], (x, head(x).detach()), holdout=0)
    assert torch.equal(result.weight, head.weight)
    assert theory.stability(result).gamma() == 0


def make_small_result():
    x, y = make_regression(10)
    return l1sel.select_features([x], y, holdout=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(REGRESSION, feature_bound=0), "feature_bound must be"),
        (lambda: replace(REGRESSION, noise_variance=math.nan), "noise_variance must be"),
        (lambda: replace(REGRESSION, width=2.5), "width must be an integer"),
        (lambda: replace(CLASSIFICATION, classes=1), "classes must be"),
        (lambda: theory.Plan({}, 3), "assumptions must be"),
        (lambda: theory.Plan(REGRESSION, 0), "candidates must be"),
        (lambda: theory.Plan(REGRESSION, 3, delta=1), "delta must be"),
        (lambda: theory.Plan(REGRESSION, 3).rows(0), "epsilon must be"),
        (lambda: theory.Plan(REGRESSION, 3).epsilon("9"), "rows must be"),
        (lambda: theory.moment_bound(100, 1.5, 0.1, 1), "q must be"),
        (lambda: theory.gap_bound(100, 0.4, 0.1, 1), "at most 1/e"),
        (lambda: theory.gap_bound(100, 0.1, -0.1, 1), "gamma must be"),
        (
            lambda: theory.sparse_excess_risk_rate(
                100, 0.1, nonzero=9, weights=8, convexity=1, **SPARSE
            ),
            "weights must be",
        ),
        (lambda: theory.stability(nn.Linear(2, 2)), "must be a Selection"),
        (lambda: theory.stability(make_small_result(), points=8), "too few rows"),
        (lambda: theory.stability(make_small_result(), refits=1), "refits must be"),
        (lambda: theory.stability(make_small_result(), seed=0.5), "seed must be"),
    ],
)
def test_bad_numbers_are_rejected(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
