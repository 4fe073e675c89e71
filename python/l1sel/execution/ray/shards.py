"""Divides work among workers: candidates by their cost, and a block by its rows."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from l1sel.data.sample import Block, BlockPart

MIN_SLICE_ROWS = 2  # a model that calls `squeeze()` loses the batch axis of a single row


def balance_shards[Key: Hashable](
    owners: dict[Key, int], costs: Mapping[Key, int], worker_count: int
) -> list[list[Key]]:
    """Return each worker's keys, after updating `owners` by the moves that shorten the call.

    `owners` maps a key to the index of its worker, and `costs` has the keys to run.
    """
    shards: list[list[Key]] = [[] for _ in range(worker_count)]
    loads = [0] * worker_count
    for key, cost in costs.items():
        shards[owners[key]].append(key)
        loads[owners[key]] += cost
    while True:
        busiest, idlest = loads.index(max(loads)), loads.index(min(loads))
        for key in shards[busiest]:
            if loads[idlest] + costs[key] < loads[busiest]:
                break
        else:
            return shards
        shards[busiest].remove(key)
        shards[idlest].append(key)
        loads[busiest] -= costs[key]
        loads[idlest] += costs[key]
        owners[key] = idlest


def split_block(block: Block, max_count: int) -> tuple[list[Block], Tensor | None]:
    """Return up to `max_count` blocks of consecutive rows of `block`.

    The second result indexes their concatenated observations into the order of `block`. It is None
    if they already have that order.
    """
    row_count = len(block.rows)
    count = min(max_count, row_count // MIN_SLICE_ROWS)
    if count < 2:
        return [block], None
    slices, positions, token_start = [], [], 0
    for start, stop in pairwise(row_count * index // count for index in range(count + 1)):
        parts, indices = _slice_parts(block.parts, start, stop), block.observation_indices
        token_stop = token_start + sum(part.targets.shape[:2].numel() for part in parts)
        if indices is not None:
            positions.append(((indices >= token_start) & (indices < token_stop)).nonzero()[:, 0])
            indices = indices[positions[-1]] - token_start
        slices.append(
            replace(
                block,
                rows=block.rows[start:stop],
                parts=parts,
                observation_indices=indices,
                prefix_ratio=block.prefix_ratio * row_count / (stop - start),
            )
        )
        token_start = token_stop
    return slices, torch.cat(positions).argsort() if positions else None


def _slice_parts(parts: list[BlockPart], start: int, stop: int) -> list[BlockPart]:
    """Return rows `start` to `stop` of the concatenation of `parts`."""
    result = []
    for part in parts:
        if start < len(part.y) and stop > 0:
            span = slice(max(0, start), stop)
            inputs = {name: x[span] for name, x in part.inputs.items()}
            indices = None if part.indices is None else part.indices[span]
            result.append(BlockPart(inputs, part.targets[span], part.y[span], part.bucket, indices))
        start, stop = start - len(part.y), stop - len(part.y)
    return result
