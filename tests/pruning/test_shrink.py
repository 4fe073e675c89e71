import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import l1sel
from l1sel.models.costs import count_bytes
from tests.helpers.graph_models import GeneratedNet, LambdaModule
from tests.helpers.networks import ResNet20
from tests.helpers.transformer_models import make_sentences, make_tiny_bert, real_devices


def shrink_and_compare(model, *shapes):
    """Shrink `model` on the first input shape, and compare the outputs on all `shapes`."""
    state = copy.deepcopy(model.eval().state_dict())
    parameter = next(model.parameters())
    result = l1sel.shrink(model, torch.randn(shapes[0]))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    for shape in shapes:
        x = 3 * torch.randn(shape).to(parameter)
        torch.testing.assert_close(result(x), model(x), rtol=1e-4, atol=1e-4)
    return result


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(GeneratedNet.KINDS), st.integers(0, 7)), max_size=6),
    st.sampled_from(["mean", "flatten", "channels last"]),
    st.integers(0, 1000),
)
def test_random_graphs_keep_their_outputs_and_a_second_pass_finds_nothing(plan, ending, seed):
    torch.manual_seed(seed)
    model = GeneratedNet(plan, ending).double()
    for parameter in model.parameters():
        parameter.data.uniform_(-0.5, 1)
        for axis in range(min(2, parameter.ndim)):
            parameter.data.movedim(axis, 0)[torch.rand(parameter.shape[axis]) < 0.3] = 0
    model.head.weight.data[:, 0] = 0
    result = shrink_and_compare(model, (3, 2, 4, 4), (1, 2, 7, 5))
    assert result.head.in_features < 5
    assert count_bytes(shrink_and_compare(result, (3, 2, 4, 4))) == count_bytes(result)


@real_devices
def test_dead_and_unread_neurons_are_removed_and_constants_folded(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 2))
    model[0].weight.data[:3] = 0
    model[2].weight.data[0, 3:] = 0  # it reads constants alone
    model[4].weight.data[:, 5] = 0
    model[2].weight.data[:5, 7] = 0  # only an unread neuron reads it
    result = shrink_and_compare(model.to(device), (3, 4))
    assert [(layer.in_features, layer.out_features) for layer in result[::2]] == [
        (4, 4),
        (4, 4),
        (4, 2),
    ]


@pytest.mark.parametrize(("padding", "kept_count"), [(0, 3), (1, 4)])
def test_constants_go_into_batch_norm_or_under_padding_into_one_channel(padding, kept_count):
    second = nn.Conv2d(6, 2, 3, padding=padding, bias=False)
    model = nn.Sequential(
        nn.Conv2d(2, 6, 1), nn.BatchNorm2d(6), nn.ReLU(), second, nn.BatchNorm2d(2)
    )
    model[1].weight.data[:3], model[1].bias.data = 0, torch.arange(1.0, 7)
    assert shrink_and_compare(model, (2, 2, 3, 3), (2, 2, 8, 5))[1].num_features == kept_count


def test_a_residual_stream_loses_a_channel_only_if_every_block_can():
    model = ResNet20()
    for block in model.layer3:
        block.conv1.weight.data[:5] = 0
    for reader in (model.fc, model.layer3[2].conv1):
        reader.weight.data[:, :3] = 0
    model.layer3[1].conv1.weight.data[:, :2] = 0
    result = shrink_and_compare(model, (2, 3, 8, 8), (1, 3, 12, 12))
    assert [block.conv1.out_channels for block in result.layer3] == [59, 59, 59]
    assert result.fc.in_features == result.layer3[0].downsample[0].out_channels == 62


def test_a_gated_depthwise_block():
    def body(m, x):
        h = F.hardswish(m.depthwise(m.expand(x).relu()))
        return m.project(h * m.gate(h.mean((2, 3), keepdim=True)).sigmoid())

    depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
    layers = {
        "expand": nn.Conv2d(2, 8, 1),
        "gate": nn.Conv2d(8, 8, 1),
        "project": nn.Conv2d(8, 2, 1),
    }
    model = LambdaModule(body, depthwise=depthwise, **layers)
    # Two are zero, and one is a constant that the padding makes uneven.
    model.expand.weight.data[:3], model.expand.bias.data[:3] = 0, torch.tensor([-1, -1, 1])
    assert shrink_and_compare(model, (2, 2, 1, 1), (2, 2, 6, 5)).depthwise.groups == 6


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.b(m.a(x).sum(1)),
        lambda m, x: m.b(m.a(x).mean(1) * x.size(1)),
        lambda m, x: m.b(F.pad(m.a(x), (0, 0, 1, 0)).mean(1)),
    ],
)
def test_a_constant_that_depends_on_the_inputs_size_stays(body):
    model = LambdaModule(body, a=nn.Linear(3, 6), b=nn.Linear(6, 2))
    model.a.weight.data[:2], model.a.bias.data[:2] = 0, torch.tensor([0, 1])
    assert shrink_and_compare(model, (2, 4, 3), (2, 9, 3)).a.out_features >= 5


def test_code_that_relies_on_a_width_keeps_it_and_the_rest_shrinks():
    layers = {"a": nn.Linear(3, 6), "b": nn.Linear(6, 5), "c": nn.Linear(5, 2)}
    model = LambdaModule(lambda m, x: m.c(m.b(m.a(x).view(-1, 6))), **layers)
    model.b.weight.data[:, 0] = model.c.weight.data[:, 0] = 0
    with pytest.warns(UserWarning, match="Units of 'a' were left"):
        result = shrink_and_compare(model, (2, 3))
    assert (result.a.out_features, result.b.out_features) == (6, 4)


def test_units_that_are_selected_by_index_do_not_shift():
    # The example's outputs cannot show a shift, since every unit is off for it.
    def body(m, x):
        h = (m.a(x) - 4).relu()
        return m.b(h[:, 1:3]) + m.c(h)

    model = LambdaModule(body, a=nn.Linear(3, 6), b=nn.Linear(2, 2), c=nn.Linear(6, 2))
    model.c.weight.data[:, 0] = 0
    with pytest.warns(UserWarning, match="were left"):
        assert shrink_and_compare(model, (2, 3), (500, 3)).a.out_features == 6


def test_layer_norm_and_a_second_task_keep_their_units():
    model = nn.Sequential(nn.Linear(3, 6), nn.LayerNorm(6), nn.Linear(6, 2))
    model[2].weight.data[:, 0] = 0
    assert shrink_and_compare(model, (2, 3))[0].out_features == 6
    two = LambdaModule(lambda m, x: m.b(m.a(x)), a=model[0], b=model[2], other=nn.Linear(6, 2))
    with pytest.warns(UserWarning, match="does not run its layer 'other'"):
        assert shrink_and_compare(two, (2, 3)).a.out_features == 6


class Attention(nn.Module):
    """As timm writes it."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.attn_dim = 4, 12
        self.qkv, self.proj = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        rows, tokens, _ = x.shape
        qkv = self.qkv(x).reshape(rows, tokens, 3, self.num_heads, 3).permute(2, 0, 3, 1, 4)
        q, k, v = qkv.unbind(0)
        heads = F.scaled_dot_product_attention(q, k, v)
        return self.proj(heads.transpose(1, 2).reshape(rows, tokens, self.attn_dim))


def test_heads_of_a_fused_projection():
    model = Attention()
    model.proj.weight.data[:, :4] = 0  # one head, and a part of the next
    model.qkv.weight.data[33:] = 0  # the last head's values are constant
    result = shrink_and_compare(model, (2, 5, 12), (1, 8, 12))
    assert (result.num_heads, result.attn_dim, result.qkv.out_features) == (2, 6, 18)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_berts_lose_heads_and_neurons(kind, attention):
    model, inputs = make_tiny_bert(kind, attention)
    linears = [name for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    query, _, _, output, up, down = (model.get_submodule(name) for name in linears[:6])
    output.weight.data[:, 8:24] = 0
    up.weight.data[:10], up.bias.data[:10], down.weight.data[:, 60:] = 0, 1, 0
    result = l1sel.shrink(model, inputs)
    widths = [result.get_submodule(name).out_features for name in linears[:12]]
    assert widths == [16, 16, 16, 32, 50, 32, 32, 32, 32, 32, 64, 32]
    assert query.out_features == 32
    for rows in (make_sentences(2, 11), {"input_ids": inputs["input_ids"][:1, :1]}):
        torch.testing.assert_close(result(**rows).logits, model(**rows).logits)
