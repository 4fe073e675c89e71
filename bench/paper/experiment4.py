"""Experiment 4 of the paper: L1Sel and L1Sel+ on one CHITA-pruned regressor."""

from statistics import mean

import torch
from torch import Tensor, nn

import l1sel
from bench.common.regressors import load_table, train_regressor
from bench.common.timing import create_data_parser, print_table

# Test MSE of CHITA and after L1Sel; sparsity in % of the head, and of the network after L1Sel+.
PUBLISHED = {
    0.8: (0.4915, 0.4185, 66.0, 84.37),
    0.85: (0.7550, 0.4702, 71.0, 89.09),
    0.9: (0.9736, 0.5561, 73.5, 93.02),
    0.95: (3.3042, 0.7191, 72.5, 96.38),
    0.98: (3.9384, 0.9280, 92.0, 99.07),
}
PUBLISHED_DENSE_MSE, PUBLISHED_ROW_COUNT = 0.1039, 21_263


def compute_sparsity_percent(model: nn.Module) -> float:
    weights = torch.cat([p.flatten() for p in model.parameters() if p.ndim > 1])
    return 100 * float((weights == 0).double().mean())


@torch.no_grad()
def compute_mse(model: nn.Module, x: Tensor, y: Tensor) -> float:
    return float(nn.functional.mse_loss(model(x), y))


@torch.no_grad()
def run_trial(
    model: nn.Module, sample: tuple[Tensor, Tensor], test: tuple[Tensor, Tensor], **options: object
) -> dict[str, float]:
    refitted = l1sel.select([model], sample, prune_unused=False, **options).model
    final = l1sel.prune_unused(refitted, sample[0][:8])
    return {
        "chita": compute_mse(model, *test),
        "after": compute_mse(final, *test),
        "head": compute_sparsity_percent(final.fc3),
        "refitted": compute_sparsity_percent(refitted),
        "final": compute_sparsity_percent(final),
        "change": float((final(test[0]) - refitted(test[0])).abs().max()),
    }


def summarise_trials(
    sparsity: float, method: str, runs: list[dict[str, float]]
) -> dict[str, object]:
    means = {key: mean(run[key] for run in runs) for key in runs[0]}
    chita, after, head, final = PUBLISHED[sparsity]
    return {
        "sparsity": sparsity,
        "method": method,
        "CHITA's MSE": f"{means['chita']:.4f} ({chita:.4f})",
        "after L1Sel": f"{means['after']:.4f} ({after:.4f})",
        "seeds lower": f"{sum(run['after'] < run['chita'] for run in runs)}/{len(runs)}",
        "head sparsity %": f"{means['head']:.1f} ({head:.1f})",
        "network before L1Sel+ %": f"{means['refitted']:.2f}",
        "after L1Sel+ %": f"{means['final']:.2f} ({final:.2f})",
        "seeds sparser": f"{sum(run['final'] > run['refitted'] for run in runs)}/{len(runs)}",
        "output change": f"{max(run['change'] for run in runs):.1g}",
    }


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=10, choices=range(1, 1000), metavar="COUNT")
    parser.add_argument("--quick", action="store_true", help="one seed")
    parser.add_argument("--penalty", type=float, default=2, help="the penalty for method='paper'")
    arguments = parser.parse_args()
    paper = {"method": "paper", "epochs": 1, "penalty": arguments.penalty}
    selectors = {"paper": paper, "default": {}, "repaired": {}}
    x, y, *test = load_table(arguments.data, "superconductivity")
    trials = {(sparsity, method): [] for sparsity in PUBLISHED for method in selectors}
    dense_errors = []
    for seed in range(1 if arguments.quick else arguments.seeds):
        dense = train_regressor(x, y, seed)
        dense_errors.append(compute_mse(dense, *test))
        selectors["repaired"]["dense"] = dense
        half = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))[: len(y) // 2]
        pool = l1sel.make_pool(dense, (x, y), PUBLISHED, "chita", seed=seed)
        for sparsity, model in zip(PUBLISHED, pool.values(), strict=True):
            for method, options in selectors.items():
                metrics = run_trial(model, (x[half], y[half]), test, seed=seed, **options)
                trials[sparsity, method].append(metrics)
    print(
        f"superconductivity: {len(y) + len(test[1]):,} rows ({PUBLISHED_ROW_COUNT:,}), "
        f"{len(half):,} to refit on, seeds: {len(dense_errors)}, dense test MSE "
        f"{mean(dense_errors):.4f} ({PUBLISHED_DENSE_MSE}). Published figures are in brackets.\n"
    )
    print_table([summarise_trials(*key, runs) for key, runs in trials.items()])
