"""The solvers against their fastest peers, at equal threads and within 1e-5 of the optimum."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import l1sel
from bench.common.timing import limit_threads, measure_seconds
from bench.solvers.lasso_peers import LASSO_PEERS
from tests.helpers.networks import extract_features, load_network, load_rows, prune_copy
from tests.helpers.peer_solvers import (
    compute_softmax_objective,
    solve_fista,
    solve_lbfgsb,
    solve_standardised,
)

OBJECTIVE_SLACK = 1 + 1e-5
THREAD_COUNTS = sorted({1, torch.get_num_threads()})
LASSO_TIMEOUT = 0.5  # seconds for one problem, which is over 20 times what l1sel takes


def format_ratio(peer_seconds: float, finished: bool, seconds: float) -> str:
    return f"{'' if finished else 'over '}{peer_seconds / seconds:.1f}x"


def time_lasso_peer(
    tune, x: Tensor, y: Tensor, penalty: float, stop_values: list[float], timeout: float
) -> tuple[float, bool]:
    """Return a peer's seconds per problem at its best thread count, and whether it finished."""
    problems = zip(x.numpy(), stop_values, strict=True)
    tuned = [tune(f, y.numpy(), penalty, stop_at, timeout) for f, stop_at in problems]
    times = []
    for thread_count in {1, torch.get_num_threads()}:  # threads can slow small products
        with limit_threads(thread_count):
            times.append(measure_seconds(lambda: [peer.fit() for peer in tuned], 0.1)[0])
    return min(times) / len(x), all(peer.finished for peer in tuned)


def measure_multinomial(name: str, x: Tensor, y: Tensor, raw: bool) -> dict[str, str]:
    """Compare with the faster peer. With `raw`, the peers' time includes standardisation."""
    if not raw:
        x = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True).clamp(min=1e-6)
    penalty, labels = 0.1 / len(y) ** 0.5, y.numpy()
    optima = l1sel.multinomial(x.double(), y, penalty, tolerance=1e-8).objective
    stop_values = (optima * OBJECTIVE_SLACK).tolist()

    def solve_all(peer, features, targets) -> None:
        for f, stop_at in zip(features, stop_values, strict=True):
            options = {"stop_at": stop_at, "timeout": 2}
            if raw:
                solve_standardised(peer, f, targets, penalty, **options)
            else:
                peer(f, targets, penalty, **options)

    peers = {"L-BFGS-B": (solve_lbfgsb, x.numpy(), labels), "FISTA": (solve_fista, x, y)}
    row = {"features": name, "n": f"{len(y):,}", "d": str(x.shape[2])}
    row["scaling"] = "raw" if raw else "standardised"
    peer_seconds, peer_name = math.inf, ""
    for thread_count in THREAD_COUNTS:
        with limit_threads(thread_count):
            seconds, fits = measure_seconds(lambda: l1sel.multinomial(x, y, penalty), 0.2)
            for solver_name, call in peers.items():  # the best over both thread counts
                elapsed, _ = measure_seconds(lambda call=call: solve_all(*call), 0.2)
                if elapsed < peer_seconds:
                    peer_seconds, peer_name = elapsed, solver_name
        for index, stop_at in enumerate(stop_values):
            head = fits.weight[index].numpy(), fits.bias[index].numpy()
            assert compute_softmax_objective(x[index].numpy(), labels, penalty, *head) <= stop_at
        row[f"l1sel / peer ms, {thread_count} thr"] = (
            f"{1e3 * seconds / len(x):.1f} / {1e3 * peer_seconds / len(x):.0f}"
            f" = {peer_seconds / seconds:.1f}x"
        )
    return row | {"peer": peer_name}


def measure_lasso(x: Tensor, y: Tensor) -> dict[str, str]:
    penalty = 0.5 / len(y) ** 0.5
    stop_values = l1sel.lasso(x.double(), y, penalty, tolerance=1e-8).objective * OBJECTIVE_SLACK
    row = {"problems": str(len(x)), "n": f"{len(y):,}", "d": str(x.shape[2])}
    timings = {
        name: time_lasso_peer(tune, x, y, penalty, stop_values.tolist(), LASSO_TIMEOUT)
        for name, tune in LASSO_PEERS.items()
    }
    seconds, fits = measure_seconds(lambda: l1sel.lasso(x, y, penalty), 0.3)
    weight = fits.weight.double()
    errors = (x.double() @ weight.mT)[..., 0] + fits.bias - y
    assert (errors.square().mean(1) + penalty * weight.abs().sum((1, 2)) <= stop_values).all()
    row["l1sel ms"] = f"{1e3 * seconds:.3g}"
    return row | {name: format_ratio(*timing, seconds / len(x)) for name, timing in timings.items()}


def make_housing_features(
    data_directory: Path, width: int, problem_count: int
) -> tuple[Tensor, Tensor]:
    """Random ReLU layers on California housing: correlated, skewed and partly dead."""
    with np.load(data_directory / "california_housing.npz") as data:
        x, y = (torch.from_numpy(data[part][:20_000]).float() for part in "xy")
    x, y = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()
    weight = torch.randn(problem_count, 9, width, generator=torch.Generator().manual_seed(0)) / 3
    return (x @ weight[:, :8] + weight[:, 8:]).relu(), y


def load_pool_features(
    data_directory: Path, cache: Path | None
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the features of four pruned copies in each of three pools, and their labels."""
    if cache and cache.exists():
        return torch.load(cache)
    pools = {}
    for name, method, settings in [
        ("mlpnet", "random", [(0.5 + 0.1 * (seed % 2), seed, None) for seed in range(20, 24)]),
        ("mlpnet", "magnitude", [(0.6 + 0.05 * seed, seed, 0.1) for seed in range(4)]),
        ("resnet20", "magnitude", [(0.5 + 0.1 * seed, seed, 0.1) for seed in range(4)]),
    ]:
        dense, (x, y) = load_network(data_directory, name), load_rows(data_directory, name)
        features = [extract_features(prune_copy(dense, *setting), x, 128) for setting in settings]
        pools[f"{name}, {method}"] = torch.stack(features), y
    if cache:
        torch.save(pools, cache)
    return pools


def measure_multinomials(data_directory: Path, cache: Path | None) -> list[dict[str, str]]:
    pools = load_pool_features(data_directory, cache)
    return [
        measure_multinomial(name, features[:, :n].contiguous(), y[:n], raw)
        for raw in (False, True)
        for name, (features, y) in pools.items()
        for n in (3_000, 10_000)
    ]


def measure_lassos(data_directory: Path) -> list[dict[str, str]]:
    shapes = [(20, 1), (20, 16), (250, 1), (250, 4)]
    return [measure_lasso(*make_housing_features(data_directory, *shape)) for shape in shapes]
