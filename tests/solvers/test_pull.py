"""The solvers' pull, penalty factors and soft labels, against the reference solver."""

import pytest
import torch

import l1sel
from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch
from tests.helpers import reference_solvers


def make_problem(kind, n, d, outputs):
    x, y = reference_solvers.make_problem(
        "multinomial" if kind == "labels" else "lasso", n, d, outputs
    )
    if kind != "labels":
        y = y.double().softmax(1) if kind == "soft" else y.double()
    return x * torch.linspace(0.5, 3, d), y


@pytest.mark.parametrize("kind", ["labels", "soft", "regression"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("n", "d", "outputs", "pull"), [(200, 9, 4, 0.01), (150, 6, 2, 1.0), (30, 270, 14, 0.1)]
)
def test_a_pulled_fit_matches_the_reference(device, kind, intercept, n, d, outputs, pull):
    x, y = make_problem(kind, n, d, outputs)
    anchor, anchor_bias = torch.randn(outputs, d).double() / d, torch.randn(outputs).double()
    mask, factors = torch.rand(outputs, d) < 0.9, 0.5 + torch.rand(d).double()
    anchor, anchor_bias = anchor * mask, anchor_bias * intercept
    batch = Batch(
        [x[None].to(device)], y.to(device), kind != "regression", outputs, 0.01, intercept
    )
    batch.mask, batch.factors, batch.resolution = mask.to(device), factors.to(device), 1e-6
    batch.pull, batch.anchor = pull, (anchor.to(device), anchor_bias.to(device))
    fit = solve_batch(batch)

    centre, std = x.double().mean(0) * intercept, x.double().std(0, correction=0)

    def standardise(weight, bias):
        return torch.cat([weight * std, (bias + weight @ centre)[:, None]], 1)

    standardised_x, standardised_anchor = (x - centre) / std, standardise(anchor, anchor_bias)

    def compute_objective(point):
        loss = reference_solvers.compute_mean_loss(
            standardised_x, y, point[:, :-1], point[:, -1], kind != "regression"
        )
        penalty = 0.01 * (factors * point[:, :-1].abs()).sum()
        return float(loss + penalty + pull / 2 * (point - standardised_anchor).square().sum())

    options = {"softmax": kind != "regression", "pull": pull, "anchor": standardised_anchor}
    weight, bias = reference_solvers.solve_fista(
        standardised_x, y, 0.01 * factors, outputs, intercept, mask, **options
    )
    actual = compute_objective(standardise(fit.weight[0].cpu(), fit.bias[0].cpu()))
    assert fit.gap[0] <= 1e-5
    assert 0 < fit.weight.count_nonzero() <= mask.sum()
    assert actual == pytest.approx(
        compute_objective(torch.cat([weight, bias[:, None]], 1)), rel=1e-5
    )
    assert float(fit.objective[0]) == pytest.approx(actual, rel=1e-5)


@pytest.mark.parametrize("outputs", [2, 5, 20])
def test_multinomial_takes_probabilities(device, outputs):
    x, y = make_problem("soft", 300, 10, outputs)
    fits = l1sel.multinomial(x[None].to(device), y.float().to(device), 0.003)
    weight, bias = reference_solvers.solve_fista(x, y, 0.003, outputs, softmax=True, steps=3000)
    best = (
        reference_solvers.compute_mean_loss(x, y, weight, bias, True) + 0.003 * weight.abs().sum()
    )
    actual = reference_solvers.compute_mean_loss(x, y, fits.weight[0], fits.bias[0], True)
    assert fits.converged.all()
    assert float(actual + 0.003 * fits.weight.abs().sum()) == pytest.approx(float(best), rel=1e-5)


def test_rows_that_are_not_probabilities_are_rejected():
    with pytest.raises(ValueError, match="or probabilities"):
        l1sel.multinomial(torch.randn(1, 20, 3), torch.rand(20, 4), 0.1)
