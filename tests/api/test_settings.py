"""The caller's torch settings, low precision, and a device without float64."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map_only

import l1sel
from l1sel.options import Options
from tests.helpers.model_variants import OutputWrapper
from tests.helpers.pools import assert_same_selection, make_pool_and_data, mlp, prune_at_random


@contextlib.contextmanager
def coarse_products():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@contextlib.contextmanager
def default_device():
    torch.set_default_device("meta")
    try:
        yield
        assert torch.empty(0).is_meta
    finally:
        torch.set_default_device(None)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "TF32": coarse_products,
    "default device": default_device,
}

# Each gives the network that a public function returns.
CALLS = {
    "select": lambda dense, pruned, data: l1sel.select([pruned], data).model,
    "select with dense": lambda dense, pruned, data: (
        l1sel.select([pruned], data, dense=dense).model
    ),
    "repair": lambda dense, pruned, data: l1sel.repair(pruned, dense, data[0]),
    "shrink": lambda dense, pruned, data: l1sel.shrink(pruned, data[0][:4]),
    "prune_unused": lambda dense, pruned, data: l1sel.prune_unused(pruned, data[0][:4]),
    "make_pool": lambda dense, pruned, data: l1sel.make_pool(dense, data, 0.5, "layerwise")[
        "layerwise-50"
    ],
    "compress": lambda dense, pruned, data: l1sel.compress(dense, data, sparsity=0.5).model,
}


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    pool, data = make_pool_and_data(size=0, rows=150)
    return pool["best"], pool["net0"], data


@pytest.fixture(scope="module", params=CALLS)
def call(request, inputs):
    """A function, and the weights that it returns under torch's defaults."""
    return CALLS[request.param], CALLS[request.param](*inputs).state_dict()


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_callers_settings_change_no_bit_of_the_network(call, inputs, setting):
    with SETTINGS[setting]():
        model = call[0](*inputs)
    torch.testing.assert_close(model.state_dict(), call[1], atol=0, rtol=0)


def test_candidates_are_run_and_scored_in_full_precision():
    """Only some processors have coarse products, so the setting itself is watched."""
    seen, (pool, data) = set(), make_pool_and_data(size=0, rows=200)

    def watch(z):
        seen.add(torch.get_float32_matmul_precision())
        return z

    def loss(z, y):
        return functional.cross_entropy(watch(z), y, reduction="none")

    with coarse_products():
        l1sel.select([OutputWrapper(pool["best"], watch)], data, loss=loss)
    assert seen == {"highest"}


class OnMps(torch.Tensor):
    """Stands for a tensor on Apple's GPU, which has no float64."""

    device = torch.device("mps", 0)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.cpu:
                return result.as_subclass(torch.Tensor).clone()
            assert torch.float64 not in [getattr(t, "dtype", None) for t in tree_leaves(result)]
            return tree_map_only(torch.Tensor, lambda t: t.as_subclass(cls), result)


def on_mps(value):
    if not isinstance(value, nn.Module):
        return tree_map_only(torch.Tensor, lambda t: t.as_subclass(OnMps), value)
    model = copy.deepcopy(value)
    state = {name: on_mps(tensor) for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    return model


def test_networks_on_a_device_without_float64_are_worked_on_the_cpu(call, inputs):
    model = call[0](*(given := [on_mps(each) for each in inputs]))
    assert {p.device.type for p in model.parameters()} == {"cpu"}
    assert {p.device.type for net in given[:2] for p in net.parameters()} == {"mps"}
    torch.testing.assert_close(model.state_dict(), call[1], atol=0, rtol=0)


def test_features_on_a_device_without_float64_are_fitted_on_the_cpu(inputs):
    for fit in (
        lambda x, y: l1sel.multinomial(x[None], y, 0.01).weight,
        lambda x, y: l1sel.select_features([x], y).weight,
        lambda x, y: l1sel.baselines.logme(x, y),
    ):
        torch.testing.assert_close(fit(*on_mps(inputs[2])), fit(*inputs[2]), atol=0, rtol=0)


class InInferenceMode(nn.Sequential):
    forward = torch.inference_mode()(nn.Sequential.forward)


class InAutocast(nn.Sequential):
    forward = torch.autocast("cpu", torch.bfloat16)(nn.Sequential.forward)


@pytest.mark.parametrize("convolutional", [False, True])
def test_inference_mode_on_forward_changes_nothing(convolutional):
    pool, (x, y) = make_pool_and_data(size=1)
    if convolutional:  # with activations large enough for BatchNorm to be folded
        stem = nn.Conv2d(10, 10, 1), nn.BatchNorm2d(10), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        pool = {key: nn.Sequential(*stem, *model) for key, model in pool.items()}
        x = x[..., None, None].expand(-1, -1, 20, 20)
    wrapped = {key: InInferenceMode(*model) for key, model in pool.items()}
    assert_same_selection(l1sel.select(wrapped, (x, y)), l1sel.select(pool, (x, y)))


def test_autocast_on_forward_is_kept_and_the_figures_are_its_own():
    pool, (x, y) = make_pool_and_data(size=1)
    result = l1sel.select({k: InAutocast(*model) for k, model in pool.items()}, (x, y), holdout=0)
    z = result.model(x)
    assert (result.winner, z.dtype, result.weight.dtype) == ("best", torch.bfloat16, torch.float32)
    assert result.after.loss == pytest.approx(functional.cross_entropy(z.float(), y).item(), 2e-3)
    assert result.after.loss < 0.7 * result.before.loss


@pytest.mark.parametrize("refit", [True, False])
def test_a_half_precision_head_that_overflows_on_some_rows_fails(refit):
    x = torch.randn(800, 1).abs().sort(0).values
    y = 5e4 * x.clamp(max=1.2)
    overflowing, dim = (nn.Sequential(nn.ReLU(), nn.Linear(1, 1)).half() for _ in range(2))
    overflowing[1].weight.data.fill_(5e4)
    dim.insert(0, nn.Threshold(9, 1.0))
    assert 0.1 < overflowing(x.half()).isinf().float().mean() < 0.3
    result = l1sel.select({"overflowing": overflowing, "dim": dim}, (x, y), refit=refit)
    assert result.winner == "dim"
    assert "infinite" in result.candidates["overflowing"].reason


def test_a_new_head_never_overflows_half_precision():
    x, model = torch.rand(500, 3), nn.Linear(3, 1).half()
    result = l1sel.select([model], (x, 1e5 * x[:, :1]))
    assert result.model(x.half()).isfinite().all()
    assert result.after.loss <= result.before.loss


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("mask_first", [False, True])
def test_stacked_hooks_are_multiplied_out(mask_first):
    pool, (x, y) = make_pool_and_data(size=0, rows=400)
    stacked, plain = prune_at_random(pool["best"], 0), mlp()
    for layer in stacked[::2]:
        if mask_first:
            nn.utils.weight_norm(prune.l1_unstructured(layer, "weight", 0.2), "weight_orig")
        else:
            prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.2)
    for _ in range(2):  # the first hook reads what the second left in the pass before
        stacked(x)
    for own, layer in zip(plain[::2], stacked[::2], strict=True):
        own.weight.data, own.bias.data = layer.weight.data.clone(), layer.bias.data.clone()
    result, expected = (l1sel.select([model], (x, y)) for model in (stacked, plain))
    assert_same_selection(result, expected)
    assert result.before.nonzero == expected.before.nonzero
    assert result.model.state_dict().keys() == plain.state_dict().keys()
    assert len(stacked[0]._forward_pre_hooks) == 2


def test_a_limit_may_be_a_whole_float():
    assert repr(Options(max_bytes=200e6).max_bytes) == "200000000"
    for value in (2.5, 0.0, float("inf"), float("nan")):
        with pytest.raises(ValueError, match="max_bytes must be a whole number"):
            Options(max_bytes=value)


def test_too_many_candidates_are_refused():
    with pytest.raises(ValueError, match="candidates must be a whole number from 1 to 100,000"):
        l1sel.compress(nn.Linear(2, 2), torch.zeros(9, 2), macs=0.5, candidates=10**9)
