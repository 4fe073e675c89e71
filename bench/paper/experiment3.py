"""Experiment 3 of the paper: select among a magnitude, an M-FAC and a CHITA network."""

import argparse
import copy
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

import l1sel
from bench.common.timing import create_data_parser, measure_seconds, print_table
from l1sel.cli.prune import write_pool
from l1sel.pruning.plan import PruningPlan
from l1sel.pruning.unstructured.gradients import GradientSampler
from tests.helpers.networks import load_network, load_rows

Rows = tuple[Tensor, Tensor]

METHODS = ("magnitude", "mfac", "chita")
SELECTORS = ("paper", "default", "repaired")
# Test accuracy of each of METHODS and of L1Sel, and the sparsity of L1Sel's head, all in %.
PUBLISHED = {
    "mlpnet": {
        0.7: (93.55, 93.95, 93.89, 94.24, 18.40),
        0.8: (92.88, 93.64, 93.69, 94.01, 20.75),
        0.9: (90.03, 92.73, 92.41, 93.17, 26.15),
        0.95: (79.37, 90.54, 86.60, 91.49, 32.45),
        0.98: (23.00, 80.57, 31.13, 85.18, 48.05),
    },
    "resnet20": {
        0.5: (87.31, 89.79, 90.56, 90.99, 19.83),
        0.6: (85.89, 88.88, 88.71, 90.36, 17.78),
        0.7: (82.00, 86.94, 82.42, 89.08, 15.95),
        0.8: (71.30, 81.82, 66.81, 85.49, 18.07),
        0.9: (41.96, 66.20, 32.97, 75.81, 25.25),
    },
}
PUBLISHED_ROW_COUNTS = {"mlpnet": 30_000, "resnet20": 25_000}  # half of each training set
QUICK_PRUNING = {"mfac_steps": 2, "mfac_gradients": 16, "chita_gradients": 32}
QUICK_ROW_COUNT, REFRESH_ROW_COUNT = 1000, 1280


def load_or_prune_pools(
    dense: nn.Module, train: Rows, sparsities: list[float], cache_directory: Path, **options: Any
) -> list[dict[str, nn.Module]]:
    """Return a pool for each sparsity. Prunes only the networks that `cache_directory` lacks."""
    keys = {(m, s): PruningPlan(s, m).list_keys(m)[0] for m in METHODS for s in sparsities}
    for method in METHODS:
        missing = [s for s in sparsities if not any(cache_directory.glob(f"{keys[method, s]}.*"))]
        if missing:
            write_pool(
                l1sel.make_pool(dense, train, missing, method, **options), {}, cache_directory
            )
    checkpoints = l1sel.Checkpoints(cache_directory, dense)
    return [{method: checkpoints[keys[method, s]] for method in METHODS} for s in sparsities]


@torch.no_grad()
def measure_accuracy(model: nn.Module, test: Rows) -> float:
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    x, y = test
    predicted = torch.cat([model(batch).argmax(1) for batch in x.split(50)])
    return 100 * float((predicted == y).double().mean())


def run_trial(
    pool: dict[str, nn.Module],
    dense: nn.Module,
    sample: Rows,
    test: Rows,
    seed: int,
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    metrics: dict[str, Any] = {
        method: measure_accuracy(model, test) for method, model in pool.items()
    }
    best = max(metrics.values())
    selectors = {
        "paper": {"method": "paper", "epochs": 2, "penalty": arguments.penalty},
        "default": {"regrow": arguments.regrow},
        "repaired": {"regrow": arguments.regrow, "dense": dense},
    }
    for name in arguments.selectors:
        result = l1sel.select(pool, sample, seed=seed, **selectors[name])
        metrics[name] = measure_accuracy(result.model, test)
        metrics[f"{name} head"] = 100 * float((result.weight == 0).double().mean())
        head_density = result.before.head_nonzero / result.weight.numel()
        metrics[f"{name} pruned head"] = 100 * (1 - head_density)
        metrics[f"{name} gain"] = metrics[name] - best
        metrics[f"{name} pick"] = result.winner
    return metrics


def print_report(name: str, trials: dict[float, list[dict[str, Any]]]) -> None:
    candidates, selections = [], []
    for sparsity, runs in trials.items():
        *published, published_accuracy, published_head = PUBLISHED[name][sparsity]
        means = {key: mean(run[key] for run in runs) for key in runs[0] if "pick" not in key}
        pairs = zip(METHODS, published, strict=True)
        candidates.append(
            {"sparsity": sparsity} | {m: f"{means[m]:.2f} ({t:.2f})" for m, t in pairs}
        )
        selections += [
            {
                "sparsity": sparsity,
                "method": method,
                "accuracy %": f"{means[method]:.2f} ({published_accuracy:.2f})",
                "against published": f"{means[method] - published_accuracy:+.2f}",
                "head sparsity %": f"{means[f'{method} head']:.1f} ({published_head:.2f})",
                "before the refit": f"{means[f'{method} pruned head']:.1f}",
                "over best candidate": f"{means[f'{method} gain']:+.2f}",
                "seeds above it": f"{sum(run[f'{method} gain'] > 0 for run in runs)}/{len(runs)}",
                "picks": ", ".join(sorted({run[f"{method} pick"] for run in runs})),
            }
            for method in SELECTORS
            if method in means
        ]
    print_table(candidates)
    print_table(selections)


def run_experiment(name: str, arguments: argparse.Namespace, work_directory: Path) -> None:
    sparsities = [s for s in PUBLISHED[name] if s in (arguments.sparsities or PUBLISHED[name])]
    if not sparsities:
        return
    dense, train = load_network(arguments.data, name), load_rows(arguments.data, name, count=None)
    test = load_rows(arguments.data, name, "test")
    x, y = train
    row_count = min(PUBLISHED_ROW_COUNTS[name], len(y))
    options = QUICK_PRUNING if arguments.quick else {}
    if arguments.quick:
        test, row_count = tuple(tensor[:QUICK_ROW_COUNT] for tensor in test), QUICK_ROW_COUNT
        sparsities = sparsities if arguments.sparsities else sparsities[2:3]
    # ResNet20 costs minutes a seed, and MLPNet seconds.
    seed_count = arguments.seeds or (5 if name == "mlpnet" and not arguments.quick else 1)
    trials: dict[float, list[dict[str, Any]]] = {sparsity: [] for sparsity in sparsities}
    for seed in range(seed_count):
        cache_directory = work_directory / f"{name}-seed{seed}{'-quick' * arguments.quick}"
        rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))[:row_count]
        sample = x[rows], y[rows]
        pools = load_or_prune_pools(dense, train, sparsities, cache_directory, seed=seed, **options)
        for sparsity, pool in zip(sparsities, pools, strict=True):
            for model in pool.values() if arguments.refresh else ():
                update_bn(sample[0][:REFRESH_ROW_COUNT].split(128), model)
            trials[sparsity].append(run_trial(pool, dense, sample, test, seed, arguments))
    print(
        f"{name}: {row_count:,} rows (published: {PUBLISHED_ROW_COUNTS[name]:,}), "
        f"{len(test[1]):,} test rows, seeds: {seed_count}{', fewer gradients' * arguments.quick}"
        f"{', BatchNorm refreshed' * arguments.refresh}. Published figures are in brackets.\n"
    )
    print_report(name, trials)


def time_pruning(data_directory: Path) -> None:
    """Time the pruners on MLPNet at 90 %, with l1sel's gradients and with an autograd loop."""
    dense = load_network(data_directory, "mlpnet")
    x, y = load_rows(data_directory, "mlpnet", count=None)
    model, original = copy.deepcopy(dense), GradientSampler.compute_gradients

    @torch.enable_grad()
    def loop_gradients(_: GradientSampler, weights: Tensor, batches: Tensor) -> Tensor:
        nn.utils.vector_to_parameters(weights, model.parameters())
        result = torch.empty(len(batches), len(weights))
        for rows, out in zip(batches, result, strict=True):
            loss = nn.functional.nll_loss(model(x[rows]), y[rows])
            parts = torch.autograd.grad(loss, list(model.parameters()))
            torch.cat([part.flatten() for part in parts], out=out)
        return result

    def time_pool(methods: list[str], gradients: Any) -> str:
        with mock.patch.object(GradientSampler, original.__name__, gradients):
            seconds, _ = measure_seconds(lambda: l1sel.make_pool(dense, (x, y), 0.9, methods), 1.5)
        return f"{seconds:.3f}"

    print_table(
        [
            {
                "pool": ", ".join(methods),
                "s": time_pool(methods, original),
                "with a loop": time_pool(methods, loop_gradients),
            }
            for methods in (["mfac"], ["chita"], ["random", *METHODS])
        ]
    )


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    known = sorted({sparsity for table in PUBLISHED.values() for sparsity in table})
    parser.add_argument("--sparsities", nargs="+", type=float, choices=known)
    parser.add_argument(
        "--seeds",
        type=int,
        choices=range(1, 1000),
        metavar="COUNT",
        help="by default 5, and 1 for ResNet20",
    )
    parser.add_argument("--selectors", nargs="+", choices=SELECTORS, default=SELECTORS)
    parser.add_argument("--quick", action="store_true", help="one sparsity, few rows and gradients")
    parser.add_argument(
        "--refresh", action="store_true", help="recalibrate BatchNorm after pruning"
    )
    parser.add_argument("--regrow", action="store_true", help="free the default fit's whole head")
    parser.add_argument("--penalty", type=float, help="the penalty for method='paper'")
    parser.add_argument("--work", type=Path, help="a directory that caches pruned networks")
    parser.add_argument("--time", action="store_true", help="only time the pruners")
    arguments = parser.parse_args()
    if arguments.time:
        time_pruning(arguments.data)
        parser.exit()
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.networks:
            run_experiment(name, arguments, arguments.work or Path(temporary))
