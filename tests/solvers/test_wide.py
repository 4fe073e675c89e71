"""Wide heads, which are solved on their dual in torch, against the compiled solver."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from l1sel.solvers import backends, dual_rounds, wide
from l1sel.solvers.logit_maps import DenseLogitMap, SparseLogitMap
from tests.helpers.marks import not_emulated
from tests.helpers.solver_calls import make_wide_batch

# Few probabilities matter in the second, so that it is solved in sparse rounds.
SHAPES = [{}, {"outputs": 100, "logit_scale": 3}]


@pytest.fixture
def rounds(monkeypatch):
    """Record the type of each round's logit map."""
    types, newton = [], dual_rounds.DualNewton

    def create_newton(problem, workspace):
        types.append(type(problem.logit_map))
        return newton(problem, workspace)

    monkeypatch.setattr(dual_rounds, "DualNewton", create_newton)
    return types


@settings(max_examples=20)
@given(seed=st.integers(0, 2**31), density=st.sampled_from([0, 0.1, 0.5, 1]))
def test_the_sparse_logit_map_equals_the_dense_one_on_its_pairs(seed, density):
    torch.manual_seed(seed)
    x, head, values = torch.randn(9, 5), torch.randn(7, 5), torch.randn(9, 7)
    active = torch.rand(9, 7) < density
    logit_map = SparseLogitMap(active, x.dtype)
    slots = logit_map.extract_slots(values.clone())
    torch.testing.assert_close(slots[:, 0], (values * ~active).sum(1))
    transposed = logit_map.multiply_transposed(x, slots, torch.empty_like(head))
    torch.testing.assert_close(transposed, (values * active).T @ x)
    logits = logit_map.multiply(x, head, torch.empty_like(slots))
    torch.testing.assert_close(logits, logit_map.extract_slots(x @ head.T * active))


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@not_emulated
def test_sparse_rounds_reach_the_compiled_solvers_optimum(device, rounds, soft, dtype):
    batch = make_wide_batch(**SHAPES[1], soft=soft, device=device, dtype=dtype)
    actual, expected = wide.solve_wide(batch), backends.solve_natively(batch)
    assert rounds.count(SparseLogitMap) >= len(actual.gap)
    assert (actual.gap <= 1e-5).all()
    torch.testing.assert_close(actual.objective, expected.objective, rtol=1e-5, atol=0)
    assert not actual.weight[~batch.mask].any()


def test_sparse_rounds_run_in_deterministic_mode(rounds):
    torch.use_deterministic_algorithms(True)
    try:
        assert (wide.solve_wide(make_wide_batch(**SHAPES[1])).gap <= 1e-5).all()
    finally:
        torch.use_deterministic_algorithms(False)
    assert SparseLogitMap in rounds


def test_a_sparse_head_with_dense_probabilities_is_left_to_the_compiled_solver(rounds):
    batch = make_wide_batch(n=30, d=110, outputs=200, logit_scale=3)
    batch = replace(batch, penalty=0.02, pull=0.002, row_weights=None)
    assert (wide.solve_wide(batch).gap > 1e-5).all()
    assert DenseLogitMap not in rounds
    assert (backends.solve_batch(batch).gap <= 1e-5).all()


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("changes", [{}, {"resolution": 0.0, "anchor": None, "mask": None}])
@not_emulated
def test_the_dual_reaches_the_compiled_solvers_optimum(device, soft, dtype, changes):
    batch = replace(make_wide_batch(soft=soft, device=device, dtype=dtype), **changes)
    actual, expected = wide.solve_wide(batch), backends.solve_natively(batch)
    assert (actual.gap <= 1e-5).all()
    torch.testing.assert_close(actual.objective, expected.objective, rtol=1e-5, atol=0)
    torch.testing.assert_close(actual.heads, expected.heads, rtol=0, atol=0.02)
    assert batch.mask is None or not actual.weight[~batch.mask].any()
    # The objective that it reports is that of the weights that it returns.
    recomputed = backends.solve_natively(replace(batch, start=actual.heads, max_iterations=1))
    torch.testing.assert_close(actual.objective, recomputed.objective, rtol=3e-6, atol=0)


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**31), passes=st.integers(1, 12), soft=st.booleans())
def test_the_gap_bounds_the_true_error_of_an_unfinished_fit(shape, seed, passes, soft):
    torch.manual_seed(seed)
    batch = make_wide_batch(**shape, soft=soft)
    actual = wide.solve_wide(replace(batch, max_iterations=passes))
    best = backends.solve_natively(batch).objective
    assert (actual.objective - best <= (actual.gap + 2e-6) * actual.objective).all()
    assert (actual.iterations <= passes).all()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_start_at_the_optimum_saves_passes(shape):
    batch = make_wide_batch(**shape)
    cold = wide.solve_wide(batch)
    warm = wide.solve_wide(replace(batch, start=cold.heads, tolerance=1e-3))
    assert (warm.gap <= 1e-3).all()
    assert warm.iterations[0] < cold.iterations[0] / 2


def test_non_finite_features_affect_only_their_own_problems():
    batch = replace(make_wide_batch(), row_weights=None)
    batch.stacks[1] = batch.stacks[1].clone()
    batch.stacks[1][0, 4, 5] = torch.inf
    assert wide.solve_wide(batch).objective.isnan().tolist() == [False, True, False, False]


def test_solve_picks_the_dual_and_the_compiled_solver_finishes_unconverged_fits(monkeypatch):
    batch = replace(make_wide_batch(n=30, d=110, outputs=200), tolerance=1e-3)
    assert not wide.is_wide(replace(batch, pull=0.0))
    direct = backends.solve_batch(batch)
    assert torch.equal(direct.weight, wide.solve_wide(batch).weight)
    monkeypatch.setattr(wide, "MAX_DUAL_PASSES", 2)
    assert (wide.solve_wide(batch).gap > 1e-3).any()
    finished = backends.solve_batch(batch)
    assert (finished.gap <= 1e-3).all()
    torch.testing.assert_close(finished.objective, direct.objective, rtol=1e-3, atol=0)
