"""Reads targets and groups from the columns of a table, as numbers or class names."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from l1sel.io.csv_table import CsvTable, normalize_name
from l1sel.io.number_parsing import CellParseError, is_text, parse_numbers


@dataclass
class LabelColumns:
    """The columns that hold the targets and groups, and how to parse them."""

    target: Sequence[str] = ()
    groups: str | None = None
    decimal: str | None = None
    classes: Callable[[], Sequence[str]] = tuple  # names, in the order of the model's outputs
    encoding: str | None = None

    @property
    def columns(self) -> list[str]:
        return [*self.target, *filter(None, [self.groups])]

    def read_table(self, path: Path, inputs: Sequence[str] = ()) -> CsvTable:
        return CsvTable(path, [*self.columns, *inputs], self.encoding)

    def read_class_indices(self, table: CsvTable) -> np.ndarray | None:
        """Return the class index of each row, or None if the target holds numbers."""
        if len(self.target) != 1:
            return None
        index = table.find_column(self.target[0])
        cells, names = table.get_cells(index), self.classes()
        class_indices = match_class_names(cells, names)
        unknown = [row for row, cell in enumerate(cells) if cell not in class_indices]
        if not unknown:
            return np.array([class_indices[cell] for cell in cells])
        first = next(filter(None, cells))
        has_words = any(is_text(cell) for cell in set(cells) - {""})
        if not has_words or not (is_text(first) or first in class_indices):
            return None
        cell = cells[unknown[0]]
        reason = describe_unknown_class(cell, names) if cell else "the cell is empty"
        raise table.create_cell_error(unknown[0], index, reason)

    def read_targets(self, table: CsvTable) -> np.ndarray | None:
        if not self.target:
            return None
        if (classes := self.read_class_indices(table)) is not None:
            return classes
        return read_numbers(table, [table.find_column(name) for name in self.target], self.decimal)

    def read_group_ids(self, table: CsvTable) -> np.ndarray | None:
        if self.groups is None:
            return None
        index = table.find_column(self.groups)
        cells = table.get_cells(index)
        if "" in cells:
            raise table.create_cell_error(cells.index(""), index, "the cell is empty")
        return np.unique(np.array(cells, object), return_inverse=True)[1]


def read_numbers(table: CsvTable, indices: list[int], decimal: str | None) -> np.ndarray:
    """Return the columns `indices` as a (rows, columns) array, with one decimal mark for all."""
    flat = list(chain.from_iterable(zip(*map(table.get_cells, indices), strict=True)))
    try:
        return parse_numbers(flat, decimal, table.delimiter == ",").reshape(len(table.body), -1)
    except CellParseError as error:
        row, column = divmod(error.index, len(indices))
        raise table.create_cell_error(row, indices[column], error) from None


def match_class_names(texts: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Map each text that names one class to its index. "tench, Tinca" matches either part."""
    if not names:
        return {}
    by_name, by_part = defaultdict(set), defaultdict(set)
    for index, name in enumerate(names):
        by_name[_normalize_class_name(name)].add(index)
        for part in name.split(","):
            by_part[_normalize_class_name(part)].add(index)
    keys = {text: _normalize_class_name(text) for text in set(texts) if text}
    matches = {text: by_name[key] or by_part[key] for text, key in keys.items()}
    return {text: min(indices) for text, indices in matches.items() if len(indices) == 1}


def describe_unknown_class(text: str, names: Sequence[str]) -> str:
    known = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
    reason = f"not one of the model's classes ({known})" if names else "not a plain number"
    return f"{text[:40]!r} is {reason}; list the classes in output order with --classes"


def _normalize_class_name(name: str) -> str:
    return normalize_name(name.replace("_", " "))
