"""Threads, forks, the GIL and Ctrl-C."""

import argparse
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

import l1sel
from l1sel.utils import openmp
from tests.helpers import pools, reference_solvers
from tests.helpers.solver_calls import both_solvers

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP and fork")


def run_python(*arguments):
    """Run Python in a subprocess, since a failure is a hang or a crash."""
    command = [sys.executable, *arguments]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr


@both_solvers
@pytest.mark.parametrize("problems", [1, 5])
def test_any_number_of_threads_gives_the_same_bits(kind, problems, threads):
    x, y = reference_solvers.make_problem(kind, n=20_000, d=50)
    pool = [x[:, m:] for m in range(problems)]
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append(getattr(l1sel, kind)(pool, y, 0.003))
    for fits in results[1:]:
        assert all(map(torch.equal, fits.weight, results[0].weight))


@requires_linux
def test_openmp_threads_and_native_threads_give_the_same_bits(threads, monkeypatch):
    threads(3)
    x, y = reference_solvers.make_problem("multinomial", n=20_000, d=50)
    assert openmp.get_parallel_entry()
    with_openmp = l1sel.multinomial(x[None], y, 0.003)
    monkeypatch.setattr(openmp, "get_parallel_entry", lambda: 0)
    assert torch.equal(l1sel.multinomial(x[None], y, 0.003).weight, with_openmp.weight)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_seed_gives_the_same_race_with_any_number_of_threads(task, threads):
    pool, data = pools.make_pool_and_data(task, rows=6000)
    best = pool.pop("best")
    pool |= {f"rival{i}": pools.prune_at_random(best, 0.01) for i in range(6)}
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(l1sel.select(pool, data, seed=3))
    assert len(results[0].history) > 1
    for result in results[1:]:
        assert result.ranking == results[0].ranking
        pools.assert_same_selection(result, results[0])


def test_python_threads_may_select_from_the_same_models(threads):
    threads(2)
    pool, data = pools.make_pool_and_data(rows=3000)
    for model in pool.values():
        prune.l1_unstructured(model[0], "weight", 0.1)  # its hook writes to the layer as it runs

    def run_select(seed):
        return l1sel.select(pool, data, seed=seed)

    with ThreadPoolExecutor(4) as executor:
        concurrent_results = list(executor.map(run_select, range(4)))
    for seed, result in enumerate(concurrent_results):
        pools.assert_same_selection(result, run_select(seed), tolerance=1e-6)


def test_python_threads_may_read_the_same_checkpoints(tmp_path):
    saved = {"model": pools.mlp().state_dict(), "args": argparse.Namespace(rate=0.1)}
    torch.save(saved, tmp_path / "run.pt")
    pool, filters = l1sel.Checkpoints(tmp_path, pools.mlp), list(warnings.filters)
    with ThreadPoolExecutor(4) as executor:
        models = list(executor.map(pool.__getitem__, ["run"] * 200))
    assert all(torch.equal(model[0].weight, saved["model"]["0.weight"]) for model in models)
    assert warnings.filters == filters


@requires_linux
def test_a_forked_process_gives_the_parents_results():
    run_python("-m", "tests.helpers.fork_script")


DAEMON = """
import threading, time, l1sel
from l1sel.utils import openmp
from tests.helpers import reference_solvers

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # holds the interpreter in its shutdown

started = threading.Event()
openmp.get_parallel_entry = lambda: started.set() or 0
x, y = reference_solvers.make_problem("multinomial", n=20_000, d=16)
arguments = x.expand(20_000, -1, -1), y, 1e-4
threading.Thread(target=l1sel.multinomial, args=arguments, daemon=True).start()
started.wait()
time.sleep(0.1)
slow = Slow()
"""


def test_a_process_may_exit_while_a_daemon_thread_solves():
    run_python("-c", DAEMON)


def test_concurrent_solver_calls_do_not_interfere():
    problems = [reference_solvers.make_problem("multinomial", n=3000) for _ in range(8)]

    def solve(problem):
        return l1sel.multinomial(problem[0][None], problem[1], 0.01).weight

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(solve, problems), map(solve, problems)))


@pytest.mark.parametrize("count", [1, 2])
def test_ctrl_c_stops_a_call_that_would_take_hours(count, threads):
    threads(count)
    x, y = reference_solvers.make_problem("multinomial", n=200_000, d=64, outputs=10)

    def interrupt():  # it can run only if the call has released the GIL
        time.sleep(0.5)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            l1sel.multinomial(x.expand(20_000, -1, -1), y, 1e-4)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_an_unknown_instruction_set_is_rejected(monkeypatch):
    monkeypatch.setenv("L1SEL_ISA", "mmx")
    with pytest.raises(ValueError, match="no instruction set 'mmx'"):
        l1sel.lasso(torch.ones(1, 2, 1), torch.ones(2), 1)
