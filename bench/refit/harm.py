"""How often `select` returns a worse model than it was given, from untidy rows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import l1sel
from bench.common.regressors import load_table, train_regressor
from bench.common.timing import create_data_parser, print_table
from tests.helpers.networks import extract_features, load_network, load_rows, prune_copy

ROWS = 400
Untidy = tuple[Tensor, Tensor, dict[str, Any]]  # inputs, targets, and options of `select`


@dataclass
class Data:
    """Clean rows. For a regressor, `classes` are ten regions of its first input, the income."""

    x: Tensor
    y: Tensor
    classes: Tensor

    def draw(self, count: int, chances: Tensor | None = None) -> tuple[Tensor, Tensor]:
        by_row = torch.ones(len(self.y)) if chances is None else chances[self.classes]
        rows = by_row.multinomial(count)
        return self.x[rows], self.y[rows]

    def repeated(self, count: int, times: int) -> tuple[Tensor, Tensor]:
        x, y = self.draw(count)
        return torch.cat([x] * times), torch.cat([y] * times)


def augmented(x: Tensor) -> Tensor:
    """Images are shifted, and photos also flipped. A table's cells are scaled by a few percent."""
    if x.ndim == 2:
        return x * (1 + 0.05 * torch.randn_like(x))
    reach = 1 if x.ndim == 3 else 3
    shifts = torch.randint(-reach, reach + 1, (len(x), 2)).tolist()
    x = torch.stack([image.roll(shift, (-2, -1)) for image, shift in zip(x, shifts, strict=True)])
    return x if x.ndim == 3 else x.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3))


def repeats(data: Data) -> Untidy:
    return *data.repeated(ROWS // 5, 5), {}


def noisy_copies(data: Data) -> Untidy:
    x, y = data.repeated(ROWS // 10, 10)
    return x + 0.05 * torch.randn_like(x), y, {}


def augmented_copies(data: Data) -> Untidy:
    x, y = data.repeated(ROWS // 8, 8)
    return augmented(x), y, {}


def two_tiers_of_classes(data: Data) -> Untidy:
    return *data.draw(ROWS, torch.tensor([30.0] * 5 + [1.0] * 5)[torch.randperm(10)]), {}


def neighbours_in_the_file(data: Data) -> Untidy:
    """In MNIST's test set, such rows come from a few writers."""
    start = int(torch.randint(len(data.y) - ROWS, ()))
    return data.x[start : start + ROWS], data.y[start : start + ROWS], {}


def few_rows(data: Data) -> Untidy:
    return *data.draw(40), {}


def a_few_rows_many_times(data: Data) -> Untidy:
    (x, y), (few, theirs) = data.draw(ROWS // 2), data.repeated(4, ROWS // 8)
    return torch.cat([x, few]), torch.cat([y, theirs]), {}


def augmented_twice(data: Data) -> Untidy:
    x, y = data.draw(ROWS // 2)
    return torch.cat([x, augmented(x)]), torch.cat([y, y]), {}


def a_long_tail_of_classes(data: Data) -> Untidy:
    return *data.draw(ROWS, 0.65 ** torch.randperm(10).float()), {}


def one_dominant_class(data: Data) -> Untidy:
    return *data.draw(ROWS, 1 + 14.0 * (torch.randperm(10) == 0)), {}


def a_rare_class_oversampled(data: Data) -> Untidy:
    rare = (torch.randperm(10) == 0).float()
    (x, y), (few, theirs) = data.draw(ROWS - 40, 1 - rare), data.draw(4, rare)
    return torch.cat([x, *[few] * 10]), torch.cat([y, *[theirs] * 10]), {}


def missing_classes(data: Data) -> Untidy:
    return *data.draw(ROWS, (torch.randperm(10) >= 3).float()), {}


def wrong_labels(data: Data) -> Untidy:
    x, y = data.draw(ROWS)
    wrong = (torch.rand(ROWS) < 0.1).nonzero()[:, 0]
    return x, y.index_copy(0, wrong, data.draw(len(wrong))[1]), {}


def named_groups(data: Data) -> Untidy:
    x, y = data.repeated(ROWS // 10, 10)
    x = augmented(x) + 0.1 * torch.randn_like(x)
    return x, y, {"groups": torch.arange(ROWS) % (ROWS // 10)}


Kind = Callable[[Data], Untidy]
# `select` cannot tell these from independent rows in clusters: see clustered.py.
NEAR_DUPLICATES: list[Kind] = [noisy_copies, augmented_copies, augmented_twice]
SHAPED_ON: list[Kind] = [
    repeats,
    two_tiers_of_classes,
    neighbours_in_the_file,
    few_rows,
    a_long_tail_of_classes,
]
KEPT_APART: list[Kind] = [
    a_few_rows_many_times,
    one_dominant_class,
    a_rare_class_oversampled,
    missing_classes,
    wrong_labels,
    named_groups,
]


def networks(folder: Path, name: str) -> tuple[dict[str, nn.Module], Data, tuple[Tensor, Tensor]]:
    """A sound and a damaged network; rows to draw from, and other clean rows to score on."""
    if name == "regressor":
        x, y, *rest = load_table(folder, "california_housing")
        dense, sparsities = train_regressor(x[:10_000], y[:10_000]), (0.2, 0.6)
        x, y, test = x[10_000:], y[10_000:], (rest[0], rest[1])
        classes = x[:, 0].argsort().argsort() * 10 // len(x)
    else:
        dense, sparsities = load_network(folder, name), (0.5, 0.95 if name == "mlpnet" else 0.8)
        x, y = load_rows(folder, name, "test")
        test = (x[:4000], y[:4000]) if name == "resnet20" else load_rows(folder, name)
        x, y = (x[4000:], y[4000:]) if name == "resnet20" else (x, y)
        classes = y
    pool = {
        state: prune_copy(dense, s, 0, 0.0)
        for state, s in zip(("sound", "damaged"), sparsities, strict=True)
    }
    return pool, Data(x, y, classes), test


def gains(
    folder: Path, name: str, kinds: list[Kind], seeds: int
) -> dict[tuple[Kind, str], list[float]]:
    """In points. For the regressor, 4 % of its squared error counts as a point."""
    pool, data, (x, y) = networks(folder, name)
    found = defaultdict(list)
    for state, model in pool.items():
        features, head = extract_features(model, x, 128), list(model.children())[-1]

        def quality(weight: Tensor, bias: Tensor | None, features: Tensor = features) -> float:
            z = nn.functional.linear(features, weight, bias)
            if y.is_floating_point():
                return float((z - y).square().mean())
            return 100 * float((z.argmax(1) == y).float().mean())

        came = quality(head.weight, head.bias)
        for kind in kinds:
            for seed in range(seeds):
                torch.manual_seed(seed)
                *rows, options = kind(data)
                # Only the head changes, so the test features serve every run.
                result = l1sel.select(
                    [model], tuple(rows), seed=seed, prune_unused=False, **options
                )
                now = quality(result.weight, result.bias)
                found[kind, state].append(
                    25 * (1 - now / came) if y.is_floating_point() else now - came
                )
    return found


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--networks", nargs="+", default=["mlpnet", "regressor", "resnet20"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--shaping", action="store_true", help="leave out the kinds kept apart")
    arguments = parser.parse_args()
    subsets = {"near duplicates": NEAR_DUPLICATES, "shaped on": SHAPED_ON}
    if not arguments.shaping:
        subsets["kept apart"] = KEPT_APART
    kinds = [kind for subset in subsets.values() for kind in subset]
    found = {}
    for name in arguments.networks:
        with torch.no_grad():
            found[name] = own = gains(arguments.data, name, kinds, arguments.seeds)
        print_table(
            [
                {name: kind.__name__.replace("_", " ")}
                | {
                    s: f"{np.mean(own[kind, s]):+.2f} (worst {min(own[kind, s]):+.2f})"
                    for s in ("sound", "damaged")
                }
                for kind in kinds
            ]
        )
    totals = []
    for label, subset in subsets.items():
        runs = np.concatenate(
            [v for own in found.values() for k, v in own.items() if k[0] in subset]
        )
        counts = {f"lose over {limit}": int((runs < -limit).sum()) for limit in (0.5, 2)}
        totals.append({"kinds": label, "runs": len(runs), **counts, "worst": f"{runs.min():+.2f}"})
    print_table(totals)


if __name__ == "__main__":
    main()
