"""Duplicates, groups, class imbalance and permuted labels. bench/refit/harm.py measures more."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import l1sel
from l1sel.cli import demo
from l1sel.data.deduplication import group_equal_rows, merge_partitions, renumber_groups
from l1sel.data.label_order import require_same_numbering
from l1sel.data.labelled import LabelledRows
from l1sel.data.rows import read_rows
from l1sel.data.sample import Sample
from l1sel.data.targets import Task
from l1sel.refit.acceptance import is_improvement
from l1sel.reporting.metrics import compute_metrics
from l1sel.sources.base import CandidateMetadata

CPU = torch.device("cpu")


def build_true_model(classes=5, width=40):
    """A network whose outputs are the true log-odds, so that no refit can gain."""
    net = nn.Sequential(nn.Linear(20, width), nn.ReLU(), nn.Linear(width, classes))
    net.requires_grad_(False)[2].weight.mul_(10)
    net[2].bias -= net(torch.randn(5000, 20)).mean(0)
    return net


def sample_rows(net, count):
    x = torch.randn(count, 20)
    return x, net(x).softmax(1).multinomial(1)[:, 0]


def perturb_head(net, amount=0.6):
    head = nn.Linear(net[2].in_features, net[2].out_features).requires_grad_(False)
    head.weight.copy_(net[2].weight + amount * torch.randn_like(head.weight))
    head.bias.copy_(net[2].bias)
    return nn.Sequential(net[0], net[1], head)


def compute_accuracy(net, rows):
    return float((net(rows[0]).argmax(1) == rows[1]).float().mean())


@pytest.mark.parametrize("noise", [0, 0.02, 0.1])
def test_duplicates_neither_degrade_the_model_nor_narrow_the_interval(noise):
    """Exact duplicates are detected. Noisy ones look like clusters, so the caller names them."""
    net = build_true_model()
    (x, y), test = sample_rows(net, 80), sample_rows(net, 20_000)
    x, y = x.repeat(12, 1), y.repeat(12)
    groups = torch.arange(80).repeat(12) if noise else None
    result = l1sel.select([net], (x + noise * torch.randn_like(x), y), groups=groups)
    assert compute_accuracy(result.model, test) >= compute_accuracy(net, test) - 0.005
    low, high = result.after.accuracy_interval
    assert low <= compute_accuracy(result.model, test) <= high
    assert high - low > 0.3  # eight independent rows are held out, not 96


def test_a_damaged_network_still_gains_from_repeated_rows():
    net = build_true_model()
    (x, y), test, broken = sample_rows(net, 600), sample_rows(net, 20_000), perturb_head(net)
    result = l1sel.select([broken], (x.repeat(3, 1), y.repeat(3)))
    assert compute_accuracy(result.model, test) > compute_accuracy(broken, test) + 0.08


def test_explicit_groups_prevent_leakage_between_folds():
    """Each of 30 writers has one label, and a style that says nothing of it."""
    net, writers = build_true_model(), torch.arange(900) % 30
    (styles, labels), test = sample_rows(net, 30), sample_rows(net, 20_000)
    x, names = styles[writers] + 0.5 * torch.randn(900, 20), [f"w{w}" for w in writers.tolist()]
    result = l1sel.select([net], (x, labels[writers]), groups=names)
    assert result.held_out == 90
    assert compute_accuracy(result.model, test) >= compute_accuracy(net, test) - 0.005


@given(st.lists(st.integers(0, 11), min_size=30, max_size=80), st.integers(0, 99))
def test_a_group_is_split_by_neither_folds_nor_the_holdout(labels, seed):
    groups = torch.tensor([*labels, *range(12)])
    data = torch.randn(len(groups), 2), torch.arange(len(groups)) % 3
    rows = LabelledRows(read_rows(data, "data", 1e9, None), Task("classification", 3, False), CPU)
    rows.add_groups(groups)
    fitted, holdout = rows.split(seed, 0.2)
    assert sorted([*fitted.tolist(), *holdout.tolist()]) == list(range(len(groups)))
    assert not torch.isin(groups[fitted], groups[holdout]).any()
    folds = Sample(rows, fitted).assign_folds(len(fitted), 5)
    assert len(folds.unique()) == 5
    assert len((groups[fitted] * 5 + folds).unique()) == len(groups[fitted].unique())


partitions = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=14)


@given(partitions)
def test_joined_groups_are_the_connected_components(pairs):
    first, second = (renumber_groups(item) for item in torch.tensor(pairs).T)
    linked = ((first[:, None] == first) | (second[:, None] == second)).double()
    both = merge_partitions(first, second)
    assert torch.equal(both[:, None] == both, linked.matrix_power(len(pairs)) > 0)


@given(partitions, st.sampled_from([torch.float16, torch.float32, torch.int64, torch.uint8]))
def test_equal_rows_are_exactly_the_equal_ones(pairs, dtype):
    x = torch.tensor(pairs).to(dtype)
    groups = group_equal_rows([x])
    assert torch.equal(groups[:, None] == groups, (x[:, None] == x).all(2))


@pytest.mark.parametrize("spread", [0.02, 0.3])
def test_independent_rows_in_clusters_keep_their_refit(spread):
    net, clusters = build_true_model(width=80), torch.arange(3000) % 30
    x, y = torch.randn(30, 20)[clusters] + spread * torch.randn(3000, 20), clusters % 5
    result = l1sel.select([net], (x[:600], y[:600]))
    assert (
        compute_accuracy(result.model, (x[600:], y[600:]))
        > 0.95
        > 2 * compute_accuracy(net, (x, y))
    )
    assert result.after.accuracy_interval[0] > 0.85


def test_the_demo_reaches_its_accuracy():
    lines = []
    demo.run_demo(lines.append)
    accuracy_line = re.search(r"^accuracy .*", lines[-1], re.MULTILINE)[0]
    before, *_, after, lower, upper = map(float, re.findall(r"([\d.]+)%", accuracy_line))
    assert before < 70 < 93 < after
    assert upper - lower < 6


def test_precomputed_features_are_duplicates_only_if_equal_in_every_candidate():
    x, y = sample_rows(build_true_model(), 80)
    x, y = x.repeat(12, 1), y.repeat(12)
    for other, is_duplicated in ((2 * x, True), (torch.randn_like(x), False)):
        lower, upper = l1sel.select_features([x, other], y).after.accuracy_interval
        assert (upper - lower > 0.3) == is_duplicated  # 8 independent rows are held out, or 96


@pytest.mark.parametrize("row_count", [0, 3])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_refit_keeps_predicting_a_rare_class(row_count, has_bias):
    centres, labels = 4 * torch.eye(8), torch.arange(6000) % 8
    x = centres[labels] + torch.randn(6000, 8)
    net = nn.Sequential(nn.Identity(), nn.Linear(8, 8, has_bias)).requires_grad_(False)
    net[1].weight.copy_(centres + 0.01)
    net[1].weight[2:5] = net[1].weight[1]  # it cannot tell four frequent classes apart
    is_rare = labels == 0
    kept = ~is_rare | (is_rare.cumsum(0) <= row_count)
    result = l1sel.select([net], (x[kept], labels[kept]))
    rare, frequent = ((x[rows], labels[rows]) for rows in (is_rare, ~is_rare))
    assert compute_accuracy(result.model, frequent) > compute_accuracy(net, frequent) + 0.1
    assert compute_accuracy(result.model, rare) > compute_accuracy(net, rare) - 0.05 > 0.8
    assert not result.notes


@pytest.mark.parametrize("proportions", [(30, 30, 1, 1, 1), (1, 1, 1, 0, 0)])
def test_class_proportions_are_not_relearnt(proportions):
    net = build_true_model()
    (x, y), test = sample_rows(net, 8000), sample_rows(net, 20_000)
    indices = torch.tensor(proportions).float()[y].multinomial(1500)
    result = l1sel.select([net], (x[indices], y[indices]))
    assert compute_accuracy(result.model, test) >= compute_accuracy(net, test) - 0.005


def test_rare_classes_do_not_cost_the_true_network_its_win():
    net = build_true_model()
    net[2].bias += torch.tensor([3.0, 3, 0, 0, 0])
    rebalanced = perturb_head(net, 0)
    rebalanced[2].bias[:2] -= 1.5
    assert (
        l1sel.select({"evened": rebalanced, "true": net}, sample_rows(net, 1000)).winner == "true"
    )


@pytest.mark.parametrize("weights", [[8, 1, 1, 1, 1], {0: 8}])
def test_class_weight_moves_the_head_and_weighs_the_loss(weights):
    net = build_true_model()
    (x, y), (test, labels) = sample_rows(net, 3000), sample_rows(net, 5000)
    result = l1sel.select([net], (x, y), class_weight=weights, holdout=(test, labels))
    zeros = test[labels == 0], labels[labels == 0]
    assert compute_accuracy(result.model, zeros) > compute_accuracy(net, zeros) + 0.1
    class_weights = torch.tensor([8.0, 1, 1, 1, 1])
    expected = nn.functional.cross_entropy(result.model(test), labels, class_weights)
    assert result.after.loss == pytest.approx(expected.item(), rel=1e-4)


def test_balanced_is_the_inverse_of_each_class_count():
    net = build_true_model()
    x, y = sample_rows(net, 1500)
    named, listed = (
        l1sel.select([perturb_head(net, 0)], (x, y), class_weight=weights, penalty=0.1)
        for weights in ("balanced", (1 / y.bincount()).tolist())
    )
    torch.testing.assert_close(named.weight, listed.weight, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": [1, 2]}, "5 classes"),
        ({"class_weight": [1, 1, 1, 1, -1]}, "0 or more"),
        ({"class_weight": "even"}, "balanced"),
        ({"groups": [1, 2]}, "each of 50 rows"),
        ({"groups": [7] * 50}, "group"),
    ],
)
def test_bad_weights_and_groups_are_rejected(options, message):
    net = build_true_model()
    with pytest.raises(ValueError, match=message):
        l1sel.select([net], sample_rows(net, 50), **options)


def test_an_output_on_a_small_scale_is_refitted_and_not_zeroed():
    net, scales = build_true_model(2), torch.tensor([1000, 0.01])
    x, test = torch.randn(2, 2000, 20)
    broken = perturb_head(net, 0.3)
    for item in (net, broken):
        item[2].weight.mul_(scales[:, None]), item[2].bias.mul_(scales)
    result = l1sel.select([broken], (x, net(x) + 0.3 * scales * torch.randn(2000, 2)))
    before, after = ((item(test) - net(test)).square().mean(0) for item in (broken, result.model))
    assert (after < before / 10).all()


def test_a_worse_holdout_loss_keeps_the_head_and_adds_a_note():
    net = build_true_model()
    shifted = sample_rows(perturb_head(net), 2000)
    assert l1sel.select([net], shifted).penalty is not None
    result = l1sel.select([net], shifted, holdout=sample_rows(net, 1000))
    assert torch.equal(result.model[2].weight, net[2].weight)
    assert result.after.loss == result.before.loss
    assert "hold-out, which was used" in str(result)


@pytest.mark.parametrize(
    ("numbering", "message"),
    [([1, 2, 3, 4, 4], "count from 1"), ([3, 4, 1, 0, 2], "0 as 3, 1 as 2, 2 as 4")],
)
def test_labels_under_another_numbering_are_an_error(numbering, message):
    net, x = build_true_model(), torch.randn(600, 20)
    y = net(x).argmax(1)
    kept = (y < 4) | (len(set(numbering)) == 5)
    with pytest.raises(ValueError, match=message):
        l1sel.select([net], (x[kept], torch.tensor(numbering)[y[kept]]))


def test_a_network_that_confuses_two_classes_is_refitted_and_not_rejected():
    net = build_true_model()
    broken = perturb_head(net, 0)
    broken[2].bias[0] -= 20
    result = l1sel.select([broken], sample_rows(net, 2000))
    assert result.after.recall[0] > 0.4 > result.before.recall[0]


def test_a_degraded_network_that_happens_to_favour_the_next_class_is_not_rejected():
    labels = torch.arange(1000) % 10
    predictions = (labels + torch.randint(2, 10, (1000,))) % 10
    require_same_numbering(labels, predictions.where(torch.rand(1000) < 0.6, (labels + 1) % 10), 10)
    with pytest.raises(ValueError, match="add 1"):
        require_same_numbering(labels, (labels + 1) % 10, 10)


@pytest.mark.parametrize(("rise", "accepted"), [(0.01, True), (0.05, False)])
def test_noise_permits_only_a_small_increase_in_the_error_of_one_output(rise, accepted):
    x, y = torch.randn(200, 3), torch.randn(200, 2)
    source = LabelledRows(read_rows((x, y)), Task("regression", 2, False), CPU)
    old = torch.tensor([9.0, 1.0])[:, None].expand(2, 200)
    new = torch.stack([old[0] / 9, old[1] + rise + (-1) ** torch.arange(200)])
    old, new = (torch.cat([e.mean(0, keepdim=True), e.sqrt()]).double() for e in (old, new))
    assert is_improvement(Sample(source, torch.arange(200)), old, new) == accepted


@pytest.mark.parametrize("sharpness", [1, 6])
def test_intervals_cover_nine_times_in_ten_on_twenty_rows(sharpness):
    net = build_true_model()
    net[2].weight.mul_(sharpness), net[2].bias.mul_(sharpness)
    x, y = sample_rows(net, 50_000)
    true_values = compute_accuracy(net, (x, y)), nn.functional.cross_entropy(net(x), y).item()
    covered = torch.zeros(2)
    for indices in torch.arange(2000).split(20):
        after = l1sel.select(
            [net], (x[-8:], y[-8:]), holdout=(x[indices], y[indices]), refit=False
        ).after
        intervals = after.accuracy_interval, after.loss_interval
        covered += torch.tensor(
            [a <= t <= b for t, (a, b) in zip(true_values, intervals, strict=True)]
        )
    assert (covered >= 90).all()


def test_the_interval_for_tokens_rises_with_accuracy():
    y = torch.zeros(13, 16, dtype=torch.int64)
    task = Task("classification", 2, per_token=1)
    sample = Sample(LabelledRows(read_rows((torch.randn(13, 16), y)), task, CPU), torch.arange(13))
    intervals = []
    for error_count in (208, 207, 13, 2, 1, 0):
        is_wrong = torch.arange(208).view(16, 13).T.flatten() < error_count  # across sentences
        records = is_wrong.double().expand(2, -1)
        facts = CandidateMetadata(2, torch.float32, torch.float32)
        intervals.append(compute_metrics(sample, records, facts).accuracy_interval)
    lower, upper = torch.tensor(intervals).T
    assert (lower.diff() >= 0).all()
    assert (upper.diff() >= 0).all()
    assert lower[-1] == pytest.approx(0.772, abs=1e-3)


def test_a_margin_is_reported_only_against_a_candidate_that_ran_on_all_rows():
    net = build_true_model()
    rows = sample_rows(net, 2000)
    pool = {"good": net, "bad": perturb_head(net, 2)}
    raced = l1sel.select(pool, rows, refit=False)
    assert raced.candidates["bad"].rows < raced.rows
    assert "higher" not in str(raced)
    full = l1sel.select(pool, rows, refit=False, method="exhaustive", holdout=0)
    good, bad = (nn.functional.cross_entropy(item(rows[0]), rows[1]) for item in pool.values())
    assert f"{bad / good - 1:.1%} higher" in str(full)
