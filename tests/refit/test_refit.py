"""The returned head: no worse than the original, and as sparse as requested."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import l1sel
from tests.helpers import reference_solvers
from tests.helpers.pools import (
    compute_accuracy,
    make_pool_and_data,
    make_true_model,
    prune_at_random,
)


def compute_true_loss(model, x, y):
    z = model(x).detach()
    return float((z - y).square().sum(1).mean() if y.ndim == 2 else functional.cross_entropy(z, y))


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("rows", [30, 100, 500])
def test_few_rows_do_not_degrade_an_accurate_network(task, rows):
    model, x, y = make_true_model(task=task)
    for part in torch.arange(10 * rows).split(rows):
        result = l1sel.select([model], (x[part], y[part]))
        assert compute_true_loss(result.model, x, y) <= 1.02 * compute_true_loss(model, x, y)
    plain = l1sel.select([model], (x[part], y[part]), penalty=0.1)
    assert compute_true_loss(plain.model, x, y) > 1.02 * compute_true_loss(model, x, y)


def test_a_kept_head_equals_the_original(device):
    model, x, y = make_true_model()
    result = l1sel.select([model.to(device)], (x[:200], y[:200]))
    assert (result.penalty, result.pull, result.scale) == (None, None, 1)
    assert torch.equal(result.model[4].weight, model[4].weight)
    assert result.weight.data_ptr() != model[4].weight.data_ptr()
    assert result.before == result.after
    assert "keeps the head" in str(result)


def test_an_underconfident_head_is_rescaled_at_equal_accuracy():
    model, x, y = make_true_model()
    underconfident = copy.deepcopy(model)
    for parameter in underconfident[4].parameters():
        parameter /= 4
    result = l1sel.select([underconfident], (x[:100], y[:100]))
    assert 3 < result.scale < 5.5
    assert compute_accuracy(result.model, x, y) == compute_accuracy(model, x, y)


def test_a_head_without_errors_gets_a_bounded_scale():
    model, x, y = make_true_model()
    easy = (model(x).argmax(1) == y).nonzero()[:60, 0]
    result = l1sel.select([model], (x[easy], y[easy]))
    assert compute_accuracy(result.model, x, y) == compute_accuracy(model, x, y)
    assert result.scale < 4


def test_a_pull_beats_both_the_original_head_and_a_plain_refit(device):
    model, x, y = make_true_model()
    model[4].weight += torch.randn(6, 16)
    pulled, plain = (
        l1sel.select([model], (x[:400], y[:400]), device=device, pull=pull) for pull in (None, 0)
    )
    assert pulled.pull >= 1
    assert compute_true_loss(pulled.model, x, y) < min(
        compute_true_loss(m, x, y) for m in (model, plain.model)
    )


def test_few_rows_select_the_network_with_the_best_original_head():
    """A narrow network is the easier to refit from scratch, and still the worse to ship."""
    model, x, y = make_true_model()
    narrow = copy.deepcopy(model)
    narrow[4].weight[:, 9:] = 0
    for part in torch.arange(800).split(80):
        assert (
            l1sel.select({"narrow": narrow, "whole": model}, (x[part], y[part])).winner == "whole"
        )


def test_the_penalty_follows_the_data(device):
    x = torch.randn(600, 40, device=device)
    exact = l1sel.select_features([x], x[:, :3].sum(1) + 1e-3 * torch.randn(600, device=device))
    noisy = l1sel.select_features([x], x[:, :3].sum(1) + 2 * torch.randn(600, device=device))
    assert exact.after.loss < 1e-5
    assert noisy.weight[0, :3].all()
    assert noisy.after.head_nonzero <= 8


@pytest.mark.parametrize("active", [1, 2])
def test_a_rarely_active_unit_gets_no_weight(active):
    x, y = torch.randn(1000, 4), torch.randn(1000)
    x[:, 3], y[:active] = 0, 3
    x[:active, 3] = 1e-4
    weight = l1sel.select_features([x], y + x[:, 0], holdout=0).weight[0]
    assert weight[0] > 0.8
    assert weight[3] == 0


def test_a_wide_head_is_refitted_and_the_race_eliminates():
    model = nn.Sequential(nn.Linear(30, 48), nn.Tanh(), nn.Linear(48, 120)).requires_grad_(False)
    model[2].weight *= 30
    x = torch.randn(4000, 30)
    y = torch.multinomial(model(x).softmax(1), 1)[:, 0]
    pool = [nn.Sequential(prune_at_random(model[0], s), *model[1:]) for s in (0.6, 0.1, 0.5, 0.7)]
    result = l1sel.select(pool, (x[:1200], y[:1200]), holdout=(x[1200:], y[1200:]))
    assert result.winner == 1
    assert result.after.loss < result.before.loss
    assert result.candidate_rows < 0.8 * 4 * 1200


def test_a_group_penalty_drops_whole_features_and_their_weights(device):
    pool, data = make_pool_and_data(device=device)
    plain, grouped = (l1sel.select(pool, data, penalty=0.3, group=g) for g in (False, True))
    is_used = grouped.weight.any(0)
    assert is_used.sum() <= plain.weight.any(0).sum() - 3
    assert not grouped.model[2].weight[~is_used].any()
    assert grouped.after.accuracy > plain.after.accuracy - 0.05


def test_unused_weights_are_pruned_by_default_with_equal_outputs(device):
    pool, (x, y) = make_pool_and_data("regression", 1, device=device)
    pruned, whole = (l1sel.select(pool, (x, y), penalty=2, prune_unused=p) for p in (True, False))
    assert pruned.after.nonzero < whole.after.nonzero - 24
    assert pruned.after.nonzero == sum(layer.weight.count_nonzero() for layer in pruned.model[::2])
    assert torch.equal(pruned.model(x), whole.model(x))


def compute_refitted_loss(solver, x, y, support):
    return float(solver(x[None], y, 0.0, mask=support).objective[0])


@pytest.mark.parametrize(("kind", "outputs"), [("lasso", 1), ("lasso", 3), ("multinomial", 4)])
@pytest.mark.parametrize("max_nonzero", [3, 9])
def test_a_budget_gives_the_exact_fit_on_a_support_no_worse_than_the_lassos(
    device, kind, outputs, max_nonzero
):
    x, y = reference_solvers.make_problem(
        kind, n=250, d=14, outputs=outputs, noise=2, correlation=0.7
    )
    x, solver = x * torch.linspace(0.3, 3, 14), getattr(l1sel, kind)
    result = l1sel.select_features([x], y, max_nonzero=max_nonzero, holdout=0, device=device)
    weight, bias = result.weight.cpu(), result.bias.cpu()
    gradient, _ = reference_solvers.compute_gradients(x, y, weight, bias)
    assert result.converged
    assert weight.count_nonzero() == max_nonzero
    assert gradient[weight != 0].abs().max() < 1e-3
    for scaled in (x, x / x.std(0)):
        path = solver(scaled.expand(300, -1, -1), y, torch.logspace(-3, 1.5, 300)).weight != 0
        for support in path[path.sum((1, 2)) <= max_nonzero][:3]:
            assert result.after.loss <= compute_refitted_loss(solver, x, y, support) * (1 + 1e-5)


def test_a_budget_nearly_always_finds_the_best_subset():
    optimal_count = 0
    for _ in range(10):
        x, y = reference_solvers.make_problem("lasso", n=100, d=9, outputs=1, correlation=0.8)
        subsets = [
            torch.isin(torch.arange(9), torch.tensor(s))
            for s in itertools.combinations(range(9), 3)
        ]
        all_fits = l1sel.lasso(x.expand(len(subsets), -1, -1), y, 0, mask=torch.stack(subsets))
        result = l1sel.select_features([x], y, max_nonzero=3, holdout=0)
        optimal_count += result.after.loss <= all_fits.objective.min() * (1 + 1e-4)
    assert optimal_count >= 9


def test_a_budget_decides_the_race_and_keeps_the_heads_zeros():
    x = torch.randn(2000, 12)
    y = x.sum(1)
    pool = {"spread": x, "focused": torch.stack([y + torch.randn(2000), x[:, 0]], 1)}
    assert l1sel.select_features(pool, y).winner == "spread"
    assert l1sel.select_features(pool, y, max_nonzero=2).winner == "focused"
    pool, data = make_pool_and_data()
    result = l1sel.select([pool["net0"]], data, max_nonzero=1000)
    assert not result.weight[pool["net0"][4].weight == 0].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_nonzero": 0}, "max_nonzero must be"),
        ({"max_nonzero": 3, "group": True}, "takes no pull or group"),
        ({"method": "paper", "pull": 1}, "takes no pull"),
        ({"front": "no"}, "front must be"),
        ({"cache": ""}, "cache must be"),
        ({"pull": -1}, "pull must be"),
        ({"teacher": "dense.pt"}, "teacher must be an nn.Module"),
        ({"workers": 2}, "belongs to backend"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        l1sel.select(*make_pool_and_data(), **options)


@pytest.mark.parametrize("row_count", [0, 2])
def test_a_class_without_rows_is_not_unlearned_for_a_small_gain(row_count):
    model, x, y = make_true_model()
    rarest = y.bincount().argmin()
    rows = (y != rarest) | ((y == rarest).cumsum(0) <= row_count)
    result = l1sel.select([model], (x[rows], y[rows]))
    assert compute_accuracy(result.model, x, y) == compute_accuracy(model, x, y)
    assert "1 of the 6 classes" in str(l1sel.select([model], (x[rows], y[rows]), penalty=0.1))

    model[4].weight.normal_()  # a random head has no accuracy to lose
    assert compute_accuracy(l1sel.select([model], (x[rows], y[rows])).model, x[rows], y[rows]) > 0.6


@pytest.mark.parametrize("rows", [4, 6, 10])
def test_very_few_rows_do_not_replace_a_regressor(rows):
    model, x, y = make_true_model(1, task="regression")
    for part in torch.arange(20 * rows).split(rows):
        assert l1sel.select([model], (x[part], y[part])).penalty is None


def test_a_rescaled_head_of_two_classes_keeps_its_form():
    model, x, y = make_true_model(2)
    for parameter in model[4].parameters():
        parameter /= 4
    result = l1sel.select([model], (x[:150], y[:150]))
    assert result.scale > 2
    torch.testing.assert_close(result.weight, result.scale * model[4].weight)


def test_a_budget_on_separable_rows_gives_a_finite_head():
    model, x, y = make_true_model()
    result = l1sel.select([model], (x[:100], y[:100]), max_nonzero=80)
    assert compute_true_loss(result.model, x, y) < 2 * compute_true_loss(model, x, y)
    assert "no minimum" in str(result)
    other = l1sel.select([model], (x[:100], y[:100]), max_nonzero=80, penalty=5)
    assert torch.equal(other.weight, result.weight)
