"""The solvers on synthetic problems of extreme shapes, against each peer at its best."""

from functools import partial

import torch
from torch import Tensor

import l1sel
from bench.common.timing import measure_seconds
from bench.end_to_end.sweep import Case, make_pool_and_data, standardise_features, time_fastest_peer
from bench.solvers.batches import OBJECTIVE_SLACK, format_ratio, time_lasso_peer
from bench.solvers.lasso_peers import LASSO_PEERS

CLASS_COUNT = 10
# Problems, rows, features, whether those are correlated, and the penalty times sqrt(rows).
SHAPES = [
    (2, 200, 8),
    (5000, 200, 8),
    (2, 200_000, 8),
    (2, 200, 2048),
    (1, 20_000, 2048),
    (2, 5000, 128, True),
    (2, 5000, 128, False, 1e-4),
]
PEER_PROBLEM_COUNT = 2  # peers solve one problem after another, so their time is extrapolated


def make_problems(case: Case) -> tuple[Tensor, Tensor, float]:
    """Return the standardised features of a pool, its targets and the penalty."""
    pool, x, y = make_pool_and_data(case)
    features = torch.stack([standardise_features(model[:2](x)) for model in pool])
    return features, y, case.penalty / len(y) ** 0.5


def time_solver(solver, x: Tensor, y: Tensor, penalty: float) -> tuple[float, list[float], float]:
    """Return the seconds per problem, the objectives that peers are to reach, and their timeout."""
    seconds, fits = measure_seconds(lambda: solver(x, y, penalty), 0.3)
    assert fits.converged.all()
    seconds /= len(x)
    return seconds, fits.objective[:PEER_PROBLEM_COUNT].tolist(), max(0.3, 2.5 * seconds)


@torch.no_grad()
def measure_shape(problem_count: int, row_count: int, width: int, *variant) -> dict[str, str]:
    create_case = partial(Case, "solver", problem_count, row_count, width)
    notes = create_case(1, *variant).format_columns()[""]
    row = {"M, n, d": f"{problem_count:,}, {row_count:,}, {width:,} {notes}".strip()}

    x, y, penalty = make_problems(create_case(1, *variant))
    seconds, optima, timeout = time_solver(l1sel.lasso, x, y, penalty)
    row["Lasso: ms"] = f"{1e3 * seconds * problem_count:.4g}"
    stop_values = [optimum * OBJECTIVE_SLACK for optimum in optima]
    for name, tune in LASSO_PEERS.items():
        timing = time_lasso_peer(tune, x[: len(optima)], y, penalty, stop_values, timeout)
        row[name] = format_ratio(*timing, seconds)

    x, y, penalty = make_problems(create_case(CLASS_COUNT, *variant))
    seconds, optima, timeout = time_solver(l1sel.multinomial, x, y, penalty)
    row[f"K = {CLASS_COUNT}: ms"] = f"{1e3 * seconds * problem_count:.4g}"
    peers = [
        time_fastest_peer(features, y, penalty, OBJECTIVE_SLACK - 1, timeout, optimum)
        for features, optimum in zip(x, optima, strict=False)
    ]
    peer_seconds = sum(elapsed for elapsed, _ in peers) / len(peers)
    finished = not any("unfinished" in name for _, name in peers)
    return row | {"L-BFGS-B or FISTA": format_ratio(peer_seconds, finished, seconds)}
