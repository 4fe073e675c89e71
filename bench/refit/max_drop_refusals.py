"""How often `max_drop` refuses rows that are a fair sample, although they lack some classes."""

import csv
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import l1sel
from bench.common.timing import create_data_parser, print_table

DENSE_ACCURACY = 0.9


class RowsAccepted(Exception):
    """`select` passed its checks, and asked for the pool."""


def abort_selection(rows: Any) -> None:
    raise RowsAccepted


def is_refused(y: Tensor, class_count: int, max_drop: float) -> bool:
    """Return whether `select` refuses labels `y` with a nearest-centre classifier as `dense`."""
    centres = nn.functional.normalize(torch.randn(class_count, 32))
    dense = nn.Linear(32, class_count, bias=False)
    dense.weight.data = 20 * centres
    predicted = y.where(torch.rand(len(y)) < DENSE_ACCURACY, torch.randint(class_count, y.shape))
    x = centres[predicted] + 0.05 * torch.randn(len(y), 32)
    try:
        l1sel.select(abort_selection, (x, y), dense=dense, max_drop=max_drop)
    except ValueError as error:
        if "cannot be certified" not in str(error):
            raise
        return True
    except RowsAccepted:
        pass
    return False


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    with (arguments.data / "photos" / "labels.csv").open(encoding="utf-8") as file:
        photo_labels = torch.tensor([int(record["label"]) for record in csv.DictReader(file)])

    def draw_photos(row_count: int) -> Tensor:
        return photo_labels[torch.randperm(len(photo_labels))[:row_count]]

    def make_sampler(frequencies: Tensor) -> Callable[[int], Tensor]:
        return partial(frequencies.multinomial, replacement=True)

    cases = [
        ("photos", 1000, draw_photos, (300, 600)),
        *(("uniform", k, make_sampler(torch.ones(k)), (300, 600, 5000)) for k in (10, 100, 1000)),
        *(("Zipf", k, make_sampler(1 / torch.arange(1, k + 1)), (600, 3000)) for k in (100, 1000)),
        ("geometric, ratio 0.65", 10, make_sampler(0.65 ** torch.arange(10)), (400,)),
    ]
    table = []
    for name, class_count, draw_labels, row_counts in cases:
        for row_count in row_counts:
            table.append({"labels": name, "classes": class_count, "rows": row_count})
            for max_drop in (0.01, 0.03):
                torch.manual_seed(0)
                table[-1][f"refused at {max_drop}"] = sum(
                    is_refused(draw_labels(row_count), class_count, max_drop)
                    for _ in range(arguments.seeds)
                )
    print_table(table)


if __name__ == "__main__":
    main()
