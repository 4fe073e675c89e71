"""The proof's two premises, and its conclusion, checked by simulation."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.selection.betting_test import BettingTest

ROW_COUNT, PILOT_ROWS = 400, 20


def draw_losses(kind):
    """Return a candidate's losses and those of the control."""
    control = torch.empty(ROW_COUNT, dtype=torch.float64).exponential_() ** 2
    if kind == "similar":
        return control * torch.empty_like(control).log_normal_(0, 0.5), control
    if kind == "independent":
        return control[torch.randperm(ROW_COUNT)], control
    # Slightly worse on most rows, and perfect on the few that make up for it.
    return 1.2 * control * (torch.rand(ROW_COUNT) > 0.15), control


def compute_wealth(losses, control, threshold, seed, min_loss=0.0):
    draw = ImportanceOrder.from_losses(control, PILOT_ROWS, seed)
    test = BettingTest(draw, control[draw.order])
    drawn = losses[None, draw.order[: ROW_COUNT // 2]]
    return float(test.compute_peak_wealth(drawn, threshold[None], min_loss))


@pytest.mark.parametrize("shift", [0.0, -3.0])
@pytest.mark.parametrize("kind", ["similar", "independent", "rare gains"])
def test_a_total_at_the_threshold_is_rejected_in_at_most_delta_of_the_orders(kind, shift):
    losses, control = (each + shift for each in draw_losses(kind))
    wealth = [compute_wealth(losses, control, losses.sum(), seed, shift) for seed in range(300)]
    rejection_rate = (torch.tensor(wealth) >= 5).double().mean()
    assert 0.02 < rejection_rate <= 1 / 5


def test_a_total_far_above_the_threshold_is_rejected():
    losses, control = draw_losses("similar")
    assert all(compute_wealth(losses, control, 0.8 * losses.sum(), seed) > 20 for seed in range(20))


@settings(max_examples=20)
@given(st.integers(0, 1000), st.floats(0.5, 1.5), st.floats(0, 0.2))
def test_the_wealth_does_not_rise_with_the_threshold(seed, factor, increase):
    losses, control = draw_losses("similar")
    low, high = factor * losses.sum(), (factor + increase) * losses.sum()
    assert compute_wealth(losses, control, high, seed) <= compute_wealth(losses, control, low, seed)


@settings(max_examples=10)
@given(st.integers(0, 40), st.integers(1, 4))
def test_inverse_probability_weighting_is_unbiased(pilot_rows, power):
    losses = torch.linspace(0, 1, 200).double() ** power
    values, estimates = losses + 0.05, []
    for seed in range(100):
        draw = ImportanceOrder.from_losses(losses, pilot_rows, seed)
        assert torch.equal(draw.order[:pilot_rows], torch.arange(pilot_rows))
        estimates.append((values[draw.order[:80]] * draw.get_loss_weights(80)).mean())
    assert sum(estimates).item() / 100 == pytest.approx(values.mean().item(), rel=0.03)
