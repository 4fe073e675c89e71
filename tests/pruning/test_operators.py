"""Each kind of operator that narrowing supports, on a network with known redundancy."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import l1sel
from l1sel.graph.predictions import get_predictions
from l1sel.graph.trace import record_graph
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.costs import count_macs
from l1sel.models.multihead_attention import NarrowMultiheadAttention, update_attention_sizes
from l1sel.pruning.structured import prune_structured
from l1sel.pruning.structured.pruner import StructuredPruner
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import WidthConfig
from l1sel.reconstruction.layers import find_layers
from l1sel.reconstruction.matching import match_layers
from l1sel.utils.context import isolate_torch_state
from tests.helpers.architectures import ARCHITECTURES, make_padded_tokens, make_tokens
from tests.helpers.graph_models import LambdaModule
from tests.helpers.transformer_models import real_devices


@pytest.fixture(autouse=True)
def isolate_test():
    with isolate_torch_state():
        yield


def create_pruner(dense, rows):
    probe = {key: x[:3] for key, x in rows.items()}
    return StructuredPruner(PrunableStructure(weight_sharing_copy(dense.eval()), probe), [rows])


def halve_groups(pruner, *layers):
    """Return the network in which the groups that hold rows of `layers` keep half their units."""
    names = [f"{layer}." for layer in layers]
    is_halved = [group.axes[0][0].startswith(tuple(names)) for group in pruner.structure.groups]
    assert sum(is_halved) == len(layers)
    groups = zip(pruner.structure.groups, is_halved, strict=True)
    return pruner.build_model(WidthConfig(tuple(len(g.units) // (1 + x) for g, x in groups)))


def measure_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@real_devices
def test_a_concatenated_branch_is_replaced_by_its_copy_in_another_branch(device):
    layers = {"left": nn.Linear(16, 8), "right": nn.Linear(16, 8), "head": nn.Linear(32, 4)}
    dense = LambdaModule(
        lambda m, x: m.head(torch.cat([m.left(x).relu(), x, m.right(x).relu()], 1)), **layers
    )
    for name in ("weight", "bias"):
        getattr(dense.right, name)[::2] = getattr(dense.left, name)[4:]
    dense.head.weight.normal_().sign_()
    x = torch.randn(4000, 16, device=device)
    model = halve_groups(create_pruner(dense.to(device), {0: x}), "right")
    assert torch.equal(model.right.weight, dense.right.weight[1::2])
    assert measure_error(model(x), dense(x)) < 0.02


def test_branches_that_are_split_at_their_midpoint_keep_their_widths():
    def body(m, x):
        first, second = torch.cat([m.left(x), m.right(x)], 1).relu().chunk(2, 1)
        return m.head(m.first(first).relu()) + m.second(second)

    layers = {name: nn.Linear(16, 16) for name in ("left", "right", "first", "second", "head")}
    structure = PrunableStructure(LambdaModule(body, **layers), {0: torch.randn(3, 16)})
    assert [group.axes[0][0] for group in structure.groups] == ["first.weight"]


@real_devices
@pytest.mark.parametrize(
    "build_middle",
    [
        lambda: nn.GroupNorm(4, 16),
        lambda: nn.Conv2d(16, 16, 3, groups=4),
        lambda: nn.ConvTranspose2d(16, 16, 2, groups=4),
    ],
)
def test_grouped_layers_lose_whole_groups(build_middle, device):
    dense = nn.Sequential(nn.Conv2d(3, 16, 1), build_middle(), nn.ReLU(), nn.Conv2d(16, 4, 1))
    dense[3].weight[:, 4:12] = 0
    x = torch.randn(50, 3, 5, 5, device=device)
    model = halve_groups(create_pruner(dense.to(device), {0: x}), "0")
    assert model[0].out_channels == 8
    torch.testing.assert_close(model(x), dense(x), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(l1sel.shrink(dense, x)[0].weight, model[0].weight)


@real_devices
def test_a_layer_that_runs_twice_is_fitted_on_both_calls(device):
    """Each call activates a quarter of the neurons, and half are never active."""
    layers = {"inner": nn.Linear(4, 16, bias=False), "outer": nn.Linear(16, 4)}
    dense = LambdaModule(
        lambda m, x: torch.cat([m.outer(m.inner(z).relu()) for z in (x, -x)], 1), **layers
    )
    dense.inner.weight[:] = torch.cat([torch.zeros(8, 4), torch.eye(4), -torch.eye(4)])
    dense.outer.weight[:] = torch.tensor([2.0] * 8 + [1.0] * 8)
    x = torch.rand(600, 4, device=device)
    model = halve_groups(create_pruner(dense.to(device), {0: x}), "inner")
    torch.testing.assert_close(model(x), dense(x), atol=1e-4, rtol=1e-4)


def test_a_transposed_view_of_a_weight_is_a_layer():
    layers = {"inner": nn.Linear(6, 16), "outer": nn.Linear(16, 4)}
    dense = LambdaModule(lambda m, x: (x @ m.inner.weight.T).relu() @ m.outer.weight.t(), **layers)
    dense.inner.bias = None
    dense.outer.weight[:, ::2] = 0
    x = torch.randn(200, 6)
    torch.testing.assert_close(halve_groups(create_pruner(dense, {0: x}), "inner")(x), dense(x))


def test_each_expert_keeps_its_own_neurons():
    dense, rows = ARCHITECTURES["mixtral"][0](), make_tokens(40)
    for weights in dense.model.layers[0].mlp.experts.down_proj:
        weights.mul_(30)[:, torch.randperm(64)[:32]] = 0
    model = halve_groups(create_pruner(dense, rows), "model.layers.0.mlp")
    assert model.model.layers[0].mlp.experts.down_proj.shape == (4, 32, 32)
    torch.testing.assert_close(model(**rows).logits, dense(**rows).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "phi3"])
def test_a_decoder_without_unread_heads_generates_the_same_tokens(name, attention):
    dense = ARCHITECTURES[name][0]()
    dense.set_attn_implementation(attention)
    layers = [n for n, _ in dense.named_modules() if n.endswith((".attn", ".self_attn"))]
    for index, module in enumerate(map(dense.get_submodule, layers)):
        weight = module.c_proj.weight.T if name == "gpt2" else module.o_proj.weight
        weight.mul_(30).chunk(2, 1)[index].zero_()
    model = halve_groups(create_pruner(dense, make_tokens(40)), *layers)
    padded = {key: x.flip(1) for key, x in make_padded_tokens(6).items()}
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for rows in padded, make_tokens(2):
        actual, expected = (each.generate(**rows, **options) for each in (model, dense))
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["modernbert", "deberta-v2", "swin", "densenet", "unet", "mixtral"]
)
def test_the_cost_model_is_exact_and_includes_the_heads(name):
    build_dense, make_rows = ARCHITECTURES[name]
    structure = PrunableStructure(weight_sharing_copy(build_dense()), make_rows(3))
    costs = structure.cost_model
    config = WidthConfig(tuple(int(x[i % len(x)]) for i, x in enumerate(costs.width_choices)))
    counted = structure.count_macs(config) / count_macs(structure.dense, structure.probe)
    assert counted == pytest.approx(costs.predict_fraction(config), rel=1e-3)
    assert structure.narrowest_fraction < 0.3


@settings(max_examples=25)
@given(st.lists(st.booleans(), min_size=7, max_size=7), st.integers(0, 1000))
def test_narrow_attention_equals_attention_with_zeroed_heads(flags, seed):
    batch_first, has_bias, is_packed, is_batched, has_padding, has_mask, need_weights = flags
    torch.manual_seed(seed)
    width = 8 if is_packed else 5
    dense = nn.MultiheadAttention(8, 4, 0.5, has_bias, batch_first=batch_first, kdim=width).eval()
    for parameter in dense.parameters():
        parameter.data.normal_()
    dense.out_proj.weight.data[:, 6:] = 0
    narrow = copy.deepcopy(dense)
    narrow.out_proj.weight.data = narrow.out_proj.weight.data[:, :6]
    for parameter in narrow.parameters(recurse=False):
        parameter.data = parameter.data.unflatten(0, (-1, 8))[:, :6].flatten(0, 1)
    assert update_attention_sizes(narrow)
    inputs = [torch.randn(3, length, size) for length, size in ((4, 8), (5, width), (5, 8))]
    inputs = [(x if batch_first else x.transpose(0, 1)) if is_batched else x[0] for x in inputs]
    padding = torch.arange(5) >= (torch.tensor([[2], [5], [3]]) if is_batched else 3)
    masks = padding if has_padding else None, need_weights, torch.ones(4, 5).bool().triu(1)
    (actual, weights), (expected, dense_weights) = (
        layer(*inputs, *masks[: 2 + has_mask], average_attn_weights=False)
        for layer in (narrow, dense)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    if need_weights:
        torch.testing.assert_close(weights, dense_weights[..., :3, :, :])


class TorchEncoder(nn.Module):
    def __init__(self, nested=False):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 4, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=nested)
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        is_padding = torch.arange(x.shape[1], device=x.device) > 3 + (x[:, :1, 0] > 0)
        return self.head(self.encoder(x, src_key_padding_mask=is_padding)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@real_devices
def test_torchs_encoder_loses_heads_and_loads_again(tmp_path, device):
    dense, x = TorchEncoder().to(device).eval(), torch.randn(200, 6, 32, device=device)
    result = l1sel.compress(dense, x, macs=0.6, candidates=1)
    attention = result.model.encoder.layers[0].self_attn
    assert isinstance(attention, NarrowMultiheadAttention)
    assert type(dense.encoder.layers[0].self_attn) is nn.MultiheadAttention
    assert not any("Not refitted" in note for note in result.notes)
    assert measure_error(result.model(x), dense(x)) < 0.3
    result.save(tmp_path / "small")
    for nested in False, True:
        (loaded,) = l1sel.Checkpoints(
            tmp_path / "small", model=partial(TorchEncoder, nested)
        ).values()
        torch.testing.assert_close(loaded.to(device)(x), result.model(x))


def test_heads_stay_if_the_attention_weights_are_read():
    layer = nn.MultiheadAttention(8, 4)
    dense = LambdaModule(lambda m, x: m.attention(x, x, x)[1], attention=layer)
    with pytest.raises(ValueError, match="in 'attention', whose units are"):
        PrunableStructure(dense, {0: torch.randn(3, 2, 8)})


def test_experts_in_a_list_are_narrowed_but_never_dropped():
    def body(m, x):
        gates = m.router(x).softmax(1)
        return sum(gates[:, [index]] * expert(x) for index, expert in enumerate(m.experts))

    experts = [nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4)) for _ in range(3)]
    dense = LambdaModule(body, router=nn.Linear(4, 3), experts=nn.ModuleList(experts))
    structure = PrunableStructure(dense, {0: torch.randn(3, 4)})
    assert (len(structure.groups), structure.cost_model.blocks) == (3, {})


def test_fits_beyond_the_memory_budget_are_spilled_and_give_the_same_network():
    build_dense, make_rows = ARCHITECTURES["densenet"]
    rows = make_rows(20)
    structure = PrunableStructure(weight_sharing_copy(build_dense()), rows)
    resident, spilled = (StructuredPruner(structure, [rows], memory=x) for x in (1e9, 0))
    actual, expected = (x.build_model(x.cost_model.narrowest) for x in (spilled, resident))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert ["spill_file" in vars(x._ranker._budget) for x in (resident, spilled)] == [False, True]


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_narrowed_layers_after_a_dropped_block_are_matched_to_their_originals(name):
    build_dense, make_rows = ARCHITECTURES[name]
    dense = build_dense(**{"bert": {"num_hidden_layers": 3}, "resnet": {"depths": [1, 3]}}[name])
    rows = make_rows(40)
    dense.train()(**rows)  # gives each BatchNorm its own statistics
    pruner = create_pruner(dense, rows)
    dropped = tuple(pruner.cost_model.blocks)[-2:-1]
    widths = tuple(len(group.units) // 2 for group in pruner.structure.groups)
    model = pruner.build_model(WidthConfig(widths, dropped))
    layers, dense_layers = (
        {layer.key: layer for layer in find_layers(record_graph(each, rows))}
        for each in (model, dense)
    )
    matches = match_layers(model, layers, dense, dense_layers)
    expected = [key for key in dense_layers if not key.startswith(dropped)]
    assert [matches.get(key, key) for key in layers] == expected


def test_a_consumer_with_large_outputs_does_not_decide_the_ranking_alone():
    """`loud` reads 12 units equally, and `quiet` needs the other 4."""
    layers = {"inner": nn.Linear(16, 16), "loud": nn.Linear(16, 12), "quiet": nn.Linear(16, 4)}
    dense = LambdaModule(lambda m, x: (m.loud(h := m.inner(x).relu()), m.quiet(h)), **layers)
    dense.inner.weight[:] = identity = torch.eye(16)
    dense.loud.weight[:], dense.quiet.weight[:] = 100 * identity[:12], identity[12:]
    x = torch.randn(1000, 16)
    model = halve_groups(create_pruner(dense, {0: x}), "inner")
    assert measure_error(model(x)[1], dense(x)[1]) < 0.01


def test_auxiliary_heads_are_narrowed_with_their_inputs_and_still_train():
    build_dense, make_rows = ARCHITECTURES["googlenet"]
    dense, rows = build_dense().eval(), make_rows(16)
    pruner = create_pruner(dense, rows)
    model = pruner.build_model(pruner.cost_model.narrowest)
    assert model.aux1.conv.conv.in_channels == model.fc.in_features < 24
    assert [x.shape for x in get_predictions(model.train()(**rows))] == [(16, 3)] * 3


@pytest.mark.parametrize("branches", [False, True])
def test_an_unused_layer_keeps_its_possible_inputs_only_if_the_model_branches(branches):
    def body(m, x):
        hidden = m.first(x).relu()
        if branches and x.max() > 100:
            return m.rare(hidden)
        return m.head(m.second(hidden).relu())

    sizes = {"first": (4, 24), "second": (24, 32), "head": (32, 2), "rare": (24, 2)}
    dense = LambdaModule(body, **{name: nn.Linear(*size) for name, size in sizes.items()})
    (model,) = prune_structured(dense, [{0: torch.randn(100, 4)}], [0.7])
    assert (model.first.out_features == 24) == branches
    assert model(torch.full((1, 4), 200.0)).shape == (1, 2)
