"""Parses numbers with a decimal point or a decimal comma, and rejects ambiguous ones."""

import contextlib
import re

import numpy as np

_BOOLEANS = {"true": "1", "false": "0"}
_SIGNS = str.maketrans({"\u2212": "-", "\u00a0": " ", "\u202f": " ", "\u2019": " ", "'": " "})
_GROUPING = {".": ",", ",": "."}
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([ {group}]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, group in _GROUPING.items()
}


class CellParseError(ValueError):
    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def is_text(cell: str) -> bool:
    """Return whether `cell` is text, and not a number, even a malformed one such as `12 kg`."""
    return cell[0].isalpha() and cell.lower() not in _BOOLEANS


def _normalize_cell(cell: str) -> str:
    if cell[:1] == "(" and cell[-1] == ")":  # a negative, in accounting formats
        cell = f"-{cell[1:-1]}"
    return _BOOLEANS.get(cell.lower()) or cell.translate(_SIGNS)


def parse_numbers(cells: list[str], decimal: str | None, comma_separated: bool) -> np.ndarray:
    """Return `cells` as floats. Raise CellParseError unless one decimal mark fits them all."""
    joined = "".join(cells)
    if decimal is None and comma_separated and "," not in joined:
        decimal = "."
    for mark in decimal or ".,":
        # Fast path: most files hold only digits, signs and one mark, which NumPy parses faster.
        if re.fullmatch(f"[0-9eE+{mark}-]*", joined) and (
            decimal
            or mark not in joined
            or not all(map(_PATTERNS[_GROUPING[mark]].fullmatch, cells))
        ):
            with contextlib.suppress(ValueError):  # the slow path locates the invalid cell
                dotted = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                return np.array(dotted, float)
    normalized = {cell: _normalize_cell(cell) for cell in dict.fromkeys(cells)}
    parses, failure_indices = [], []
    for mark in decimal or ".,":
        invalid = next((c for c, s in normalized.items() if not _PATTERNS[mark].fullmatch(s)), None)
        if invalid is None:
            table = str.maketrans(mark, ".", " " + _GROUPING[mark])
            parses.append({cell: float(text.translate(table)) for cell, text in normalized.items()})
        else:
            failure_indices.append(cells.index(invalid))
    if not parses:
        index = max(failure_indices)  # the first failure of the mark that parses the most cells
        raise CellParseError(index, _describe_invalid_cell(cells[index]))
    for cell, value in parses[0].items():
        other = parses[-1][cell]
        if value != other:
            reason = f"{cell!r} could be {value:g} or {other:g}; pass --decimal . or --decimal ,"
            raise CellParseError(cells.index(cell), reason)
    return np.array([parses[0][cell] for cell in cells])


def _describe_invalid_cell(cell: str) -> str:
    if not cell:
        return "the cell is empty; fill it in or remove the row"
    if any(pattern.fullmatch(cell) for pattern in _PATTERNS.values()):
        return f"{cell!r} has another decimal mark than the rest"
    return f"{cell[:40]!r} is not a plain number"
