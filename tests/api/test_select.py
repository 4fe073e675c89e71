"""`select` and `select_features`, end to end."""

import copy
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import l1sel
from tests.helpers import reference_solvers as twins
from tests.helpers.marks import not_emulated
from tests.helpers.pools import assert_same_selection, make_pool_and_data, mlp, prune_at_random


@pytest.mark.parametrize("method", ["race", "exhaustive", "paper"])
@pytest.mark.parametrize(
    ("task", "outputs"), [("classification", 4), ("regression", 1), ("regression", 3)]
)
def test_the_best_candidate_wins_and_improves(device, method, task, outputs):
    pool, (x, y) = make_pool_and_data(task, outputs, device=device)
    result = l1sel.select(pool, (x, y), method=method)
    assert (result.winner, result.task, result.head) == ("best", task, "4")
    assert result.converged
    assert result.after.loss < result.before.loss
    assert (result.after.accuracy is None) == (task == "regression")
    assert [r.status for r in result.candidates.values()].count("winner") == 1
    expected = functional.linear(pool["best"][:4](x), result.weight, result.bias)
    torch.testing.assert_close(result.model(x), expected)


def test_before_and_after_are_the_real_models_on_the_held_out_rows(device):
    pool, (x, y) = make_pool_and_data(device=device)
    result = l1sel.select(pool, (x[:1000], y[:1000]), holdout=(x[1000:], y[1000:]))
    assert (result.rows, result.held_out) == (1000, 500)
    for metrics, model in [(result.before, pool["best"]), (result.after, result.model)]:
        logits = model(x[1000:]).detach()
        losses = functional.cross_entropy(logits, y[1000:], reduction="none")
        assert metrics.loss == pytest.approx(losses.mean().item(), rel=1e-5)
        assert metrics.loss_error == pytest.approx(losses.std().item() / 500**0.5, rel=1e-4)
        assert metrics.accuracy == pytest.approx(
            (logits.argmax(1) == y[1000:]).float().mean().item()
        )
        assert metrics.nonzero == sum(layer.weight.count_nonzero() for layer in model[::2])
        assert metrics.head_nonzero == model[4].weight.count_nonzero()


def test_no_fit_sees_the_held_out_rows():
    x, y = torch.randn(60, 400), torch.randint(2, (60,))
    assert l1sel.select_features([x], y, holdout=0, penalty=0.01).after.accuracy == 1
    assert l1sel.select_features([x], y, holdout=0.5, penalty=0.01).after.accuracy < 0.8


def test_the_head_is_the_lasso_on_standardised_features(device):
    pool, (x, y) = make_pool_and_data(device=device)
    result = l1sel.select(pool, (x, y), holdout=0, penalty=0.3)
    features = pool["best"][:4](x).detach()
    scale, penalty = features.std(0, correction=0), 0.3 / math.sqrt(len(x))
    mask = pool["best"][4].weight != 0
    reference = twins.solve_fista(features / scale, y, penalty, 4, mask=mask)
    reached = twins.compute_objective(
        features / scale, y, penalty, result.weight * scale, result.bias
    )
    assert reached == pytest.approx(
        twins.compute_objective(features / scale, y, penalty, *reference), 2e-5
    )


def test_rescaling_features_or_targets_changes_nothing(device):
    x, y = (t.to(device) for t in twins.make_problem("lasso", n=600, outputs=1))
    scale = 10.0 ** torch.linspace(-6, 6, 12, device=device)
    plain = l1sel.select_features([x, x[:, 3:]], y)
    scaled = l1sel.select_features([x * scale, x[:, 3:]], 1000 * y)
    assert plain.winner == scaled.winner == 0
    torch.testing.assert_close(scaled.weight * scale / 1000, plain.weight, atol=1e-4, rtol=1e-3)


def test_zeros_stay_unless_they_may_regrow_and_no_bias_appears(device):
    pool, data = make_pool_and_data(bias=False, device=device)
    zeros = pool["net0"][4].weight == 0
    kept = l1sel.select([pool["net0"]], data)
    assert not kept.weight[zeros].any()
    assert kept.bias is kept.model[4].bias is None
    assert l1sel.select([pool["net0"]], data, regrow=True).weight[zeros].any()


def test_only_new_rows_run_and_only_through_survivors():
    pool, data = make_pool_and_data(rows=5000, size=12)
    seen = dict.fromkeys(pool, 0)
    for key, model in pool.items():
        model.register_forward_pre_hook(lambda _, x, k=key: seen.update({k: seen[k] + len(x[0])}))
    result = l1sel.select(pool, data, holdout=0)
    for key, record in result.candidates.items():
        assert record.rows <= seen[key] <= record.rows + 30  # a few rows probe the head
    assert result.candidate_rows == sum(record.rows for record in result.candidates.values())
    assert result.candidate_rows < 0.2 * 13 * 5000


def test_race_and_exhaustive_return_the_same_head(device):
    pool, data = make_pool_and_data(device=device)
    race, full = l1sel.select(pool, data), l1sel.select(pool, data, method="exhaustive")
    assert_same_selection(race, full)
    assert race.candidates["best"].loss == pytest.approx(full.candidates["best"].loss, rel=1e-4)
    assert {record.status for record in full.candidates.values()} == {"winner", "finalist"}
    assert "eliminated" in {record.status for record in race.candidates.values()}


def test_the_callers_models_data_and_random_state_do_not_move():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(10), nn.Dropout(), *mlp())
    x, y = torch.randn(400, 10), torch.randint(4, (400,))
    state, rows, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    result = l1sel.select([model, model], (x, y))
    for parameter in result.model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert all(m.training and not m._forward_hooks | m._forward_pre_hooks for m in model.modules())
    assert torch.equal(x, rows)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_wide_candidate_does_not_win_by_overfitting(device):
    x, y = (t.to(device) for t in twins.make_problem("multinomial", n=200))
    pool = {"noise": torch.randn(200, 500, device=device), "signal": x}
    assert l1sel.select_features(pool, y).winner == "signal"


@pytest.mark.parametrize("absent", [False, True])
def test_sorted_rows_and_absent_classes(device, absent):
    pool, (x, y) = make_pool_and_data(rows=3000, device=device)
    order = y.argsort()[y.sort().values != (1 if absent else -1)]
    result = l1sel.select(pool, (x[order], y[order]))
    assert result.winner == "best"
    assert result.weight.shape == (4, 16)
    assert (result.model(x[order]).argmax(1) == y[order]).float().mean() > 0.75


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@not_emulated
def test_the_model_keeps_its_dtype(device, dtype):
    pool, (x, y) = make_pool_and_data(device=device)
    plain = l1sel.select(pool, (x, y))
    result = l1sel.select({key: model.to(dtype) for key, model in pool.items()}, (x, y))
    assert result.winner == "best"
    assert {p.dtype for p in result.model.parameters()} == {result.weight.dtype} == {dtype}
    assert result.after.loss == pytest.approx(plain.after.loss, rel=0.05)


def test_a_constant_with_rounding_noise_gets_no_weight():
    x, y = twins.make_problem("lasso", outputs=1)
    x[:, 11] = torch.where(y[:, 0] > 2, 3.0, torch.tensor(3.0).nextafter(torch.tensor(4.0)))
    assert l1sel.select_features([x], y).weight[0, 11] == 0


def test_the_paper_method_is_algorithm_1(device):
    x, y = twins.make_problem("multinomial", n=800)
    pool = [x[:, 6:], x + 0.3 * torch.randn_like(x), x]
    options = {"method": "paper", "penalty": 0.2, "radius": 2, "epochs": 3, "device": device}
    result = l1sel.select_features(pool, y, **options)
    assert (result.history[0].rows, result.rows, result.held_out) == (200, 800, 0)
    for epoch in result.history[:-1]:
        alpha = 2 / epoch.rows**0.5
        assert epoch.kept == [loss - alpha <= min(epoch.loss) + alpha for loss in epoch.loss]
    assert result.candidates[0].status == "eliminated"
    mask = torch.arange(4)[:, None].expand(4, 12) < 3
    weight, bias = twins.solve_fista(x, y, 0.2 / 800**0.5, 4, False, mask, steps=3000)
    assert result.winner == 2
    assert not result.bias.any()
    torch.testing.assert_close(result.weight.cpu().double(), weight, atol=2e-3, rtol=0)
    assert result.candidates[2].loss == pytest.approx(
        twins.compute_objective(x, y, 0, weight, bias), 1e-3
    )


def test_the_paper_method_grows_regression_samples_by_equal_steps():
    x, y = twins.make_problem("lasso", n=1000)
    result = l1sel.select_features([x, x], y, method="paper", epochs=4)
    assert [epoch.rows for epoch in result.history] == [250, 500, 750, 1000]


def test_an_unfinished_last_fit_is_reported():
    x, y = twins.make_problem("lasso", outputs=1)
    with pytest.warns(RuntimeWarning, match="did not converge"):
        result = l1sel.select_features([x.double() + 1e9], y, method="paper")
    assert not result.converged


def test_the_summary_names_the_winner_and_keeps_names_as_text():
    pool, data = make_pool_and_data()
    text = str(l1sel.select({"\x1b[2Jbest\n": pool["best"], "bad": nn.ReLU()}, data))
    assert text.startswith("Winner: \\x1b[2Jbest\\n\n")
    assert all(part in text for part in ("150 held-out rows", "accuracy", "Failed: bad"))


@pytest.mark.parametrize("progress", [True, None])
def test_progress_shows_when_asked_and_not_in_a_pipe(capsys, progress):
    l1sel.select([prune_at_random(mlp(), 0.5)] * 2, make_pool_and_data()[1], progress=progress)
    assert ("epoch 1, 2 left" in capsys.readouterr().err) == bool(progress)


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_very_few_rows_still_give_a_model(rows):
    pool, (x, y) = make_pool_and_data()
    assert l1sel.select(pool, (x[:rows], y[:rows])).model(x).isfinite().all()


@pytest.mark.parametrize("method", ["race", "exhaustive"])
def test_a_lead_is_printed_only_from_all_the_rows(method):
    pool, data = make_pool_and_data(size=1)
    result = l1sel.select(pool, data, method=method)
    own, other = (result.candidates[key] for key in result.ranking)
    verdict = str(result).splitlines()[1]
    assert (other.rows < result.rows) == (method == "race")
    if method == "race":
        assert f"dropped early, the last (net0) after {other.rows:,} rows" in verdict
        assert re.findall(r"[\d.]+%", verdict) == ["1%"]  # the tolerance
    else:
        assert f"{other.loss / own.loss - 1:.1%} higher" in verdict
