"""Targets from a teacher, and soft labels."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import l1sel
from tests.helpers.pools import (
    assert_same_selection,
    compute_accuracy,
    make_true_model,
    mlp,
    prune_at_random,
)


@pytest.fixture
def teacher_and_pool():
    dense, x, y = make_true_model(rows=1200)
    return dense, [prune_at_random(dense, 0.6), prune_at_random(dense, 0.25)], x, y


def test_a_teacher_refits_a_network_without_labels(device, teacher_and_pool):
    dense, pool, x, y = teacher_and_pool
    state = copy.deepcopy(dense.train().state_dict())
    result = l1sel.select(pool, x, teacher=dense, task="classification", device=device)
    assert result.winner == 1
    assert compute_accuracy(result.model, x, y) > compute_accuracy(pool[1], x, y) + 0.03
    assert "agreement with the teacher" in str(result)
    assert dense.training
    torch.testing.assert_close(dense.state_dict(), state, atol=0, rtol=0)


def test_the_metrics_are_agreement_with_the_teacher(teacher_and_pool):
    dense, pool, x, _ = teacher_and_pool
    result = l1sel.select(pool, x[:800], teacher=dense, task="classification", holdout=x[800:])
    student, probabilities = result.model(x[800:]), dense(x[800:]).softmax(1)
    assert result.after.loss == pytest.approx(
        float(nn.functional.cross_entropy(student, probabilities)), 1e-5
    )
    assert result.after.accuracy == pytest.approx(
        compute_accuracy(result.model, x[800:], probabilities.argmax(1))
    )


class Ensemble(nn.Module):
    def __init__(self, member):
        super().__init__()
        self.member = member

    def forward(self, x):
        return {"logits": (self.member(x).softmax(1) + self.member(x).softmax(1)) / 2}


@pytest.mark.parametrize(
    "form", ["tuple", "array", "loader", "tensor loader", "mapping", "labelled", "log", "ensemble"]
)
def test_every_form_gives_what_soft_labels_give(teacher_and_pool, form):
    dense, pool, x, y = teacher_and_pool
    soft = l1sel.select(pool, (x, dense(x).softmax(1)))
    data = {
        "tuple": (x,),
        "array": x.numpy(),
        "loader": DataLoader(TensorDataset(x), 64),
        "tensor loader": DataLoader(x, 64),
        "mapping": {"input": x},
        "labelled": (x, y),
    }.get(form, x)
    teacher = {"labelled": dense, "ensemble": Ensemble(dense)}.get(
        form, nn.Sequential(dense, nn.LogSoftmax(1))
    )
    assert soft.task == "classification"
    assert_same_selection(l1sel.select(pool, data, teacher=teacher), soft)


def test_outputs_that_could_be_regression_targets_are_fitted_directly(teacher_and_pool):
    dense, pool, x, _ = teacher_and_pool
    result = l1sel.select(pool, x, teacher=dense)
    assert_same_selection(result, l1sel.select(pool, (x, dense(x)), task="regression"))
    assert "task='classification'" in str(result)


def test_one_logit_learns_the_teachers_probability(device):
    dense, x = nn.Sequential(*mlp(1), nn.Sigmoid()).requires_grad_(False), 2 * torch.randn(800, 10)
    dense[4].weight *= 10
    student = copy.deepcopy(dense)
    student[4].weight.normal_()
    student[4].bias += 2
    for result in (
        l1sel.select([student], x, teacher=dense, device=device),
        l1sel.select([student], (x, dense(x)), device=device),
    ):
        torch.testing.assert_close(result.model(x), dense(x), atol=0.04, rtol=0)


def test_padding_is_excluded_from_teacher_targets():
    class Tagger(nn.Sequential):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids).softmax(-1)

    dense = Tagger(nn.Embedding(50, 8), nn.Linear(8, 3)).requires_grad_(False)
    student, teacher = copy.deepcopy(dense), copy.deepcopy(dense)
    student[1].weight.normal_()
    teacher[0].weight[0] = 30
    tokens = torch.randint(1, 50, (200, 7)) * (torch.arange(7) < torch.randint(1, 8, (200, 1)))
    data = {"input_ids": tokens, "attention_mask": tokens > 0}
    result, expected = (l1sel.select([student], data, teacher=model) for model in (teacher, dense))
    # The two teachers differ on padding alone.
    assert torch.equal(result.weight, expected.weight)
    assert result.after == expected.after
    fresh = torch.randint(1, 50, (1000, 7))
    torch.testing.assert_close(result.model(fresh, None), dense(fresh, None), atol=0.01, rtol=0)


def test_fractions_that_a_regressor_predicts_are_not_taken_for_classes():
    model, x = mlp(3), torch.randn(300, 10)
    model[4].weight.data /= 10
    model[4].bias.data.fill_(1 / 3)
    with pytest.raises(ValueError, match="ambiguous"):
        l1sel.select([model], (x, torch.rand(300, 3).softmax(1)))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (mlp(5), "candidates' 6 outputs"),
        (nn.Linear(3, 6), "teacher fails"),
        (nn.Sequential(mlp(6), nn.Threshold(0, torch.nan)), "NaN"),
    ],
)
def test_a_teacher_that_does_not_fit_is_named(teacher_and_pool, teacher, message):
    with pytest.raises(ValueError, match=message):
        l1sel.select(teacher_and_pool[1], teacher_and_pool[2], teacher=teacher)


@pytest.mark.parametrize("gain", [0.1, 30])
def test_a_bare_logit_is_never_fitted_to_probabilities_by_regression(gain):
    student, x = mlp(1).requires_grad_(False), 2 * torch.randn(500, 10)
    student[4].weight *= gain
    teacher = nn.Sequential(student, nn.Sigmoid())
    assert l1sel.select([student], x, teacher=teacher).task == "classification"
    labels = torch.arange(500) % 2
    assert l1sel.select([student], (x, labels), teacher=student).task == "classification"
    fraction_model = copy.deepcopy(
        student
    )  # of the same architecture, and its outputs do look like y
    fraction_model[4].weight.zero_()
    fraction_model[4].bias.fill_(0.5)
    for pool in ([student], [fraction_model, student], [student, fraction_model]):
        with pytest.raises(ValueError, match="look like logits"):
            l1sel.select(pool, (x, teacher(x)))


def test_regression_targets_are_not_fitted_through_a_sigmoid():
    plain, x = mlp(1), torch.randn(200, 10)
    squashed = nn.Sequential(*plain, nn.Sigmoid())
    with pytest.raises(ValueError, match="task='regression' cannot be fitted"):
        l1sel.select([squashed], (x, torch.rand(200)), task="regression")
    result = l1sel.select([plain, plain, squashed], (x, torch.randn(200)))
    assert "sigmoid follows the head" in result.candidates[2].reason


def test_integer_targets_with_a_teacher_are_not_classes(teacher_and_pool):
    dense, pool, x, _ = teacher_and_pool
    assert l1sel.select(pool, (x, dense(x).long()), teacher=dense).task == "regression"


def test_outputs_that_cannot_fit_in_memory_are_rejected(teacher_and_pool, monkeypatch):
    dense, pool, x, _ = teacher_and_pool
    monkeypatch.setattr("l1sel.utils.limits.get_memory_capacity", lambda _: 8 * dense(x).numel())
    with pytest.raises(ValueError, match=r"teacher's outputs needs .* give labels"):
        l1sel.select(pool, x, teacher=dense)
