"""The layerwise pruner, and the solvers under it."""

import copy
import inspect
import itertools
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import l1sel
from l1sel.pruning.plan import Settings, SettingTypes
from l1sel.pruning.unstructured.layerwise import SaliencyCurve, _allocate_weights
from l1sel.reconstruction.sensitivity import compute_sensitivities
from l1sel.solvers.least_squares import compute_gram_matrix, solve_masked_least_squares
from l1sel.solvers.quasi_newton import iterate_lbfgs
from l1sel.solvers.subsets import Admm, SparsityPattern
from tests.helpers.marks import not_emulated
from tests.helpers.networks import prune_copy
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


def list_matrices(model):
    return [p for p in model.parameters() if p.ndim > 1]


def count_zeros(model):
    return sum(int((weight == 0).sum()) for weight in list_matrices(model))


@given(st.integers(1, 3), st.integers(1, 30), st.integers(1, 500), st.integers(0, 99))
def test_the_gram_matrix(groups, rows, width, seed):
    x = torch.randn(groups, rows, width, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(compute_gram_matrix(x), x.mT @ x / rows)


@given(st.integers(1, 3), st.integers(1, 30), st.integers(1, 12), st.integers(0, 99))
def test_masked_least_squares_against_a_direct_solve(groups, rows, width, seed):
    torch.manual_seed(seed)
    x, cross = torch.randn(groups, rows, width).double(), torch.randn(groups, 4, width).double()
    gram, ridge, mask = x.mT @ x / rows, 0.01 + cross[:, :1].abs(), torch.rand(cross.shape) < 0.6
    actual = solve_masked_least_squares(gram, cross, ridge, mask, 50)
    expected = torch.zeros_like(actual)
    for group, unit in itertools.product(range(groups), range(4)):
        keep, system = mask[group, unit], gram[group] + ridge[group, 0].diag()
        expected[group, unit, keep] = torch.linalg.solve(
            system[keep][:, keep], cross[group, unit, keep]
        )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_admm_is_near_the_optimal_pattern():
    x = make_correlated_inputs(500, 8).double() + 0.3 * torch.randn(500, 8)
    gram, dense = compute_gram_matrix(x[None]), torch.randn(1, 50, 8).double()
    ridge = torch.zeros(1, 1, 8)

    def compute_errors(mask):
        change = solve_masked_least_squares(gram, dense @ gram, ridge, mask, 20) - dense
        return (change @ gram * change).sum(2)

    pairs = [
        torch.tensor([i in pair for i in range(4)]) for pair in itertools.combinations(range(4), 2)
    ]
    masks = [torch.cat(both).expand(1, 50, 8) for both in itertools.product(pairs, pairs)]
    best = torch.stack([compute_errors(mask) for mask in masks]).amin(0).sum()
    _, mask = Admm(gram, ridge, 90).solve(dense @ gram, dense, SparsityPattern(2, 4).compute_mask)
    by_magnitude = compute_errors(SparsityPattern(2, 4).compute_mask(dense.abs())).sum()
    assert 0 <= compute_errors(mask).sum() - best < (by_magnitude - best) / 2


def test_lbfgs_minimises_the_rosenbrock_function():
    def compute_rosenbrock(x):
        return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2

    def evaluate(x):
        with torch.enable_grad():
            (value := compute_rosenbrock(x := x.detach().requires_grad_())).backward()
        return value.item(), x.grad

    path = list(iterate_lbfgs(evaluate, torch.tensor([0.0, 1.0], dtype=torch.float64), 100))
    assert all(compute_rosenbrock(b) <= compute_rosenbrock(a) for a, b in itertools.pairwise(path))
    assert path[-1].tolist() == pytest.approx([1, 1], abs=1e-4)


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(0, 170), st.integers(0, 99)
)
def test_allocation_keeps_the_most_salient_weights(sizes, budget, seed):
    generator, curves, saliencies = np.random.default_rng(seed), [], []
    for size in sizes:
        values = np.sort(generator.integers(-3, 3, 3))  # with ties within and between layers
        log_ranks = np.log(size * np.array([0.83, 0.41, 0.13]))
        curves.append(SaliencyCurve(values, log_ranks, size))
        saliencies.append(np.interp(np.log(np.arange(size) + 1), log_ranks[::-1], values[::-1]))
    counts = _allocate_weights(curves, budget)
    kept = np.concatenate([x[:count] for x, count in zip(saliencies, counts, strict=True)])
    assert sum(counts) == min(budget, sum(sizes))
    assert sorted(kept)[::-1] == pytest.approx(sorted(np.concatenate(saliencies))[::-1][:budget])


def test_sensitivity_equals_the_output_error_per_unit_error():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    model[1].weight.uniform_(0.5, 2)
    actual = compute_sensitivities(model, [{0: x} for x in torch.randn(3, 3000, 4)])
    torch.testing.assert_close(
        actual["0.weight"], model[2].weight.square().sum(0), rtol=0.05, atol=0
    )
    torch.testing.assert_close(actual["2.weight"], torch.ones(3))


@not_emulated
def test_layerwise_beats_repaired_magnitude_pruning(device):
    dense, x = make_resnet_and_inputs()
    dense, (train_inputs, test_inputs) = dense.to(device), x.to(device).chunk(2)
    before = copy.deepcopy(dense.state_dict())
    pool = l1sel.make_pool(dense, train_inputs, [0.6, 0.85], "layerwise")
    assert list(pool) == ["layerwise-60", "layerwise-85"]
    torch.testing.assert_close(dense.state_dict(), before, rtol=0, atol=0)
    for sparsity, model in zip([0.6, 0.85], pool.values(), strict=True):
        assert count_zeros(model) == round(sparsity * sum(w.numel() for w in list_matrices(dense)))
        baseline = l1sel.repair(
            prune_copy(dense.cpu(), sparsity, 0, noise=0), dense, train_inputs
        ).to(device)
        assert (
            compute_output_error(model, dense.to(device), test_inputs)
            < compute_output_error(baseline, dense, test_inputs) / 2
        )


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.major, self.minor = nn.Linear(30, 30), nn.Linear(30, 30)
        self.minor.weight *= 10

    def forward(self, x):
        return self.major(x) + self.minor(x) / 1000


def test_the_weights_go_to_the_layer_that_the_output_depends_on():
    (model,) = l1sel.make_pool(TwoPaths(), torch.randn(400, 30), 0.6, "layerwise").values()
    assert model.major.weight.count_nonzero() > 20 * model.minor.weight.count_nonzero()


@pytest.mark.parametrize(("kept", "size"), [(2, 4), (1, 4), (3, 8)])
def test_a_pattern_runs_along_the_input_channels(kept, size):
    dense, x = make_resnet_and_inputs()
    with pytest.warns(UserWarning, match=f"Left dense: '0', since .* multiple of {size}"):
        pool = l1sel.make_pool(dense, x[:100], methods="layerwise", pattern=f"{kept}:{size}")
    first, *others = list_matrices(pool[f"layerwise-{kept}of{size}"])
    assert first.all()
    for weight in others:
        assert (weight.movedim(1, -1).reshape(-1, size).count_nonzero(1) == kept).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_and_transposed_weights():
    dense, data = build_tiny_transformer("gpt2"), [make_token_batch(30, 6), make_token_batch(30, 8)]
    (model,) = l1sel.make_pool(dense, data, 0.5, "layerwise", pattern="2:4").values()
    for block in model.h:
        for layer in block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj:
            assert (layer.weight.T.reshape(-1, 4).count_nonzero(1) == 2).all()
    (model,) = l1sel.make_pool(dense, data, 0.75, "layerwise").values()
    assert count_zeros(model.h) == 0.75 * sum(w.numel() for w in list_matrices(dense.h))
    assert torch.equal(model.wte.weight, dense.wte.weight)


def test_torchs_attention_is_counted_once():
    dense = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    (model,) = l1sel.make_pool(dense, torch.randn(50, 5, 8), 0.75, "layerwise").values()
    assert count_zeros(model) == 0.75 * sum(w.numel() for w in list_matrices(dense))


def test_old_zeros_stay_and_excluded_layers_are_untouched():
    dense, x = prune_copy(build_mlp(12, 20, 20, 3), 0.5, 0), make_correlated_inputs(300, 12)
    pool = l1sel.make_pool(dense, (x, x[:, 0]), [0.2, 0.8], "layerwise", exclude="2")
    for model in pool.values():
        assert not any(
            b[a == 0].any() for a, b in zip(list_matrices(dense), list_matrices(model), strict=True)
        )
        torch.testing.assert_close(model[2].state_dict(), dense[2].state_dict(), rtol=0, atol=0)
    assert count_zeros(pool["layerwise-20"]) == count_zeros(dense)
    assert count_zeros(pool["layerwise-80"]) - count_zeros(dense[2]) == 240


def test_layers_that_cannot_be_refitted_are_pruned_by_magnitude():
    dense = ReusedLayerNet()
    with pytest.warns(UserWarning, match="Not refitted: 'twice', 'recurrent"):
        (model,) = l1sel.make_pool(dense, make_correlated_inputs(100, 6), 0.5, "layerwise").values()
    assert count_zeros(model) == 132
    assert count_zeros(model.last) == 6


def test_narrow_makes_smaller_networks():
    dense, x = build_mlp(12, 64, 64, 3), make_correlated_inputs(400, 12)
    pool = l1sel.make_pool(dense, x, [0.3, 0.6], "narrow")
    sizes = [sum(w.numel() for w in list_matrices(model)) for model in (dense, *pool.values())]
    assert list(pool) == ["narrow-30", "narrow-60"]
    assert sizes[2] <= 0.4 * sizes[0] < sizes[1] <= 0.7 * sizes[0]
    assert compute_output_error(pool["narrow-60"], dense, x) < 0.1 * dense(x).var(0).mean()
    (model,) = l1sel.make_pool(dense, x, 0.3, "narrow", exclude="0").values()
    assert torch.equal(model[0].weight, dense[0].weight)


def test_labelled_and_unlabelled_methods_read_a_stream_once():
    dense, x = build_mlp(6, 8, 3), make_correlated_inputs(120, 6)
    stream = ((rows, dense(rows).argmax(1)) for rows in x.split(40))
    pool = l1sel.make_pool(dense, stream, 0.5, ["layerwise", "chita"], chita_gradients=10)
    (alone,) = l1sel.make_pool(dense, x, 0.5, "layerwise").values()
    torch.testing.assert_close(pool["layerwise-50"].state_dict(), alone.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pattern": "4:2"}, "pattern must be N:M"),
        ({"pattern": "2:4", "methods": ["magnitude"]}, "needs the method 'layerwise' alone"),
        ({"pattern": "2:4", "sparsities": 0.9}, "is a sparsity of 0.5"),
        ({"sparsities": None}, "sparsities must be fractions"),
        ({"data": None}, "layerwise needs data"),
        ({"data": torch.ones(9, 5)}, "model fails on these rows"),
        ({"data": torch.full((9, 6), torch.nan)}, "NaN"),
        ({"methods": "random", "draws": 10**9}, "a pool of 1,000,000,000 networks is more"),
    ],
)
def test_invalid_arguments_are_named(change, message):
    arguments = {"data": make_correlated_inputs(20, 6), "sparsities": 0.5, "methods": "layerwise"}
    with pytest.raises(ValueError, match=message):
        l1sel.make_pool(build_mlp(6, 8, 3), **arguments | change)


def test_help_and_editors_see_every_option():
    declared = {each.name: each.type for each in fields(Settings)}
    assert {k: v.__forward_arg__ for k, v in SettingTypes.__annotations__.items()} == declared
    parameters = inspect.signature(l1sel.make_pool).parameters
    for name, kind in declared.items():
        assert parameters[name].annotation == kind
        assert f"\n    {name}: " in l1sel.make_pool.__doc__
    code = "import l1sel.pruning.plan, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
