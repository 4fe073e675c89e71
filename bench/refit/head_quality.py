"""Quality of the refitted head on MLPNet: with few rows, a budget, a teacher, a group penalty."""

import warnings

import numpy as np
import torch
from abess import LinearRegression, MultinomialRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import l1sel
from bench.common.regressors import load_table, train_regressor
from bench.common.timing import create_data_parser, measure_seconds, print_table
from tests.helpers.networks import extract_features, load_network, load_rows, prune_copy

Rows = tuple[Tensor, Tensor]
DRAW_COUNT = 40


def measure_accuracy(model: nn.Module, test: Rows) -> float:
    x, y = test
    return 100 * float((model(x).argmax(1) == y).float().mean())


def format_accuracy_change(before: nn.Module, after: nn.Module, test: Rows) -> str:
    return f"{measure_accuracy(before, test):.2f} to {measure_accuracy(after, test):.2f}"


def sample_rows(train: Rows, row_count: int, seed: int) -> Rows:
    x, y = train
    index = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))[:row_count]
    return x[index], y[index]


def measure_refit_gain(
    dense: nn.Module, sparsity: float, train: Rows, test: Rows
) -> dict[str, str]:
    model = prune_copy(dense, sparsity, 0, 0.0)
    pruned_accuracy = measure_accuracy(model, test)
    row = {"sparsity": f"{sparsity:.0%}", "pruned": f"{pruned_accuracy:.1f}"}
    for row_count, draw_count in ((100, DRAW_COUNT), (500, DRAW_COUNT), (10_000, 3)):
        results = [
            l1sel.select([model], sample_rows(train, row_count, seed), seed=seed)
            for seed in range(draw_count)
        ]
        gains = [measure_accuracy(result.model, test) - pruned_accuracy for result in results]
        row[f"{row_count:,} rows"] = f"{np.mean(gains):+.2f} (worst {min(gains):+.2f})"
    return row | {"head": f"{results[0].before.head_nonzero} to {results[0].after.head_nonzero}"}


def compare_selection(dense: nn.Module, row_count: int, train: Rows, test: Rows) -> dict[str, str]:
    """Compare `select` with taking the lowest loss on the same rows, without a refit."""
    pool = [
        prune_copy(dense, s, seed, 0.5) for s in (0.5, 0.7, 0.8, 0.9, 0.95) for seed in range(4)
    ]
    l1sel_accuracies, baseline_accuracies = [], []
    for seed in range(DRAW_COUNT):
        x, y = sample_rows(train, row_count, seed)
        selected = l1sel.select(pool, (x, y), seed=seed, holdout=0).model
        baseline = min(pool, key=lambda model: float(cross_entropy(model(x), y)))
        l1sel_accuracies.append(measure_accuracy(selected, test))
        baseline_accuracies.append(measure_accuracy(baseline, test))
    return {
        "rows": str(row_count),
        "select": f"{np.mean(l1sel_accuracies):.2f}",
        "lowest pruned loss": f"{np.mean(baseline_accuracies):.2f}",
    }


def measure_budgets(dense: nn.Module, train: Rows, test: Rows) -> list[dict[str, str]]:
    model, rows = prune_copy(dense, 0.9, 0, 0.0), []
    for options in (
        {"max_nonzero": 80},
        {"max_nonzero": 40},
        {"penalty": 0.1},
        {"penalty": 0.1, "group": True},
    ):
        result = l1sel.select([model], train, **options)
        rows.append(
            {
                "options": str(options),
                "accuracy": format_accuracy_change(model, result.model, test),
                "features read": str(int(result.weight.any(0).sum())),
                "head": str(result.after.head_nonzero),
                "network": f"{result.before.nonzero} to {result.after.nonzero}",
            }
        )
    return rows


def compare_with_abess(name: str, features: Tensor, y: Tensor, support_size: int) -> dict[str, str]:
    """abess selects whole features, so l1sel's budget is the nonzero count of abess's fit."""
    regression = y.is_floating_point()
    features = features[:, features.std(0) > 0]  # abess rejects constant features
    estimator = LinearRegression if regression else MultinomialRegression
    peer = estimator(support_size=support_size, thread=2)
    with warnings.catch_warnings(action="ignore"):
        peer_seconds, _ = measure_seconds(lambda: peer.fit(features.double().numpy(), y.numpy()))
    outputs = features.double() @ torch.tensor(peer.coef_) + torch.tensor(peer.intercept_)
    peer_loss = float((outputs - y).square().mean() if regression else cross_entropy(outputs, y))
    nonzero_count = int(np.count_nonzero(peer.coef_))
    seconds, result = measure_seconds(
        lambda: l1sel.select_features([features], y, max_nonzero=nonzero_count, holdout=0)
    )
    return {
        "features": name,
        "weights": str(nonzero_count),
        "loss": f"{result.after.loss:.4f}",
        "abess": f"{peer_loss:.4f}",
        "ms": f"{1e3 * seconds:.0f}",
        "abess ms": f"{1e3 * peer_seconds:.0f}",
    }


def main() -> None:
    data_directory = create_data_parser(__doc__).parse_args().data
    x, prices, *_ = load_table(data_directory, "california_housing")
    regressor = train_regressor(x, prices)
    torch.set_grad_enabled(False)
    dense = load_network(data_directory, "mlpnet")
    train, test = (load_rows(data_directory, "mlpnet", split) for split in ("train", "test"))
    images, labels = train
    sparsities = 0.5, 0.8, 0.9, 0.95, 0.98
    print_table([measure_refit_gain(dense, sparsity, train, test) for sparsity in sparsities])
    print_table([compare_selection(dense, row_count, train, test) for row_count in (100, 500)])
    print_table(measure_budgets(dense, train, test))
    mnist_features = extract_features(prune_copy(dense, 0.9, 0, 0.0), images, 2000)
    housing_features = extract_features(regressor, x, 2000)
    cases = [("MLPNet 90 %", mnist_features, labels, 8), ("MLPNet 90 %", mnist_features, labels, 4)]
    cases += [("housing", housing_features, prices.flatten(), size) for size in (8, 4)]
    print_table([compare_with_abess(*case) for case in cases])
    student = prune_copy(dense, 0.95, 0, 0.0)
    distilled = l1sel.select([student], images, teacher=dense).model
    print_table([{"teacher, 95 %": format_accuracy_change(student, distilled, test)}])


if __name__ == "__main__":
    main()
