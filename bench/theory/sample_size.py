"""The row count needed to select within ε of the best, on pools whose true losses are known.

The target is the sum of two signals. Each candidate has the first exactly, and the second with
independent errors. One candidate leads all others by just over ε, which is the hardest case.
"""

import argparse
import math
import statistics
from typing import Any

import torch

from bench.common.timing import print_table
from tests.helpers.sign_pools import DELTA, SignPool

METHODS: dict[str, dict[str, Any]] = {"paper": {"method": "paper"}, "default": {"holdout": 0}}


def estimate_required_rows(pool: SignPool, run_count: int, options: dict[str, Any]) -> float:
    """Find the row count at which a fraction `DELTA` of runs miss, by a staircase search."""
    log_row_counts = [math.log(4 / pool.epsilon**2)]
    for _ in range(run_count):
        miss = pool.selection_misses(max(16, round(math.exp(log_row_counts[-1]))), **options)
        log_row_counts.append(log_row_counts[-1] + 0.4 * (miss - DELTA))
    return math.exp(statistics.mean(log_row_counts[run_count // 5 :]))


def sweep_pools(pools: list[SignPool], run_count: int) -> dict[str, list[float]]:
    """Print and return each method's required row count for each pool."""
    row_counts = {
        method: [estimate_required_rows(pool, run_count, options) for pool in pools]
        for method, options in METHODS.items()
    }
    row_counts["Theorem 1"] = [pool.make_plan().rows(pool.epsilon) for pool in pools]
    print_table(
        [
            {
                "M": pool.size,
                "ε": pool.epsilon,
                **{k: f"{v[i]:,.0f}" for k, v in row_counts.items()},
            }
            for i, pool in enumerate(pools)
        ]
    )
    return row_counts


def main(run_count: int) -> None:
    print(f"Rows for an excess loss within ε in {1 - DELTA:.0%} of runs; {run_count} runs each.\n")
    sizes = [2, 8, 32, 128]
    for method, rows in sweep_pools([SignPool(size, 0.1) for size in sizes], run_count).items():
        doublings = list(map(math.log2, sizes))
        slope = statistics.linear_regression(doublings, rows).slope
        correlation = statistics.correlation(doublings, rows)
        print(f"{method}: {slope:,.0f} more rows per doubling of M (r = {correlation:.3f})")
    print()
    epsilons = [0.16, 0.08, 0.04, 0.02]
    for method, rows in sweep_pools(
        [SignPool(8, epsilon) for epsilon in epsilons], run_count
    ).items():
        logs = (list(map(math.log, values)) for values in (epsilons, rows))
        print(f"{method}: rows grow like ε^{statistics.linear_regression(*logs).slope:.2f}")
    pool, count = SignPool(2, 0.4), max(1, run_count // 40)
    rows = pool.make_plan().rows(pool.epsilon)
    miss_count = sum(pool.selection_misses(rows, **pool.make_plan().options) for _ in range(count))
    print(f"\nOn the theorem's schedule, with M = 2, ε = 0.4 and its {rows:,} rows:", end=" ")
    print(f"{miss_count} of {count} runs miss.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="for each figure")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    main(arguments.runs)
