"""Finds duplicate rows, so that no fold is validated on a duplicate of a training row."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

SCRATCH_VALUES = 2**20  # elements of a temporary tensor, few enough to stay in the CPU cache
MAX_CONFLICT_FRACTION = 0.2  # true duplicates rarely differ in their targets

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def renumber_groups(labels: Tensor) -> Tensor:
    """Return the partition `labels` with consecutive group ids from 0."""
    return labels.unique(return_inverse=True)[1]


def merge_partitions(first: Tensor, second: Tensor) -> Tensor:
    """Return the finest partition that splits no group of `first` or `second`."""
    roots = torch.arange(len(first))
    while True:
        previous = roots
        for groups in (first, second):
            minima = roots.new_zeros(int(groups.max()) + 1)
            roots = minima.scatter_reduce_(0, groups, roots, "amin", include_self=False)[groups]
        roots = roots[roots]
        if torch.equal(roots, previous):
            return renumber_groups(roots)


def group_equal_rows(inputs: Sequence[Tensor]) -> Tensor:
    """Return a group id for each row, shared by rows whose `inputs` are bitwise equal."""
    tables = [_view_as_integers(x) for x in inputs]
    # A checksum takes one fast pass, and leaves few colliding rows to hash.
    sums = torch.stack([x.sum(1, dtype=x.dtype).long().cpu() for x in tables]).sum(0)
    _, inverse, counts = sums.unique(return_inverse=True, return_counts=True)
    groups, generator = torch.arange(len(sums)), torch.Generator().manual_seed(0)
    collisions = (counts[inverse] > 1).nonzero()[:, 0]
    if len(collisions):
        digest = torch.zeros_like(collisions)
        for x in tables:
            factors = torch.randint(2**62, x.shape[1:], generator=generator) * 2 + 1
            parts = collisions.split(max(1, SCRATCH_VALUES // max(1, x.shape[1])))
            chunks = (x[rows.to(x.device)].cpu().long() for rows in parts)
            digest += torch.cat([((chunk ^ (chunk >> 32)) * factors).sum(1) for chunk in chunks])
        groups[collisions] = len(groups) + renumber_groups(digest)
    return groups


def _view_as_integers(x: Tensor) -> Tensor:
    flat = x.reshape(len(x), -1)
    flat = flat if flat.stride(1) == 1 else flat.contiguous()
    return flat.view(_INTEGER_DTYPES[x.element_size()])


def find_duplicate_groups(input_ids: Tensor, target_ids: Tensor) -> Tensor | None:
    """Return a group id for each row, shared by its duplicates, or None if there are none.

    Equal ids mark equal inputs or targets. If equal inputs often have different targets, the
    inputs are discrete, and the rows that share one are independent observations.
    """
    groups = renumber_groups(input_ids)
    repeat_count = len(groups) - int(groups.max()) - 1
    if not repeat_count:
        return None
    pair_ids = renumber_groups(groups * (int(target_ids.max()) + 1) + target_ids)
    pair_groups = torch.zeros_like(groups).scatter_(0, pair_ids, groups)
    target_counts = pair_groups[: int(pair_ids.max()) + 1].bincount()
    conflict_count = int((groups.bincount() - 1)[target_counts > 1].sum())
    logger.info("%d rows repeat an input, %d with conflicts", repeat_count, conflict_count)
    return None if conflict_count > MAX_CONFLICT_FRACTION * repeat_count else groups
