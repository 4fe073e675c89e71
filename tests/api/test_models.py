"""Models in the forms that users have them."""

import copy
import sys
import types
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.ao.pruning import WeightNormSparsifier
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune

import l1sel
from l1sel.models.cloning import independent_copy
from tests.helpers.model_variants import MaskParametrization, OutputWrapper, Tagger, copy_with_masks
from tests.helpers.pools import (
    assert_same_selection,
    make_pool_and_data,
    make_targets,
    mlp,
    prune_at_random,
)


def add_parametrisations(model):
    return copy_with_masks(
        model,
        lambda layer, name, mask: parametrize.register_parametrization(
            layer, name, MaskParametrization(mask)
        ),
    )


def add_sparsifier(model):
    model, layers = copy.deepcopy(model), ["0", "2", "4"]
    masks = [model.get_submodule(name).weight != 0 for name in layers]
    WeightNormSparsifier().prepare(model, [{"tensor_fqn": f"{name}.weight"} for name in layers])
    for layer, mask in zip(model[::2], masks, strict=True):
        layer.parametrizations.weight.original.data += ~mask
        layer.parametrizations.weight[0].mask.copy_(mask)
    return model


def add_weight_norm(model):
    model = copy.deepcopy(model)
    parametrizations.weight_norm(model[4], dim=None)
    return model


def add_stale_masks(model):
    """After a load or an optimiser's step, `weight` lags until the next forward pass."""
    model = copy_with_masks(model)
    model[0].weight = torch.ones_like(model[0].weight)
    return model


@dataclass
class Output:
    scores: torch.Tensor
    loss: None = None


class ModelOutput(OrderedDict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class HeadFirst(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.head, self.body, self.unused = model[4], model[:4], nn.Linear(16, 4)
        nn.init.zeros_(self.unused.weight)

    def forward(self, x):
        return self.head(self.body(x))


class ByKeyword(HeadFirst):
    def forward(self, x):
        return self.head(input=self.body(x))


class WithFeatures(HeadFirst):
    def forward(self, x):
        hidden = self.body[:3](x)
        return hidden, self.head(self.body[3](hidden))


class Closure(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.net = model
        self.run = lambda x: self.net(x)

    def forward(self, x):
        return self.run(x)


def convert_head_to_convolution(model):
    head = nn.Conv2d(16, 4, 1)
    head.weight.data, head.bias.data = model[4].weight.data[..., None, None], model[4].bias.data
    return nn.Sequential(model[:4], nn.Unflatten(1, (16, 1, 1)), head, nn.Flatten())


Pair = namedtuple("Pair", ["logits", "extra"])
MODEL_VARIANTS = {
    "prune": copy_with_masks,
    "stale prune": add_stale_masks,
    "parametrize": add_parametrisations,
    "torch.ao": add_sparsifier,
    "weight norm": add_weight_norm,
    "DataParallel": nn.DataParallel,
    "inner DataParallel": lambda m: nn.Sequential(nn.DataParallel(m)),
    "softmax": lambda m: OutputWrapper(m, lambda z: z.softmax(1)),
    "log-softmax": lambda m: nn.Sequential(m, nn.LogSoftmax(1)),
    "tuple": lambda m: OutputWrapper(m, lambda z: (z, None, z.argmax(1))),
    "logits and probabilities": lambda m: OutputWrapper(m, lambda z: (z.softmax(1), z)),
    "named tuple": lambda m: OutputWrapper(m, lambda z: Pair(z, z.sum())),
    "dict": lambda m: OutputWrapper(m, lambda z: {"size": z.norm(dim=1), "out": z}),
    "dataclass": lambda m: OutputWrapper(m, Output),
    "ModelOutput": lambda m: OutputWrapper(m, lambda z: ModelOutput(loss=z.sum(), logits=z)),
    "head registered first": HeadFirst,
    "head called by keyword": ByKeyword,
    "features returned too": WithFeatures,
    "closure over self": Closure,
    "1x1 convolution": convert_head_to_convolution,
}


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_every_variant_gives_the_plain_result_and_is_not_modified(variant):
    pool, data = make_pool_and_data(size=2)
    expected = l1sel.select(pool, data)
    pool = {key: MODEL_VARIANTS[variant](model) for key, model in pool.items()}
    state = {name: tensor.clone() for name, tensor in pool["best"].state_dict().items()}
    module_states = [
        (type(m), len(m._forward_pre_hooks), m.training) for m in pool["best"].modules()
    ]
    result = l1sel.select(pool, data)
    assert_same_selection(result, expected)
    assert [r.nonzero for r in result.candidates.values()] == [
        r.nonzero for r in expected.candidates.values()
    ]
    torch.testing.assert_close(pool["best"].state_dict(), state, atol=0, rtol=0)
    assert [
        (type(m), len(m._forward_pre_hooks), m.training) for m in pool["best"].modules()
    ] == module_states
    second_result = l1sel.select([result.model], data)
    assert second_result.before.loss == pytest.approx(expected.after.loss, rel=1e-3)


def test_pruned_attention_counts_and_runs_like_plain_zeros():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    plain = prune_at_random(nn.Sequential(block, nn.Flatten(), nn.Linear(40, 3)), 0.4).eval()
    x = torch.randn(500, 5, 8)
    data = x, make_targets(plain, x)
    result, expected = (l1sel.select([m], data) for m in (copy_with_masks(plain).train(), plain))
    assert_same_selection(result, expected)
    assert result.before.nonzero == expected.before.nonzero
    torch.testing.assert_close(result.model(x), expected.model(x), atol=1e-2, rtol=1e-2)


def build_convolutional(*head):
    body = nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(), nn.Dropout2d()
    body[1].running_mean.normal_(std=0.2)
    return nn.Sequential(*body, *head)


def test_train_mode_runs_as_eval_and_stays_train_mode():
    model = build_convolutional(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 3))
    evaluated, x = (
        copy.deepcopy(model).eval(),
        torch.randn(600, 3, 30, 30) + torch.randn(600, 3, 1, 1),
    )
    y, options = make_targets(evaluated, x), {"holdout": 0, "penalty": 0.1}
    result = l1sel.select([model], (x, y), **options)  # large enough for BatchNorm to be folded
    assert_same_selection(result, l1sel.select_features([evaluated[:-1](x)], y, **options), 1e-2)
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), evaluated.state_dict(), atol=0, rtol=0)
    assert result.model.state_dict().keys() == model.state_dict().keys()
    assert not result.model.training


def test_a_convolution_before_the_average_is_the_linear_layer_after_it():
    early = build_convolutional(nn.Conv2d(12, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
    late = nn.Sequential(early[:4], early[5:], nn.Linear(12, 3))
    late[2].weight.data, late[2].bias.data = early[4].weight.data.flatten(1), early[4].bias.data
    x = torch.randn(500, 3, 6, 6)
    result, expected = (
        l1sel.select([m], (x, y)) for y in [make_targets(late, x)] for m in (early, late)
    )
    assert_same_selection(result, expected)
    torch.testing.assert_close(result.model(x), expected.model(x), atol=1e-2, rtol=1e-2)


def test_a_head_per_token_ignores_padding_and_counts_sequences():
    model, ids = Tagger(), torch.randint(1, 30, (300, 1)).expand(-1, 6).clone()
    y = torch.where(torch.rand(300, 1) < 0.8, ids % 3, 0)
    y[:, 4:] = -100
    tokens = l1sel.select([model], (ids, y), holdout=0)
    losses = functional.cross_entropy(tokens.model(ids)[:, 0], y[:, 0], reduction="none").detach()
    assert tokens.rows == 300
    assert tokens.after.loss == pytest.approx(losses.mean().item(), rel=1e-4)
    # The four tokens of a row are copies, so they are worth one observation.
    assert tokens.after.loss_error == pytest.approx(losses.std().item() / 300**0.5, rel=1e-3)
    assert tokens.after.loss < tokens.before.loss


@pytest.mark.parametrize("after", [lambda z: z, torch.sigmoid, lambda z: z.squeeze(1)])
def test_one_logit_is_two_classes(after):
    pool, (x, z) = make_pool_and_data("regression", 1)
    y = (z[:, 0] > 0).long()
    result = l1sel.select(
        {key: OutputWrapper(m, after) for key, m in pool.items()}, (x, y), holdout=0
    )
    assert (result.winner, result.task, result.weight.shape) == ("best", "classification", (1, 16))
    loss = functional.binary_cross_entropy_with_logits(result.model.net(x)[:, 0], y.float())
    assert result.after.loss == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("masked", [False, True])
def test_a_tied_head_is_scored_as_it_is(masked):
    model, ids = Tagger(outputs=30), torch.randint(30, (50, 6))
    model.head.weight = model.embedding.weight
    if masked:
        prune.l1_unstructured(model.head, "weight", 0.5)
    result = l1sel.select([model], (ids, y := ids.roll(1, 1)), holdout=0)
    assert "'head' is tied to 'embedding'" in result.candidates[0].as_is
    assert torch.equal(result.model(ids), model(ids))
    assert result.after.loss == pytest.approx(functional.cross_entropy(model(ids).mT, y).item())


class TwoHeads(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.body, self.join = mlp()[:4], join
        self.first, self.second = nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        return self.join(self, self.body(x))


@pytest.mark.parametrize(
    ("join", "head", "message"),
    [
        (lambda m, f: (m.first(f) + m.second(f)) / 2, None, "another head"),
        (lambda m, f: (m.first(f) + m.second(f)) / 2, "first", "another head"),
        (lambda m, f: m.second(f).relu(), None, "nonlinearity"),
        (lambda m, f: m.second(f).clamp(-20, 20), None, "nonlinearity"),
        (lambda m, f: m.second(f) / 1.01, None, "temperature"),
        (lambda m, f: m.second(f).flip(1), None, "changes the output of layer 'second'"),
        (lambda m, f: m.first(f), "second", "never called"),
        (lambda m, f: m.first(f) + m.first(-f), "first", "called 2 times"),
    ],
)
def test_an_output_that_one_head_does_not_explain_is_scored_as_it_is(join, head, message):
    model, (x, y) = TwoHeads(join), make_pool_and_data()[1]
    result = l1sel.select([model], (x, y), head=head, holdout=0)
    assert message in result.candidates[0].as_is
    assert torch.equal(result.model(x), model(x))
    assert result.after.loss == pytest.approx(functional.cross_entropy(model(x), y).item())


def test_head_chooses_between_two_outputs():
    model, (x, y) = TwoHeads(lambda m, f: (m.first(f), m.second(f))), make_pool_and_data()[1]
    with pytest.raises(ValueError, match=r"several heads.*pass head="):
        l1sel.select([model], (x, y))
    result = l1sel.select([model], (x, y), head="first")
    assert torch.equal(result.model.first.weight, result.weight)
    assert torch.equal(result.model(x)[1], model(x)[1])


def test_a_narrowed_network_ties_with_its_masked_equivalent():
    pool, data = make_pool_and_data()
    masked, narrow = pool["best"], mlp(width=9)
    masked[2].weight.data[9:] = masked[2].bias.data[9:] = masked[4].weight.data[:, 9:] = 0
    for small, large in zip(narrow.parameters(), masked.parameters(), strict=True):
        small.data = large.data[tuple(map(slice, small.shape))].clone()
    records = l1sel.select([masked, narrow, pool["net0"]], data, method="exhaustive").candidates
    assert records[0].nonzero == records[1].nonzero
    assert records[0].loss == pytest.approx(records[1].loss, rel=1e-3)


def test_a_layer_reached_through_a_plain_object_is_not_the_callers():
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(10), nn.Linear(10, 4)
            self.parts = types.SimpleNamespace(norm=self.norm, head=self.head)

        def forward(self, x):
            return self.parts.head(self.parts.norm(x))

    model = Indirect()
    result = l1sel.select([model], (torch.randn(200, 10), torch.randint(4, (200,))))
    assert model.norm.num_batches_tracked == 0
    assert result.model.parts.head is result.model.head


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_annotations_may_use_names_that_exist_only_for_type_checkers():
    class Annotated(nn.Sequential):
        def forward(self, features: Undefined) -> Undefined:  # noqa: F821
            return super().forward(features)

    model = Annotated(nn.Linear(4, 3))
    result = l1sel.select([model], {"features": torch.randn(50, 4)}, teacher=model)
    assert result.winner == 0


def test_no_submodule_of_a_copy_shares_the_callers_config():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].config = model[1].settings = config = SimpleNamespace(depths=[1], layer=model[1])
    clone = independent_copy(model)
    clone[0].config.depths.append(2)
    assert config.depths == [1]
    assert clone[0].config is clone[1].settings
    assert clone[0].config.layer is clone[1]
