"""Converts a user's `example_input` to model inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from l1sel.data.rows import LABEL_KEYS, Bucket, Inputs, Rows, is_array, move_inputs
from l1sel.models.cloning import get_weights
from l1sel.utils.arrays import as_tensor, get_compute_device


def prepare_example_inputs(model: nn.Module, example: Any) -> Inputs:
    """Return a few rows of `example`, without labels, on the model's device and in its dtype."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    weights = get_weights(model)
    if not weights:
        raise ValueError(f"model ({type(model).__name__}) has no weights to prune")
    parts: dict[int | str, Any]
    if isinstance(example, Mapping):
        parts = {key: x for key, x in example.items() if key not in LABEL_KEYS and is_array(x)}
    elif isinstance(example, tuple | list) and not is_array(example):
        parts = dict(enumerate(example))
    else:
        parts = {0: example}
    inputs = {key: as_tensor(x, "example_input") for key, x in parts.items()}
    row_counts = {len(x) if x.ndim else 0 for x in inputs.values()}
    if len(row_counts) != 1 or 0 in row_counts:
        shapes = [tuple(x.shape) for x in inputs.values()]
        raise ValueError(f"example_input must be a batch of one or more rows, not shapes {shapes}")
    rows = torch.arange(row_counts.pop())
    device = get_compute_device(weights[0].device)
    return move_inputs(Rows([Bucket(inputs, rows, rows)]).get_probe(), device, weights[0].dtype)
