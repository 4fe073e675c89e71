import copy
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import l1sel
from l1sel.data import rows as rows_module
from l1sel.models.costs import count_macs
from l1sel.pipeline.winner import choose_winner
from l1sel.pruning.structured import pruner as narrower
from l1sel.pruning.structured.pools import StructuredPool
from l1sel.pruning.structured.widths import MacCostModel
from l1sel.reconstruction import engine as sweep
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices


@pytest.fixture(scope="module")
def trained():
    """A network that is much wider than its task needs, its rows, and fresh ones."""
    torch.manual_seed(0)
    x = torch.randn(5000, 8)
    y = (x[:, 0] * x[:, 1] > 0).long() + (x[:, 2] > 0)
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(120):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(x[:1000]), y[:1000]).backward()
        optimiser.step()
    return net, (x[1000:3000], y[1000:3000]), (x[3000:], y[3000:])


def accuracy(model, rows):
    device = next(model.parameters()).device
    return float((model(rows[0].to(device)).argmax(1).cpu() == rows[1]).double().mean())


def share(model, dense, inputs):
    return count_macs(copy.deepcopy(model).cpu(), inputs) / count_macs(dense, inputs)


@real_devices
@pytest.mark.parametrize("labelled", [True, False])
def test_half_the_macs_cost_little(trained, labelled, device):
    net, (x, y), fresh = trained
    dense, state = copy.deepcopy(net).to(device), copy.deepcopy(net.state_dict())
    batches = (
        rows if labelled else rows[0] for rows in zip(x.split(500), y.split(500), strict=True)
    )
    result = l1sel.compress(dense, batches, macs=0.5, candidates=4)
    assert 0.4 < share(result.model, net, {0: x[:3]}) <= 0.5
    assert result.after.macs <= 0.5 * result.dense.macs
    assert accuracy(result.model, fresh) > accuracy(net, fresh) - 0.01
    assert len(result.candidates) > 1
    for parameter in result.model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(dense.cpu().state_dict(), state, rtol=0, atol=0)


def test_units_are_not_ranked_on_held_out_rows(trained, monkeypatch):
    net, rows, _ = trained
    parts, set_aside = [], narrower._split_calibration_rows
    monkeypatch.setattr(
        narrower, "_split_calibration_rows", lambda x: parts.extend(set_aside(x)) or parts
    )
    result = l1sel.compress(net, [x[:200] for x in rows], macs=0.5, candidates=1, holdout=0.25)
    ranked, aside = ({float(x) for batch in part for x in batch[0][:, 0]} for part in parts)
    assert ranked
    assert aside
    assert ranked.isdisjoint(aside)
    assert result.held_out > 0
    assert len(ranked | aside) == result.rows == 200 - result.held_out


def test_the_expected_shape_is_repaired_even_if_it_loses_the_race(trained, monkeypatch):
    net, rows, _ = trained
    build, first = StructuredPool.__getitem__, []

    def with_the_first_upset(pool, key):
        model = copy.deepcopy(build(pool, key))
        if key.endswith("-0"):
            first.append(key)
            model[4].weight.data *= -1  # which a repair undoes
        else:
            model[0].weight.data[:, 0] = 0  # which it cannot
        return model

    monkeypatch.setattr(StructuredPool, "__getitem__", with_the_first_upset)
    unrepaired = l1sel.compress(net, rows, macs=0.5, candidates=4, repair=False, refit=False)
    assert unrepaired.winner != first[0]
    assert l1sel.compress(net, rows, macs=0.5, candidates=4, refit=False).winner == first[0]


def test_the_expected_shape_wins_a_tie(trained, monkeypatch):
    net, (x, y), _ = trained
    build = StructuredPool.__getitem__

    def build_near_copy(pool, key):
        """The loss is locally linear in a bias, so one sign of a tiny shift beats the first."""
        model = copy.deepcopy(build(pool, next(iter(pool))))
        model[4].bias.data[0] += (0, 1e-3, -1e-3)[list(pool).index(key)]
        return model

    monkeypatch.setattr(StructuredPool, "__getitem__", build_near_copy)
    options = {"macs": 0.7, "candidates": 3, "refit": False, "tolerance": 0}
    run = partial(l1sel.compress, net, (x[:150], y[:150]), **options)
    assert not run(repair=False).winner.endswith("-0")
    result = run()
    assert result.winner.endswith("-0")
    assert re.search(r"Not distinguishable on [\d,]+ rows before repair", str(result))


def test_a_repair_is_kept_on_rows_too_few_to_prove_it(trained):
    net, rows, fresh = trained
    few, options = [x[:150] for x in rows], {"macs": 0.2, "candidates": 1, "refit": False}
    kept, plain = (l1sel.compress(net, few, repair=repair, **options) for repair in (1, False))
    assert kept.repaired
    assert accuracy(kept.model, fresh) > accuracy(plain.model, fresh)


def test_max_drop_holds_on_fresh_rows_and_more_of_it_buys_a_smaller_network(trained):
    net, rows, fresh = trained
    shares = []
    for drop in (0.008, 0.1):
        model = l1sel.compress(net, rows, max_drop=drop, candidates=6).model
        assert accuracy(model, fresh) >= accuracy(net, fresh) - drop
        shares.append(share(model, net, {0: rows[0][:3]}))
    assert shares[1] < shares[0]


def test_sparsity(trained):
    net, rows, fresh = trained
    result = l1sel.compress(net, rows, sparsity=0.7)
    assert result.after.nonzero <= 0.3 * result.dense.nonzero + 1
    assert accuracy(result.model, fresh) > accuracy(net, fresh) - 0.02


def test_a_speedup_is_met_by_the_clock_and_not_by_the_macs(trained, monkeypatch):
    net, rows, _ = trained

    def with_overhead(models, inputs):
        return [1 + 3 * share(model, net, inputs) for model in models]

    monkeypatch.setattr("l1sel.pruning.structured.pools.measure_ms", with_overhead)
    monkeypatch.setattr("l1sel.pipeline.verification.measure_ms", with_overhead)
    result = l1sel.compress(net, rows, speedup=2, candidates=3)
    assert 2 <= result.dense.ms / result.after.ms < 2.4
    with pytest.raises(ValueError, match=r"nearest is about speedup=3\.4"):
        l1sel.compress(net, rows, speedup=4)


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.inner, self.outer = nn.Linear(16, 16), nn.Linear(16, 16)
        self.outer.weight.data *= gain

    def forward(self, x):
        return x + self.outer(self.inner(x).relu())


def test_a_speedup_drops_hollow_blocks_before_it_narrows_useful_ones(monkeypatch):
    net = nn.Sequential(*map(Residual, (3, 1e-3, 3, 1e-3)), nn.Linear(16, 3))

    def by_layers(models, inputs):
        return [sum(isinstance(m, nn.Linear) for m in model.modules()) for model in models]

    monkeypatch.setattr("l1sel.pruning.structured.pools.measure_ms", by_layers)
    monkeypatch.setattr("l1sel.pipeline.verification.measure_ms", by_layers)
    result = l1sel.compress(net, torch.randn(500, 16), speedup=1.6, candidates=1)
    assert [isinstance(block, Residual) for block in result.model[:4]] == [True, False] * 2
    assert result.model[0].inner.out_features == 16


def test_a_speedup_that_the_final_timing_misses_is_reported(trained, monkeypatch):
    net, rows, _ = trained

    def time_by_macs(models, inputs):
        return [share(model, net, inputs) for model in models]

    monkeypatch.setattr("l1sel.pruning.structured.pools.measure_ms", time_by_macs)
    monkeypatch.setattr("l1sel.pipeline.verification.measure_ms", lambda *_: [3.0, 2.0])
    with pytest.warns(RuntimeWarning, match="speedup=2 was missed .* 1.50"):
        result = l1sel.compress(net, rows[0][:100], speedup=2, candidates=1)
    assert "was missed" in str(result)


def test_macs_are_met_even_if_their_prediction_is_too_low(trained, monkeypatch):
    net, (x, _), _ = trained
    predict = MacCostModel.predict_step_fractions
    monkeypatch.setattr(MacCostModel, "predict_step_fractions", lambda *args: 0.7 * predict(*args))
    result = l1sel.compress(net, x[:100], macs=0.5, candidates=3)
    assert 0.35 < share(result.model, net, {0: x[:3]}) <= 0.5


@pytest.mark.parametrize("goal", ["macs", "sparsity"])
def test_a_result_that_misses_its_goal_is_not_returned(trained, monkeypatch, goal):
    net, (x, _), _ = trained

    def choose_dense(*arguments):
        return replace(choose_winner(*arguments), model=copy.deepcopy(net))

    monkeypatch.setattr("l1sel.pipeline.compression.choose_winner", choose_dense)
    with pytest.raises(ValueError, match=f"{goal}=0.5 was missed"):
        l1sel.compress(net, x[:100], candidates=1, **{goal: 0.5})


class TwoHeads(nn.Module):
    """The first output has the larger scale, and the second is the one that `select` scores."""

    def __init__(self):
        super().__init__()
        self.auxiliary, self.main = (
            nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 4)) for _ in range(2)
        )

    def forward(self, x):
        return {"auxiliary": 100 * self.auxiliary(x), "logits": self.main(x)}


@torch.no_grad()
def measure_relative_errors(model, dense):
    actual, expected = model(x := torch.randn(1000, 6)), dense(x)
    return {key: (actual[key] - z).square().mean() / z.var(0).mean() for key, z in expected.items()}


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"sparsity": 0.6}])
def test_every_output_counts_whatever_its_scale(goal):
    dense = TwoHeads()
    model = l1sel.compress(dense, torch.randn(600, 6), **goal).model
    first, second = measure_relative_errors(model, dense).values()
    assert 1 / 3 < first / second < 3


def test_max_drop_also_bounds_the_outputs_without_labels():
    dense, x = TwoHeads(), torch.randn(600, 6)
    dense.main[2].bias.data[0] = 10  # any width predicts this class
    labels = torch.zeros(600, dtype=torch.long)
    labels[:40] = torch.arange(40) % 4
    model = l1sel.compress(dense, (x, labels), max_drop=0.05, candidates=6).model
    assert model.auxiliary[0].out_features < 64
    assert measure_relative_errors(model, dense)["auxiliary"] < 0.05


@pytest.mark.parametrize("goal", [{"macs": 0.5}, {"sparsity": 0.5}])
def test_only_a_sample_of_the_rows_is_copied(monkeypatch, goal):
    sizes, bucket_type = [], rows_module.Bucket

    def record_bucket(inputs, y, rows, *rest):
        if rest == ():  # a subset; `read_rows` also passes the batch numbers
            sizes.append(len(rows))
        return bucket_type(inputs, y, rows, *rest)

    monkeypatch.setattr(rows_module, "Bucket", record_bucket)
    net = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1))
    l1sel.compress(net, torch.randn(12_000, 3), candidates=1, refit=False, **goal)
    assert 0 < max(sizes) < 6000


def test_a_layer_too_wide_for_the_memory_is_named(monkeypatch):
    monkeypatch.setattr(sweep, "get_memory_capacity", lambda _: 1e6)
    net = nn.Sequential(nn.Linear(4, 600), nn.ReLU(), nn.Linear(600, 2))
    with pytest.raises(ValueError, match="fitting '2' needs more memory"):
        l1sel.compress(net, torch.randn(100, 4), macs=0.5)


def test_the_nearest_goal_that_an_error_gives_can_be_met(trained):
    net, rows, _ = trained
    with pytest.raises(ValueError, match="the nearest is macs=") as caught:
        l1sel.compress(net, rows, macs=0.001)
    nearest = float(str(caught.value).rpartition("=")[2])
    assert l1sel.compress(net, rows, macs=nearest).model[0].out_features == 8


@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_a_transformer_loses_heads_and_loads_again(tmp_path, kind):
    (dense, inputs), rows = make_tiny_bert(kind), make_sentences(120)
    result = l1sel.compress(dense, rows, macs=0.3, candidates=2)
    assert share(result.model, dense, inputs) <= 0.3
    assert result.after.macs <= 0.3 * result.dense.macs
    assert result.model.base_model.config is result.model.config is not dense.config
    queries = [m for name, m in result.model.named_modules() if name.endswith(("query", "q_lin"))]
    assert min(layer.out_features for layer in queries) < 32
    result.save(tmp_path / "small")
    path = tmp_path / "small" / "model.safetensors"
    (loaded,) = l1sel.Checkpoints([path], model=lambda: make_tiny_bert(kind)[0]).values()
    torch.testing.assert_close(loaded(**inputs).logits, result.model(**inputs).logits)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "give one goal"),
        ({"macs": 0.5, "speedup": 2}, ValueError, "not macs and speedup"),
        ({"macs": 50}, ValueError, "macs must be a fraction"),
        ({"speedup": 0.5}, ValueError, "speedup must be"),
        ({"macs": 0.5, "front": True}, TypeError, "does not accept 'front'"),
        ({"sparsity": 0.5, "regrow": True}, ValueError, "regrow=True refills"),
        ({"macs": 0.5}, ValueError, "'dense': layer '0' fails"),
    ],
)
def test_bad_arguments(trained, options, error, message):
    with pytest.raises(error, match=message):
        l1sel.compress(trained[0], (torch.ones(50, 5), torch.arange(50) % 3), **options)
