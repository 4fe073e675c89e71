import copy
import functools
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import l1sel
from l1sel.models.head import HeadError
from l1sel.models.origin import Origin, get_origin, set_origin
from l1sel.pruning.unused import zero_unused_weights
from tests.helpers.graph_models import GeneratedNet
from tests.helpers.networks import MLPNet, ResNet20
from tests.helpers.transformer_models import make_tiny_bert

UNREAD = [1, 4]


class Net(nn.Module):
    """`body(self, x)` gives six features, of which the head reads four."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body, self.accessed = body, set()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
        self.conv = nn.Conv2d(3, 6, 3, padding=1)
        for name, part in parts.items():
            setattr(self, name, part)
        self.head = nn.Linear(6, 3)
        self.head.weight.data[:, UNREAD] = 0

    def __getattr__(self, name):
        vars(self).get("accessed", set()).add(name)
        return super().__getattr__(name)

    def touch_unused_layers(self):
        """Nothing is pruned beside a layer that never runs."""
        for name in {"a", "b", "conv"} - self.accessed:
            self._modules[name].weight.abs()

    def forward(self, x):
        self.accessed = set()
        output = self.head(self.body(self, x))
        self.touch_unused_layers()
        return output


def apply_linear_relu(m, x):
    return m.a(x).relu()


def list_zero_rows(layer):
    return (layer.weight.flatten(1) == 0).all(1).nonzero().flatten().tolist()


def prune_and_compare(model, *shapes):
    """Prune on the first input shape, and compare on all. Return the copy and the notes."""
    shapes = shapes or [(5, 6)]
    result = copy.deepcopy(model).eval()
    reasons = zero_unused_weights(result, {0: torch.randn(shapes[0])}, "head")
    for shape in shapes:
        for scale in (1, 100):
            x = scale * torch.randn(shape)
            actual, expected = (copy.deepcopy(m).eval()(x.clone()) for m in (result, model))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return result, " ".join(reasons)


def assert_same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def find_connected_weights(model):
    """With positive numbers nothing cancels: a weight has a gradient if it reaches the output."""
    reference = copy.deepcopy(model).double().eval()
    reference.linear = True
    for parameter in reference.parameters():
        parameter.data = (parameter != 0).double() / 4
    # Two rows: with one, torch's BatchNorm can misread the layout of its gradient.
    reference(torch.ones(2, 2, 4, 4).double()).sum().backward()
    return {name: p.grad != 0 for name, p in reference.named_parameters() if p.grad is not None}


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(GeneratedNet.KINDS), st.integers(0, 7)), max_size=7),
    st.sampled_from(["mean", "flatten", "channels last"]),
    st.sampled_from([0.3, 0.6, 0.8]),
    st.integers(0, 1000),
)
def test_exactly_the_weights_off_every_path_are_zeroed(plan, ending, sparsity, seed):
    torch.manual_seed(seed)
    model = GeneratedNet(plan, ending)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            kept = torch.rand(parameter.shape[:2]) > sparsity
            parameter.data *= kept.view(*kept.shape, *[1] * (parameter.ndim - 2))
        else:
            parameter.data.uniform_(0.1, 1)
    model.head.weight.data[:, 0] = 0
    result, _ = prune_and_compare(model, (3, 2, 4, 4), (1, 2, 7, 5))
    needed = find_connected_weights(model)
    for name, parameter in model.named_parameters():
        expected = parameter * needed[name] if parameter.ndim > 1 and name in needed else parameter
        assert torch.equal(result.get_parameter(name), expected), name


REARRANGEMENTS = [
    lambda h: h.transpose(1, -1),
    lambda h: h.permute(0, 2, 3, 1),
    lambda h: h.flatten(2).unsqueeze(1),
    lambda h: h.flatten(1, 2)[..., None],
    lambda h: h.reshape(h.size(0), -1, h.size(1), 1),
    lambda h: h[:, None, ..., -1],
    lambda h: h[:, :, ::2],
    lambda h: h.sum(1)[:, :, None],
    lambda h: F.pad(h, (1, 0)),
    lambda h: torch.cat([h, 2 * h], -1),
    lambda h: h + h.mean(-1, keepdim=True),
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(REARRANGEMENTS), max_size=4), st.integers(0, 1000))
def test_no_rearrangement_hides_a_needed_unit(moves, seed):
    def body(m, x):
        return functools.reduce(lambda h, move: move(h), moves, m.conv(x)).flatten(1)

    torch.manual_seed(seed)
    model, shape = Net(body), (3, 3, 2, 3)
    model.head = nn.Linear(width := body(model, torch.ones(shape)).shape[1], 1)
    model.head.weight.data[0, torch.randperm(width)[2:]] = 0
    _, reasons = prune_and_compare(model, shape)
    assert "outputs were not the same" not in reasons
    assert "cannot be traced" not in reasons


def test_a_unit_that_only_unused_units_read_is_zeroed():
    model = MLPNet()
    model.fc3.weight.data[:, :5] = 0
    model.fc2.weight.data[5:, 7] = 0
    result = l1sel.prune_unused(model, torch.randn(2, 28, 28))
    assert (list_zero_rows(result.fc2), list_zero_rows(result.fc1)) == ([0, 1, 2, 3, 4], [7])


def test_resnet20_loses_the_filters_of_its_last_convolution():
    model, x = ResNet20().eval(), torch.randn(2, 3, 8, 8)
    model.fc.weight.data[:, UNREAD] = 0
    with pytest.warns(UserWarning, match=r"'layer3.1.conv2' .* also read .* 'layer3.2.conv1'"):
        result = l1sel.prune_unused(model, x)
    assert torch.equal(result(x), model(x))
    model.layer3[2].conv2.weight.data[UNREAD] = 0
    assert_same_state(result, model)


def check_input_shape(m, x):
    if x.shape[1] != 6:
        raise ValueError(f"expected 6 columns, not {x.shape[1]} in {x.shape}")
    for _ in range(20):
        torch._assert(x.ndim == 2, f"expected 2 axes, not {x.ndim} in {x.shape}")
    return m.a(x)


def update_in_place(m, x):
    h = m.a(x.mul_(2))
    h += x
    h *= 3
    h /= 2
    return F.relu(h, inplace=True)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mask", torch.ones(6, 6).tril())

    def forward(self, x):
        return F.linear(x, self.weight * self.mask, self.bias)


@pytest.mark.parametrize(
    "body",
    [
        check_input_shape,
        update_in_place,
        lambda m, x: F.linear(x, m.a.weight),
        lambda m, x: x @ m.a.weight.T,
        lambda m, x: torch.mm(x, m.a.weight.t()),
        lambda m, x: nn.SiLU()(1 - m.a(x)),
        lambda m, x: F.dropout(m.a(x), training=m.training),
        lambda m, x: m.a(x) / (1 + x.abs()),
        lambda m, x: m.a(x).double().to(x.dtype),
        lambda m, x: m.a(x).masked_fill(x > 0, 0),
        lambda m, x: m.a(torch.stack([x, -x], 1))[:, 0],
        lambda m, x: m.a(torch.stack([x, -x], 1)).max(1).values,
        lambda m, x: F.batch_norm(m.a(x), None, None, training=True),
        lambda m, x: m.a(F.layer_norm(m.b(x), [6])),
    ],
)
def test_liveness_propagates(body):
    result, reasons = prune_and_compare(Net(body), (5, 6), (9, 6))
    assert (list_zero_rows(result.a), list_zero_rows(result.b), reasons) == (UNREAD, [], "")


@pytest.mark.parametrize(
    "pool",
    [
        lambda h: F.avg_pool2d(h, h.size()[3]).view(h.size(0), -1),
        lambda h: F.max_pool2d(h, h.shape[2:]).view(-1, 6),
        lambda h: nn.AdaptiveMaxPool2d(1)(h).squeeze(),
        lambda h: h.view(*h.shape[:2], -1).sum(-1) / (h.shape[2] * h.shape[3]),
        lambda h: F.interpolate(h, size=h.shape[2:], mode="bilinear").amax((2, 3)),
        lambda h: F.pad(h[..., ::2, ::2], (1, 1, 0, 0, 0, 0)).mean((2, 3)),
        lambda h: nn.InstanceNorm2d(6)(h)[:, :, 0, 0],
        lambda h: (h * h.mean((2, 3), keepdim=True).expand_as(h)).mean((2, 3)),
    ],
)
def test_liveness_propagates_through_pooling(pool):
    result, reasons = prune_and_compare(
        Net(lambda m, x: pool(m.conv(x))), (5, 3, 4, 4), (2, 3, 6, 6)
    )
    assert (list_zero_rows(result.conv), reasons) == (UNREAD, "")


def test_a_reshape_that_only_looks_like_a_transpose():
    model = Net(lambda m, x: m.conv(x).flatten(2).reshape(x.size(0), -1, 6).mean(1))
    assert "reshape" in prune_and_compare(model, (5, 3, 1, 1), (5, 3, 2, 2))[1]


def test_group_norm_keeps_or_drops_whole_groups():
    model = Net(lambda m, x: F.group_norm(m.conv(x), 3).amax((2, 3)))
    model.head.weight.data[:, 0] = 0
    assert list_zero_rows(prune_and_compare(model, (5, 3, 4, 4))[0].conv) == [0, 1]


def test_a_gate_loses_rows_but_still_reads_every_unit():
    result, reasons = prune_and_compare(Net(lambda m, x: (h := m.a(x)) * m.b(h).sigmoid()))
    assert (list_zero_rows(result.a), list_zero_rows(result.b)) == ([], UNREAD)
    assert "also read by linear in 'b'" in reasons


def test_a_mask_applied_in_forward_counts_as_zeros():
    model = Net(lambda m, x: m.a(m.b(x)), a=Masked())
    model.head.weight.data[:, 5] = 0
    result, _ = prune_and_compare(model)
    assert (list_zero_rows(result.a), list_zero_rows(result.b)) == ([1, 4, 5], [4, 5])


def write_through_view(m, x):
    h = m.a(x)
    h[:, 0].add_(h[:, 1].clamp(min=20))
    return h


def write_into_base(m, x):
    h = m.b(x)
    view = h.view(-1, 6)
    h += m.a(x)
    return h + view.flip(1).clamp(min=20)


def write_through_conditional_view(m, x):
    h = m.a(x)
    copied = h.t().contiguous()  # h itself, for one row
    copied.copy_(copied.flip(0))
    return h


def assign_column(m, x):
    h = m.a(x)
    h[:, 0] = h[:, 4]
    return h


def store_activation(m, x):
    m.last = m.a(x)
    return m.last


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: F.layer_norm(m.a(x), [6]), "'a' were left: .* through layer_norm"),
        (lambda m, x: m.a(x).softmax(1), "softmax"),
        (lambda m, x: m.a(x).abs().log(), "log"),
        (lambda m, x: 1 / m.a(x), "div"),
        (lambda m, x: x / m.a(x), "div"),
        (lambda m, x: (h := m.a(x)) / h, "div"),
        (lambda m, x: m.a(x)[:, [1, 0, 2, 4, 3, 5]], "getitem"),
        (lambda m, x: F.pad(m.a(x), (1, -1)), "pad"),
        (lambda m, x: F.avg_pool1d(m.a(x), 3, 1, 1), "avg_pool1d"),
        (lambda m, x: m.a(x).t().reshape(-1, 6), "reshape"),
        (lambda m, x: (h := m.a(x)) - h.mean(1, keepdim=True), "also read by mean"),
        (lambda m, x: m.a(m.a(x)), "also read by linear"),
        (lambda m, x: m.a(x) * m.a.weight.norm(), "also read by norm"),
        (lambda m, x: (h := m.a(x), m.b(h))[0], "also read by linear in 'b'"),
        (write_through_view, "view"),
        (write_into_base, "view"),
        (write_through_conditional_view, "view"),
        (assign_column, "view"),
        (store_activation, "kept by the model"),
    ],
)
def test_left_with_a_reason(body, reason):
    model = Net(body)
    result, reasons = prune_and_compare(model, (5, 6), (1, 6))
    assert_same_state(result, model)
    assert re.search(reason, reasons), reasons


def build_recurrent_body(steps):
    def body(m, x):
        h = torch.zeros(6)
        for step in steps(x):
            h = m.a(step + h)
        return h

    return body


def count_calls_in_place(m, x):
    m.calls += 1
    return m.a(x).flip(1) if m.calls > 3 else m.a(x)


def count_calls_by_assignment(m, x):
    m.calls = m.calls + 1
    return m.a(x).flip(1) if m.calls > 3 else m.a(x)


def catch_view_error(m, x):
    try:
        return m.a(x).view(7, 6).flip(1)
    except RuntimeError:
        return m.a(x)


def fails_on_the_example(m, x):
    return m.a(x) if x.size(0) < 7 else m.a(x.view(7, 6)).flip(1)


def fails_in_python(m, x):
    if x.size(0) > 6:
        _, _, _, _, _, _, _ = x.shape
    return m.a(x)


@pytest.mark.parametrize(
    ("body", "shapes", "reason"),
    [
        (lambda m, x: m.a(x).flip(1) if x.max() > 9 else m.a(x), [], "<lambda> branches"),
        (lambda m, x: m.a(x).flip(1) if x.max().item() > 9 else m.a(x), [], "(item)"),
        (lambda m, x: m.a(x).flip(1) if x.numpy().max() > 9 else m.a(x), [], "(numpy)"),
        (lambda m, x: m.a(x).flip(1) if x.shape[0] > 6 else m.a(x), [(7, 6)], "branches"),
        (lambda m, x: m.a(x).flip(1) if len(x) > 6 else m.a(x), [(7, 6)], "(len)"),
        (lambda m, x: m.a(x).flip(2) if x.ndim > 2 else m.a(x), [(7, 2, 6)], "branches"),
        (fails_on_the_example, [(7, 6)], "fails_on_the_example branches"),
        (fails_in_python, [], "fails_in_python branches"),
        (catch_view_error, [(7, 6)], "after an error"),
        (build_recurrent_body(lambda x: x), [(3, 6)], "(unbind)"),
        (build_recurrent_body(lambda x: x.split(1)), [(3, 6)], "(split)"),
        (build_recurrent_body(lambda x: [x[i] for i in range(x.size(0))]), [(3, 6)], "(index)"),
        (count_calls_in_place, [], "its own tensors"),
        (count_calls_by_assignment, [], "its own tensors"),
        (lambda m, x: m.a(x) * x.shape.count(6) * x.shape.numel(), [], "AttributeError"),
    ],
)
def test_a_model_whose_steps_may_vary_is_left(body, shapes, reason):
    model = Net(body, calls=nn.Buffer(torch.tensor(0)))
    result, reasons = prune_and_compare(model, (1, 6), *shapes)
    assert_same_state(result, model)
    assert "cannot be traced" in reasons
    assert reason in reasons
    model.head.reset_parameters()
    assert prune_and_compare(model, (1, 6))[1] == ""


def test_a_reader_in_native_code_is_not_overlooked():
    def hidden(h):
        with torch._C.DisableTorchFunction():  # as in a C++ extension
            return h.flip(1).clamp(min=20.0)

    model = Net(lambda m, x: (h := m.a(x)) + hidden(h))
    result, reasons = prune_and_compare(model)
    assert_same_state(result, model)
    assert "native code" in reasons


def test_hooks_and_overridden_layers_are_seen():
    class Flipped(nn.Linear):
        def forward(self, x):
            return super().forward(x).flip(1)

    hooked = Net(apply_linear_relu)
    hooked.a.register_forward_hook(lambda _, __, h: h.flip(1))
    for model in (hooked, Net(apply_linear_relu, a=Flipped(6, 6))):
        assert "flip" in prune_and_compare(model)[1]


def test_tied_layers_keep_what_either_needs():
    model = Net(lambda m, x: m.b(m.a(x)))
    model.b.weight = model.a.weight
    model.a.weight.data[:, 4] = 0
    assert list_zero_rows(prune_and_compare(model)[0].a) == [4]


def test_torchs_recurrent_and_attention_layers_may_come_earlier():
    encoder = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    model = Net(
        lambda m, x: m.a(m.rnn(m.encoder(x))[0][:, -1]),
        rnn=nn.LSTM(6, 6, batch_first=True),
        encoder=nn.TransformerEncoder(encoder, 1),
    )
    result, reasons = prune_and_compare(model, (5, 4, 6), (2, 7, 6))
    assert (list_zero_rows(result.a), reasons) == (UNREAD, "")


@pytest.mark.parametrize("pack", [lambda **k: k, lambda **k: tuple(k.values()), SimpleNamespace])
def test_another_output_is_a_reader(pack):
    class Both(Net):
        def forward(self, x):
            return pack(logits=self.head(h := self.a(x)), features=h)

    model = Both(None).eval()
    del model.b, model.conv
    (reason,) = zero_unused_weights(model, {0: torch.randn(5, 6)}, "head")
    assert "returned" in reason
    assert list_zero_rows(model.a) == []


@pytest.mark.parametrize("other", [nn.Linear(6, 2), nn.Parameter(torch.ones(6, 2))])
def test_a_layer_that_never_runs_may_read_any_unit(other):
    model = Net(apply_linear_relu, other=other)
    result, reasons = prune_and_compare(model)
    assert_same_state(result, model)
    assert "does not run its layer 'other'" in reasons
    assert (
        list_zero_rows(prune_and_compare(Net(apply_linear_relu, other=nn.Embedding(6, 2)))[0].a)
        == UNREAD
    )


def test_an_internal_error_is_raised(monkeypatch):
    monkeypatch.setattr("l1sel.graph.liveness_rules._get_live_units", lambda *_: len(None))
    with pytest.raises(TypeError, match="has no len"):
        prune_and_compare(Net(apply_linear_relu))


def quantise_layer(model):
    return torch.ao.quantization.quantize_dynamic(model, {"a"})


@pytest.mark.filterwarnings("ignore")
def test_without_a_head_what_cannot_be_traced_is_left():
    model, x = Net(apply_linear_relu).eval(), torch.randn(5, 6)
    del model.b, model.conv
    model.touch_unused_layers = lambda: None
    other = quantise_layer(copy.deepcopy(model))
    expected = other(x)
    assert zero_unused_weights(other, {0: x}, None) == []
    assert torch.equal(other(x), expected)
    assert zero_unused_weights(model, {0: x}, None) == []
    assert list_zero_rows(model.a) == UNREAD


def test_bert_loses_the_rows_of_its_pooler():
    model, inputs = make_tiny_bert()
    model.classifier.weight.data[:, UNREAD] = 0
    assert list_zero_rows(l1sel.prune_unused(model, inputs).bert.pooler.dense) == UNREAD


def test_weights_are_restored_if_the_outputs_change():
    # Without its weights the unit is far from its mean, and overflows half precision.
    model = Net(lambda m, x: m.norm(m.a(x)), norm=nn.BatchNorm1d(6)).eval()
    model.a.weight.data[1], model.a.bias.data[1] = 128, 0
    model.norm.running_mean[1], model.norm.running_var[1] = 768, 0
    before = copy.deepcopy(model.half())
    (reason,) = zero_unused_weights(model, {0: torch.ones(5, 6).half()}, "head")
    assert "outputs were not the same" in reason
    assert_same_state(model, before)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 6), Net(None).head

    def forward(self, ids, mask=None, labels=None):
        assert labels is None
        h = self.embedding(ids) * mask[..., None]
        return {"logits": self.head(h.sum(1) / mask.sum(1, keepdim=True))}


@pytest.mark.parametrize(
    "form",
    [
        lambda ids, mask: (ids, mask),
        lambda ids, mask: [ids.numpy(), mask.double().numpy()],
        lambda ids, mask: {"mask": mask, "ids": ids, "labels": ids[:, 0], "text": ["a", "b"]},
    ],
)
def test_several_inputs(form):
    result = l1sel.prune_unused(Text(), form(torch.randint(9, (2, 4)), torch.ones(2, 4)))
    assert (result.embedding.weight == 0).all(0).nonzero().flatten().tolist() == UNREAD


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_example_is_cast_to_the_model(dtype, device_name):
    result = l1sel.prune_unused(
        Net(apply_linear_relu).to(device_name, dtype), torch.randn(1, 6).numpy()
    )
    assert (list_zero_rows(result.a), result.a.weight.dtype) == (UNREAD, dtype)


def test_the_callers_state_is_unchanged():
    def body(m, x):
        m.noise = torch.rand(1)
        return m.norm(m.a(x.mul_(2)))

    model, x = Net(body, norm=nn.BatchNorm1d(6)), torch.randn(5, 6)
    prune.identity(model.a, "weight")
    set_origin(model, origin := Origin([], {"weight": torch.float16}))
    state, example, generator = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    result = l1sel.prune_unused(model, x)
    assert list_zero_rows(result.a) == UNREAD
    assert get_origin(result) == origin
    assert (model.training, result.training) == (True, False)
    assert not hasattr(model, "noise")
    assert not hasattr(result, "noise")
    assert torch.equal(x, example)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_in_inference_mode():
    model = Net(update_in_place)
    with torch.inference_mode():
        result = l1sel.prune_unused(model, torch.randn(5, 6))
    assert list_zero_rows(result.a) == UNREAD


def test_other_threads_run_as_usual_meanwhile():
    sizes, layer = [], nn.Linear(2, 2)

    def body(m, x):
        thread = threading.Thread(target=lambda: sizes.append(layer(torch.ones(2)).shape))
        thread.start()
        thread.join()
        return m.a(x)

    assert list_zero_rows(prune_and_compare(Net(body))[0].a) == UNREAD
    assert {type(size) for size in sizes} == {torch.Size}


@pytest.mark.parametrize(
    ("model", "example", "head", "error", "message"),
    [
        ({}, torch.ones(2, 6), None, TypeError, "nn.Module"),
        (nn.ReLU(), torch.ones(2, 6), None, ValueError, "no weights"),
        (Net(apply_linear_relu), "text", None, TypeError, "example_input must hold numbers"),
        (Net(apply_linear_relu), torch.ones(0, 6), None, ValueError, "one or more rows"),
        (Net(apply_linear_relu), {}, None, ValueError, "one or more rows"),
        (Net(apply_linear_relu), torch.ones(2, 6), "fc", HeadError, "head='fc'"),
    ],
)
def test_bad_arguments(model, example, head, error, message):
    with pytest.raises(error, match=message):
        l1sel.prune_unused(model, example, head)


def test_nothing_slow_is_imported():
    script = """
import sys, torch, l1sel
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
model[1].weight.data[:, 0] = 0
assert not l1sel.prune_unused(model, torch.ones(1, 2))[0].weight[0].any()
assert not {"sympy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
