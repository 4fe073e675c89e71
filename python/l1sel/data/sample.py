"""Rows in race order with their folds and weights, and the blocks in which they are evaluated."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.data.deduplication import renumber_groups
from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.data.labelled import LabelledRows, interleave_strata
from l1sel.data.rows import Bucket, Inputs
from l1sel.data.targets import Task

BLOCK_BYTES = 2**24  # of inputs gathered at a time, which bounds the memory of a block
SMALL_CLASS_SIZE = 10  # a smaller class is too noisy to weight by its own count
MIN_IMBALANCE_RATIO = 1.5  # class counts within this ratio, beyond noise, are not rebalanced


class BlockPart(NamedTuple):
    """Rows of one shape."""

    inputs: Inputs
    targets: Tensor  # from `Task.encode_targets`
    y: Tensor  # as the caller gave them
    bucket: Bucket | None = None
    indices: Tensor | None = None  # of these rows in the bucket


@dataclass
class Block:
    """Rows grouped by shape. An observation is a row, or one labelled token of a row."""

    task: Task
    rows: Tensor  # the caller's row indices, in the order of `parts`
    parts: list[BlockPart]
    observation_indices: Tensor | None  # selects the observations from all tokens of `parts`
    prefix_ratio: float  # the sample's rows up to the block's end, over the block's rows

    def gather_observations(self, parts: list[Tensor]) -> Tensor:
        merged = parts[0] if len(parts) == 1 else torch.cat(parts)
        return (
            merged
            if self.observation_indices is None
            else merged[self.observation_indices.to(merged.device)]
        )


class Sample:
    """Rows in a fixed order, in which every prefix is a stratified random sample.

    After `reorder_rows`, a prefix holds difficult rows more often than easy ones instead.
    """

    def __init__(self, source: LabelledRows, order: Tensor) -> None:
        self.source, self.order, self.task = source, order, source.task
        locations, indices, row_indices = source.locate_rows(order)
        y = torch.cat([source.targets[bucket][index].flatten(0, 1) for bucket, index in locations])
        self.y = (y if indices is None else y[indices]).to(source.device)
        self.observation_rows = row_indices.to(source.device)  # the row of each observation
        self._ends = row_indices.bincount(minlength=len(order)).cumsum(0)
        self.draw: ImportanceOrder | None = None

    def __len__(self) -> int:
        return len(self.order)

    def count_observations(self, rows: int) -> int:
        """Return the number of observations in the first `rows` rows."""
        return int(self._ends[rows - 1]) if rows else 0

    def get_block(self, start: int, stop: int) -> Block:
        source = self.source
        locations, indices, _ = source.locate_rows(self.order[start:stop])
        parts = []
        for bucket_index, index in locations:
            bucket = source.rows.buckets[bucket_index]
            inputs = {
                key: x.index_select(0, index.to(x.device)).to(source.device)
                for key, x in bucket.inputs.items()
            }
            targets = source.targets[bucket_index][index]
            parts.append(BlockPart(inputs, targets, bucket.y[index], bucket, index))
        rows = torch.cat([source.rows.buckets[bucket].rows[index] for bucket, index in locations])
        return Block(self.task, rows, parts, indices, stop / (stop - start))

    def split_range(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Split the rows from `start` to `stop` into ranges of about `BLOCK_BYTES` at most."""
        size = (stop - start) * self.source.row_bytes
        count = min(stop - start, math.ceil(size / BLOCK_BYTES))
        ends = [start + (stop - start) * index // count for index in range(count + 1)]
        return list(itertools.pairwise(ends))

    @cached_property
    def raw_y(self) -> Tensor:
        """The targets as the caller gave them, for a custom loss."""
        locations, indices, _ = self.source.locate_rows(self.order)
        y = torch.cat([self.source.rows.buckets[bucket].y[index] for bucket, index in locations])
        return (y if indices is None else y[indices]).to(self.y.device)

    @cached_property
    def labels(self) -> Tensor:
        """The class of each observation of a classifier."""
        return self.y if self.y.ndim == 1 else self.y.argmax(1)

    @cached_property
    def class_counts(self) -> Tensor:
        return self.labels.bincount(minlength=self.task.fitted_outputs).double()

    @cached_property
    def min_class_count(self) -> int:
        """The number of observations below which a class is rare."""
        mean_count = len(self.y) // self.task.fitted_outputs
        return max(1, min(SMALL_CLASS_SIZE, mean_count // 10))

    @cached_property
    def rare_classes(self) -> Tensor:
        """A mask of the classes with fewer than `min_class_count` observations, or with none."""
        return self.class_counts < self.min_class_count

    @cached_property
    def missing_class_count(self) -> int:
        """The number of rare classes beyond those that a sample of this size misses by chance."""
        if not self.task.softmax or self.task.class_weight:
            return 0
        singletons, doubletons = (int((self.class_counts == n).sum()) for n in (1, 2))
        by_chance = singletons * (singletons - 1) // (doubletons + 1)  # twice Chao's estimate
        return max(0, int(self.rare_classes.sum()) - by_chance)

    @cached_property
    def recall_uncertainty(self) -> float:
        """The balanced accuracy that rare classes could lose unnoticed: one more row of each."""
        counts, mean = self.class_counts, float(self.class_counts.mean())
        rare = (counts > 0) & (counts < mean - 3 * math.sqrt(mean))
        return float((rare / (counts + 1)).mean())

    @cached_property
    def distinct_count(self) -> float:
        """The number of observations, counting each set of duplicate rows once."""
        if self.source.duplicate_ids is None or not self.source.reweighted:
            return len(self.y)
        ids = self.source.duplicate_ids[self.order]
        return float(ids.bincount().double().reciprocal()[ids][self.observation_rows.cpu()].sum())

    @cached_property
    def class_weights(self) -> Tensor | None:
        """The caller's `class_weight` for each observation."""
        given = self.task.class_weight
        return None if given is None else self.y.new_tensor(given, dtype=torch.float64)[self.labels]

    @cached_property
    def natural_weights(self) -> Tensor | None:
        """Observation weights with mean 1 that keep the class frequencies; None if uniform."""
        return multiply_weights(None, self.class_weights)

    @cached_property
    def balanced_weights(self) -> Tensor | None:
        """Observation weights with mean 1 that equalize the classes, except very small ones."""
        if not self.task.softmax or self.task.class_weight:
            return None
        inverse_counts = self.class_counts.clamp(min=SMALL_CLASS_SIZE).reciprocal()
        return multiply_weights(None, inverse_counts[self.labels])

    @cached_property
    def weights(self) -> Tensor | None:
        """The weights for fitting: under class imbalance, the mean of natural and balanced.

        The class frequencies in deployment are unknown, and may differ from those of the sample.
        """
        natural, balanced = self.natural_weights, self.balanced_weights
        if balanced is None or self.task.soft or not self.source.reweighted:
            return natural
        counts = self.class_counts[self.class_counts > 0].clamp(min=SMALL_CLASS_SIZE)
        low, high = (float(count) for count in counts.aminmax())
        if high - 2 * math.sqrt(high) < MIN_IMBALANCE_RATIO * (low + math.sqrt(low)):
            return natural
        return (balanced + (1 if natural is None else natural)) / 2

    @cached_property
    def groups(self) -> Tensor | None:
        """The group id of each row, from 0; None if all rows are independent."""
        return (
            None if self.source.groups is None else renumber_groups(self.source.groups[self.order])
        )

    @cached_property
    def group_count(self) -> int:
        """The number of groups."""
        return len(self) if self.groups is None else int(self.groups.max()) + 1

    @cached_property
    def fold_ranks(self) -> Tensor:
        """The rank of each row's group. Each fold is a contiguous, stratified range of ranks.

        Adjacent rows often share a writer, a camera or a day, so those of one class share a fold.
        Regression targets may be sorted, so their rows are shuffled.
        """
        groups = torch.arange(len(self)) if self.groups is None else self.groups
        shuffled = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
        positions = self.order if self.task.softmax else shuffled

        def reduce_by_group(values: Tensor) -> Tensor:
            empty = torch.zeros(self.group_count, dtype=torch.int64)
            return empty.scatter_reduce_(0, groups, values, "amax")

        in_order = reduce_by_group(positions).argsort()
        strata = reduce_by_group(self.source.strata[self.order])[in_order]
        ranks = torch.empty_like(in_order)
        ranks[in_order[interleave_strata(strata, torch.Generator().manual_seed(0))]] = torch.arange(
            len(ranks)
        )
        return ranks[groups]

    def assign_folds(self, rows: int, count: int) -> Tensor:
        """Return the fold, out of `count`, of each observation in the first `rows` rows."""
        fold = self.fold_ranks[:rows] * count // self.group_count
        if (fold == fold[0]).all():  # a short prefix within one large group
            fold = torch.arange(rows) % count
        return fold.to(self.observation_rows.device)[
            self.observation_rows[: self.count_observations(rows)]
        ]

    def reduce_to_rows(self, values: Tensor) -> Tensor:
        """Reduce (..., observations) to (..., rows), whose plain mean is the weighted mean."""
        if self.natural_weights is not None:
            values = values * self.natural_weights[: values.shape[-1]]
        if not self.task.per_token:
            return values
        row_indices = self.observation_rows[: values.shape[-1]]
        rows = int(row_indices[-1]) + 1
        sums = values.new_zeros((*values.shape[:-1], rows)).index_add_(-1, row_indices, values)
        return sums * (len(self) / len(self.y))

    @cached_property
    def unit_ids(self) -> Tensor | None:
        """The id of each observation's row or group; None if all observations are independent."""
        if self.groups is None:
            return self.observation_rows if self.task.per_token else None
        return self.groups.to(self.observation_rows.device)[self.observation_rows]

    def reorder_rows(self, draw: ImportanceOrder) -> "Sample":
        """Return a sample of the same rows in the order of `draw`."""
        sample = Sample(self.source, self.order[draw.order])
        sample.draw, sample.fold_ranks = draw, self.fold_ranks[draw.order]
        return sample


def multiply_weights(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return the product of two weight vectors, scaled to mean 1. None means uniform weights."""
    weights = second if first is None else first
    if first is not None and second is not None:
        weights = first * second
    return None if weights is None else weights / weights.mean()
