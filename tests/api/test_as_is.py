"""Candidates whose head cannot be refitted race as they are, beside the others."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import l1sel
from tests.helpers.model_variants import OutputWrapper
from tests.helpers.pools import mlp, prune_at_random

# torch has deprecated torch.ao, and users have such models all the same.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

EXAMPLE = 2 * torch.randn(64, 10, generator=torch.Generator().manual_seed(1))


def quantise_dynamic(model):
    return quantization.quantize_dynamic(model, {nn.Linear}, torch.qint8)


def quantise_static(model):
    model = quantization.QuantWrapper(copy.deepcopy(model)).eval()
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)(EXAMPLE)
    return quantization.convert(model)


def quantise_torchao(model):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model := copy.deepcopy(model), torchao.Int8WeightOnlyConfig())
    return model


class Cosine(nn.Linear):
    def forward(self, x):
        return 8 * functional.linear(functional.normalize(x), functional.normalize(self.weight))


def add_cosine_head(model):
    head = Cosine(16, 4, bias=False)
    head.weight = model[4].weight
    return nn.Sequential(*model[:4], head)


class Calibrated(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.temperature = net, nn.Parameter(torch.tensor(1.3))

    def forward(self, x):
        return self.net(x) / self.temperature


class Sum(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self)


def add_adapter(model):
    adapter = nn.Sequential(nn.Linear(16, 1, bias=False), nn.Linear(1, 4, bias=False))
    for layer in adapter:
        nn.init.constant_(layer.weight, 0.1)
    return nn.Sequential(*model[:4], Sum([model[4], adapter]))


def average_heads(model):
    heads = Sum([model[4], copy.deepcopy(model[4])])
    return OutputWrapper(nn.Sequential(*model[:4], heads), lambda z: z / 2)


def export_model(model):
    rows = torch.export.Dim("rows")
    return torch.export.export(model, (EXAMPLE,), dynamic_shapes=({0: rows},)).module()


CONVERSIONS = {
    "dynamic int8": (quantise_dynamic, "quantised"),
    "static int8": (quantise_static, "quantised"),
    "torchao int8": (quantise_torchao, "quantised"),
    "cosine head": (add_cosine_head, "cosine"),
    "temperature": (Calibrated, "temperature"),
    "adapter": (add_adapter, "adapter"),
    "averaged heads": (average_heads, "another head"),
    "exported": (export_model, "exported"),
}


@pytest.fixture
def task():
    """No weight is so small that int8 rounds it to zero."""
    dense, x = mlp().requires_grad_(False), 2 * torch.randn(600, 10)
    for layer in dense[::2]:
        layer.weight += 0.02 * layer.weight.sign()
    dense[4].weight *= 10
    return dense, x, dense(x).argmax(1)


def count_nonzero(model):
    return sum(int(p.count_nonzero()) for p in model.parameters() if p.ndim > 1)


def reload_model(directory, blank):
    path = directory / json.loads((directory / "report.json").read_text())["model_file"]
    state = torch.load(path) if path.suffix == ".pt" else load_file(path)
    blank.load_state_dict(state, assign=True)
    return blank


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_an_as_is_candidate_wins_with_exact_metrics_and_is_saved(task, kind, tmp_path, monkeypatch):
    # The report's plots are slow to draw.
    monkeypatch.setattr("l1sel.reporting.html_report.render_html", lambda _: "")
    (dense, x, y), (convert, expected_reason) = task, CONVERSIONS[kind]
    light, heavy = prune_at_random(dense, 0.02), prune_at_random(dense, 0.8)
    pool = {"plain": heavy, "heavy": convert(heavy), "light": convert(light)}
    result = l1sel.select(pool, (x, y), holdout=0)
    record, expected = result.candidates["light"], pool["light"](x)

    assert result.winner == "light"
    assert expected_reason in record.as_is
    assert record.as_is in str(result)
    assert result.candidates["plain"].as_is is None
    assert result.candidates["heavy"].loss > record.loss
    assert torch.equal(result.model(x), expected)
    # Dynamic quantisation scales each batch by its own range.
    assert result.after.loss == pytest.approx(functional.cross_entropy(expected, y).item(), 0.01)
    assert result.before == result.after

    for key, source in ("light", light), ("heavy", heavy):
        counted = pool[key] if convert in (add_adapter, average_heads) else source
        assert result.candidates[key].nonzero == count_nonzero(counted)
    weight_bytes = 688 if "int8" in kind else 4 * 688
    assert weight_bytes < record.bytes < weight_bytes + 1000
    assert l1sel.select(pool, (x, y), max_weights=300).winner != "light"

    result.save(tmp_path)
    assert torch.equal(reload_model(tmp_path, convert(mlp()))(x), expected)


def test_a_float_head_on_a_quantised_body_is_refitted(task):
    dense, x, y = task
    source = prune_at_random(dense, 0.4)
    model = quantization.quantize_dynamic(source, {"0", "2"}, torch.qint8)
    result = l1sel.select([model], (x, y), holdout=0)
    assert (result.head, result.candidates[0].as_is) == ("4", None)
    assert result.before.nonzero == count_nonzero(source)
    assert result.after.loss < 0.9 * result.before.loss
    loss = functional.cross_entropy(result.model(x), y).item()
    assert result.after.loss == pytest.approx(loss, 0.01)


def test_a_refitted_candidate_can_beat_one_that_was_better_before_the_refit(task):
    dense, x, y = task
    repairable, scaled = copy.deepcopy(dense), Calibrated(prune_at_random(dense, 0.2))
    repairable[4].weight.normal_()
    assert l1sel.select([scaled, repairable], (x, y), refit=False).winner == 0
    assert l1sel.select([scaled, repairable], (x, y)).winner == 1


@pytest.mark.parametrize("method", ["race", "exhaustive"])
def test_without_a_refit_the_losses_are_those_of_a_plain_loop(device, task, method):
    dense, x, y = task
    pool = [prune_at_random(dense, fraction).to(device) for fraction in (0.7, 0.1, 0.12, 0.4)]
    x, y = x.to(device), y.to(device)
    losses = [functional.cross_entropy(model(x), y).item() for model in pool]
    result = l1sel.select(pool, (x, y), refit=False, holdout=0, method=method)
    assert result.winner == losses.index(min(losses))
    assert (result.weight, result.penalty) == (None, None)
    torch.testing.assert_close(
        result.model.state_dict(), pool[result.winner].state_dict(), atol=0, rtol=0
    )
    for key, record in result.candidates.items():
        assert "refit=False" in record.as_is
        assert record.rows < len(x) or record.loss == pytest.approx(losses[key], 1e-5)
    assert (result.candidate_rows == 4 * len(x)) == (method == "exhaustive")


def test_probabilities_are_scored_as_their_logits(task):
    dense, x, y = task
    logits = Calibrated(prune_at_random(dense, 0.3))
    pool = [logits, nn.Sequential(logits, nn.Softmax(1)), nn.Sequential(logits, nn.LogSoftmax(1))]
    records = l1sel.select(pool, (x, y), method="exhaustive").candidates.values()
    first, *others = (record.loss for record in records)
    assert others == pytest.approx([first] * 2, 1e-5)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_logit_that_stays_between_0_and_1_is_not_taken_for_a_probability(sigmoid):
    model, x, y = mlp(1), torch.randn(100, 10), torch.arange(100) % 2
    model[4].weight.data /= 20
    model[4].bias.data.fill_(0.8)
    loss = functional.binary_cross_entropy_with_logits(model(x)[:, 0], y.float())
    candidate = nn.Sequential(*model, nn.Sigmoid()) if sigmoid else model
    result = l1sel.select([candidate], (x, y), refit=False, holdout=0)
    assert result.after.loss == pytest.approx(loss.item(), 1e-5)
