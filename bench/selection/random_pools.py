"""`select` on the paper's two random pools, against a plain script or forward passes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import l1sel
from bench.common.timing import create_data_parser, limit_threads, measure_seconds, print_table
from tests.helpers.networks import extract_features, load_network, load_rows, make_random_pool
from tests.helpers.peer_solvers import solve_lbfgsb

SEED_COUNT = 5


def find_fastest_batch_size(model: nn.Module, x: Tensor, sizes: list[int]) -> int:
    rows = x[: 4 * max(sizes)]
    return min(
        sizes, key=lambda size: measure_seconds(lambda: extract_features(model, rows, size), 0.3)[0]
    )


def time_script(pool: list[nn.Module], x: Tensor, y: Tensor) -> tuple[float, int]:
    """Time extracting all features and fitting each head. Return the seconds and the winner.

    Each fit solves l1sel's problem (standardised, with the head's zeros), and stops within 1e-5 of
    the optimum, whose computation is not timed.
    """
    penalty = 0.1 / len(y) ** 0.5
    batch_size = find_fastest_batch_size(pool[0], x, [500, 2000, 10_000])
    extraction_seconds, features = measure_seconds(
        lambda: [extract_features(model, x, batch_size) for model in pool]
    )
    features = [f / f.std(0, correction=0).clamp(min=1e-12) for f in features]
    masks = [model.fc3.weight.detach() != 0 for model in pool]
    optima = l1sel.multinomial(features, y, penalty, intercept=False, mask=masks, tolerance=1e-7)

    def fit_all() -> list[float]:
        return [
            solve_lbfgsb(
                f.numpy(), y.numpy(), penalty, intercept=False, mask=m.numpy(), stop_at=stop_at
            ).objective
            for f, m, stop_at in zip(
                features, masks, (optima.objective * (1 + 1e-5)).tolist(), strict=True
            )
        ]

    fit_seconds, objectives = measure_seconds(fit_all)
    with limit_threads(1):
        fit_seconds = min(fit_seconds, measure_seconds(fit_all)[0])
    return extraction_seconds + fit_seconds, int(np.argmin(objectives))


def time_forward_passes(pool: list[nn.Module], x: Tensor) -> float:
    batch_size = find_fastest_batch_size(pool[0], x, [32, 64, 128, 256])
    return measure_seconds(lambda: [extract_features(model, x, batch_size) for model in pool])[0]


def measure_pool(data_directory: Path, name: str, figure: Path | None) -> dict[str, str]:
    pool = make_random_pool(load_network(data_directory, name))
    data = load_rows(data_directory, name)
    runs = [
        measure_seconds(lambda seed=seed: l1sel.select(pool, data, seed=seed))
        for seed in range(SEED_COUNT)
    ]
    mean_seconds = np.mean([seconds for seconds, _ in runs])
    results = [result for _, result in runs]
    if name == "mlpnet":
        peer_seconds, peer_winner = time_script(pool, *data)
        baseline = f"features and L-BFGS-B (picks {peer_winner})"
    else:
        peer_seconds, baseline = time_forward_passes(pool, data[0]), "forward passes alone"
    x, y = load_rows(data_directory, name, "test")

    @torch.inference_mode()
    def measure_accuracy(model: nn.Module) -> float:
        predicted = torch.cat([model(rows).argmax(1) for rows in x.split(128)])
        return float((predicted == y).float().mean())

    first = results[0]
    before, after = measure_accuracy(pool[first.winner]), measure_accuracy(first.model)
    if figure is not None:
        first.plot().savefig(figure, dpi=80)
    return {
        "pool": name,
        "l1sel s": f"{mean_seconds:.3g}",
        "baseline": baseline,
        "baseline s": f"{peer_seconds:.3g}",
        "ratio": f"{peer_seconds / mean_seconds:.1f}x",
        "candidate-rows": f"{np.mean([r.candidate_rows / (100 * r.rows) for r in results]):.1%}",
        "winners": " ".join(str(result.winner) for result in results),
        "test accuracy": f"{before:.1%} to {after:.1%}",
    }


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--pools", nargs="+", default=["mlpnet", "resnet20"])
    parser.add_argument(
        "--figure", type=Path, help="output path for a plot of the last pool's race"
    )
    arguments = parser.parse_args()
    print_table([measure_pool(arguments.data, name, arguments.figure) for name in arguments.pools])
