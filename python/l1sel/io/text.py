"""Reads sentences or sentence pairs from a CSV file, and tokenizes them into batches."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.io.label_columns import LabelColumns
from l1sel.models.adapters.huggingface.processors import can_pad


class Sentences(NamedTuple):
    texts: list[list[str]]  # one list, or two for pairs
    y: np.ndarray | None
    groups: np.ndarray | None


def read_sentences(path: Path, columns: Sequence[str], labelling: LabelColumns) -> Sentences:
    table = labelling.read_table(path, columns)
    texts = [table.get_cells(table.find_column(name)) for name in columns]
    if table.encoding_guessed and not all(text.isascii() for column in texts for text in column):
        raise ValueError(
            "the file is not UTF-8, and a wrong guess at its encoding would change the words; "
            "save it as UTF-8, or pass --encoding, such as cp1251 or shift_jis"
        )
    return Sentences(texts, labelling.read_targets(table), labelling.read_group_ids(table))


def tokenize_in_batches(
    sentences: Sentences, tokenizer: Any, max_length: int
) -> tuple[list[dict[str, Tensor]], np.ndarray | None]:
    """Return one batch for each range of lengths, and the group ids in the batches' row order."""
    tokens = tokenizer(*sentences.texts, truncation=True, max_length=max_length)
    is_padded = can_pad(tokenizer, tokens)
    rows_by_length = defaultdict(list)
    for row, ids in enumerate(tokens["input_ids"]):
        length = min(_round_up_length(len(ids)), max_length) if is_padded else len(ids)
        rows_by_length[length].append(row)
    if 0 in rows_by_length:
        raise ValueError(f"sentence {rows_by_length[0][0] + 1} has no tokens")
    batches = []
    for length, rows in rows_by_length.items():
        batch = {name: [values[row] for row in rows] for name, values in tokens.items()}
        if is_padded:
            batch = tokenizer.pad(batch, padding="max_length", max_length=length)
        labels = {} if sentences.y is None else {"labels": torch.from_numpy(sentences.y[rows])}
        batches.append({name: torch.from_numpy(np.array(v)) for name, v in batch.items()} | labels)
    order = [row for rows in rows_by_length.values() for row in rows]
    return batches, None if sentences.groups is None else sentences.groups[order]


def _round_up_length(length: int) -> int:
    """Round up by less than 8 tokens or a quarter, for few shapes and little padding."""
    step = max(8, 2 ** length.bit_length() // 8)
    return -(-length // step) * step
