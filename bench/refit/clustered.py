"""What duplicate detection costs on independent rows that form clusters or subclasses."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import l1sel
from bench.common.regressors import load_table
from bench.common.timing import create_data_parser, print_table
from l1sel.data.labelled import LabelledRows
from tests.helpers.networks import load_rows, prune_copy

ROW_COUNTS = 300, 1000, 3000, 10_000
SPARSITIES = 0.6, 0.85
MAX_FORGONE_POINTS = 2


@dataclass
class Dataset:
    """The first `train_count` rows train the network. Each run splits the others at random."""

    x: Tensor
    y: Tensor
    train_count: int


class RunResult(NamedTuple):
    gain: float  # in points, on fresh rows
    forgone_gain: float  # against the same run with duplicate detection off
    is_covered: bool  # whether the printed interval holds the figure on fresh rows


def load_digit_images(data_directory: Path) -> Dataset:
    x, y = map(torch.from_numpy, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    return Dataset(x[order].float() / 16, y[order], 300)


def load_mnist(data_directory: Path) -> Dataset:
    x, y = load_rows(data_directory, "mlpnet", count=20_000)
    return Dataset(nn.functional.avg_pool2d(x, 2).flatten(1), y, 5000)


def load_cifar_superclasses(data_directory: Path) -> Dataset:
    """Vehicles against animals, on 8 x 8 thumbnails."""
    splits = [load_rows(data_directory, "resnet20", split) for split in ("train", "test")]
    x = torch.cat([nn.functional.avg_pool2d(x, 4).flatten(1) for x, _ in splits])
    is_vehicle = torch.isin(torch.cat([y for _, y in splits]), torch.tensor([0, 1, 8, 9]))
    return Dataset(x, is_vehicle.long(), 5000)


def load_housing(data_directory: Path) -> Dataset:
    """Districts cluster in cities. Clamping keeps a few outliers from deciding the error."""
    x, y, *_ = load_table(data_directory, "california_housing")
    return Dataset(x.clamp(-5, 5), y, 3000)


def load_binned_housing(data_directory: Path) -> Dataset:
    """Price terciles from the terciles of five columns, so independent rows are often equal."""
    x, y, *_ = load_table(data_directory, "california_housing")
    columns = torch.cat([x[:, [0, 1, 2, 6, 7]], y], 1)
    terciles = columns.argsort(0).argsort(0) * 3 // len(columns)
    return Dataset(
        nn.functional.one_hot(terciles[:, :-1]).flatten(1).float(), terciles[:, -1], 3000
    )


def load_superconductors(data_directory: Path) -> Dataset:
    """Compounds come in families with almost equal features."""
    x, y, test_x, test_y = load_table(data_directory, "superconductivity")
    return Dataset(torch.cat([x, test_x]), torch.cat([y, test_y]), 1500)


def load_sentences(data_directory: Path) -> Dataset:
    """SST-2 as bags of the 500 most frequent words."""
    records = []
    for split in ("train", "dev", "test"):
        with (data_directory / "sst2" / f"{split}.csv").open(encoding="utf-8") as file:
            records += csv.DictReader(file)
    sentences = [set(record["sentence"].split()) for record in records]
    counts = Counter(word for sentence in sentences for word in sorted(sentence))
    vocabulary = [word for word, _ in counts.most_common(500)]
    x = torch.tensor([[word in sentence for word in vocabulary] for sentence in sentences])
    y, order = torch.tensor([int(record["label"]) for record in records]), torch.randperm(len(x))
    return Dataset(x[order].float(), y[order], 4000)


def make_mixture(spread: float) -> Dataset:
    """Five classes of eight Gaussian subclasses each. Their centres have unit variance."""
    subclasses = torch.randint(40, (18_000,))
    x = torch.randn(40, 20)[subclasses] + spread * torch.randn(len(subclasses), 20)
    return Dataset(x, subclasses % 5, 3000)


def make_categorical_mixture(data_directory: Path) -> Dataset:
    """The same with binary columns, of which 5 % flip. A third of the rows equal their centre."""
    subclasses = torch.randint(40, (18_000,))
    x = (torch.rand(40, 20) < 0.5)[subclasses] ^ (torch.rand(len(subclasses), 20) < 0.05)
    return Dataset(x.float(), subclasses % 5, 3000)


def merge_classes(dataset: Dataset, class_count: int) -> Dataset:
    return Dataset(dataset.x, dataset.y % class_count, dataset.train_count)


DATASETS: dict[str, Callable[[Path], Dataset]] = {
    "digits": load_digit_images,
    "digits, odd or even": lambda directory: merge_classes(load_digit_images(directory), 2),
    "MNIST": load_mnist,
    "MNIST, digit modulo 3": lambda directory: merge_classes(load_mnist(directory), 3),
    "CIFAR-10, vehicle or animal": load_cifar_superclasses,
    "housing": load_housing,
    "housing, binned": load_binned_housing,
    "superconductors": load_superconductors,
    "SST-2": load_sentences,
    "mixture, spread 0.5": lambda _: make_mixture(0.5),
    "mixture, spread 0.05": lambda _: make_mixture(0.05),
    "mixture, binary": make_categorical_mixture,
}


def train_network(x: Tensor, y: Tensor) -> nn.Sequential:
    is_regression = y.is_floating_point()
    output_count = y.shape[1] if is_regression else int(y.max()) + 1
    layers = nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(32, output_count))
    loss_function = nn.MSELoss() if is_regression else nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(len(x), (400, 64)):
        optimizer.zero_grad()
        loss_function(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.requires_grad_(False)


def evaluate_model(model: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the accuracy, or a regressor's mean squared error."""
    if y.is_floating_point():
        return float((model(x) - y).square().mean())
    return float((model(x).argmax(1) == y).float().mean())


def run_selection(model: nn.Module, x: Tensor, y: Tensor, row_count: int, seed: int) -> RunResult:
    """Select on `row_count` random rows, with detection on and off, and score on the others."""
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    data, fresh = ((x[rows], y[rows]) for rows in (order[:row_count], order[row_count:]))
    result = l1sel.select([model], data, seed=seed, prune_unused=False)
    with mock.patch.object(LabelledRows, "group_duplicates"):
        baseline = l1sel.select([model], data, seed=seed, prune_unused=False)
    before, after, baseline_after = (
        evaluate_model(each, *fresh) for each in (model, result.model, baseline.model)
    )
    # As in harm.py, 4 % of a regressor's squared error counts as a point.
    points = -25 / before if y.is_floating_point() else 100
    lower, upper = result.after.accuracy_interval or result.after.loss_interval
    return RunResult(
        points * (after - before), points * (baseline_after - after), lower <= after <= upper
    )


def run_dataset(dataset: Dataset, seed_count: int) -> Iterator[tuple[int, RunResult]]:
    """Yield each run's row count and result. At least 400 rows stay fresh."""
    count = dataset.train_count
    dense, x, y = train_network(dataset.x[:count], dataset.y[:count]), dataset.x, dataset.y
    for row_count in (each for each in ROW_COUNTS if each <= len(y) - count - 400):
        for seed in range(seed_count):
            model = prune_copy(dense, SPARSITIES[seed % 2], seed, noise=0.5)
            yield row_count, run_selection(model, x[count:], y[count:], row_count, seed)


def summarize_runs(name: str, runs: list[tuple[int, RunResult]]) -> dict[str, Any]:
    gains, forgone_gains, covered = np.array([result for _, result in runs]).T
    return {
        "data": name,
        "most rows": max(row_count for row_count, _ in runs),
        "runs": len(runs),
        "mean gain": f"{gains.mean():+.1f}",
        f"forgo over {MAX_FORGONE_POINTS}": int((forgone_gains > MAX_FORGONE_POINTS).sum()),
        "most forgone": f"{forgone_gains.max():z.1f}",
        "covered": f"{covered.mean():.1%}",
    }


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    arguments = parser.parse_args()
    runs = {}
    for name in arguments.datasets:
        torch.manual_seed(0)
        runs[name] = list(run_dataset(DATASETS[name](arguments.data), arguments.seeds))
    runs["all"] = [run for each in runs.values() for run in each]
    print_table([summarize_runs(name, each) for name, each in runs.items()])


if __name__ == "__main__":
    main()
