"""Run by test_threads.py: calls l1sel in children of a process that has used torch's threads."""

import faulthandler
import multiprocessing
import os
import sys
import tempfile
import threading
from pathlib import Path

import torch
from torch import nn

from tests.helpers.pools import make_pool_and_data
from tests.helpers.reference_solvers import make_problem

THREAD_COUNT = 2


def call_library():
    """Call each multithreaded entry point of l1sel, and return one tensor from each."""
    import l1sel

    return [
        l1sel.multinomial(X[None], Y, 0.01).weight,
        l1sel.lasso(X[None], X[:, :3], 0.01).weight,
        l1sel.select(POOL, DATA).weight,
        l1sel.select_features([X[:, 3:], X], Y).weight,
        torch.tensor(l1sel.baselines.logme(X, Y)),
        l1sel.prune_unused(WIDE_MODEL, X[:8])[0].weight.data,
        l1sel.make_pool(WIDE_MODEL, None, 0.5, "magnitude")["magnitude-50"][0].weight.data,
    ]


def run_child(path):
    faulthandler.dump_traceback_later(30, exit=True)  # on deadlock, dump the stack and exit
    torch.set_num_threads(THREAD_COUNT)  # a DataLoader's worker starts with one
    torch.save(call_library(), path)
    assert torch.get_num_threads() == THREAD_COUNT
    faulthandler.cancel_dump_traceback_later()


def run_in_fork(path):
    pid = os.fork()
    if pid == 0:
        run_child(path)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def run_in_multiprocessing(path):
    process = multiprocessing.get_context("fork").Process(target=run_child, args=(path,))
    process.start()
    process.join()
    assert process.exitcode == 0


def run_in_loader_worker(path):
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork"}
    list(torch.utils.data.DataLoader([path], collate_fn=run_child, **options))


def fork_during_call(path):
    thread = threading.Thread(target=call_library)
    thread.start()
    run_in_fork(path)
    thread.join()


def collect_results(*launchers):
    """Start a child with each of `launchers`, and return the tensors that each child saved."""
    with tempfile.TemporaryDirectory() as output_directory:
        paths = [Path(output_directory, launch.__name__) for launch in launchers]
        for launch, path in zip(launchers, paths, strict=True):
            launch(path)
        return [torch.load(path) for path in paths]


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")  # l1sel must not infer forks from the default
    torch.set_num_threads(THREAD_COUNT)
    torch.manual_seed(0)
    # Large enough that torch uses its thread pool.
    X, Y = make_problem("multinomial", n=40_000, d=8)
    POOL, DATA = make_pool_and_data(rows=5000, size=2)
    WIDE_MODEL = nn.Sequential(nn.Linear(8, 5000), nn.ReLU(), nn.Linear(5000, 4))
    results = collect_results(run_in_fork, run_in_multiprocessing, run_in_loader_worker)
    assert "l1sel" not in sys.modules
    expected = call_library()
    results += collect_results(
        run_in_fork, run_in_multiprocessing, run_in_loader_worker, fork_during_call
    )
    for actual in results:
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
