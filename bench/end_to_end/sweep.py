"""Time each entry point against its fastest peer and a lower bound, on synthetic data."""

import argparse
import copy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import l1sel
from bench.common.timing import measure_seconds, print_table
from bench.end_to_end.sweep_steps import SIZES, STEP_BUILDERS, measure_steps
from bench.solvers.lasso_peers import tune_scikit_lasso
from tests.helpers.networks import prune_copy
from tests.helpers.peer_solvers import solve_fista, solve_lbfgsb

INPUT_WIDTH, FOLD_COUNT = 96, 5
FACTORY_SOURCE = """from torch import nn
build = lambda: nn.Sequential(nn.Linear({0}, {1}), nn.ReLU(), nn.Linear({1}, {2}))"""


@dataclass
class Case:
    entry_point: str  # "solver", "features", "modules", "checkpoints" or "command"
    candidate_count: int
    row_count: int
    width: int
    class_count: int  # 1 for regression
    correlated: bool = False
    penalty: float = 0.1  # times sqrt(rows), for the solvers
    dtype: torch.dtype = torch.float32

    def format_columns(self) -> dict[str, str]:
        notes = ["correlated"] * self.correlated + ["bfloat16"] * (self.dtype == torch.bfloat16)
        notes += [f"penalty {self.penalty:g}"] * (self.penalty != 0.1)
        sizes = self.candidate_count, self.row_count, self.width, self.class_count
        columns = {symbol: f"{size:,}" for symbol, size in zip("MndK", sizes, strict=True)}
        return {"entry point": self.entry_point, **columns, "": ", ".join(notes)}


class Timing(NamedTuple):
    seconds: float
    peer_seconds: float
    peer_name: str
    lower_bound: float  # seconds to read the features once, or to run the forward passes


CASES = [
    Case("features", 2, 200, 8, 2),
    Case("features", 5000, 200, 8, 1),
    Case("features", 2, 200_000, 64, 10),
    Case("features", 10, 5000, 2048, 1),
    Case("features", 20, 5000, 128, 10, True),
    Case("modules", 2, 200, 8, 2),
    Case("modules", 2, 200, 2048, 10),
    Case("modules", 5000, 2000, 8, 2),
    Case("modules", 2, 200_000, 32, 1),
    Case("modules", 20, 5000, 128, 10, dtype=torch.bfloat16),
    Case("modules", 10, 5000, 64, 1000),
    Case("checkpoints", 2, 200, 8, 2),
    Case("checkpoints", 5000, 2000, 32, 10),
    Case("command", 2, 200, 8, 2),
    Case("command", 500, 20_000, 32, 10),
]  # fmt: skip


def build_network(width: int, class_count: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(INPUT_WIDTH, width), nn.ReLU(), nn.Linear(width, class_count))


def make_pool_and_data(case: Case) -> tuple[list[nn.Sequential], Tensor, Tensor]:
    """Return copies pruned by 20 to 70 %, inputs, and targets sampled from the dense network."""
    torch.manual_seed(1)
    dense, x = build_network(case.width, case.class_count), torch.randn(case.row_count, INPUT_WIDTH)
    if case.correlated:
        spectrum = torch.arange(1.0, INPUT_WIDTH + 1)[:, None] ** -1.5
        x = x @ (torch.randn(INPUT_WIDTH, INPUT_WIDTH) * spectrum)
    dense[2].weight *= 3 / dense(x[:2000]).std(0).mean()
    dense[2].bias -= dense(x[:2000]).mean(0)
    if case.class_count == 1:
        y = dense(x)[:, 0] + torch.randn(case.row_count)
    else:
        y = torch.multinomial(dense(x).softmax(1), 1)[:, 0]
        y[: case.class_count] = torch.arange(case.class_count)
    order = torch.randperm(case.candidate_count)
    sparsities = torch.linspace(0.2, 0.7, case.candidate_count)[order]
    return [prune_copy(dense, float(s), i).to(case.dtype) for i, s in enumerate(sparsities)], x, y


def standardise_features(features: Tensor) -> Tensor:
    features = features.float()
    return (features - features.mean(0)) / features.std(0).clamp(min=1e-6)


def time_fastest_peer(
    x: Tensor, y: Tensor, penalty: float, tolerance: float, timeout: float, optimum: float = 0.0
) -> tuple[float, str]:
    """Return the fastest peer's seconds and name on one problem. Peers are given the optimum."""
    solver = l1sel.lasso if y.is_floating_point() else l1sel.multinomial
    target = (optimum or float(solver(x[None], y, penalty).objective[0])) * (1 + tolerance)
    if y.is_floating_point():
        fit, _, converged = tune_scikit_lasso(x.numpy(), y.numpy(), penalty, target, timeout)
        return measure_seconds(fit, 0.1)[0], "scikit-learn" + ", unfinished" * (not converged)
    timings = []
    for name, peer, data in [
        ("FISTA", solve_fista, (x, y)),
        ("L-BFGS-B", solve_lbfgsb, (x.numpy(), y.numpy())),
    ]:
        solve = partial(peer, *data, penalty, stop_at=target, timeout=timeout)
        seconds, peer_fit = measure_seconds(solve, 0.1)
        timings.append((seconds, name + ", unfinished" * bool(peer_fit.objective > target)))
        timeout = min(timeout, 1.05 * seconds)  # a slower peer would not count
    return min(timings)


def time_selection(case: Case, directory: Path) -> Timing:
    """The peer is a script: all features, 5-fold cross-validation at one penalty, and a fit."""
    pool, x, y = make_pool_and_data(case)
    inputs, count = x.to(case.dtype), len(pool)
    forward_seconds, features = measure_seconds(lambda: pool[0][:2](inputs), 0.05)
    peer_setup = lower_bound = 0.0
    if case.entry_point in ("checkpoints", "command"):
        for index, model in enumerate(pool):
            save_file(model.state_dict(), directory / f"{index}.safetensors")
        template = copy.deepcopy(pool[0])
        path = directory / "0.safetensors"
        peer_setup = (
            count * measure_seconds(lambda: template.load_state_dict(load_file(path)), 0.05)[0]
        )
    if case.entry_point == "features":
        pool_features = [model[:2](x) for model in pool]
        seconds, result = measure_seconds(lambda: l1sel.select_features(pool_features, y), 0.3)
        forward_seconds, lower_bound = 0.0, count * measure_seconds(features.sum, 0.05)[0]
    else:
        source = pool
        if case.entry_point != "modules":
            factory = partial(build_network, case.width, case.class_count)
            source = l1sel.Checkpoints(directory, factory)
        seconds, result = measure_seconds(lambda: l1sel.select(source, (x, y)), 0.3)
        lower_bound = forward_seconds * result.candidate_rows / case.row_count
    if case.entry_point == "command":
        np.savez(directory / "rows.npz", x=x, y=y)
        factory_source = FACTORY_SOURCE.format(INPUT_WIDTH, case.width, case.class_count)
        (directory / "net.py").write_text(factory_source)
        command = ["select", ".", "--model", "net:build", "--data", "rows.npz"]
        seconds = time_subprocess(directory, "from l1sel.cli.app import app; app()", *command)
        peer_setup += time_subprocess(directory, "import torch, safetensors.torch, scipy.optimize")
        lower_bound += time_subprocess(directory, "import torch")
    fold_size = result.rows * (FOLD_COUNT - 1) // FOLD_COUNT
    fold = standardise_features(features[:fold_size]), y[:fold_size], 0.1 / fold_size**0.5
    fit_seconds, name = time_fastest_peer(*fold, 1e-3, max(0.5, seconds / count))
    peer_seconds = peer_setup + count * forward_seconds + (FOLD_COUNT * count + 1) * fit_seconds
    return Timing(seconds, peer_seconds, name, lower_bound)


def time_subprocess(directory: Path, code: str, *arguments: str) -> float:
    command = [sys.executable, "-c", code, *arguments]
    run = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
    return measure_seconds(run, 2.5)[0]


@torch.no_grad()
def measure_case(case: Case) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        timing = time_selection(case, Path(directory))
    return case.format_columns() | {
        "l1sel ms": f"{1e3 * timing.seconds:,.{2 if timing.seconds < 0.01 else 0}f}",
        "peer": timing.peer_name,
        "faster by": f"{timing.peer_seconds / timing.seconds:.1f}x",
        "over the lower bound": f"{timing.seconds / timing.lower_bound:,.0f}x",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", type=int, nargs="*", help="rows of the table; by default all")
    parser.add_argument(
        "--steps", nargs="*", choices=STEP_BUILDERS, help="the second table, or these rows"
    )
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES, help="for --steps")
    parser.add_argument("--no-commands", action="store_true", help="for --steps")
    arguments = parser.parse_args()
    if arguments.steps is None:
        print_table(
            [measure_case(CASES[number]) for number in arguments.numbers or range(len(CASES))]
        )
    else:
        names = arguments.steps or list(STEP_BUILDERS)
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as directory:
                print_table(measure_steps(size, names, Path(directory), not arguments.no_commands))
