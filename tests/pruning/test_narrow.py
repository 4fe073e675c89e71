import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from l1sel.graph.graph import collect_tensors
from l1sel.graph.predictions import get_predictions
from l1sel.graph.trace import record_graph
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.costs import count_macs
from l1sel.pruning.structured import prune_structured
from l1sel.pruning.structured.blocks import BlockRemover
from l1sel.pruning.structured.pruner import StructuredPruner
from l1sel.pruning.structured.ranking import NestedFits, UnitRegression, rank_units
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import MacCostModel, WidthConfig
from l1sel.utils.context import isolate_torch_state
from tests.helpers.graph_models import LambdaModule
from tests.helpers.networks import ResNet20
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices


@pytest.fixture(autouse=True)
def isolate_test():
    with isolate_torch_state():
        yield


@settings(max_examples=20)
@given(st.integers(2, 6), st.integers(1, 3), st.integers(0, 1000))
def test_elimination_agrees_with_refitting_every_subset(units, size, seed):
    torch.manual_seed(seed)
    x = torch.randn(60, units * size).double() @ torch.randn(units * size, units * size).double()
    weights, importance = torch.randn(3, units * size).double(), torch.rand(3, 1).double()
    inputs = torch.randperm(units * size).view(units, size)
    regression = UnitRegression(x.T @ x, weights, importance, inputs)

    def refit_subset(kept):
        selected = x[:, inputs[kept].flatten()]
        fitted = selected @ torch.linalg.lstsq(selected, x @ weights.T).solution
        return fitted, float(((fitted - x @ weights.T) * importance.T).square().sum())

    order, remaining = rank_units([regression]).tolist(), list(range(units))
    fits = NestedFits(regression, torch.tensor(order))
    while len(remaining) > 1:
        remaining = min(
            map(list, itertools.combinations(remaining, len(remaining) - 1)),
            key=lambda s: refit_subset(s)[1],
        )
        assert sorted(order[: len(remaining)]) == remaining
        torch.testing.assert_close(
            x @ fits.solve_weights(len(remaining)).T,
            refit_subset(remaining)[0],
            rtol=1e-5,
            atol=1e-5,
        )
        assert float(fits.errors[len(remaining)]) == pytest.approx(
            refit_subset(remaining)[1], rel=1e-5, abs=1e-8
        )


@given(st.floats(0.1, 1), st.integers(0, 1000))
def test_widths_meet_the_budget_and_are_near_optimal(fraction, seed):
    generator = np.random.default_rng(seed)
    choices = [np.arange(1, 13)] * 3
    powers = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 2]])
    costs = MacCostModel(generator.uniform(1, 3, 4), powers, {}, choices)
    losses = [generator.uniform(1, 5) * (12 / choice - 1) for choice in choices]

    def compute_loss(widths):
        return sum(selected[width - 1] for selected, width in zip(losses, widths, strict=True))

    config = costs.allocate_widths(losses, fraction)
    assert costs.predict_fraction(config) <= fraction + 1e-12
    feasible = [
        w
        for w in itertools.product(*choices)
        if costs.predict_fraction(WidthConfig(w)) <= fraction + 1e-12
    ]
    assert compute_loss(config.widths) <= 1.5 * min(map(compute_loss, feasible)) + 0.5


@real_devices
def test_redundant_channels_are_removed_without_error(device):
    second = nn.Conv2d(16, 4, 3, padding=1)
    dense = nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), second, nn.BatchNorm2d(4)).eval()
    for tensor in dense[0].parameters():
        tensor[8:] = 2 * tensor[:8]
    x = torch.randn(400, 8, 8, 8, device=device)
    (model,) = prune_structured(weight_sharing_copy(dense.to(device)), [{0: x[:300]}], [0.5])
    assert model[0].out_channels == 8
    assert (model(x[300:]) - dense(x[300:])).norm() < 0.02 * dense(x[300:]).norm()


def build_resnet():
    return ResNet20().eval(), {0: torch.randn(16, 3, 8, 8)}


@pytest.mark.parametrize(
    "build_case", [build_resnet, lambda: (make_tiny_bert(layers=3)[0], make_sentences(32))]
)
def test_predicted_macs_equal_the_counted_macs(build_case):
    dense, rows = build_case()
    structure = PrunableStructure(weight_sharing_copy(dense), rows)
    pruner, costs = StructuredPruner(structure, [rows]), structure.cost_model
    assert len(costs.blocks) == (7 if isinstance(dense, ResNet20) else 3)
    rows = structure.probe  # without padding
    for config in (
        costs.narrowest,
        costs.allocate_widths(pruner.losses, 0.4, tuple(costs.blocks)[:2]),
    ):
        kept = count_macs(pruner.build_model(config), rows) / count_macs(dense, rows)
        assert kept == pytest.approx(costs.predict_fraction(config), rel=1e-3)
    if not isinstance(dense, ResNet20):
        assert pruner.build_model(config).config.num_hidden_layers == 1
        assert dense.config.num_hidden_layers == 3


def test_the_layer_that_matters_keeps_its_width():
    layers = {name: nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)) for name in "ab"}
    dense = LambdaModule(lambda m, x: (m.a(x) + m.b(x) / 100).view(len(x), -1), **layers)
    batches = [{0: torch.randn(200, 16)}]
    (model,) = prune_structured(dense, batches, [0.4])
    assert (model.a[0].out_features, model.b[0].out_features) == (64, 8)
    (model,) = prune_structured(dense, batches, [0.2], excluded=["b.2.weight"])
    assert torch.equal(model.b[2].weight, dense.b[2].weight)
    with pytest.raises(ValueError, match=r"the most is 0\.875"):
        prune_structured(dense, batches, [0.9])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, x: m.b(m.a(x).view(-1, 8)), "no channels, neurons or heads"),
        (lambda m, x: m.a(x), "in 'a', whose units are returned"),
    ],
)
def test_what_cannot_be_narrowed_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        prune_structured(
            LambdaModule(body, a=nn.Linear(4, 8), b=nn.Linear(8, 2)),
            [{0: torch.randn(9, 4)}],
            [0.5],
        )


def test_a_recording_uses_real_values_where_they_decide_a_shape():
    model = LambdaModule(lambda m, x: (h := m.a(x))[h[:, 0] > 0], a=nn.Linear(4, 8))
    x = torch.randn(50, 4)
    assert record_graph(model, {0: x}).outputs[0].shape == model(x).shape


@pytest.mark.parametrize("stage", ["cut", "drop"])
def test_out_of_memory_is_raised_while_finding_the_structure(stage):
    def check_size(model, _):
        widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
        if len(widths) < 4 if stage == "drop" else min(widths) < 8:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    dense = nn.Sequential(build_block(), build_block())
    dense.register_forward_pre_hook(check_size)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        PrunableStructure(weight_sharing_copy(dense), {0: torch.randn(3, 8)})


def build_block():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def test_a_shared_activation_does_not_shift_the_block_that_is_dropped():
    activation, x = nn.Tanh(), torch.randn(3, 8)
    dense = nn.Sequential(activation, build_block(), activation, build_block())
    model = BlockRemover(dense, {0: x}).remove(weight_sharing_copy(dense), ("3",))
    torch.testing.assert_close(model(x), dense[:3](x))


def build_pretrained(kind):
    transformers = pytest.importorskip("transformers")
    if kind == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2], layer_type="basic"
        )
        model = transformers.ResNetForImageClassification(config)
        return model.eval(), {"pixel_values": torch.randn(3, 3, 16, 16)}
    config = transformers.Qwen2Config(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        use_sliding_window=True,
        sliding_window=2,
        eos_token_id=[1, 2, 3],  # as long as the list of layers, and unrelated to it
    )
    return transformers.Qwen2ForCausalLM(config).eval(), {
        "input_ids": make_sentences()["input_ids"]
    }


@pytest.mark.parametrize(
    ("kind", "block", "expected"),
    [
        ("resnet", "resnet.encoder.stages.0.layers.0", {"depths": [1, 2]}),
        (
            "qwen2",
            "model.layers.0",
            {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        ),
    ],
)
def test_the_config_builds_the_network_that_lost_a_block(kind, block, expected):
    dense, inputs = build_pretrained(kind)
    original = dense.config.to_dict()
    model = BlockRemover(dense, inputs).remove(weight_sharing_copy(dense), (block,))
    assert model.config.to_dict() == original | expected
    assert dense.config.to_dict() == original
    rebuilt = type(model)(model.config).eval()
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(**inputs).logits, model(**inputs).logits)


def test_a_block_stays_if_no_config_describes_its_absence():
    dense, inputs = build_pretrained("resnet")
    assert not BlockRemover(dense, inputs).can_remove(("resnet.encoder.stages.1.layers.0",))


def test_a_key_value_cache_is_not_a_prediction():
    dense, inputs = build_pretrained("qwen2")
    output = dense(**inputs, use_cache=True)
    assert len(collect_tensors(output)) > 1
    assert list(map(id, get_predictions(output))) == [id(output.logits)]
