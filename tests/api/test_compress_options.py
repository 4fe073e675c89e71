"""`exclude`, `pattern` and `standard_config`, and the error for a goal that is out of reach."""

import json

import pytest
import torch
from torch import nn

import l1sel
from l1sel.graph.predictions import get_predictions
from tests.helpers.architectures import (
    ARCHITECTURES,
    TEXT,
    build_pretrained,
    make_padded_tokens,
    make_tokens,
)
from tests.helpers.graph_models import LambdaModule


def build_network():
    network = nn.Sequential(
        *(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()),
        *(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()),
        nn.Linear(32, 3),
    )
    network[10].weight.data[:, :4] = 0  # `prune_unused` would zero rows of layer 8
    return network.eval()


@pytest.mark.parametrize("goal", [{"macs": 0.75}, {"sparsity": 0.5}, {"pattern": "2:4"}])
@pytest.mark.parametrize("exclude", ["0", ["6"], ["8"], ["1", "10"]])
def test_excluded_modules_are_left_as_they_are(goal, exclude):
    dense, x = build_network(), torch.randn(200, 8)
    result = l1sel.compress(dense, (x, x[:, :3].argmax(1)), exclude=exclude, candidates=1, **goal)
    for name in exclude:
        actual, expected = (m.get_submodule(name) for m in (result.model, dense))
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert (
            vars(actual).keys() == vars(expected).keys() == vars(build_network()[int(name)]).keys()
        )
    assert result.after.nonzero < 0.8 * result.dense.nonzero


def test_an_excluded_block_is_followed_when_earlier_ones_are_dropped():
    dense = build_pretrained("BertForSequenceClassification", **TEXT | {"num_hidden_layers": 4})
    options = {"exclude": "bert.encoder.layer.3", "standard_config": True, "candidates": 1}
    layers = l1sel.compress(dense, make_tokens(100), macs=0.6, **options).model.bert.encoder.layer
    assert len(layers) == 2
    expected = dense.bert.encoder.layer[3].state_dict()
    torch.testing.assert_close(layers[1].state_dict(), expected, rtol=0, atol=0)


def test_a_pattern_holds_in_every_layer_that_it_fits():
    dense = nn.Sequential(
        nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 3)
    )
    with pytest.warns(UserWarning, match="Left dense: '0'"):
        model = l1sel.compress(dense, torch.randn(300, 6), pattern="1:4").model
    for layer in model[2], model[4]:
        assert layer.weight.view(-1, 4).count_nonzero(1).max() == 1


@pytest.mark.parametrize(
    ("name", "macs"),
    [
        ("bert", 0.3),
        ("gpt2", 0.6),
        ("llama", 0.25),
        ("swin", 0.6),
        ("dinov2", 0.2),
        ("resnet", 0.5),
    ],
)
def test_a_standard_config_loads_without_remote_code(name, macs, tmp_path):
    build_dense, make_rows = ARCHITECTURES[name]
    dense, rows = build_dense().eval(), make_rows(60)
    original = dense.config.to_dict()
    result = l1sel.compress(dense, rows, macs=macs, standard_config=True, candidates=2)
    assert dense.config.to_dict() == original
    type(dense)(result.model.config).load_state_dict(result.model.state_dict())
    result.save(tmp_path / name)
    assert not list((tmp_path / name).glob("*.py"))
    assert "auto_map" not in json.loads((tmp_path / name / "config.json").read_text())
    loaded = type(dense).from_pretrained(tmp_path / name)
    torch.testing.assert_close(*(get_predictions(m(**rows)) for m in (loaded, result.model)))


def test_the_goal_is_verified_without_padding():
    """Attention is not cut here, and its share of the MACs grows with the padded length."""
    dense, rows = ARCHITECTURES["albert"][0](), make_padded_tokens(60)
    rows = {key: nn.functional.pad(x, (0, 10)) for key, x in rows.items()}
    rows["attention_mask"][:2] = 1
    result = l1sel.compress(dense, rows, macs=0.71, standard_config=True, candidates=1)
    assert result.after.macs <= 0.71 * result.dense.macs


def test_every_size_for_max_drop_has_a_standard_config():
    dense, rows = ARCHITECTURES["bert"][0](), make_tokens(300)
    result = l1sel.compress(dense, rows, max_drop=0.3, standard_config=True, candidates=4)
    assert result.after.macs < 0.6 * result.dense.macs
    type(dense)(result.model.config).load_state_dict(result.model.state_dict())


def test_a_standard_config_drops_the_block_that_matters_least():
    settings = TEXT | {"num_hidden_layers": 3, "initializer_range": 0.2}
    dense = build_pretrained("LlamaForCausalLM", **settings)
    for layer in dense.model.layers[1].self_attn.o_proj, dense.model.layers[1].mlp.down_proj:
        layer.weight.data *= 1e-3
    rows = make_tokens(100)
    model = l1sel.compress(dense, rows, macs=0.7, standard_config=True, candidates=1).model
    assert (model.config.num_hidden_layers, model.config.intermediate_size) == (2, 64)
    torch.testing.assert_close(model(**rows).logits, dense(**rows).logits, atol=0.3, rtol=0)


@pytest.mark.parametrize("goal", [{"macs": 0.7}, {"max_drop": 0.05}])
def test_blocks_are_dropped_where_no_width_can_change(goal):
    def build_block(gain):
        layers = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 8))
        return LambdaModule(lambda m, x: x + gain * m.layers(x), layers=layers)

    dense = nn.Sequential(*map(build_block, (1, 1e-3, 1)))
    model = l1sel.compress(dense, torch.randn(400, 8), **goal).model
    assert [isinstance(block, nn.Identity) for block in model] == [False, True, False]


def test_an_unreachable_goal_names_the_remaining_layers_and_the_causes():
    def body(m, x):
        states = m.norm(m.project(m.recurrent(x)[0][:, -1]))
        return m.head(m.hidden(m.kept(states).relu()).relu())

    layers = {name: nn.Linear(16, 16) for name in ("project", "kept", "hidden", "head")}
    dense = LambdaModule(body, recurrent=nn.LSTM(4, 16), norm=nn.LayerNorm(16), **layers)
    with pytest.raises(ValueError, match=r"macs=0\.1 is out of reach") as caught:
        l1sel.compress(dense, torch.randn(50, 5, 4), macs=0.1, exclude=["kept"])
    for part in (
        "in 'recurrent', whose units are computed by 'lstm', which cannot be narrowed",
        "in 'project', whose units are read together by 'layer_norm'",
        "in 'kept', whose units are excluded",
        "in 'hidden', 'head', whose units are at their minimum count",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"macs": 0.5, "exclude": ["11"]}, "exclude names '11', which is not a module"),
        ({"macs": 0.5, "exclude": [0]}, r"exclude must be a module's name, .* not \[0\]"),
        ({"macs": 0.5, "pattern": "2:4"}, "not macs and pattern"),
        ({"pattern": "4:2"}, "pattern must be N:M"),
        ({"pattern": "2:4", "sparsity": 0.9}, r"pattern='2:4' is a sparsity of 0\.5"),
        ({"pattern": "2:4", "regrow": True}, "regrow=True refills"),
        ({"macs": 0.5, "standard_config": True}, "needs a Hugging Face model, not a Sequential"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        l1sel.compress(build_network(), torch.randn(50, 8), **options)
