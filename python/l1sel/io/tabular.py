"""Reads rows of numbers from a CSV file."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from l1sel.io.csv_table import CsvTable
from l1sel.io.label_columns import LabelColumns, read_numbers
from l1sel.io.number_parsing import is_text

_SUMMARY = re.compile(r"\b(sub)?(totals?|sums?|summe|gesamt|average|avg|mean)\b", re.IGNORECASE)


class Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray | None
    groups: np.ndarray | None
    columns: list[str]  # of x


def read_table(path: Path, labelling: LabelColumns, columns: Sequence[str]) -> Table:
    """Read the file at `path`. `x` holds `columns`, or else all other numeric columns."""
    table = labelling.read_table(path, columns)
    labels = [table.find_column(name) for name in labelling.columns]
    others = (index for index in range(len(table.header)) if index not in labels)
    inputs = [table.find_column(name) for name in columns] or [
        i for i in others if _is_input(table, i)
    ]
    outputs = labels[: len(labelling.target)]
    if not inputs or set(inputs) & set(outputs):
        raise ValueError(f"expected input columns other than the target {list(labelling.target)}")
    y = labelling.read_class_indices(table)
    numeric = inputs + outputs if y is None else inputs
    values = read_numbers(table, numeric, labelling.decimal)
    _reject_summary_rows(table, values, sorted(set(range(len(table.header))) - set(numeric)))
    x, numeric_targets = np.hsplit(values, [len(inputs)])
    y = numeric_targets if y is None and outputs else y
    return Table(x, y, labelling.read_group_ids(table), [table.header[index] for index in inputs])


def _is_input(table: CsvTable, index: int) -> bool:
    """Return False for text, a blank column, or the unnamed row index of pandas and R."""
    cells, name = table.columns[index], table.header[index]
    if any(cells) and all(map(is_text, filter(None, cells))):
        return False
    if name and not name.startswith("Unnamed: "):
        return True
    is_row_index = index == 0 and len(set(cells)) == len(cells) and all(map(str.isdigit, cells))
    if any(cells) and not is_row_index:
        raise ValueError(
            f"column {index + 1} has no name; name it, or list the inputs with --column"
        )
    return False


def _reject_summary_rows(table: CsvTable, values: np.ndarray, text_columns: list[int]) -> None:
    """Raise ValueError for a row of totals or averages, which would dominate the loss."""
    if len(values) < 3:
        return
    sums = values.cumsum(0)
    for row, (line_number, cells) in enumerate(table.body):
        is_first_or_last = row in (0, len(values) - 1)
        has_keyword = any(_SUMMARY.search(cells[index]) for index in text_columns)
        if not (is_first_or_last or has_keyword):
            continue
        totals, count = (sums[row - 1], row) if row else (sums[-1] - values[0], len(values) - 1)
        equal_to_sum = _get_equal_fraction(values[row], totals)
        # "Average" may be a grade, and a row of a tiny table may be a sum by chance.
        if count > 1 and has_keyword:
            fraction = max(equal_to_sum, _get_equal_fraction(values[row], totals / count))
            is_summary = fraction > 0.5 and (is_first_or_last or fraction == 1)
        else:
            is_summary = is_first_or_last and count >= 5 and equal_to_sum == 1
        if is_summary:
            raise ValueError(f"line {line_number} holds totals or averages; remove it")


def _get_equal_fraction(row: np.ndarray, expected: np.ndarray) -> float:
    """Return the fraction of `row` that equals `expected`, up to a printed table's rounding."""
    return float(np.isclose(row, expected, rtol=0.01, atol=0).mean()) if row.any() else 0.0
