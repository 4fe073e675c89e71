"""Samples and batches the rows on which layers are refitted."""

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, Rows
from l1sel.graph.predictions import get_predictions
from l1sel.graph.trace import run_on_copies
from l1sel.reconstruction.passes import prepare_batch
from l1sel.utils.arrays import create_permutation
from l1sel.utils.limits import get_memory_budget, reraise_out_of_memory

BATCH_INPUT_VALUES = 2**17  # small batches keep a layer's activations in the CPU cache
MIN_BATCH_ROWS = 10  # for large rows, so that the overhead of each operation is shared


def sample_rows(rows: Rows, count: int, seed: int) -> Rows:
    """Return at most `count` random rows, without copying any others."""
    return rows.subset(create_permutation(len(rows), seed)[:count])


def draw_batches(rows: Rows, count: int, seed: int) -> list[Inputs]:
    """Return at most `count` random rows in batches of few shapes, since each shape is traced."""
    return draw_labelled_batches(rows, count, seed)[0]


def draw_labelled_batches(rows: Rows, count: int, seed: int) -> tuple[list[Inputs], list[Tensor]]:
    """Return the batches of `draw_batches`, and the labels of each."""
    batches, labels = [], list[Tensor]()
    for bucket in sample_rows(rows, count, seed).buckets:
        size = max(MIN_BATCH_ROWS, BATCH_INPUT_VALUES // max(1, bucket.row_values))
        for start in range(0, len(bucket.rows), size):
            batches.append({key: x[start : start + size] for key, x in bucket.inputs.items()})
            labels.append(bucket.y[start : start + size])
    return batches, labels


def validate_forward(model: nn.Module, batch: Inputs, name: str) -> list[Tensor]:
    """Return the model's floating-point outputs. If it fails, raise a ValueError with `name`."""
    try:
        output = run_on_copies(model, prepare_batch(model, batch))
    except Exception as error:  # the user's code
        reraise_out_of_memory(error)
        raise ValueError(f"{name} fails on these rows: {error!r}") from error
    return get_predictions(output)


def compute_activation_budget(memory_mb: float | None, device: torch.device) -> float:
    """Return the bytes of activations to keep in memory: by default 128 MB, or more on a GPU."""
    return get_memory_budget(memory_mb, device)
