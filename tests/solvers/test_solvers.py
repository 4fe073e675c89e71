"""The solvers against independent ones, and against the conditions of optimality."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Lasso, LogisticRegression

from tests.helpers import reference_solvers
from tests.helpers.peer_solvers import solve_lbfgsb
from tests.helpers.solver_calls import assert_optimal, both_solvers, run_solver


@pytest.mark.parametrize("intercept", [True, False])
def test_lasso_matches_scikit_learn(device, intercept):
    x, y = reference_solvers.make_problem("lasso", outputs=3)
    fits = run_solver("lasso", [x], y, 0.1, device, intercept=intercept)
    model = Lasso(0.05, fit_intercept=intercept, tol=1e-12).fit(x.double(), y.double())
    assert 0 < np.count_nonzero(model.coef_) < model.coef_.size
    np.testing.assert_allclose(fits.weight[0].cpu(), model.coef_, atol=1e-4)
    np.testing.assert_allclose(fits.bias[0].cpu(), model.intercept_, atol=1e-4)
    np.testing.assert_array_equal(fits.weight[0].cpu() != 0, model.coef_ != 0)


@pytest.mark.parametrize("classes", [2, 5])
def test_multinomial_matches_scikit_learn(device, classes):
    x, y = reference_solvers.make_problem("multinomial", outputs=classes)
    fits = run_solver("multinomial", [x], y, 0.01, device)
    model = LogisticRegression(alpha=3, l1_ratio=1, solver="saga", tol=1e-9, max_iter=10**5)
    expected = model.fit(x.double(), y).predict_proba(x.double())
    logits = x @ fits.weight[0].cpu().T + fits.bias[0].cpu()
    np.testing.assert_allclose(logits.softmax(1), expected, atol=1e-3)


@both_solvers
@pytest.mark.parametrize("intercept", [True, False])
def test_mixed_widths_masks_and_penalties_match_the_reference(device, kind, intercept):
    x, y = reference_solvers.make_problem(kind, n=333, d=37)
    parts = [x[:, :1], x[:, :17], x, x[:, 3:11]]
    masks = [torch.rand(4, part.shape[1]) < 0.7 for part in parts]
    penalties = [0.002, 0.03, 0.01, 0.001]
    fits = run_solver(kind, parts, y, penalties, device, intercept=intercept, mask=masks)
    for index, (part, mask, penalty) in enumerate(zip(parts, masks, penalties, strict=True)):
        assert fits.weight[index].shape == mask.shape
        assert fits.weight[index].device.type == device.type
        assert not fits.weight[index].cpu()[~mask].any()
        assert intercept or not fits.bias[index].any()
        assert_optimal(
            fits,
            index,
            part,
            y,
            penalty,
            reference_solvers.solve_fista(part, y, penalty, 4, intercept, mask),
        )


@both_solvers
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "d"), [(129, 7), (1500, 31), (40, 300)])
def test_every_instruction_set_matches_the_reference(instruction_set, kind, dtype, n, d):
    x, y = reference_solvers.make_problem(kind, n, d)
    fits = run_solver(kind, [x.to(dtype)], y, 0.02, "cpu")
    assert fits.weight.dtype == dtype
    assert_optimal(fits, 0, x, y, 0.02, reference_solvers.solve_fista(x, y, 0.02, 4, steps=800))


@both_solvers
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 2**31),
    n=st.integers(2, 300),
    d=st.integers(1, 40),
    outputs=st.integers(2, 7),
    penalty=st.floats(-4, 0).map(lambda power: 10**power),
    correlation=st.sampled_from([0, 0.5, 0.99]),
    intercept=st.booleans(),
)
def test_optimality_conditions_hold(
    device, kind, seed, n, d, outputs, penalty, correlation, intercept
):
    torch.manual_seed(seed)
    x, y = reference_solvers.make_problem(kind, n, d, outputs, correlation=correlation)
    mask = torch.rand(outputs, d) < 0.8
    options = {"intercept": intercept, "mask": mask, "tolerance": 1e-6}
    fits = run_solver(kind, [x.double()], y, penalty, device, **options)
    weight = fits.weight[0].cpu()
    gradient, bias_gradient = reference_solvers.compute_gradients(x, y, weight, fits.bias[0])
    assert fits.converged[0]
    assert (gradient.abs()[mask] <= penalty * 1.01 + 1e-6).all()
    violation = ((gradient + penalty * weight.sign()) * weight).abs().sum()
    assert violation <= 1e-4 * fits.objective[0] + 1e-7
    assert not intercept or bias_gradient.abs().max() < 1e-5


@both_solvers
@pytest.mark.parametrize("iterations", [1, 2, 4, 8, 12])
def test_the_gap_bounds_the_true_error_of_an_unfinished_fit(device, kind, iterations):
    x, y = reference_solvers.make_problem(kind, d=30, correlation=0.95)
    fits = run_solver(kind, [x], y, 0.003, device, max_iterations=iterations)
    actual = reference_solvers.compute_objective(x, y, 0.003, fits.weight[0], fits.bias[0])
    best = reference_solvers.compute_objective(
        x, y, 0.003, *reference_solvers.solve_fista(x, y, 0.003, 4)
    )
    assert actual - best <= fits.gap[0] * actual + 1e-7
    assert iterations > 4 or not fits.converged[0]


@both_solvers
def test_a_warm_start_saves_work_and_a_bad_one_does_no_harm(device, kind):
    x, y = reference_solvers.make_problem(kind, correlation=0.8)
    cold = run_solver(kind, [x], y, 0.01, device)
    warm = run_solver(kind, [x], y, 0.01, device, warm_start=cold)
    distant = run_solver(kind, [x], y, 0.01, device, warm_start=(30 * torch.randn(4, 12), None))
    assert warm.iterations[0] < cold.iterations[0] / 2
    for fits in (warm, distant):
        assert_optimal(fits, 0, x, y, 0.01, (cold.weight[0], cold.bias[0]))


@pytest.mark.parametrize(("n", "d", "classes"), [(600, 70, 10), (400, 40, 150), (900, 300, 2)])
def test_larger_heads_match_lbfgsb(device, n, d, classes):
    x, y = reference_solvers.make_problem("multinomial", n, d, classes, noise=3)
    y[:classes] = torch.arange(classes)
    reference = solve_lbfgsb(x.double().numpy(), y.numpy(), 0.004)[:2]
    fits = run_solver("multinomial", [x], y, 0.004, device)
    assert_optimal(fits, 0, x, y, 0.004, map(torch.from_numpy, reference))


@pytest.mark.parametrize(("width", "min_nonzero"), [(240, 192), (340, 288)], ids=["some", "most"])
def test_a_support_larger_than_a_hessian_block_converges(device, width, min_nonzero):
    # With three classes and this many rows, a block holds 192 weights (see ProximalState).
    x, y = torch.randn(1100, width), torch.randint(3, (1100,))
    mask = torch.ones(3, width, dtype=torch.bool)
    mask[1:, 4:] = False
    fits = run_solver("multinomial", [x], y, 1e-3, device, mask=mask)
    assert fits.weight[0, 0].count_nonzero() > min_nonzero
    reference = solve_lbfgsb(x.double().numpy(), y.numpy(), 1e-3, mask=mask.numpy())[:2]
    assert_optimal(fits, 0, x, y, 1e-3, map(torch.from_numpy, reference))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("d", "outputs", "density"), [(9, 10, 1.0), (40, 3, 0.2)])
def test_one_pass_matches_the_reference(device, weighted, d, outputs, density):
    """A fit of one iteration bounds the optimum by the loss and the gradient at its start."""
    x, y = reference_solvers.make_problem("multinomial", 300, d, outputs)
    weights = 30 ** torch.rand(300) if weighted else None
    start = torch.randn(outputs, d).double() * (torch.rand(outputs, d) < density) / d
    gradient = reference_solvers.compute_gradients(x, y, start, torch.zeros(outputs), weights)[0]
    penalty = 1.01 * float(gradient.abs().max())  # so that the residual is a dual point as it is
    options = {"intercept": False, "sample_weight": weights, "max_iterations": 1}
    fits = run_solver("multinomial", [x], y, penalty, device, warm_start=(start, None), **options)
    objective = reference_solvers.compute_objective(
        x, y, penalty, start, torch.zeros(outputs), weights
    )
    dual_value = objective - float((gradient * start + penalty * start.abs()).sum())
    actual = reference_solvers.compute_objective(
        x, y, penalty, fits.weight[0], fits.bias[0], weights
    )
    assert float(fits.objective[0]) == pytest.approx(actual, rel=1e-6)
    assert float(fits.objective[0] * (1 - fits.gap[0])) == pytest.approx(dual_value, rel=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_one_hessian_matches_the_reference(device, weighted):
    """On so few rows all are drawn, and the first step of two classes is Newton's own."""
    x, y = reference_solvers.make_problem("multinomial", 20, 3, 2, noise=5)
    weights = 1 + torch.rand(20) if weighted else None
    start = torch.randn(4).double() / 10

    def compute_loss(point):
        head = torch.stack([0 * point, point])
        return reference_solvers.compute_mean_loss(
            x, y, head[:, :3], head[:, 3], row_weights=weights
        )

    hessian = torch.autograd.functional.hessian(compute_loss, start)
    expected = start - torch.linalg.solve(
        hessian, torch.autograd.functional.jacobian(compute_loss, start)
    )
    head = torch.stack([0 * start, start])
    options = {"sample_weight": weights, "warm_start": (head[:, :3], head[:, 3])}
    fits = run_solver("multinomial", [x], y, 0.0, device, max_iterations=2, **options)
    actual = torch.cat([fits.weight[0], fits.bias[0, :, None]], 1).cpu().double()
    torch.testing.assert_close(actual[1] - actual[0], expected, atol=1e-4, rtol=0)
