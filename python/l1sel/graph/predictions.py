"""Compares all of a model's outputs with those of a reference, each on its own scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from l1sel.graph.graph import collect_tensors
from l1sel.models.adapters.huggingface.outputs import find_kv_caches


def get_predictions(returned: Any) -> list[Tensor]:
    """Return the floating-point tensors in a model's return value.

    A decoder's key-value cache is left out: it is internal state, and outnumbers the predictions.
    """
    return [x for x in get_uncached_tensors(returned) if x.is_floating_point()]


def get_uncached_tensors(returned: Any) -> list[Tensor]:
    """Return the tensors in a model's return value, except those of its key-value caches."""
    return collect_tensors(returned, find_kv_caches(returned))


def get_cache_tensors(returned: Any) -> list[Tensor]:
    """Return the tensors that only the key-value caches in a model's return value hold."""
    others = set(map(id, get_uncached_tensors(returned)))
    return [x for x in collect_tensors(returned) if id(x) not in others]


def compute_squared_error(actual: Tensor, expected: Tensor) -> float:
    """Sum the squared differences where `expected` is finite, as a masked logit is not.

    The result is infinite if `actual` is not finite at one of those positions.
    """
    difference = actual.to(torch.float64, copy=True).sub_(expected)
    difference.masked_fill_(~expected.isfinite(), 0)
    return float(difference.square_().sum().nan_to_num(torch.inf, torch.inf))


def compute_output_scale(batches: Sequence[Tensor]) -> float:
    """Return the denominator that makes one output's squared error independent of its unit.

    It is the sum of squared deviations from each batch's mean row. For an output that does not vary
    between rows it is the sum of squares, or 1 if that is zero.
    """
    variation = magnitude = 0.0
    for batch in batches:  # one float64 copy at a time, since a batch may hold a vocabulary
        x = torch.atleast_1d(batch).to(torch.float64, copy=True).nan_to_num_(0, 0, 0)
        magnitude += float(torch.linalg.vector_norm(x)) ** 2
        variation += float(torch.linalg.vector_norm(x.sub_(x.mean(0)))) ** 2
    return variation or magnitude or 1.0


def compute_relative_errors(
    actual: Sequence[Sequence[Tensor]], expected: Sequence[Sequence[Tensor]]
) -> list[float]:
    """Return each output's squared error over its scale. Arguments are indexed [batch][output]."""
    return [
        sum(map(compute_squared_error, actual_batches, expected_batches))
        / compute_output_scale(expected_batches)
        for actual_batches, expected_batches in zip(
            group_by_output(actual), group_by_output(expected), strict=True
        )
    ]


def group_by_output(batches: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """Transpose [batch][output]. A batch that takes another branch may have fewer outputs."""
    output_count = max(map(len, batches))
    return [[batch[i] for batch in batches if i < len(batch)] for i in range(output_count)]
