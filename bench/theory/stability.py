"""How stability falls with the rows, and whether its bound covers the gap, on a known model."""

import argparse
import math
import statistics
from typing import Any

import torch
from torch import Tensor

import l1sel
from bench.common.timing import print_table

TRUE_WEIGHT = torch.tensor([1.0, -1.0, 0.5, -0.5] + [0.0] * 16, dtype=torch.float64)
HEAD_OPTIONS: dict[str, dict[str, Any]] = {
    "Lasso": {"penalty": 1.0},
    "L0": {"max_nonzero": 4},
    "default": {},
}
ROW_COUNTS = [250, 1000, 4000, 16_000]


def draw_rows(row_count: int) -> tuple[Tensor, Tensor]:
    x = torch.randn(row_count, len(TRUE_WEIGHT)).double()
    return x, x @ TRUE_WEIGHT + torch.randn(row_count)


def fit_head(x: Tensor, y: Tensor, options: dict[str, Any]) -> l1sel.Selection:
    return l1sel.select_features([x], y, holdout=0, **options)


def compute_row_losses(result: l1sel.Selection, x: Tensor, y: Tensor) -> Tensor:
    return (x @ result.weight[0] + result.bias - y).square()


def measure_gap_and_change(row_count: int, options: dict[str, Any]) -> tuple[float, float]:
    """Return one sample's generalisation gap, and the mean squared effect of replacing a row."""
    x, y = draw_rows(row_count)
    result = fit_head(x, y, options)
    x[:1], y[:1] = draw_rows(1)
    perturbed = fit_head(x, y, options)
    population_loss = 1 + (result.weight[0] - TRUE_WEIGHT).square().sum() + result.bias.square()
    test_rows = draw_rows(1000)
    change = compute_row_losses(result, *test_rows) - compute_row_losses(perturbed, *test_rows)
    return abs(float(population_loss) - result.after.loss), float(change.square().mean())


def measure_stability(
    row_count: int, options: dict[str, Any], sample_count: int
) -> dict[str, float]:
    gaps, changes = zip(
        *(measure_gap_and_change(row_count, options) for _ in range(sample_count)), strict=True
    )
    estimates = [
        l1sel.theory.stability(fit_head(*draw_rows(row_count), options))
        for _ in range(max(1, sample_count // 10))
    ]
    bounds = [estimate.gap_bound(0.05) for estimate in estimates]
    return {
        "gamma_2": statistics.mean(estimate.gamma(2) for estimate in estimates),
        "gamma_4": statistics.mean(estimate.gamma(4) for estimate in estimates),
        "gamma_2 by reruns": math.sqrt(statistics.mean(changes)),
        "95 % bound": statistics.mean(bounds),
        "95 % of gaps are under": float(torch.tensor(gaps).quantile(0.95)),
        "covered": statistics.mean(gap <= min(bounds) for gap in gaps),
    }


def main(sample_count: int) -> None:
    table = []
    for head, options in HEAD_OPTIONS.items():
        measurements = [
            measure_stability(row_count, options, sample_count) for row_count in ROW_COUNTS
        ]
        for row_count, metrics in zip(ROW_COUNTS, measurements, strict=True):
            cells = {name: f"{value:.3g}" for name, value in metrics.items()}
            table.append({"head": head, "N": f"{row_count:,}", **cells})
        exponents = {
            name: statistics.linear_regression(
                [math.log(row_count) for row_count in ROW_COUNTS],
                [math.log(metrics[name]) for metrics in measurements],
            ).slope
            for name in measurements[0]
            if name != "covered"
        }
        table.append({"head": head, "N": "power", **{k: f"{v:.2f}" for k, v in exponents.items()}})
    print_table(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=60, help="of each size")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    main(arguments.samples)
