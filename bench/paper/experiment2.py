"""Experiment 2: l1sel against cross-validation and proxy scores, on randomly pruned networks."""

import argparse
import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import l1sel
from bench.common.timing import measure_seconds, print_table
from bench.paper.extraction import (
    FeatureExtractor,
    compute_mean_loss,
    create_experiment_parser,
    get_head,
    make_lookup_model,
)
from l1sel import baselines
from tests.helpers.networks import load_network, load_rows, make_random_pool

# The paper's loss and seconds, on its own machine.
PUBLISHED = {
    'method="paper"': {"mlpnet": (0.3957, 441), "resnet20": (1.6762, 2624)},
    "CV(5)": {"mlpnet": (0.3961, 964), "resnet20": (1.6841, 3255)},
    "CV(10)": {"mlpnet": (0.3961, 2203), "resnet20": (1.6905, 6655)},
    "Transfer Score": {"mlpnet": (0.4543, 292), "resnet20": (1.7594, 1047)},
    "PARC": {"mlpnet": (0.4923, 21), "resnet20": (1.7026, 61)},
    "SFDA": {"mlpnet": (0.5518, 214), "resnet20": (1.8460, 919)},
}

PROXIES: dict[str, Callable[[Tensor, Tensor, Any, int], float]] = {
    "Transfer Score": lambda f, y, head, seed: baselines.transfer_score(
        f, head.weight, head.bias, seed=seed
    ),
    "PARC": lambda f, y, head, seed: baselines.parc(f, y, rows=None),
    "SFDA": lambda f, y, head, seed: baselines.sfda(f, y),
    "LogME": lambda f, y, head, seed: baselines.logme(f, y),
}
PARC_ROW_COUNT = 500  # as in its authors' benchmark; all rows would take seconds for each candidate

# The best candidate depends on how its head is trained, so each winner gets all three.
HEAD_OPTIONS: dict[str, dict[str, Any]] = {
    "paper's head": {"method": "paper"},
    "default head": {},
    "regrown head": {"regrow": True},
}


class Choice(NamedTuple):
    winner: int
    seconds: float  # including the extraction of `row_count` rows
    row_count: float  # the mean over candidates


class Comparison:
    """Extracts all features once. Each selector's time includes the fraction that it reads."""

    def __init__(
        self, data_directory: Path, name: str, quick: bool, cache_directory: Path | None
    ) -> None:
        size, row_count = (10, 640) if quick else (100, 10_000)
        self.pool = make_random_pool(load_network(data_directory, name), size)
        self.heads = [get_head(model) for model in self.pool]
        x, y = load_rows(data_directory, name, count=None)
        self.x, self.y = x[:row_count], y[:row_count]
        self.extractor = FeatureExtractor(self.x, cache_directory)
        self.features, seconds = zip(*map(self.extractor, self.pool), strict=True)
        self.extraction_seconds = sum(seconds)
        self.train_y = self.y if quick else y
        self.train_extractor = (
            FeatureExtractor(x, cache_directory) if len(self.train_y) > row_count else None
        )
        x, y = load_rows(data_directory, name, "test")
        self.test_extractor = FeatureExtractor(x[:row_count], cache_directory)
        self.test_y = y[:row_count]
        self.get_losses = cache(self._compute_losses)

    def _add_extraction_time(self, winner: Any, seconds: float, row_count: float) -> Choice:
        seconds += self.extraction_seconds * row_count / len(self.y)
        return Choice(winner, seconds, row_count)

    def run_default(self, seed: int) -> Choice:
        """Run `select` on the networks themselves, so that its time already includes extraction."""
        seconds, result = measure_seconds(
            lambda: l1sel.select(self.pool, (self.x, self.y), seed=seed)
        )
        return Choice(result.winner, seconds, result.candidate_rows / len(self.pool))

    def run_regrow(self, seed: int) -> Choice:
        pool = list(map(make_lookup_model, self.pool, self.features))
        data = torch.arange(len(self.y)), self.y
        options = {"regrow": True, "prune_unused": False, "seed": seed}
        return self._time_race(lambda: l1sel.select(pool, data, **options))

    def run_paper(self, seed: int) -> Choice:
        options = {"method": "paper", "epochs": 5, "seed": seed}
        return self._time_race(lambda: l1sel.select_features(self.features, self.y, **options))

    def _time_race(self, race: Callable[[], l1sel.Selection]) -> Choice:
        seconds, result = measure_seconds(race, 0.1)
        row_count = result.candidate_rows / len(self.pool)
        return self._add_extraction_time(result.winner, seconds, row_count)

    def run_cross_validation(self, fold_count: int, head: str, seed: int) -> Choice:
        """Cross-validate Lasso heads that have the free weights of `HEAD_OPTIONS[head]`."""
        options: dict[str, Any] = {"intercept": self.heads[0].bias is not None}
        if head == "default head":
            options["masks"] = [layer.weight for layer in self.heads]
        elif head == "paper's head":
            free = torch.ones_like(self.heads[0].weight).index_fill(0, torch.tensor(-1), 0)
            options = {"masks": [free] * len(self.pool), "intercept": False, "standardise": False}
        validate = partial(baselines.cross_validation, self.features, self.y, fold_count, seed=seed)
        seconds, scores = measure_seconds(lambda: validate(**options), 0.1)
        return self._add_extraction_time(max(scores, key=scores.get), seconds, len(self.y))

    def run_proxy(self, name: str, row_count: int, seed: int) -> Choice:
        seconds, scores = self._time_scores(name, row_count, seed, len(self.pool))
        return self._add_extraction_time(scores.index(max(scores)), seconds, row_count)

    def _time_scores(
        self, name: str, row_count: int, seed: int, candidate_count: int
    ) -> tuple[float, list[float]]:
        """Return the seconds and the proxy scores of the first `candidate_count` candidates."""
        order = torch.randperm(len(self.y), generator=torch.Generator().manual_seed(seed))
        sample = order[:row_count]
        tables = [features[sample] for features in self.features[:candidate_count]]
        y = self.y[sample]
        pairs = list(zip(tables, self.heads, strict=False))
        return measure_seconds(lambda: [PROXIES[name](f, y, head, seed) for f, head in pairs], 0.02)

    def find_row_budget(self, name: str, budget: float) -> int:
        """Return the row count that the proxy can score in `budget` seconds, rounded up."""
        max_row_count = min(len(self.y), max(40, len(self.y) * budget / self.extraction_seconds))
        step_count = int(math.log(max_row_count / 40, 1.05)) + 1
        sizes = [math.ceil(max_row_count / 1.05**step) for step in reversed(range(step_count))]

        def estimate_seconds(row_count: int) -> float:
            scoring = self._time_scores(name, row_count, 0, 2)[0] * len(self.pool) / 2
            return self._add_extraction_time(None, scoring, row_count).seconds

        return sizes[bisect.bisect(sizes, budget, hi=len(sizes) - 1, key=estimate_seconds)]

    def _compute_losses(self, winner: int) -> dict[str, tuple[float, ...]]:
        """Return the winner's training and test loss for each of `HEAD_OPTIONS`."""
        model, features = self.pool[winner], self.features[winner]
        train_features = self.train_extractor(model)[0] if self.train_extractor else features
        data = [(train_features, self.train_y), (self.test_extractor(model)[0], self.test_y)]
        pool, selection_rows = [self.heads[winner]], (features, self.y)
        results = {
            name: l1sel.select(pool, selection_rows, holdout=0, prune_unused=False, **options)
            for name, options in HEAD_OPTIONS.items()
        }
        return {
            name: tuple(compute_mean_loss(result, *part) for part in data)
            for name, result in results.items()
        }


def run_selectors(comparison: Comparison, seeds: Sequence[int]) -> dict[str, list[Choice]]:
    choices = {"l1sel": [comparison.run_default(seed) for seed in seeds]}
    budget = statistics.mean(choice.seconds for choice in choices["l1sel"])
    selectors = {
        "l1sel, regrow": comparison.run_regrow,
        'method="paper"': comparison.run_paper,
        "CV(5)": partial(comparison.run_cross_validation, 5, "paper's head"),
        "CV(10)": partial(comparison.run_cross_validation, 10, "paper's head"),
        "CV(10), zeros kept": partial(comparison.run_cross_validation, 10, "default head"),
        "CV(10), regrown": partial(comparison.run_cross_validation, 10, "regrown head"),
    }
    for name in PROXIES:
        row_count = PARC_ROW_COUNT if name == "PARC" else len(comparison.y)
        selectors[name] = partial(comparison.run_proxy, name, row_count)
    for name in PROXIES:
        row_count = comparison.find_row_budget(name, budget)
        selectors[f"{name}, in l1sel's time"] = partial(comparison.run_proxy, name, row_count)
    return choices | {name: list(map(selector, seeds)) for name, selector in selectors.items()}


def print_report(comparison: Comparison, network: str, choices: dict[str, list[Choice]]) -> None:
    def get_seconds(name: str) -> float:
        return statistics.mean(choice.seconds for choice in choices[name])

    def get_loss(name: str, head: str, split: int = 0) -> float:
        return statistics.mean(
            comparison.get_losses(choice.winner)[head][split] for choice in choices[name]
        )

    print_table(
        [
            {
                "selector": name,
                "rows read": f"{statistics.mean(choice.row_count for choice in runs):,.0f}",
                "seconds": f"{get_seconds(name):.3g}",
                "winners": " ".join(str(choice.winner) for choice in runs),
                **{
                    head: f"{get_loss(name, head):.4f} ({get_loss(name, head, 1):.4f})"
                    for head in HEAD_OPTIONS
                },
                "in the paper": "{:.4f}, {} s".format(*PUBLISHED[name][network])
                if name in PUBLISHED
                else "",
            }
            for name, runs in choices.items()
        ]
    )
    proxies = [name for name in choices if name.split(",")[0] in PROXIES]
    comparisons = []
    for selector, head, cross_validation in [
        ("l1sel", "default head", "CV(10), zeros kept"),
        ("l1sel", "paper's head", "CV(10)"),
        ("l1sel, regrow", "regrown head", "CV(10), regrown"),
        ('method="paper"', "paper's head", "CV(10)"),
    ]:
        loss = get_loss(selector, head)
        best_proxy = min(proxies, key=partial(get_loss, head=head))
        comparisons.append(
            {
                "selector": selector,
                "trained as": head,
                "against CV(10)": f"{loss / get_loss(cross_validation, head) - 1:+.2%}",
                "best proxy": best_proxy,
                "against that proxy": f"{loss / get_loss(best_proxy, head) - 1:+.2%}",
            }
        )
    print_table(comparisons)
    fastest = min((name for name in PROXIES if name != "PARC"), key=get_seconds)
    ratio = get_seconds(fastest) / get_seconds("l1sel")
    print(f"The fastest proxy on all rows, {fastest}, takes {ratio:.2f}x l1sel's time.\n")


def run_experiment(network: str, arguments: argparse.Namespace) -> None:
    comparison = Comparison(arguments.data, network, arguments.quick, arguments.work)
    cache_hit_count = comparison.extractor.cache_hit_count
    print(
        f"{network}: {len(comparison.pool)} candidates, {len(comparison.y):,} rows, "
        f"{torch.get_num_threads()} threads, the mean of {arguments.seeds} seeds.\n"
        f"Extraction took {comparison.extraction_seconds:.3g} s, with {cache_hit_count} candidates "
        "timed in an earlier run. Each selector's time includes the rows that it reads.\n"
        f"Losses are on {len(comparison.train_y):,} training rows, and in brackets on the "
        "test rows. The paper has 100 candidates, 10,000 rows and the whole training set.\n",
        flush=True,
    )
    print_report(comparison, network, run_selectors(comparison, range(arguments.seeds)))


if __name__ == "__main__":
    parser = create_experiment_parser(__doc__, ["mlpnet", "resnet20"])
    arguments = parser.parse_args()
    for network in arguments.pools:
        run_experiment(network, arguments)
