"""Tests specific to the CUDA path. The solvers' and selection's own tests take a device too."""

import contextlib
import importlib.util
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import l1sel
from l1sel.solvers import backends, gpu
from l1sel.solvers.batch import Batch
from tests.helpers import emulation, reference_solvers
from tests.helpers.pools import assert_same_selection, make_pool_and_data
from tests.helpers.solver_calls import both_solvers, make_wide_batch, run_solver


@pytest.fixture(params=["small", "real", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    """A device on which the kernels' source runs: emulated in two shapes, or a GPU."""
    if request.param != "cuda":
        emulation.install_kernels(monkeypatch, getattr(emulation, f"{request.param.upper()}_SHAPE"))
    return torch.device("cuda" if request.param == "cuda" else "cpu")


def solve_on_cpu(kind, x, y, penalty):
    y = y.double() if kind == "lasso" else y
    outputs = y.shape[1] if kind == "lasso" else int(y.max()) + 1
    return backends.solve_on_cpu(
        Batch([f[None] for f in x], y, y.ndim == 1, outputs, penalty, True)
    )


@both_solvers
@pytest.mark.parametrize(
    ("count", "n", "d", "outputs"),
    [(6, 131, 5, 3), (1, 4100, 19, 10), (1, 700, 150, 2), (2, 1300, 9, 27), (1, 60, 300, 2)],
    ids=["queue", "rows across blocks", "many tiles", "many outputs", "few rows"],
)
def test_edge_tiles_and_teams_match_the_cpu(kernels, kind, count, n, d, outputs):
    x, y = reference_solvers.make_problem(kind, n, d, outputs)
    pool = [x[:, m % d :] for m in range(count)]
    fits = run_solver(kind, pool, y, 0.01, kernels)
    expected = solve_on_cpu(kind, pool, y, 0.01)
    assert fits.converged.all()
    torch.testing.assert_close(fits.objective.cpu(), expected.objective, rtol=1e-5, atol=0)
    # A wrong Hessian would still converge, but slowly. A GPU waits longer for a joint one.
    assert (fits.iterations.cpu() <= 1.5 * expected.iterations + 25).all()


@both_solvers
@pytest.mark.parametrize("fault", [1.05, 0.0, torch.nan])
@pytest.mark.parametrize("in_unrounded", [False, True])
def test_a_faulty_kernel_cannot_pass_as_converged(kernels, monkeypatch, kind, fault, in_unrounded):
    launch = gpu._launch_task

    def launch_with_fault(module, call, task, teams):
        launch(module, call, task, teams)
        if task != gpu.CHECK:
            call.solution.weight[1] *= fault
            call.tensors["unrounded"][1] *= fault if in_unrounded else 1
            call.solution.gap.zero_()

    monkeypatch.setattr(gpu, "_launch_task", launch_with_fault)
    x, y = reference_solvers.make_problem(kind, n=130, d=4, outputs=3)
    y = y.to(kernels, torch.float64 if kind == "lasso" else None)
    solution = backends.solve_batch(
        Batch([x.to(kernels).expand(2, -1, -1)], y, y.ndim == 1, 3, 0.01, True)
    )
    assert (solution.gap <= 1e-5).tolist() == [True, False]


@pytest.mark.parametrize("kind", ["labels", "soft", "real"])
@pytest.mark.parametrize("iterations", [1, 3])
def test_the_check_alone_bounds_the_true_error(kernels, monkeypatch, kind, iterations):
    launch, reported = gpu._launch_task, []

    def launch_with_zero_gap(module, call, task, teams):
        launch(module, call, task, teams)
        if task == gpu.FLOAT32:
            reported.append(call.solution.objective.clone())
            call.solution.gap.zero_(), call.solution.objective.zero_()

    batch = make_wide_batch(n=300, d=8, outputs=3, soft=kind != "labels", device=kernels)
    batch = replace(batch, softmax=kind != "real", pull=batch.pull * [0, 1, 1, 0])
    best = backends.solve_batch(batch)
    assert (best.gap <= 1e-5).all()
    monkeypatch.setattr(gpu, "_launch_task", launch_with_zero_gap)
    actual = backends.solve_batch(replace(batch, max_iterations=iterations))
    torch.testing.assert_close(actual.objective, reported[0], rtol=1e-5, atol=0)
    assert (actual.objective - best.objective <= (actual.gap + 1e-7) * actual.objective).all()
    assert (actual.gap > 1e-4).any()


def test_a_weight_outside_the_mask_fails_the_check(kernels, monkeypatch):
    launch = gpu._launch_task

    def launch_with_fault(module, call, task, teams):
        launch(module, call, task, teams)
        call.solution.weight[0, 0, 0] = 1e-9

    monkeypatch.setattr(gpu, "_launch_task", launch_with_fault)
    x, y = (
        part.to(kernels) for part in reference_solvers.make_problem("lasso", n=50, d=3, outputs=1)
    )
    batch = Batch([x[None]], y.double(), False, 1, 0.01, True, mask=x[0] != x[0, 0])
    assert not backends.solve_batch(batch).gap[0] <= 1e-5


def test_kernels_that_the_driver_cannot_run_are_not_used(monkeypatch):
    events = []

    @contextlib.contextmanager
    def guard_device(device):
        events.append(f"enter {device}")
        try:
            yield
        finally:
            events.append("exit")

    def probe(index):
        events.append(f"probe {index}")
        raise RuntimeError("CUDA driver version is insufficient for CUDA runtime version")

    monkeypatch.setitem(sys.modules, "l1sel._cuda", SimpleNamespace(probe=probe))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", guard_device)
    with pytest.warns(RuntimeWarning, match="driver version is insufficient"):
        assert backends.load_kernels.__wrapped__(torch.device("cuda", 1)) is None
    assert events == ["enter cuda:1", "probe 1", "exit"]


@both_solvers
def test_out_of_memory_splits_the_batch(kernels, monkeypatch, kind):
    x, y = reference_solvers.make_problem(kind, n=130, d=8, outputs=3)
    pool = [x[:, m:] for m in range(4)]
    expected = run_solver(kind, pool, y, 0.01, kernels)
    allocate, requested = gpu.allocate_workspace, []

    def allocate_limited(size, device):
        requested.append(size)
        if size > max(requested) / 3:
            raise torch.OutOfMemoryError
        return allocate(size, device)

    monkeypatch.setattr(gpu, "allocate_workspace", allocate_limited)
    fits = run_solver(kind, pool, y, 0.01, kernels)
    assert len(requested) >= 3
    assert fits.converged.all()
    torch.testing.assert_close(fits.objective, expected.objective, rtol=1e-5, atol=0)


def test_a_forward_pass_that_runs_out_of_memory_is_split():
    def limit_batch_size(_, inputs):
        if len(inputs[0]) > 50:
            raise torch.OutOfMemoryError

    pool, data = make_pool_and_data()
    expected = l1sel.select(pool, data)
    pool["best"].register_forward_pre_hook(limit_batch_size)
    assert_same_selection(l1sel.select(pool, data), expected)


def test_a_build_without_kernels_solves_on_the_cpu_and_warns_once(device, monkeypatch):
    x, y = reference_solvers.make_problem("multinomial")
    monkeypatch.setattr(backends, "load_kernels", lambda _: None)
    backends._warn_cpu_fallback.cache_clear()
    batch = Batch(
        [x[None].to(device)], y.to(device), True, 4, 0.01, True, [torch.arange(300, device=device)]
    )
    run = backends.solve_batch if device.type == "cuda" else backends.solve_via_cpu
    with pytest.warns(RuntimeWarning, match="solves on the CPU") as caught:
        solutions = [run(batch), run(batch)]
    assert len(caught) == 1
    assert solutions[1].weight.device.type == device.type
    assert torch.equal(solutions[1].weight.cpu(), solve_on_cpu("multinomial", [x], y, 0.01).weight)


@pytest.mark.skipif(not importlib.util.find_spec("l1sel._cuda"), reason="needs the CUDA module")
def test_the_module_links_neither_torch_nor_a_cuda_runtime():
    from l1sel import _cuda

    linked = subprocess.run(["ldd", _cuda.__file__], capture_output=True, text=True).stdout
    assert "libc.so" in linked
    assert not any(name in linked for name in ("torch", "libc10", "libcuda"))


@pytest.mark.gpu
def test_the_work_follows_torchs_current_stream():
    x, y = (t.cuda() for t in reference_solvers.make_problem("multinomial"))
    expected = l1sel.multinomial(x[None], y, 0.01)
    delayed = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        fits = l1sel.multinomial(delayed.copy_(x)[None], y, 0.01)
        assert torch.equal(fits.weight, expected.weight)


@pytest.mark.gpu
@both_solvers
def test_offsets_past_two_to_the_31_on_a_gpu(kind):
    x, y = reference_solvers.make_problem(kind, n=40, d=5)
    huge = torch.empty(40, 2**26, device="cuda")
    huge[:, :5] = x
    fits = run_solver(kind, [huge[:, :5], x], y, 0.01, "cuda")
    assert torch.equal(fits.weight[0], fits.weight[1])


@pytest.mark.gpu
def test_models_on_the_cpu_can_race_on_the_gpu_and_stay_on_the_cpu():
    pool, data = make_pool_and_data()
    result = l1sel.select(pool, data, device="cuda")
    assert result.weight.is_cuda
    assert not any(
        p.is_cuda for model in (result.model, *pool.values()) for p in model.parameters()
    )
    cpu_result = l1sel.select(pool, data)
    probabilities = [run.model(data[0]).softmax(1) for run in (result, cpu_result)]
    torch.testing.assert_close(*probabilities, atol=1e-3, rtol=0)
