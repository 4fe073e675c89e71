"""Numerical edge cases, and invalid input."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

import l1sel
from l1sel.solvers.batch import Batch, NativeCall
from tests.helpers import reference_solvers
from tests.helpers.solver_calls import assert_optimal, both_solvers, run_solver


@both_solvers
@pytest.mark.parametrize("intercept", [True, False])
def test_dead_constant_and_duplicate_features(device, kind, intercept):
    x, y = reference_solvers.make_problem(kind, d=6)
    x = torch.cat([torch.zeros(300, 1), torch.full((300, 1), 0.7), x, x], 1)
    fits = run_solver(kind, [x], y, 0.01, device, intercept=intercept)
    assert not fits.weight[0][:, : 1 + intercept].any()
    assert_optimal(fits, 0, x, y, 0.01, reference_solvers.solve_fista(x, y, 0.01, 4, intercept))


@both_solvers
def test_extreme_scales_and_offsets_change_only_the_units(device, kind):
    x, y = reference_solvers.make_problem(kind)
    reference = reference_solvers.solve_fista(x, y, 0.0, 4)
    best = reference_solvers.compute_objective(x, y, 0, *reference)
    scaled = (x + 100) * 10.0 ** torch.linspace(-20, 20, 12)
    fits = run_solver(kind, [scaled], y, 0.0, device)
    assert fits.converged[0]
    assert reference_solvers.compute_objective(
        scaled, y, 0, fits.weight[0], fits.bias[0]
    ) == pytest.approx(best, rel=5e-5)


@both_solvers
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16])
def test_every_dtype_and_layout_gives_the_same_fit(device, kind, dtype):
    x, y = reference_solvers.make_problem(kind)
    x = (3 * x).to(device, dtype)
    strided = torch.zeros(600, 24, dtype=dtype, device=device)
    strided[::2, ::2] = x
    layouts = [x, x.T.contiguous().T, strided[::2, ::2], torch.cat([x, x], 1)[:, :12]]
    fits = run_solver(kind, layouts, y, 0.02, device)
    assert all(torch.equal(weight, fits.weight[0]) for weight in fits.weight)
    assert_optimal(fits, 0, x, y, 0.02, reference_solvers.solve_fista(x, y, 0.02, 4))


def test_numpy_arrays_may_be_read_only_reversed_or_big_endian():
    x, y = reference_solvers.make_problem("multinomial")
    expected = l1sel.multinomial(x[None], y, 0.01).weight[0]
    read_only = x.numpy().copy()
    read_only.flags.writeable = False
    arrays = [read_only, x.numpy()[::-1].copy()[::-1], x.numpy().astype(">f4")]
    for labels in (y.numpy().astype(np.uint16), y.float()[:, None], torch.eye(4)[y]):
        assert all(torch.equal(w, expected) for w in l1sel.multinomial(arrays, labels, 0.01).weight)


@both_solvers
@pytest.mark.parametrize("penalty", [1e-3, 1e-5])
def test_more_features_than_rows(device, kind, penalty):
    x, y = reference_solvers.make_problem(kind, n=30, d=90, noise=0)
    fits = run_solver(kind, [x.double()], y, penalty, device)
    gradient, _ = reference_solvers.compute_gradients(x, y, fits.weight[0], fits.bias[0])
    assert fits.converged[0]
    assert gradient.abs().max() == pytest.approx(penalty, rel=1e-3)
    assert fits.weight.count_nonzero() <= 30 * 4


def test_separable_classes_without_a_penalty_end_at_zero_loss(device):
    x, y = reference_solvers.make_problem("multinomial", noise=0)
    fits = run_solver("multinomial", [x], y, 0.0, device)
    assert reference_solvers.compute_objective(x, y, 0, fits.weight[0], fits.bias[0]) < 1e-8


def test_a_nearly_exact_lasso_keeps_its_relative_accuracy(device):
    x = torch.randn(2000, 10)
    y = x @ torch.randn(10) + 1e-3 * torch.randn(2000)
    exact = torch.linalg.lstsq(torch.cat([x, x[:, :1] * 0 + 1], 1).double(), y.double()[:, None])[0]
    assert_optimal(run_solver("lasso", [x], y, 0.0, device), 0, x, y, 0, (exact[:-1].T, exact[-1]))


@both_solvers
@pytest.mark.parametrize("penalty", [0.0, 1e-3])
@pytest.mark.parametrize("seconds", [1e5, 1e3, 30, 1, 1e-2])
def test_nearly_collinear_timestamps_are_solved_or_not_called_converged(
    device, kind, penalty, seconds
):
    begin, duration = 1.7e9 + 3e7 * torch.rand(200).double(), torch.rand(200).double()
    x = torch.stack([begin, begin + seconds * duration], 1)
    y = 10 * duration - 5 + torch.randn(200)
    y = y if kind == "lasso" else (y > 0).long()
    fits = run_solver(kind, [x], y, penalty, device)
    # A head that reads the duration alone.
    weight, bias = torch.tensor([[-10.0, 10]]).double() / seconds, torch.tensor([-5.0])
    if kind == "multinomial":
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    feasible = reference_solvers.compute_objective(x, y, penalty, weight, bias)
    actual = reference_solvers.compute_objective(x, y, penalty, fits.weight[0], fits.bias[0])
    assert actual <= feasible or not fits.converged[0]
    assert actual <= feasible or seconds < 30
    assert fits.converged[0] or seconds < 1e5


@both_solvers
def test_duplicate_features_converge_without_a_penalty(device, kind):
    x, y = reference_solvers.make_problem(kind, d=6, noise=3)
    fits = run_solver(kind, [torch.cat([x, x[:, :2]], 1), x], y, 0.0, device)
    assert fits.converged.all()
    assert float(fits.objective[0]) == pytest.approx(float(fits.objective[1]), rel=1e-5)


def test_an_absent_class_keeps_its_row_and_is_never_predicted(device):
    x, y = reference_solvers.make_problem("multinomial", outputs=3)
    fits = run_solver("multinomial", [x], 2 * y, 0.01, device, classes=6)
    present = run_solver("multinomial", [x], y, 0.01, device)
    assert fits.weight.shape == (1, 6, 12)
    assert fits.converged[0]
    assert float(fits.objective[0]) == pytest.approx(float(present.objective[0]), rel=1e-5)
    assert not fits.weight[0, 1::2].any()


def test_constant_targets_give_an_empty_head(device):
    fits = run_solver("lasso", [torch.randn(50, 3)], torch.full((50,), 2.5), 0.1, device)
    assert (fits.converged[0], fits.objective[0], fits.bias[0, 0]) == (True, 0, 2.5)
    assert not fits.weight.any()


@both_solvers
def test_offsets_past_two_to_the_31(kind, tmp_path):
    x, y = reference_solvers.make_problem(kind, n=40, d=5)
    huge = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, 40, 2**26))  # never filled
    huge[1, :, :5] = x
    fits = getattr(l1sel, kind)(huge[:, :, :5], y, 0.01)
    assert torch.equal(fits.weight[1], run_solver(kind, [x], y, 0.01, "cpu").weight[0])
    assert not fits.weight[0].any()


@both_solvers
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_features_name_their_problem(device, kind, value):
    x, y = reference_solvers.make_problem(kind)
    non_finite = x.clone()
    non_finite[77, 3] = value
    with pytest.raises(ValueError, match=r"x\[1\] has NaN or infinite"):
        run_solver(kind, [x, non_finite], y, 0.01, device)


X, Y = torch.zeros(2, 5, 3), torch.tensor([0, 1, 2, 0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: l1sel.lasso([], Y, 1), "no problems"),
        (lambda: l1sel.lasso(X[:, :0], Y[:0], 1), "no rows"),
        (lambda: l1sel.lasso(X[0], Y, 1), r"must be \(M, n, d\)"),
        (lambda: l1sel.lasso(X, Y[:4], 1), "lengths differ"),
        (lambda: l1sel.lasso(X, Y / 0, 1), "y has NaN"),
        (lambda: l1sel.lasso(X, Y, -1), "not negative"),
        (lambda: l1sel.lasso(X, Y, [1, 2, 3]), "one number or 2"),
        (lambda: l1sel.lasso(X, Y, 1, mask=torch.ones(4)), "mask must be"),
        (lambda: l1sel.lasso(X, Y, 1, warm_start=(X[:, :1] / 0, None)), "warm_start.* NaN"),
        (lambda: l1sel.multinomial(X, Y - 1, 1), "out of range"),
        (lambda: l1sel.multinomial(X, Y, 1, classes=2), "out of range"),
        (lambda: l1sel.multinomial(X, Y / 2, 1), "whole numbers"),
        (lambda: l1sel.multinomial(X, Y * 10**9, 1), r"over 2\*\*30"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_nearly_separable_classes_with_few_ambiguous_rows(device):
    torch.manual_seed(4734)
    x, y = reference_solvers.make_problem("multinomial", 137, 25, 2, correlation=0)
    fits = run_solver("multinomial", [x], y, 6e-5, device, mask=torch.rand(2, 25) < 0.8)
    assert fits.converged[0]
    assert fits.iterations[0] < 400


def test_equally_good_heads_resolve_to_the_same_one(device):
    x, y = reference_solvers.make_problem("multinomial")
    start = (torch.randn(4, 12) + 3 * torch.randn(12), torch.randn(4) + 5)
    cold = run_solver("multinomial", [x], y, 1e-3, device)
    warm = run_solver("multinomial", [x], y, 1e-3, device, warm_start=start)
    torch.testing.assert_close(
        (warm.weight, warm.bias), (cold.weight, cold.bias), atol=1e-3, rtol=0
    )
    assert (cold.weight[0] == 0).any(0).all()


@both_solvers
@pytest.mark.parametrize("setting", ["precision", "autocast", "default device"])
def test_the_callers_settings_change_no_bit(device, kind, setting):
    x, y = (part.to(device) for part in reference_solvers.make_problem(kind, n=130, d=20))
    expected = getattr(l1sel, kind)(x[None], y, 0.01)
    with contextlib.ExitStack() as stack:
        if setting == "precision":
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision("medium")
        elif setting == "autocast":
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
        else:
            stack.enter_context(torch.device("meta"))
        fits = getattr(l1sel, kind)(x[None], y, 0.01)
    torch.testing.assert_close(vars(fits), vars(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {"stacks": [X.half()]},
        {"stacks": [X, X.double()]},
        {"stacks": [X.mT.contiguous().mT]},
        {"stacks": [X[:, :4]]},
        {"y": Y.int()},
        {"y": torch.eye(3)[Y]},
        {"softmax": False},
        {"row_sets": [torch.arange(4)[::2]]},
        {"row_sets": [torch.arange(4).int()]},
        {"row_weights": torch.ones(4)},
        {"mask": torch.ones(3, 3, device="meta")},
    ],
)
def test_no_address_of_another_layout_reaches_the_extension(changes):
    with pytest.raises(TypeError):
        NativeCall(dataclasses.replace(Batch([X], Y, True, 3, 0.1, True), **changes))
