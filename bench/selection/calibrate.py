"""How often the race and its peers miss the best loss by over `tolerance`, on stored losses."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import l1sel
from bench.common.timing import create_data_parser, print_table
from bench.selection.peers import PEERS
from bench.selection.real_pools import POOLS
from tests.helpers.networks import extract_features
from tests.helpers.race_replay import Outcome, ReplayScorer, StoredPool, replay_race, store_pool
from tests.helpers.synthetic_pools import FEATURE_POOLS, NETWORK_POOLS

TOLERANCE = 0.01
FIRST_SEED = 2000  # the rule was tuned on lower seeds
RUNS_PER_SYNTHETIC_POOL = 10

Curves = dict[str, list[Sequence[Outcome]]]  # by method and setting, the outcome of each run


def make_lookup_model(model: nn.Module, x: Tensor) -> nn.Module:
    """Return a model that applies the head of `model` to its stored features, by row index."""
    features = nn.Embedding.from_pretrained(extract_features(model, x, 128).clone())
    return nn.Sequential(features, list(model.children())[-1])


def iterate_synthetic_pools(kind: str, refit: bool, macs: int) -> Iterator[StoredPool]:
    for seed in itertools.count(FIRST_SEED):
        torch.manual_seed(seed)
        if kind in FEATURE_POOLS:
            run_selection = partial(l1sel.select_features, *FEATURE_POOLS[kind](4000, 24))
        else:
            run_selection = partial(l1sel.select, *NETWORK_POOLS[kind](4000, 24), refit=refit)
        yield from itertools.repeat(store_pool(run_selection, macs), RUNS_PER_SYNTHETIC_POOL)


def measure_curves(pools: Iterator[StoredPool], run_count: int, peer_run_count: int) -> Curves:
    race, peers = [], {name: [] for name in PEERS}
    for index, stored in zip(range(run_count), pools, strict=False):
        scorer = ReplayScorer(stored, FIRST_SEED + index)
        race.append(replay_race(scorer))
        for name, run_peer in PEERS.items():
            # Successive halving is cheap to replay, and the closest peer.
            if index < peer_run_count or name == "successive halving":
                peers[name].append(run_peer(scorer.losses))
    return {"l1sel": [race]} | {name: list(zip(*runs, strict=True)) for name, runs in peers.items()}


def summarize_outcomes(outcomes: Sequence[Outcome]) -> tuple[float, float]:
    """Return the percentage of evaluations, and that of misses."""
    excess, evaluated_fractions = torch.tensor(outcomes).T
    return 100 * float(evaluated_fractions.mean()), 100 * float((excess > TOLERANCE).float().mean())


def plot_curves(results: dict[str, Curves], path: Path) -> None:
    figure = Figure((3.2 * len(results), 3), layout="constrained")
    all_axes = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (title, curves) in zip(all_axes, results.items(), strict=True):
        for method, settings in curves.items():
            points = zip(*map(summarize_outcomes, settings), strict=True)
            axes.plot(*points, "*" if method == "l1sel" else ".-", label=method, markersize=9)
        axes.set(title=title, xlabel="evaluations, %", ylabel="misses, %", xlim=(0, None))
    all_axes[0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = create_data_parser(__doc__, required=False)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--peer-runs", type=int, default=0, help="of Optuna and banditeval")
    parser.add_argument("--kinds", nargs="*", default=[*FEATURE_POOLS, *NETWORK_POOLS])
    parser.add_argument("--pools", nargs="*", default=["mlpnet-70", "mlpnet-80", "mlpnet-90"])
    parser.add_argument("--modes", nargs="+", default=["as is", "refitted"])
    parser.add_argument("--macs", type=int, default=0, help="per row; 10**8 gives the fine epochs")
    parser.add_argument("--figure", type=Path, help="output path for misses against evaluations")
    arguments = parser.parse_args()
    results: dict[str, Curves] = {}

    def report_pool(name: str, create_pools: Callable[[bool], Iterator[StoredPool]]) -> None:
        for mode in arguments.modes:
            if mode == "as is" and name in FEATURE_POOLS:  # they have no heads
                continue
            pools = create_pools(mode == "refitted")
            curves = measure_curves(pools, arguments.runs, arguments.peer_runs)
            results[f"{name}, {mode}"] = curves
            row = {"pool": name, "heads": mode}
            for method, settings in curves.items():
                points = map(summarize_outcomes, settings)
                row[method] = ", ".join(f"{misses:.1f} at {share:.1f}" for share, misses in points)
            print_table([row])

    print("Misses in %, at a share of the evaluations in %")
    for kind in arguments.kinds:
        report_pool(kind, partial(iterate_synthetic_pools, kind, macs=arguments.macs))
    for name in arguments.pools if arguments.data else ():
        models, (x, y), _ = POOLS[name](arguments.data)
        lookups, rows = [make_lookup_model(model, x) for model in models], (torch.arange(len(y)), y)
        select = partial(l1sel.select, lookups, rows, prune_unused=False)
        macs = l1sel.select(models[:1], (x[:64], y[:64]), refit=False).before.macs

        def repeat_pool(refit: bool, select: Callable = select, macs: int = macs) -> Iterator:
            return itertools.repeat(store_pool(partial(select, refit=refit), macs))

        report_pool(name, repeat_pool)
    if arguments.figure:
        plot_curves(results, arguments.figure)


if __name__ == "__main__":
    main()
