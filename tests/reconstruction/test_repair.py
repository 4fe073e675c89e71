"""Refitting every layer against the dense network."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import l1sel
from l1sel.graph.replay import Replay
from l1sel.reconstruction import engine, repair_layers
from l1sel.utils.scratch import ScratchFile
from tests.helpers.marks import not_emulated
from tests.helpers.networks import BasicBlock, prune_copy
from tests.helpers.reconstruction import (
    ReusedLayerNet,
    build_mlp,
    build_tiny_transformer,
    compute_output_error,
    make_correlated_inputs,
    make_resnet_and_inputs,
    make_token_batch,
)

pytestmark = pytest.mark.usefixtures("disable_gradients")


def prune_half(dense):
    """Return a copy with a random half of every weight matrix set to zero."""
    model = copy.deepcopy(dense)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name and "wpe" not in name and "wte" not in name:
            weight *= torch.rand_like(weight) < 0.5
    return model


def collect_regressions(model, dense, x):
    regressions = []
    update = SimpleNamespace(apply=regressions.append)
    engine.ReconstructionEngine(model, dense, [{0: x}]).run(update)
    return regressions


def assert_same_zeros(model, repaired):
    for (name, old), new in zip(model.named_parameters(), repaired.parameters(), strict=True):
        assert torch.equal(old == 0, new == 0), name


def assert_repairs(model, dense, x, factor):
    """Check that a repair on half of `x` divides the error on the other half by `factor`."""
    train_inputs, test_inputs = x.chunk(2)
    repaired = l1sel.repair(model, dense, train_inputs)
    assert_same_zeros(model, repaired)
    assert (
        compute_output_error(repaired, dense, test_inputs)
        < compute_output_error(model, dense, test_inputs) / factor
    )
    return repaired


@not_emulated
def test_one_layer_reaches_its_least_squares_fit(device):
    dense, x = nn.Linear(12, 5).double(), make_correlated_inputs(3000, 12).double()
    model = prune_half(dense)
    repaired = l1sel.repair(model.to(device), dense, x).cpu()
    for unit, keep in enumerate(model.weight.cpu() != 0):
        design, y = functional.pad(x[:, keep], (0, 1), value=1), dense(x)[:, unit, None]
        best = (design @ torch.linalg.lstsq(design, y).solution - y).square().mean()
        assert best <= (repaired(x)[:, unit, None] - y).square().mean() < 1.1 * best + 1e-5


@not_emulated
def test_a_residual_network(device):
    dense, x = make_resnet_and_inputs()
    dense, x = dense.to(device), x.to(device)
    model = prune_half(dense)
    before = copy.deepcopy((model.state_dict(), dense.state_dict(), torch.get_rng_state()))
    repaired = assert_repairs(model, dense, x, 3)
    after = model.state_dict(), dense.state_dict(), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(p.is_contiguous() and p.device.type == x.device.type for p in repaired.parameters())


@given(st.data())
def test_sampled_inputs_reproduce_any_convolution(data):
    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2, 4]))
    sizes = st.tuples(*[st.integers(1, 3)] * rank)
    kernel, stride, dilation = (data.draw(sizes) for _ in range(3))
    options = {"padding": data.draw(st.integers(0, 2)), "dilation": dilation, "groups": groups}
    kind = data.draw(st.sampled_from(["Conv", "ConvTranspose", "same", "reflect"]))
    if kind == "same":
        options["padding"], stride = "same", 1
    elif kind == "reflect":
        options["padding_mode"] = kind
    elif kind == "ConvTranspose":
        options["output_padding"] = [step - 1 for step in stride]
    name = f"{kind if kind.startswith('Conv') else 'Conv'}{rank}d"
    layer = getattr(nn, name)(4, 8, kernel, stride, bias=False, **options).double()
    x = torch.randn(2, 4, *(7, 8, 7)[:rank], dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        (regression,) = collect_regressions(layer, None, x)
        (against_dense,) = collect_regressions(layer, layer, x)
    # Only the first cross moment is derived from the weights; the second comes from the outputs.
    torch.testing.assert_close(against_dense.cross_moment, regression.cross_moment)
    moments, weights = regression.target_moments, regression.weights
    output_power = (weights @ regression.gram * weights).sum(2)[:, None]
    torch.testing.assert_close(output_power, moments.variance + moments.mean.square())


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: nn.Conv2d(8, 8, 3, groups=2),
        lambda: nn.Conv2d(8, 16, 3, groups=8),
        lambda: nn.ConvTranspose2d(8, 6, 3, stride=2, groups=2),
    ],
)
def test_grouped_depthwise_and_transposed_convolutions(build_layer):
    dense = nn.Sequential(build_layer(), nn.GELU())
    smooth = functional.interpolate(make_correlated_inputs(100, 8, 2, 2), 8, mode="bilinear")
    assert_repairs(prune_half(dense), dense, smooth, 1.5)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, kdim=6, vdim=10, batch_first=True)

    def forward(self, x):
        return self.attention(x, x[..., :6], x[..., 6:])[0]


@pytest.mark.parametrize(
    "build_layer", [lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), CrossAttention]
)
def test_every_projection_of_torchs_attention(build_layer):
    dense = build_layer().eval()
    model = prune_half(dense)
    repaired = assert_repairs(model, dense, make_correlated_inputs(400, 16, 5).mT, 5)
    for old, new in zip(model.parameters(), repaired.parameters(), strict=True):
        assert old.ndim == 1 or not any(map(torch.equal, old.chunk(3), new.chunk(3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["gpt2", "distilbert"])
def test_hugging_face_models_on_batches_of_many_lengths(name):
    dense = build_tiny_transformer(name)
    model = prune_half(dense)
    unpadded = make_token_batch(40, 6) | {"attention_mask": torch.ones(40, 6, dtype=torch.int64)}
    batches, test_inputs = (
        [unpadded, make_token_batch(40, 6), make_token_batch(30, 9)],
        make_token_batch(50, 7),
    )
    repaired, other = copy.deepcopy(model), copy.deepcopy(model)
    assert repair_layers(repaired, dense, batches) == []
    assert_same_zeros(model, repaired)
    old, new, expected = (
        net(**test_inputs).last_hidden_state[test_inputs["attention_mask"] > 0]
        for net in (model, repaired, dense)
    )
    assert (new - expected).square().mean() < (old - expected).square().mean() / 2
    # The tokens at padded positions do not affect the fit.
    for batch in batches:
        batch["input_ids"] = batch["input_ids"] * batch["attention_mask"]
    repair_layers(other, dense, batches)
    torch.testing.assert_close(other.state_dict(), repaired.state_dict())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right, self.last = (nn.Linear(12, 12) for _ in range(4))

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.last(self.left(hidden) if x.mean() > 0 else self.right(hidden))


def test_batches_that_take_different_branches():
    dense, x = Branches(), make_correlated_inputs(2000, 12)
    model = prune_half(dense)
    repaired = copy.deepcopy(model)
    assert repair_layers(repaired, dense, [{0: x + 1}, {0: x - 2}]) == []
    for rows in (x + 1, x - 2):
        assert (
            compute_output_error(repaired, dense, rows)
            < compute_output_error(model, dense, rows) / 3
        )
    (note,) = repair_layers(model, dense, [{0: x + 1}])
    reason = "the forward pass on these rows does not use the weights"
    assert note == f"Not refitted: 'right', since {reason}."


def test_narrowed_units_are_matched_to_dense_units():
    dense, model, x = (
        build_mlp(12, 40, 40, 3),
        build_mlp(12, 25, 25, 3),
        make_correlated_inputs(2000, 12),
    )
    columns = torch.arange(12)
    for layer, dense_layer in zip(model[::2], dense[::2], strict=True):
        rows = torch.randperm(40)[:25] if layer.out_features == 25 else torch.arange(3)
        layer.weight.copy_(dense_layer.weight[rows][:, columns])
        layer.bias.copy_(dense_layer.bias[rows])
        columns = rows
    assert_repairs(model, dense, x, 20)


def build_narrowed(dense, kept):
    """Return the two-layer network `dense` with only the hidden units `kept`."""
    model = build_mlp(dense[0].in_features, len(kept), dense[2].out_features)
    model[0].weight.copy_(dense[0].weight[kept])
    model[0].bias.copy_(dense[0].bias[kept])
    model[2].weight.copy_(dense[2].weight[:, kept])
    return model


def test_units_with_nearly_proportional_outputs_are_matched():
    dense, kept = build_mlp(24, 200, 3), torch.randperm(200)[:20]
    x = torch.randn(500, 1) * torch.randn(24) + 1e-4 * torch.randn(500, 24)
    first = collect_regressions(build_narrowed(dense, kept), dense, x)[0]
    expected = dense[0](x)[:, kept]
    torch.testing.assert_close(first.target_moments.mean.flatten(), expected.mean(0))
    torch.testing.assert_close(first.cross_moment[0], expected.T @ (x - x.mean(0)) / len(x))


def test_a_dead_unit_is_not_reported_as_unmatched():
    dense, x = build_mlp(12, 40, 3), make_correlated_inputs(500, 12)
    dense[0].weight[:2] *= 1e-20
    model = build_narrowed(dense, torch.arange(25))
    assert repair_layers(model, dense, [{0: x}]) == []
    # A live unit that falls where all dense ones rise.
    model[0].weight[5], dense[0].weight[2:] = -1, 1
    (note,) = repair_layers(model, dense, [{0: x[:, :1].expand(-1, 12)}])
    assert note == "Some units of '0' match no dense unit, and were not refitted."


@pytest.mark.parametrize("renumbered", [False, True])
def test_a_dropped_block(renumbered):
    dense, x = make_resnet_and_inputs(blocks=3)
    model = copy.deepcopy(dense)
    model[3] = nn.Identity()
    reference = l1sel.repair(model, dense, x[:200])
    if renumbered:
        del model[3]
    repaired = assert_repairs(model, dense, x, 2)
    torch.testing.assert_close(repaired(x), reference(x))


def test_an_inserted_layer_is_unmatched_and_shifts_no_other_match():
    dense, x = build_mlp(40, 40, 40, 40, 4), make_correlated_inputs(800, 40)
    layers, inserted = prune_half(dense), nn.Linear(40, 40)
    nn.init.eye_(inserted.weight)
    with pytest.warns(UserWarning, match="Not refitted: '3'"):
        assert_repairs(nn.Sequential(*layers[:2], inserted, *layers[2:]), dense, x, 5)


@pytest.mark.parametrize("size", [50, 150, 300])
def test_a_list_of_batches_equals_their_concatenation(size):
    dense, x = build_mlp(12, 16, 4), make_correlated_inputs(400, 12)
    model = prune_half(dense)
    from_batches, from_rows = (
        l1sel.repair(model, dense, rows) for rows in (list(x.split(size)), x)
    )
    torch.testing.assert_close(from_batches.state_dict(), from_rows.state_dict())


class Shifted(nn.Sequential):
    def forward(self, x, shift=0):
        return super().forward(x + shift)


@pytest.mark.parametrize("count", [2, 3])
def test_a_list_that_may_be_batches_or_arguments_is_refused(count):
    dense, parts = Shifted(*build_mlp(12, 16, 4)), make_correlated_inputs(600, 12).chunk(count)
    model = prune_half(dense)
    with pytest.raises(ValueError, match=f"list of {count} arrays of one shape"):
        l1sel.repair(model, dense, list(parts))
    batched, from_rows = (
        l1sel.repair(model, dense, d) for d in (list(zip(parts)), torch.cat(parts))
    )
    torch.testing.assert_close(batched.state_dict(), from_rows.state_dict())


def test_a_network_whose_batchnorm_was_folded():
    dense, x = make_resnet_and_inputs()
    model = prune_half(dense)
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    assert_repairs(model, dense, x, 3)


def test_dead_units_and_pruned_biases_stay():
    dense, x = make_resnet_and_inputs()
    model = prune_half(dense)
    model[3].conv1.weight[0] = model[3].bn1.weight[1] = model[-1].bias[2] = 0
    repaired = assert_repairs(model, dense, x, 3)
    assert torch.equal(repaired[3].bn1.running_mean[:2], model[3].bn1.running_mean[:2])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions_and_live_masks(dtype):
    dense, x = build_mlp(12, 20, 3), make_correlated_inputs(1000, 12)
    model = copy.deepcopy(dense).to(dtype)
    prune.random_unstructured(model[0], "weight", 0.5)
    repaired = l1sel.repair(model, dense, [(rows, rows[:, 0]) for rows in x.split(64)])
    assert repaired[0].weight.dtype == dtype
    assert torch.equal(repaired[0].weight != 0, model[0].weight_mask.bool())
    before = (model(x.to(dtype)) - dense(x)).square().mean()
    assert compute_output_error(repaired.float(), dense, x) < before / 10


def test_inputs_of_very_different_scales():
    dense, x = build_mlp(12, 20, 3), make_correlated_inputs(2000, 12)
    scales = torch.logspace(-2, 3, 12)
    dense[0].weight /= scales
    assert_repairs(prune_half(dense), dense, (x + 3) * scales, 5)


def test_few_rows_do_not_overfit():
    dense, x = build_mlp(60, 60, 3), torch.randn(2000, 60)
    model = prune_copy(dense, 0.3, 0, noise=0)
    assert compute_output_error(
        l1sel.repair(model, dense, x[:20]), dense, x
    ) < 1.2 * compute_output_error(model, dense, x)


def test_repairing_the_dense_network_changes_nothing():
    dense, x = make_resnet_and_inputs()
    repaired = l1sel.repair(dense, dense, x)
    torch.testing.assert_close(repaired.state_dict(), dense.state_dict(), rtol=0, atol=0)


class WritesThroughAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv2d(4, 4, 1) for _ in range(3))

    def forward(self, x):
        hidden = self.first(x)
        half = hidden[:, :2]
        half += self.second(x)[:, 2:]
        return self.last(hidden).view(len(x), -1)


@not_emulated
def test_activations_on_disk_give_the_same_network(device, monkeypatch):
    dense, x = WritesThroughAView().to(device), make_correlated_inputs(50, 4, 5, 5)
    model, writes, write = prune_half(dense), [], ScratchFile.write
    monkeypatch.setattr(ScratchFile, "write", lambda *args: writes.append(1) or write(*args))
    in_memory = l1sel.repair(model, dense, x)
    assert not writes
    on_disk = l1sel.repair(model, dense, x, memory_mb=0)
    assert writes
    torch.testing.assert_close(on_disk.state_dict(), in_memory.state_dict())


def test_each_step_runs_once_for_each_batch(monkeypatch):
    dense, steps, step = build_mlp(*[6] * 30), [], Replay.run_step
    monkeypatch.setattr(
        Replay, "run_step", lambda run: steps.append((id(run), run.index)) or step(run)
    )
    repair_layers(prune_half(dense), dense, [{0: make_correlated_inputs(50, 6)} for _ in range(3)])
    assert len(steps) == len(set(steps)) > 6 * 50


@not_emulated
def test_without_dense_the_statistics_are_those_of_all_rows(device):
    dense, x = make_resnet_and_inputs()
    model = prune_half(dense).to(device)
    expected = copy.deepcopy(model)
    torch.optim.swa_utils.update_bn([x.to(device)], expected)
    sorted_rows = x[x.mean((1, 2, 3)).argsort()]
    assert repair_layers(model, None, [{0: rows} for rows in sorted_rows.split(57)]) == []
    torch.testing.assert_close(
        model(x.to(device)), expected.eval()(x.to(device)), atol=2e-3, rtol=0
    )


def build_batchnorm_classifier():
    """Return an accurate classifier of four clusters, and its rows."""
    y = torch.arange(400) % 4
    x = 4 * torch.eye(4)[y] + 0.5 * torch.randn(400, 4)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    for layer in model[::2]:
        layer.weight.copy_(torch.eye(4))
        layer.bias.zero_()
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x, y


@pytest.mark.parametrize("labelled", [True, False])
def test_statistics_of_one_class_do_not_replace_accurate_ones(labelled):
    model, x, y = build_batchnorm_classifier()
    data = (x[y == 0], y[y == 0]) if labelled else x[y == 0]
    with pytest.warns(UserWarning, match="BatchNorm statistics were kept"):
        repaired = l1sel.repair(model, None, data)
    assert torch.equal(repaired(x), model(x))


@pytest.mark.parametrize("labelled", [True, False])
def test_stale_statistics_are_replaced_even_if_the_model_was_confident(labelled):
    model, x, y = build_batchnorm_classifier()
    model[0].bias[0] = 20
    repaired = l1sel.repair(model, None, (x, y) if labelled else x)
    assert (repaired(x).argmax(1) == y).float().mean() > 0.99


def test_a_repair_with_non_finite_outputs_is_undone(monkeypatch):
    def corrupt_weights(model, *_, **__):
        model[2].weight.fill_(torch.nan)
        return []

    dense, x = build_mlp(6, 8, 3), make_correlated_inputs(50, 6)
    model = prune_half(dense)
    monkeypatch.setattr("l1sel.api.repair.repair_layers", corrupt_weights)
    with pytest.warns(UserWarning, match="further from dense"):
        assert torch.equal(l1sel.repair(model, dense, x)(x), model(x))


def test_out_of_memory_in_the_joint_fit_is_raised(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    dense = build_mlp(6, 8, 3)
    monkeypatch.setattr("l1sel.reconstruction.joint.iterate_lbfgs", fail)
    with pytest.raises(torch.OutOfMemoryError):
        l1sel.repair(prune_half(dense), dense, make_correlated_inputs(600, 6))


def test_a_warning_names_the_skipped_layers():
    dense, x = ReusedLayerNet(), make_correlated_inputs(300, 6)
    model = prune_half(dense)
    with pytest.warns(UserWarning, match="'twice', 'recurrent.weight_ih_l0', .* shared") as caught:
        repaired = l1sel.repair(model, dense, x)
    assert caught[0].filename == __file__
    assert torch.equal(repaired.twice.weight, model.twice.weight)
    assert compute_output_error(repaired, dense, x) < compute_output_error(model, dense, x)
    with pytest.warns(UserWarning, match="'0', '2', since no layer of the dense network"):
        l1sel.repair(build_mlp(6, 4, 2), dense, x)
    with pytest.warns(UserWarning, match="no BatchNorm"):
        l1sel.repair(model, None, x)


def test_a_layer_that_exceeds_the_memory_is_skipped(monkeypatch):
    dense, x = build_mlp(600, 8, 3), make_correlated_inputs(100, 600)
    model = prune_half(dense)
    monkeypatch.setattr(engine, "get_memory_capacity", lambda _: 1e6)
    with pytest.warns(UserWarning, match="Not refitted: '0', since the fit would need more memory"):
        repaired = l1sel.repair(model, dense, x)
    assert torch.equal(repaired[0].weight, model[0].weight)
    assert compute_output_error(repaired, dense, x) < compute_output_error(model, dense, x) / 2


def test_a_repair_that_increases_the_error_is_undone():
    dense, x = build_mlp(6, 8, 3), make_correlated_inputs(300, 6)
    model = prune_half(dense)
    # The same function, from a last layer that is its opposite.
    model[2].weight *= -1
    model[2].bias *= -1
    model.register_forward_hook(lambda _, __, output: -output)
    with pytest.warns(UserWarning, match="further from dense"):
        repaired = l1sel.repair(model, dense, x)
    assert torch.equal(repaired(x), model(x))


def test_bad_input():
    dense, x = build_mlp(6, 8, 3), make_correlated_inputs(300, 6)
    model, broken = prune_half(dense), x.index_fill(0, torch.tensor(7), torch.nan)
    for arguments, options, message in [
        ((model, x, x), {}, "dense must be an nn.Module"),
        ((model, build_mlp(5, 3), x), {}, "dense fails on these rows"),
        ((model, dense, x[:, :5]), {}, "model fails on these rows"),
        ((model, dense, x[:0]), {}, "no rows"),
        ((model, dense, broken), {}, "input of '0.weight' has NaN"),
        ((nn.ReLU(), dense, x), {}, "no weights"),
        ((model, dense, x), {"max_rows": 0}, "max_rows must be"),
        ((model, dense, x), {"memory_mb": -1}, "memory_mb must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            l1sel.repair(*arguments, **options)


@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(1)])
def test_a_cheap_network_gains_from_the_joint_fit(last, monkeypatch):
    dense, x = build_mlp(12, 30, 30, 4).append(last), 3 * make_correlated_inputs(3000, 12)
    model = prune_copy(dense, 0.7, 0)
    jointly = assert_repairs(model, dense, x, 5)
    monkeypatch.setattr("l1sel.reconstruction.joint.JOINT_MAX_MACS", 1)
    separately = assert_repairs(model, dense, x, 1)
    assert compute_output_error(jointly, dense, x[1500:]) < 0.7 * compute_output_error(
        separately, dense, x[1500:]
    )


def test_a_blocks_last_layer_compensates_for_its_projection():
    dense, x = BasicBlock(8, 16).eval(), make_correlated_inputs(100, 8, 6, 6)
    model = copy.deepcopy(dense)
    model.downsample[0].weight.zero_()
    order = [regression.layer.name for regression in collect_regressions(model, dense, x)]
    assert order == ["conv1.weight", "downsample.0.weight", "conv2.weight"]
    assert_repairs(model, dense, x, 1.5)


class MaskedLinear(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("mask", torch.ones_like(self.weight))

    def forward(self, x):
        return functional.linear(x, self.mask * self.weight, self.bias)


def test_layers_that_apply_their_own_mask():
    dense = nn.Sequential(MaskedLinear(12, 20), nn.ReLU(), MaskedLinear(20, 3))
    model, x = copy.deepcopy(dense), make_correlated_inputs(400, 12)
    model[0].mask.bernoulli_()
    repaired = l1sel.repair(model, dense, x)
    assert torch.equal(repaired[0].weight != 0, model[0].mask != 0)
    assert model[0].weight.all()
    assert compute_output_error(repaired, dense, x) < compute_output_error(model, dense, x) / 10
