"""Reads the cells of a CSV or TSV file, detecting its encoding, delimiter and header."""

import contextlib
import csv
import io
import itertools
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer

from l1sel.io.number_parsing import is_text

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50  # spreadsheets may put title rows above the header

Line = tuple[int, list[str]]  # (line number, cells)

_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class CsvTable:
    """A parsed file, whose header is the first line with the first of `names` as a cell."""

    def __init__(self, path: Path, names: Sequence[str], encoding: str | None = None) -> None:
        text, self.encoding_guessed = _decode_text(path.read_bytes(), names, encoding)
        column_name = names[0] if names else _guess_column_name(text)
        self.delimiter, header, lines = _split_at_header(text, column_name)
        logger.debug("%s: delimiter %r, header %s", path, self.delimiter, header)
        self.header = header[: max(index for index, name in enumerate(header) if name) + 1]
        self.body = [(line_number, cells) for line_number, cells in lines if cells != header]
        if not self.body:
            raise ValueError("the file has no rows below the header")
        width = len(self.header)
        longest = max(len(cells) for _, cells in self.body)
        for line_number, cells in self.body:
            if len(cells) < min(width, longest) or any(cells[width:]):
                raise ValueError(f"line {line_number} has {len(cells)} cells, expected {width}")
            cells += [""] * (width - len(cells))  # trailing columns that no row fills
        self.columns = list(zip(*(cells for _, cells in self.body), strict=False))

    def find_column(self, name: str) -> int:
        indices = [index for index, cell in enumerate(self.header) if cell == name] or [
            index
            for index, cell in enumerate(self.header)
            if normalize_name(cell) == normalize_name(name)
        ]
        if not indices:
            raise _create_missing_column_error(name, self.header)
        if len(indices) > 1:
            raise ValueError(f"{len(indices)} columns are named {name!r}")
        return indices[0]

    def get_cells(self, index: int) -> list[str]:
        cells, name = list(self.columns[index]), self.header[index]
        if not any(cells):
            raise ValueError(f"column {name!r} has a name and no values; fill it in or remove it")
        return cells

    def create_cell_error(self, row: int, index: int, reason: object) -> ValueError:
        line_number, _ = self.body[row]
        return ValueError(f"line {line_number}, column {self.header[index]!r}: {reason}")


def normalize_name(name: str) -> str:
    """Return `name` with its case, whitespace and Unicode form normalized."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _decode_text(data: bytes, names: Sequence[str], encoding: str | None) -> tuple[str, bool]:
    """Return the text, and whether its encoding is an uncommon one and so only a guess.

    Text with few accents fits many encodings. A common one is preferred if it yields all `names`.
    """
    if encoding is not None:
        try:
            return data.decode(encoding).removeprefix("\ufeff"), False
        except LookupError as error:
            raise ValueError(f"--encoding: {error}") from error
    first = None
    for encodings in (["utf_8"], ["utf_16", "utf_32", "cp1252"], None):
        for text in map(str, charset_normalizer.from_bytes(data, cp_isolation=encodings)):
            prefix = normalize_name(text[: 2**16])
            if "\0" not in prefix:
                if all(normalize_name(name) in prefix for name in names):
                    return text, encodings is None
                first = first or text
    if first is None:
        raise ValueError("the file is binary; save the spreadsheet as CSV")
    return first, True


def _parse_lines(text: str, delimiter: str, strict: bool = False) -> Iterator[Line]:
    source = io.StringIO(text, newline="")
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells):
                yield reader.line_num, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {start} has a stray quote or an oversized cell ({error})") from None


def _parse_body(text: str, delimiter: str, header: Line) -> list[Line]:
    end, names = header
    texts = list(io.StringIO(text, newline=""))[end:]
    rest = "\n" * end + "".join(texts)  # blank lines preserve the line numbers
    # In a TSV or a list of sentences, a quote may be literal text and never be closed.
    if len(names) == 1:
        with contextlib.suppress(ValueError):
            lines = list(_parse_lines(rest, ",", strict=True))
            if all(len(cells) == 1 for _, cells in lines):
                return lines
    if delimiter == "\t":
        split = [(n, line.split("\t")) for n, line in enumerate(texts, end + 1) if line.strip()]
        if all(len(cells) == len(names) for _, cells in split):
            return [(line_number, list(map(_unquote_cell, cells))) for line_number, cells in split]
    lines = list(_parse_lines(rest, delimiter))
    if '"' in rest and any("\n" in cell or "\r" in cell for _, cells in lines for cell in cells):
        return list(_parse_lines(rest, delimiter, strict=True))  # a stray quote may join lines
    return lines


def _unquote_cell(cell: str) -> str:
    cell = cell.strip()
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _guess_column_name(text: str) -> str:
    """Return a cell of the header, taken to be the widest line without numbers."""
    lines = (itertools.islice(_parse_lines(text, each), MAX_TITLE_ROWS) for each in DELIMITERS)
    named = (list(filter(None, cells)) for _, cells in itertools.chain(*lines))
    header = max((cells for cells in named if all(map(is_text, cells))), key=len, default=[])
    if len(header) < 2:
        raise ValueError("the file has no header line; name an input column with --column")
    return header[-1]


def _split_at_header(text: str, name: str) -> tuple[str, list[str], list[Line]]:
    """Return the delimiter, header and body, from the first line with `name` as a cell."""
    widest: list[str] = []
    single_column = None
    for delimiter in DELIMITERS:
        for line_number, cells in itertools.islice(_parse_lines(text, delimiter), MAX_TITLE_ROWS):
            if normalize_name(name) in map(normalize_name, cells):
                if sum(map(bool, cells)) > 1:
                    return delimiter, cells, _parse_body(text, delimiter, (line_number, cells))
                if single_column is None:
                    single_column = "\t" if len(cells) == 1 else delimiter, line_number, cells
            widest = max(widest, cells, key=len)
    if single_column is None:
        raise _create_missing_column_error(name, widest)
    delimiter, line_number, cells = single_column  # a file of one column
    return delimiter, cells, _parse_body(text, delimiter, (line_number, cells))


def _create_missing_column_error(name: str, header: list[str]) -> ValueError:
    found = ", ".join(repr(cell[:40]) for cell in header[:20]) + ", ..." * (len(header) > 20)
    return ValueError(f"no column is named {name!r}; the columns are {found or 'none'}")
