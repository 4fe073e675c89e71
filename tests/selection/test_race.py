"""The race's miss rate. bench/selection/calibrate.py measures it on many more runs."""

import functools

import pytest
import torch

import l1sel
from l1sel.selection import job, refit_forecast
from l1sel.selection.betting_test import BettingTest
from tests.helpers.race_replay import ReplayScorer, count_misses, replay_race, store_pool
from tests.helpers.synthetic_pools import FEATURE_POOLS, NETWORK_POOLS

# A race that misses 5 % exceeds this limit in 1 % of cases; one that misses 30 % almost always.
RUN_COUNT, MAX_MISS_COUNT = 30, 4


def select_from(kind, pool, data, **options):
    if kind in FEATURE_POOLS:
        return l1sel.select_features(pool, data, **options)
    return l1sel.select(pool, data, prune_unused=False, **options)


def store_pools(kind, **options):
    make_pool = (FEATURE_POOLS | NETWORK_POOLS)[kind]
    return [
        store_pool(functools.partial(select_from, kind, *make_pool(1500, 8), **options))
        for _ in range(3)
    ]


@pytest.mark.parametrize("kind", FEATURE_POOLS | NETWORK_POOLS)
def test_the_refitted_winner_is_rarely_worse_than_the_exhaustive_one(kind):
    assert count_misses(store_pools(kind), RUN_COUNT) <= MAX_MISS_COUNT


@pytest.mark.parametrize("kind", NETWORK_POOLS)
def test_the_winner_as_it_is_is_rarely_worse_than_the_exhaustive_one(kind):
    assert count_misses(store_pools(kind, refit=False), RUN_COUNT) <= MAX_MISS_COUNT


def test_the_replay_catches_a_test_that_rejects_too_early(monkeypatch):
    compute_wealth = BettingTest.compute_peak_wealth
    monkeypatch.setattr(BettingTest, "compute_peak_wealth", lambda *a: 20 * compute_wealth(*a))
    assert count_misses(store_pools("sound heads", refit=False), RUN_COUNT) > MAX_MISS_COUNT


def test_the_replay_catches_a_forecast_without_uncertainty(monkeypatch):
    monkeypatch.setattr(refit_forecast.Forecast, "uncertainty", 0.0)
    assert count_misses(store_pools("mixed widths regression"), RUN_COUNT) > MAX_MISS_COUNT


def test_the_race_needs_a_fraction_of_the_evaluations():
    pool, data = NETWORK_POOLS["sound heads"](8000, 40)
    stored = store_pool(lambda: l1sel.select(pool, data, refit=False))
    outcomes = [replay_race(ReplayScorer(stored, seed)) for seed in range(5)]
    assert sum(outcome.evaluated_fraction for outcome in outcomes) / 5 < 0.2


@pytest.mark.parametrize("is_costly", [False, True])
@pytest.mark.parametrize("kind", FEATURE_POOLS | NETWORK_POOLS)
def test_select_agrees_with_exhaustive_search(kind, is_costly, monkeypatch):
    monkeypatch.setattr(job, "EPOCH_MACS", (0 if is_costly else 1e9,) * 2)
    pool, data = (FEATURE_POOLS | NETWORK_POOLS)[kind](1500, 8)
    exhaustive = select_from(kind, pool, data, method="exhaustive")
    race, records = select_from(kind, pool, data), exhaustive.candidates
    assert (race.history[0].rows < 64) == is_costly
    assert records[race.winner].loss <= 1.01 * records[exhaustive.winner].loss


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_row_order_does_not_change_the_winners_head(device):
    pool, (x, y) = NETWORK_POOLS["sound heads"](8000, 12)
    pool, data = [model.to(device) for model in pool], (x.to(device), y.to(device))
    race = l1sel.select(pool, data)
    alone = l1sel.select([pool[race.winner]], data)
    assert race.candidate_rows < 0.5 * len(pool) * alone.candidate_rows
    torch.testing.assert_close(race.weight, alone.weight, atol=2e-3, rtol=2e-3)


def test_a_rare_outlier_does_not_mislead_the_race():
    x = torch.randn(4000, 5)
    y = x.sum(1) + 0.3 * torch.randn(4000)
    steady = x + 0.25 * torch.randn_like(x)
    for row in range(10):
        brittle = x.clone()
        brittle[row] += 30
        result = l1sel.select_features({"brittle": brittle, "steady": steady}, y, holdout=0)
        assert result.winner == "steady"


def test_a_negative_custom_loss_gives_the_same_winner():
    pool, data = NETWORK_POOLS["sound heads"](4000, 12)

    def compute_shifted_loss(logits, y):
        return torch.nn.functional.cross_entropy(logits, y, reduction="none") - 0.3

    options = {"refit": False, "loss": compute_shifted_loss, "tolerance": 0}
    race = l1sel.select(pool, data, **options)
    assert race.winner == l1sel.select(pool, data, method="exhaustive", **options).winner
    assert race.candidates[race.winner].loss < 0
    assert race.candidate_rows < 0.6 * len(pool) * race.rows


def test_the_same_seed_gives_the_same_result(threads):
    pool, y = FEATURE_POOLS["near ties"](2000, 8)
    threads(1)
    first = l1sel.select_features(pool, y, seed=3)
    threads(3)
    again, other = (l1sel.select_features(pool, y, seed=seed) for seed in (3, 4))
    assert torch.equal(first.weight, again.weight)
    assert not torch.equal(first.weight, other.weight)


def test_ties_go_to_the_first_and_are_reported():
    pool, y = FEATURE_POOLS["sorted rows"](200, 1)
    result = l1sel.select_features({"a": pool[0], "b": pool[0]}, y)
    assert (result.winner, result.ties) == ("a", ["b"])


def test_too_many_epochs_give_the_same_winner():
    pool, y = FEATURE_POOLS["sorted rows"](300, 4)
    race = l1sel.select_features(pool, y, epochs=30)
    assert race.history[0].rows < 8
    assert race.winner == l1sel.select_features(pool, y, method="exhaustive").winner
