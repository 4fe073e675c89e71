"""The division of candidates and rows among Ray workers, which needs no Ray."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from l1sel.data.labelled import LabelledRows
from l1sel.data.rows import Bucket, Rows
from l1sel.data.sample import Sample
from l1sel.data.targets import IGNORE_INDEX, Task
from l1sel.execution.ray.shards import MIN_SLICE_ROWS, balance_shards, split_block


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), min_size=1, max_size=40))
def test_balancing_leaves_no_move_that_would_shorten_the_call(assignment):
    owners, costs = (dict(enumerate(column)) for column in zip(*assignment, strict=True))
    initial_load = max(sum(costs[key] for key in owners if owners[key] == i) for i in range(4))
    shards = balance_shards(owners, costs, 4)
    loads = [sum(costs[key] for key in shard) for shard in shards]
    assert sorted(key for shard in shards for key in shard) == list(costs)
    assert all(owners[key] == index for index, shard in enumerate(shards) for key in shard)
    lowest_cost = min(costs[key] for key in shards[loads.index(max(loads))])
    assert max(loads) <= min(initial_load, min(loads) + lowest_cost)


def test_a_balanced_assignment_is_unchanged():
    owners = {key: key % 3 for key in range(7)}
    assert balance_shards(owners, dict.fromkeys(owners, 1), 3) == [[0, 3, 6], [1, 4], [2, 5]]


def get_observations(block):
    """Return the input value at each observation of `block`."""
    return block.gather_observations([part.inputs[0].flatten() for part in block.parts])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.booleans(), st.integers(0, 7))
def test_slices_give_the_observations_of_their_block(bucket_sizes, per_token, max_count):
    torch.manual_seed(0)
    row_count, buckets = sum(bucket_sizes), []
    for index, rows in enumerate(torch.randperm(row_count).split(bucket_sizes)):
        y = torch.randint(3, (len(rows), index + 2 if per_token else 1))
        y[:, 1:].masked_fill_(torch.rand(y[:, 1:].shape) < 0.4, IGNORE_INDEX)
        buckets.append(Bucket({0: torch.randn(y.shape)}, y, rows))
    task = Task("classification", 3, int(per_token))
    labelled = LabelledRows(Rows(buckets), task, torch.device("cpu"))
    block = Sample(labelled, torch.randperm(row_count)).get_block(0, row_count)

    slices, order = split_block(block, max_count)
    merged = torch.cat([get_observations(each) for each in slices])
    assert torch.equal(merged if order is None else merged[order], get_observations(block))
    sizes = [len(each.rows) for each in slices]
    assert len(sizes) == max(1, min(max_count, row_count // MIN_SLICE_ROWS))
    assert max(sizes) - min(sizes) <= 1
    for part in (part for each in slices for part in each.parts):
        assert torch.equal(part.bucket.inputs[0][part.indices], part.inputs[0])
