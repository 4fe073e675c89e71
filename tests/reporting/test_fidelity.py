"""Neighbor overlap and rank correlation, with ties."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from l1sel.reporting import fidelity
from l1sel.reporting.fidelity import compute_neighbor_overlap, compute_rank_errors


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 50)), min_size=2, max_size=40))
def test_rank_errors_give_spearmans_correlation(pairs):
    actual, expected = torch.tensor(pairs).float().T
    is_constant = min(len(actual.unique()), len(expected.unique())) == 1
    correlation = 0 if is_constant else spearmanr(actual, expected).statistic
    errors = compute_rank_errors(actual, expected)
    assert 1 - errors.mean().item() == pytest.approx(correlation, abs=1e-9)


def test_overlap_ignores_rotation_scale_and_the_order_of_duplicates():
    embeddings = torch.randn(20, 8).repeat(4, 1)
    rotated = embeddings @ torch.linalg.qr(torch.randn(8, 8)).Q * (1 + torch.rand(80, 1))
    assert compute_neighbor_overlap(rotated, embeddings) == 1


def test_overlap_of_unrelated_embeddings_is_at_chance(monkeypatch):
    monkeypatch.setattr(fidelity, "MAX_QUERY_COUNT", 80)
    monkeypatch.setattr(fidelity, "QUERY_BATCH_VALUES", 1000)
    actual, expected = torch.randn(2, 101, 8)
    assert compute_neighbor_overlap(actual, expected) == pytest.approx(0.1, abs=0.03)
    assert compute_neighbor_overlap(actual[:11], expected[:11]) is None
