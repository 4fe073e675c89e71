"""Experiment 1: the race among 100 randomly pruned networks, on all four data sets."""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import l1sel
from bench.common.regressors import TABLE_NAMES, load_table, train_regressor
from bench.common.timing import print_table
from bench.paper.extraction import (
    FeatureExtractor,
    compute_mean_loss,
    create_experiment_parser,
    get_head,
    make_lookup_model,
)
from tests.helpers.networks import load_network, load_rows, prune_copy

EPOCH_COUNT = 10

# The paper's penalties (for the classifiers see docs/method.md). Its radii are l1sel's defaults.
PENALTIES = {"california_housing": 0.5, "superconductivity": 2.0, "mlpnet": 0.1, "resnet20": 0.1}


@dataclass
class Population:
    """Each candidate's features on the whole training set."""

    name: str
    pool: list[nn.Module]
    features: list[Tensor]
    y: Tensor

    def compute_min_losses(self) -> Tensor:
        """Return each candidate's lowest loss with an unpenalised head."""
        solver = l1sel.lasso if self.y.is_floating_point() else l1sel.multinomial
        intercept = get_head(self.pool[0]).bias is not None
        return solver(self.features, self.y, 0.0, intercept=intercept, tolerance=1e-4).objective

    def run_race(self, seed: int, **options: Any) -> l1sel.Selection:
        """Run `select` on a random half of the rows."""
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))
        rows = order[: len(order) // 2]
        pool = list(map(make_lookup_model, self.pool, self.features))
        return l1sel.select(pool, (rows, self.y[rows]), seed=seed, prune_unused=False, **options)


def load_population(name: str, arguments: argparse.Namespace) -> Population:
    if name in TABLE_NAMES:
        x, y, _, _ = load_table(arguments.data, name)
        dense, min_sparsity = train_regressor(x, y, 0), 0.3
    else:
        x, y = load_rows(arguments.data, name, count=None)
        dense, min_sparsity = load_network(arguments.data, name), 0.5
    # The first 40 classifiers are also in Experiment 2's pool, so one --work serves both.
    steps = [seed % 2 if seed < 40 else seed // 20 for seed in range(100)]
    pool = [prune_copy(dense, min_sparsity + 0.1 * step, seed) for seed, step in enumerate(steps)]
    if arguments.quick:
        pool, x, y = pool[::9], x[:1200], y[:1200]
    extractor = FeatureExtractor(x, arguments.work)
    return Population(name, pool, [extractor(model)[0] for model in pool], y)


def summarise_results(
    data: Population, min_losses: Tensor, method: str, results: list[l1sel.Selection]
) -> dict[str, str]:
    best = float(min_losses.min())
    loss = statistics.mean(compute_mean_loss(r, data.features[r.winner], data.y) for r in results)
    winner_min_loss = statistics.mean(float(min_losses[r.winner]) for r in results)
    evaluated_fraction = statistics.mean(
        r.candidate_rows / (len(data.pool) * r.rows) for r in results
    )
    return {
        "data": data.name,
        "N": f"{len(data.y) // 2:,}",
        "method": method,
        "best reachable": f"{best:.4f} ({int(min_losses.argmin())})",
        "picks": " ".join(str(result.winner) for result in results),
        "excess risk": f"{loss - best:.4f}",
        "due to the pick": f"{winner_min_loss - best:.4f}",
        "candidate-rows": f"{evaluated_fraction:.0%}",
        "survivors, seed 0": " ".join(str(len(epoch.keys)) for epoch in results[0].history),
    }


def plot_race(axes: Axes, result: l1sel.Selection, best: float, title: str) -> None:
    """Plot the survivors' losses. A candidate is eliminated when its bar is above the leader's."""
    winner_points = []
    for epoch_index, epoch in enumerate(result.history):
        loss, half_band = torch.tensor(epoch.loss), torch.tensor(epoch.band) / 2
        positions = epoch_index + torch.linspace(-0.3, 0.3, len(loss))[loss.argsort().argsort()]
        axes.vlines(positions, loss - half_band, loss + half_band, color="#cfe3f3", lw=0.6)
        axes.plot(positions, loss, ".", color="#1f6fb2", ms=2, label="survivors")
        if result.winner in epoch.keys:
            winner_index = epoch.keys.index(result.winner)
            winner_points.append((float(positions[winner_index]), epoch.loss[winner_index]))
    axes.plot(*zip(*winner_points, strict=True), color="#d1495b", lw=1.2, label="winner")
    axes.axhline(best, color="black", ls="--", lw=0.8, label="best reachable")
    labels = [f"{epoch.rows}\n{len(epoch.keys)}" for epoch in result.history]
    axes.set_xticks(range(len(labels)), labels, fontsize=6.5)
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.set_ylim(0, 1.3 * max(result.history[0].loss + result.history[-1].loss))
    axes.set(title=title, xlabel="rows, and survivors", ylabel="loss")
    axes.spines[["top", "right"]].set_visible(False)


def main(arguments: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 2.5 * len(arguments.pools)), layout="constrained")
    panels = figure.subplots(len(arguments.pools), 2, squeeze=False)
    table = []
    for name, panel_row in zip(arguments.pools, panels, strict=True):
        data = load_population(name, arguments)
        min_losses = data.compute_min_losses()
        methods = {
            "paper": {"method": "paper", "epochs": EPOCH_COUNT, "penalty": PENALTIES[name]},
            "default": {},
            "regrow": {"regrow": True},
        }
        results = {
            method: [data.run_race(seed, **options) for seed in range(arguments.seeds)]
            for method, options in methods.items()
        }
        table += [
            summarise_results(data, min_losses, method, method_results)
            for method, method_results in results.items()
        ]
        for axes, method in zip(panel_row, ["paper", "default"], strict=True):
            plot_race(axes, results[method][0], float(min_losses.min()), f"{name}, {method}")
    handles, labels = panels[0, 0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.figure, dpi=90)
    print(f"{len(data.pool)} candidates, the mean of {arguments.seeds} seeds. The paper has 100,")
    print("and N = 30,000 (MNIST), 25,000 (CIFAR-10), and five times our superconductivity rows.")
    print(f"It gives this experiment as a figure only; ours is {arguments.figure}.\n")
    print_table(table)


if __name__ == "__main__":
    parser = create_experiment_parser(__doc__, list(PENALTIES))
    parser.add_argument("--figure", type=Path, default=Path("experiment1.png"))
    main(parser.parse_args())
