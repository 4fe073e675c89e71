import copy
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import l1sel
from l1sel.cli import prune as command
from l1sel.cli.app import app
from l1sel.data.rows import read_rows
from l1sel.execution import runner
from l1sel.pruning.plan import Settings
from l1sel.pruning.unstructured import blocks
from l1sel.pruning.unstructured.chita import SparseRidgeProblem
from l1sel.pruning.unstructured.gradients import GradientSampler
from l1sel.pruning.weights import PrunableWeights
from l1sel.utils import limits
from l1sel.utils.progress import Progress
from tests.helpers.model_variants import OutputWrapper, Tagger, TextClassifier, copy_with_masks
from tests.helpers.pools import make_targets, mlp, prune_at_random

F = nn.functional
FAST_OPTIONS = {"mfac_steps": 2, "mfac_gradients": 8, "chita_gradients": 20}
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
TASKS = pytest.mark.parametrize("task", ["classification", "regression"])


def list_weights(model):
    return [m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]


def flatten_weights(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in list_weights(model)])


def build_tiny_case(task="classification", rows=60):
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    x = torch.randn(rows, 5, dtype=torch.float64)
    return model, (x, make_targets(model, x, task))


def build_gradients(model, data, seed=0):
    prunable = PrunableWeights(model, [], None)
    with torch.no_grad():
        return GradientSampler(prunable, read_rows(data), Settings(seed=seed), Progress(False))


def differentiate_in_loop(model, loss, batches):
    rows = [torch.autograd.grad(loss(model, batch), list_weights(model)) for batch in batches]
    return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])


def compute_reference_gradients(model, w, data, batches):
    model, (x, y) = copy.deepcopy(model), data
    nn.utils.vector_to_parameters(w.clone(), list_weights(model))

    def loss(model, rows):
        if y.is_floating_point():
            return (model(x[rows]) - y[rows]).square().sum(1).mean() / y.var(0, correction=0).mean()
        return F.cross_entropy(model(x[rows]), y[rows])

    return differentiate_in_loop(model, loss, batches)


def solve_reference(a, dense, support, ridge, shift):
    """Return CHITA's minimiser on `support`, solved as one stacked problem, and its objective."""
    design = torch.cat([a, ridge**0.5 * torch.eye(len(dense), dtype=a.dtype)])
    target = torch.cat([a @ dense - shift, ridge**0.5 * dense])
    w = torch.zeros_like(dense)
    w[support] = design[:, support].pinverse() @ target
    return w, float((design @ w - target).square().sum() / 2)


def assert_same_pool(pool, expected, tolerance=1e-8):
    assert list(pool) == list(expected)
    for key, model in pool.items():
        torch.testing.assert_close(
            flatten_weights(model), flatten_weights(expected[key]), atol=tolerance, rtol=0
        )


@DEVICES
def test_magnitude_equals_torchs_global_pruning(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 4))
    (actual,) = l1sel.make_pool(model.to(device), None, 0.7, "magnitude").values()
    layers = [(model[0], "weight"), (model[3], "weight")]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.7)
    for layer in layers:
        prune.remove(*layer)
    torch.testing.assert_close(actual.state_dict(), dict(model.state_dict()), atol=0, rtol=0)


@DEVICES
def test_random_is_uniform_over_all_layers(device):
    model, _ = build_tiny_case()
    pool = l1sel.make_pool(model.to(device), None, 0.25, "random", draws=400)
    drawn = torch.stack([flatten_weights(pruned) for pruned in pool.values()])
    assert ((drawn == 0) | (drawn == flatten_weights(model))).all()
    assert ((drawn == 0).sum(1) == 14).all()
    assert ((drawn == 0).double().mean(0) - 0.25).abs().max() < 0.08
    assert (drawn[:, :35] == 0).sum(1).unique().numel() > 3


@DEVICES
@TASKS
@pytest.mark.parametrize(("count", "block"), [(4, 10), (12, 5), (6, 100)])
def test_mfac_equals_explicit_inverses(device, task, count, block, monkeypatch):
    monkeypatch.setattr(blocks, "BATCH_BYTES", (1000, 1000))  # several batches of blocks
    model, data = build_tiny_case(task)
    options = {"mfac_gradients": count, "mfac_batch": 5, "mfac_block": block, "mfac_steps": 3}
    pool = l1sel.make_pool(copy.deepcopy(model).to(device), data, [0.4, 0.8], "mfac", **options)
    for sparsity, actual in zip([0.4, 0.8], pool.values(), strict=True):
        w = flatten_weights(model)
        for step, batches in enumerate(
            build_gradients(model, data).draw_row_indices(3 * count, 5).split(count), 1
        ):
            nonzero = w.nonzero()[:, 0]
            parts = compute_reference_gradients(model, w, data, batches)[:, nonzero].split(block, 1)
            fisher = torch.block_diag(*(g.T @ g / count for g in parts))
            inverse = (fisher + 1e-5 * torch.eye(len(nonzero), dtype=w.dtype)).inverse()
            missing = round(56 * (1 - (1 - sparsity) ** (step / 3))) - int((w == 0).sum())
            chosen = (w[nonzero] ** 2 / inverse.diag()).argsort()[:missing]
            w[nonzero] -= inverse[:, chosen] @ (w[nonzero] / inverse.diag())[chosen]
            w[nonzero[chosen]] = 0
        torch.testing.assert_close(flatten_weights(actual), w, atol=1e-6, rtol=1e-6)


@DEVICES
@TASKS
@pytest.mark.parametrize(("count", "first_order"), [(3, False), (30, False), (30, True)])
def test_chita_equals_least_squares_on_each_run(device, task, count, first_order):
    model, data = build_tiny_case(task)
    options = {"chita_gradients": count, "chita_block": 11, "chita_first_order": first_order}
    sparsities, dense = [0.5, 0.1, 0.95], flatten_weights(model)
    pool = l1sel.make_pool(copy.deepcopy(model).to(device), data, sparsities, "chita", **options)
    a = compute_reference_gradients(
        model, dense, data, build_gradients(model, data).draw_row_indices(count, 16)
    )
    for sparsity, actual in zip(sparsities, pool.values(), strict=True):
        support = dense.abs() > dense.abs().kthvalue(round(56 * sparsity)).values
        expected = [
            solve_reference(a[:, run], dense[run], support[run], count * 1e-4, first_order / 16)[0]
            for run in torch.arange(56).split([11, 11, 13, 21])
        ]
        torch.testing.assert_close(flatten_weights(actual), torch.cat(expected))


@DEVICES
@TASKS
def test_chita_without_blocks_is_exact_on_its_support(device, task):
    model, data = build_tiny_case(task)
    dense, options = flatten_weights(model), {"chita_gradients": 40, "chita_block": 0}
    pool = l1sel.make_pool(copy.deepcopy(model).to(device), data, 0.75, "chita", **options)
    a = compute_reference_gradients(
        model, dense, data, build_gradients(model, data).draw_row_indices(40, 16)
    )
    w = flatten_weights(pool["chita-75"])
    torch.testing.assert_close(w, solve_reference(a, dense, w != 0, 40e-4, 0)[0])
    assert w.count_nonzero() == 14


def test_thresholding_finds_the_best_of_all_supports_where_magnitude_does_not():
    a, dense = torch.randn(200, 6).double(), torch.tensor([6, -5, 1, 0.9, 0.8, 0.1]).double()
    a[:, 4] = 0.8 * a[:, 3]  # so that one weight can replace two
    supports = map(list, itertools.combinations(range(6), 3))
    best = min(supports, key=lambda support: solve_reference(a, dense, support, 1.0, 0)[1])
    assert best != [0, 1, 2]
    assert (
        SparseRidgeProblem(a, dense, 1.0, 0).run_thresholding(3, 100).nonzero()[:, 0].tolist()
        == best
    )


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() < 1e9 else -x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(self.attention(x))[0][:, -1])


def assert_gradients(model, data, loss):
    source = build_gradients(model, data)
    batches = source.draw_row_indices(6, 5)
    expected = differentiate_in_loop(model.eval(), loss, batches)
    assert expected.any()
    torch.testing.assert_close(source.compute_gradients(source.weights.dense, batches), expected)
    return source


@pytest.mark.parametrize("use_vmap", [True, False])
def test_gradients_through_batchnorm_dropout_and_an_averaged_head(use_vmap, monkeypatch):
    monkeypatch.setattr(blocks, "BATCH_BYTES", runner.BATCH_BYTES if use_vmap else (1, 1))
    body = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()]
    model = nn.Sequential(*body, nn.Conv2d(4, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    x, y = torch.randn(20, 2, 6, 6), torch.arange(20) % 3
    model(3 * x + 1)
    assert assert_gradients(model, (x, y), lambda m, i: F.cross_entropy(m(x[i]), y[i])).use_vmap


def test_gradients_of_a_model_that_views_its_activations(monkeypatch):
    monkeypatch.setattr(blocks, "BATCH_BYTES", (1, 1))
    model = nn.Sequential(
        OutputWrapper(nn.Conv2d(2, 4, 3), lambda z: z.view(-1, 64)), nn.Linear(64, 3)
    )
    x, y = torch.randn(20, 2, 6, 6), torch.arange(20) % 3
    source = assert_gradients(model, (x, y), lambda m, i: F.cross_entropy(m(x[i]), y[i]))
    assert not source.channels_last


def test_gradients_of_one_logit_behind_a_sigmoid():
    model, x, y = OutputWrapper(mlp(1), torch.sigmoid), torch.randn(20, 10), torch.arange(20.0) % 2
    assert_gradients(model, (x, y), lambda m, i: F.binary_cross_entropy(m(x[i])[:, 0], y[i]))


def test_gradients_of_soft_labels():
    x, y = torch.randn(20, 10), torch.randn(20, 4).softmax(1)
    assert_gradients(mlp(), (x, y), lambda m, i: F.cross_entropy(m(x[i]), y[i]))


def test_gradients_where_vmap_cannot_run():
    model, x, y = Branching(*mlp()), torch.randn(20, 10), torch.arange(20) % 4
    assert not assert_gradients(model, (x, y), lambda m, i: F.cross_entropy(m(x[i]), y[i])).use_vmap


@pytest.mark.parametrize("lengths", [[6, 6], [4, 7]])
def test_gradients_count_labelled_tokens_of_any_length(lengths):
    data = [
        {"input_ids": torch.randint(30, (10, n)), "labels": torch.randint(-1, 3, (10, n))}
        for n in lengths
    ]
    for batch in data:
        batch["labels"][batch["labels"] < 0] = -100
    x, y = ([row for batch in data for row in batch[key]] for key in data[0])

    def loss(model, rows):
        logits = torch.cat([model(x[row]) for row in rows])
        return F.cross_entropy(logits, torch.cat([y[row] for row in rows]))

    assert_gradients(Tagger(), data, loss)


def test_batches_use_every_row_before_repeating_one():
    batches = build_gradients(*build_tiny_case(rows=12)).draw_row_indices(6, 4)
    first, second = batches.view(2, 12)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(12))
    assert not torch.equal(first, second)


FORMS = {
    "softmax": lambda m, x, y: (OutputWrapper(m, lambda z: z.softmax(1)), (x, y)),
    "log-softmax in a dict": lambda m, x, y: (
        OutputWrapper(m, lambda z: {"p": z.log_softmax(1)}),
        (x, y),
    ),
    "live masks": lambda m, x, y: (copy_with_masks(m), (x, y)),
    "wrapper": lambda m, x, y: (nn.DataParallel(m), (x, y)),
    "frozen": lambda m, x, y: (m.requires_grad_(False), (x, y)),
    "one-hot arrays": lambda m, x, y: (m, (x.numpy(), F.one_hot(y, 3).numpy())),
    "loader": lambda m, x, y: (m, DataLoader(TensorDataset(x, y), batch_size=7)),
    "dict batches, once": lambda m, x, y: (m, iter([{"input": x, "labels": y}])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pool(form):
    model, data = build_tiny_case()
    model = prune_at_random(model, 0.2)
    expected = l1sel.make_pool(model, data, 0.6, **FAST_OPTIONS)
    assert_same_pool(l1sel.make_pool(*FORMS[form](model, *data), 0.6, **FAST_OPTIONS), expected)


def test_inference_mode_changes_nothing():
    model, (x, y) = Branching(*mlp()[:-1], nn.LayerNorm(16), nn.Linear(16, 3)), build_tiny_case()[1]
    expected = l1sel.make_pool(model, (x.repeat(1, 2), y), 0.6, **FAST_OPTIONS)
    with torch.inference_mode():
        pool = l1sel.make_pool(
            copy.deepcopy(model), (x.repeat(1, 2), y.clone()), 0.6, **FAST_OPTIONS
        )
    assert_same_pool(pool, expected)


def test_embeddings_and_excluded_layers_stay_dense():
    ids = torch.randint(30, (40, 6))
    data = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, 0] % 3}
    for model in l1sel.make_pool(TextClassifier(), data, 0.5, **FAST_OPTIONS).values():
        assert model.embedding.weight.all()
        assert model.head.weight.count_nonzero() == 18
    for model in l1sel.make_pool(*build_tiny_case(), 0.6, exclude="2", **FAST_OPTIONS).values():
        assert [int(weight.count_nonzero()) for weight in list_weights(model)] == [14, 21]


@DEVICES
def test_attention_and_recurrent_weights_are_pruned_and_updated(device):
    dense, data = Recurrent().to(device), (torch.randn(30, 6, 4), torch.arange(30) % 3)
    for model in l1sel.make_pool(dense, data, 0.3, ["mfac", "chita"], **FAST_OPTIONS).values():
        for name in ("attention.self_attn.in_proj_weight", "lstm.weight_ih_l0"):
            new, old = model.get_parameter(name), dense.get_parameter(name)
            assert not new.all()
            assert ((new != 0) & (new != old)).any()


@settings(max_examples=25)
@given(
    sparsity=st.floats(0, 0.999),
    already=st.sampled_from([0, 0.3, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    rows=st.integers(1, 40),
    block=st.sampled_from([0, 1, 9, 500]),
    scale=st.sampled_from([1, 1e6]),
)
def test_sparsity_is_exact_and_zeros_stay(sparsity, already, dtype, rows, block, scale):
    torch.manual_seed(rows)
    model = prune_at_random(nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3)), already).to(
        dtype
    )
    data = scale * torch.randn(rows, 5), torch.arange(rows) % 3
    pool = l1sel.make_pool(model, data, sparsity, chita_block=block, **FAST_OPTIONS)
    zeros = flatten_weights(model) == 0
    for pruned in pool.values():
        assert flatten_weights(pruned).dtype == dtype
        assert (flatten_weights(pruned) == 0).sum() == max(round(56 * sparsity), zeros.sum())
        assert not flatten_weights(pruned)[zeros].any()
        assert torch.equal(pruned[0].bias, model[0].bias)


def test_the_callers_model_and_random_state_are_unchanged():
    model = copy_with_masks(nn.Sequential(nn.BatchNorm1d(10), nn.Dropout(), mlp()))
    loader = DataLoader(TensorDataset(torch.randn(50, 10), torch.arange(50) % 4), 8, shuffle=True)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    pool = l1sel.make_pool(model, loader, 0.5, **FAST_OPTIONS)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert_same_pool(l1sel.make_pool(model, loader, 0.5, **FAST_OPTIONS), pool)
    for tensor in pool["mfac-50"].state_dict().values():
        tensor.fill_(7)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert all(p.grad is None and p.requires_grad for p in model.parameters())
    assert not (flatten_weights(pool["chita-50"]) == 7).any()


def test_a_network_depends_on_the_seed_and_not_on_the_rest_of_the_pool():
    model, data = build_tiny_case()
    alone = l1sel.make_pool(model, data, 0.7, **FAST_OPTIONS)
    in_pool = l1sel.make_pool(model, data, np.float32([0.2, 0.7, 0.925]), **FAST_OPTIONS)
    assert_same_pool({key: in_pool[key] for key in alone}, alone)
    assert list(in_pool)[-3:] == ["chita-20", "chita-70", "chita-92p5"]
    other = l1sel.make_pool(model, data, 0.7, seed=-1, **FAST_OPTIONS)
    assert [
        k for k in alone if torch.equal(flatten_weights(alone[k]), flatten_weights(other[k]))
    ] == ["magnitude-70"]


@pytest.mark.gpu
def test_a_cpu_model_is_pruned_on_the_gpu_and_comes_back():
    model, data = build_tiny_case()
    pool = l1sel.make_pool(model, data, 0.6, device="cuda", **FAST_OPTIONS)
    assert not any(p.is_cuda for net in (model, *pool.values()) for p in net.parameters())
    assert_same_pool(pool, l1sel.make_pool(model, data, 0.6, **FAST_OPTIONS), 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsities": 90}, "fractions in"),
        ({"sparsities": []}, "fractions in"),
        ({"methods": ["obs"]}, "one or more of"),
        ({"data": None}, "mfac needs data"),
        ({"data": (torch.ones(9, 5), torch.arange(9))}, "labels out of range"),
        ({"data": (torch.full((9, 5), torch.nan), torch.arange(9) % 3)}, "NaN"),
        ({"data": (torch.ones(9, 4), torch.arange(9) % 3)}, "layer '0' fails"),
        ({"exclude": ["fc"]}, "'fc', which is not a module"),
        ({"model": nn.ReLU()}, "no linear or convolution"),
        ({"mfac_steps": 0}, "mfac_steps must be"),
        ({"chita_ridge": 0}, "chita_ridge must be"),
        ({"chita_gradients": 10**12}, "chita on 56 weights needs .* GB.*lower chita_gradients"),
        ({"mfac_gradients": 10**12}, "mfac on 56 weights needs"),
        ({"draws": 10**12}, "a pool of"),
    ],
)
def test_invalid_arguments_are_named(change, message):
    model, data = build_tiny_case()
    with pytest.raises(ValueError, match=message):
        l1sel.make_pool(**{"model": model, "data": data, "sparsities": 0.5} | change)


def test_a_containers_memory_limit_counts(monkeypatch):
    monkeypatch.setattr(limits, "_read_cgroup_limits", lambda: [100_000])
    with pytest.raises(ValueError, match="chita on 56 weights needs"):
        l1sel.make_pool(*build_tiny_case(), 0.5, "chita")


def run_command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


PRUNE = "prune dense.safetensors --model tests.helpers.pools:mlp --out runs --sparsity 0.5"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    model, x = mlp(), torch.randn(300, 10)
    save_file(model.state_dict(), "dense.safetensors")
    np.savez("rows.npz", x=x, y=(y := make_targets(model, x)))
    return model, (x, y)


def test_the_command_writes_the_pool_that_select_reads(project):
    flags = " ".join(f"--set {name}={value}" for name, value in FAST_OPTIONS.items())
    flags += " --set chita_first_order=true --sparsity 0.925 --draws 2 --seed 3 --exclude 4"
    assert run_command(f"{PRUNE} --data rows.npz {flags}").exit_code == 0
    options = {"draws": 2, "seed": 3, "exclude": "4", "chita_first_order": True, **FAST_OPTIONS}
    expected = l1sel.make_pool(*project, [0.5, 0.925], **options)
    assert_same_pool(l1sel.Checkpoints("runs", mlp), dict(sorted(expected.items())))
    assert (
        "Winner"
        in run_command("select runs --model tests.helpers.pools:mlp --data rows.npz").output
    )


def test_the_command_keeps_the_files_dtype_and_needs_no_data_for_magnitude(project):
    save_file(project[0].half().state_dict(), "dense.safetensors")
    assert "50.0%" in run_command(f"{PRUNE} --method magnitude").output
    assert load_file("runs/magnitude-50.safetensors")["0.weight"].dtype == torch.float16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "mfac needs data"),
        ("--set steps=3", "the settings are mfac_gradients"),
        ("--set mfac_steps=many", "must be a number"),
        ("--out rows.npz/runs", "rows.npz is not a folder"),
    ],
)
def test_the_command_names_invalid_arguments(project, flags, message):
    run = run_command(f"{PRUNE} {flags}")
    assert (run.exit_code, message in run.output, os.path.exists("runs")) == (2, True, False)


@pytest.mark.parametrize(("appears", "code"), [("before", 2), ("meanwhile", 3)])
def test_the_command_never_overwrites(project, monkeypatch, appears, code):
    os.mkdir("runs")
    (existing := Path("runs/magnitude-50.safetensors")).write_text("mine")
    if appears == "meanwhile":
        monkeypatch.setattr(command, "_check_destination", lambda *_: None)
    assert run_command(f"{PRUNE} --method random --method magnitude").exit_code == code
    assert os.listdir("runs") == [existing.name]
    assert existing.read_text() == "mine"


def test_stacked_experts_are_pruned_and_other_matrices_are_named():
    model = nn.Linear(4, 4)
    shapes = {"up_proj": (3, 8, 4), "pos_embed": (1, 5, 4), "mixing": (4, 4)}
    for name, shape in shapes.items():
        model.register_parameter(name, nn.Parameter(torch.randn(shape)))
    with pytest.warns(UserWarning, match="Not pruned or counted: 'mixing', since"):
        (result,) = l1sel.make_pool(model, None, 0.5, "magnitude").values()
    assert (result.up_proj == 0).sum() + (result.weight == 0).sum() == (96 + 16) / 2
    assert torch.equal(result.pos_embed, model.pos_embed)
