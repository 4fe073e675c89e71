"""Compares a model's embeddings or scores with a teacher's, by their order."""

import torch
from torch import Tensor
from torch.nn import functional

NEIGHBOR_COUNT = 10
MAX_QUERY_COUNT = 1000  # they give the overlap within 0.01, and each is compared with all rows
QUERY_BATCH_VALUES = 2**22  # similarities held at a time
SIMILARITY_TOLERANCE = 1e-6  # the rounding of float32 embeddings; closer neighbors are tied


def compute_neighbor_overlap(actual: Tensor, expected: Tensor) -> float | None:
    """Return the fraction of each row's nearest neighbors in `actual` that are so in `expected`.

    Both are (rows, width) embeddings, compared by cosine. The result is None if there are so few
    rows that all are each other's neighbors.
    """
    row_count = len(actual)
    if row_count <= NEIGHBOR_COUNT + 1:
        return None
    actual, expected = (functional.normalize(x.double(), dim=1) for x in (actual, expected))
    query_count = min(row_count, MAX_QUERY_COUNT)
    queries = torch.arange(query_count, device=actual.device) * row_count // query_count
    hit_count = 0
    for batch in queries.split(max(1, QUERY_BATCH_VALUES // row_count)):
        actual_similarities, expected_similarities = (
            (x[batch] @ x.T).scatter_(1, batch[:, None], -torch.inf) for x in (actual, expected)
        )
        neighbors = actual_similarities.topk(NEIGHBOR_COUNT).indices
        threshold = expected_similarities.topk(NEIGHBOR_COUNT).values[:, -1:] - SIMILARITY_TOLERANCE
        hit_count += int((expected_similarities.gather(1, neighbors) >= threshold).sum())
    return hit_count / (query_count * NEIGHBOR_COUNT)


def compute_rank_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return a term for each of the (rows,) scores, whose mean is 1 - Spearman's correlation.

    The correlation counts as 0 if either holds a single value.
    """
    first, second = _standardize_ranks(actual), _standardize_ranks(expected)
    if not (first.any() and second.any()):
        return torch.ones_like(first)
    return (first - second).square() / 2


def _standardize_ranks(scores: Tensor) -> Tensor:
    """Return ranks with mean 0 and variance 1, in which equal scores share their mean rank."""
    _, indices, counts = scores.unique(return_inverse=True, return_counts=True)
    ranks = (counts.cumsum(0) - counts.double() / 2)[indices] - len(scores) / 2
    return (ranks / ranks.square().mean().sqrt()).nan_to_num(0)
