"""`select` repairs its best candidates."""

import copy
import signal

import pytest
import torch
from torch import nn

import l1sel
from l1sel.pipeline import repair as repair_stage
from l1sel.reconstruction.layer_regression import LayerRegression
from tests.helpers.networks import prune_copy
from tests.helpers.reconstruction import build_mlp, compute_output_error, make_repair_case


@pytest.fixture
def case():
    with torch.no_grad():
        yield make_repair_case()


@pytest.fixture
def seen(monkeypatch):
    """The batches of inputs that repairs are given."""
    rows, repair_layers = [], repair_stage.repair_layers

    def watched(model, dense, batches, **options):
        rows.extend(batch[0] for batch in batches)
        return repair_layers(model, dense, batches, **options)

    monkeypatch.setattr(repair_stage, "repair_layers", watched)
    return rows


def among(x, batches):
    return (x[:, None] == torch.cat(batches)).all(2).any(1)


@pytest.mark.parametrize("labelled", [True, False])
def test_dense_gives_a_better_network_with_the_same_zeros(case, labelled):
    dense, pool, data, fresh = case
    plain = l1sel.select(pool, data, prune_unused=False)
    result = l1sel.select(pool, data if labelled else data[0], dense=dense, prune_unused=False)
    assert result.repaired
    assert torch.equal(result.model[0].weight == 0, pool[result.winner][0].weight == 0)
    assert (
        compute_output_error(result.model, dense, fresh)
        < compute_output_error(plain.model, dense, fresh) / 2
    )
    assert result.dense.head_nonzero == dense[-1].weight.numel() > result.after.head_nonzero
    assert "refitted to the dense network" in str(result)
    assert "dense=" not in str(result)


def test_without_dense_only_the_head_changes_and_the_summary_says_what_it_would_add(case):
    _, pool, data, _ = case
    result = l1sel.select(pool, data, prune_unused=False)
    assert not result.repaired
    assert torch.equal(result.model[0].weight, pool[result.winner][0].weight)
    assert "With dense=, earlier layers are refitted too" in str(result)


@pytest.mark.parametrize(("repair", "rows"), [(False, 0), (1, 270), (True, 540)])
def test_repair_counts_the_candidates_and_each_sees_half_of_the_fitted_rows(
    case, seen, repair, rows
):
    dense, pool, data, _ = case
    l1sel.select(pool, data, dense=dense, repair=repair, holdout=0.1)
    assert sum(map(len, seen)) == rows


def test_the_figures_are_from_rows_that_no_repair_saw(case, seen):
    dense, pool, (x, _), _ = case
    y = dense(x)[:, 0] + 0.1 * torch.randn(len(x))
    groups = torch.arange(len(x)) // 30
    result = l1sel.select(pool, (x, y), dense=dense, groups=groups, holdout=0.05)
    # One group is held out, and each figure tells which.
    for model, figures in (result.model, result.after), (dense, result.dense):
        losses = (model(x)[:, 0] - y).square().view(-1, 30).mean(1)
        (held,) = torch.isclose(losses, torch.tensor(figures.loss), rtol=1e-5).nonzero()
        assert not among(x[groups == held], seen).any()
    assert result.repaired


def test_no_repair_sees_a_separate_holdout_and_the_cache_keeps_it(case, seen, tmp_path):
    dense, pool, data, fresh = case
    options = {"holdout": (fresh, dense(fresh)[:, 0]), "cache": tmp_path}
    first = l1sel.select(pool, data, dense=dense, **options)
    assert first.repaired
    assert not among(fresh, seen).any()
    assert first.after.loss == pytest.approx(
        compute_output_error(first.model, dense, fresh), rel=1e-3
    )
    seen.clear()
    again = l1sel.select(pool, data, dense=dense, **options)
    assert not seen
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict())
    dense[0].bias += 0.01
    l1sel.select(pool, data, dense=dense, **options)
    assert seen


def test_a_repair_towards_another_network_is_not_kept(case):
    _, pool, data, _ = case
    result = l1sel.select(pool, data, dense=build_mlp(24, 30, 1), refit=False, prune_unused=False)
    assert not result.repaired
    assert "No repair was clearly better." in result.notes
    torch.testing.assert_close(result.model.state_dict(), pool[result.winner].state_dict())


@torch.no_grad()
def test_classes_without_rows_do_not_count_against_a_repair():
    dense, x = build_mlp(24, 30, 40), 8 * torch.randn(1500, 8) @ torch.randn(8, 24)
    dense[2].bias[4:] -= 100  # none of these classes is ever the answer
    data = x, dense(x).argmax(1)
    assert l1sel.select([prune_copy(dense, 0.3, 0, noise=1)], data, dense=dense).repaired


def test_without_dense_stale_statistics_are_refreshed():
    model = nn.Sequential(nn.Linear(12, 30), nn.BatchNorm1d(30), nn.ReLU(), nn.Linear(30, 1))
    x = torch.randn(600, 12)
    torch.optim.swa_utils.update_bn([x], model)
    y, true_mean = model.eval()(x)[:, 0].detach(), model[1].running_mean.clone()
    model[1].running_mean += 0.5
    result = l1sel.select([model], (x, y), repair=True, prune_unused=False)
    assert (result.model[1].running_mean - true_mean).abs().max() < 0.15
    assert torch.equal(result.model[0].weight, model[0].weight)
    assert "statistics were refreshed" in str(result)


def test_ctrl_c_stops_a_repair_and_leaves_nothing_half_done(case, monkeypatch, tmp_path):
    dense, pool, data, _ = case
    before, refit = (
        copy.deepcopy([model.state_dict() for model in (dense, *pool)]),
        LayerRegression.refit,
    )

    def interrupted(problem):
        refit(problem)
        signal.default_int_handler(signal.SIGINT, None)

    with monkeypatch.context() as patch:
        patch.setattr(LayerRegression, "refit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            l1sel.select(pool, data, dense=dense, cache=tmp_path)
    after = [model.state_dict() for model in (dense, *pool)]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    resumed, fresh = (l1sel.select(pool, data, dense=dense, cache=c) for c in (tmp_path, None))
    torch.testing.assert_close(resumed.model.state_dict(), fresh.model.state_dict())
