"""Rows with validated targets and groups, and their split into training and holdout rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l1sel.data.deduplication import (
    find_duplicate_groups,
    group_equal_rows,
    merge_partitions,
    renumber_groups,
)
from l1sel.data.rows import Rows
from l1sel.data.targets import IGNORE_INDEX, Task


class LabelledRows:
    def __init__(self, rows: Rows, task: Task, device: torch.device) -> None:
        self.rows, self.task, self.device = rows, task, device
        self.row_bytes = max(1, sum(bucket.nbytes for bucket in rows.buckets) / len(rows))
        self.targets = [task.encode_targets(bucket.y) for bucket in rows.buckets]
        self._bucket_indices, self._indices_in_bucket = torch.empty(2, len(rows), dtype=torch.int64)
        self.strata = torch.zeros(len(rows), dtype=torch.int64)
        self.labelled = torch.empty(len(rows), dtype=torch.bool)
        self.duplicate_ids: Tensor | None = None  # equal for duplicate rows
        self.reweighted = False  # whether fits correct for duplicates and class imbalance
        self.groups: Tensor | None = None  # equal for rows that a split must not separate
        for index, (bucket, y) in enumerate(zip(rows.buckets, self.targets, strict=True)):
            self._bucket_indices[bucket.rows] = index
            self._indices_in_bucket[bucket.rows] = torch.arange(len(y))
            self.labelled[bucket.rows] = get_label_mask(y).any(1)
            if task.softmax and not task.per_token:
                self.strata[bucket.rows] = y[:, 0].argmax(1) if task.soft else y[:, 0].clamp(min=0)
        if not self.labelled.any():
            raise ValueError(
                f"every label is {task.ignored_labels[0]}, so there are no rows to fit"
            )

    def set_class_weight(self, class_weight: Any) -> None:
        """Validate `class_weight`, and store it in the task as one weight per class."""
        if class_weight is None:
            return
        if not self.task.softmax:
            raise ValueError(f"class_weight needs task='classification', not {self.task.kind!r}")
        classes = self.task.fitted_outputs
        y = torch.cat([y[get_label_mask(y)] for y in self.targets])
        counts = (y if y.ndim == 1 else y.argmax(1)).bincount(minlength=classes).numpy()
        expected = f"class_weight must be 'balanced' or weights of 0 or more for {classes} classes"
        try:
            if isinstance(class_weight, str) and class_weight == "balanced":
                class_weight = 1 / counts.clip(min=1)
            elif hasattr(class_weight, "keys"):
                by_class = {int(key): value for key, value in class_weight.items()}
                class_weight = [by_class.get(k, 1) for k in sorted({*range(classes), *by_class})]
            weights = np.array([float(weight) for weight in class_weight])
        except (TypeError, ValueError):
            raise ValueError(f"{expected}, not {class_weight!r}") from None
        if len(weights) != classes or not (0 < weights @ counts < np.inf) or (weights < 0).any():
            raise ValueError(f"{expected}, not {weights.tolist()}")
        self.task = replace(self.task, class_weight=tuple(weights.tolist()))

    def group_duplicates(self, feature_tables: Sequence[Tensor] = ()) -> None:
        """Group the rows whose inputs are bitwise equal.

        Precomputed features have no inputs: their rows must be equal in all of `feature_tables`.
        """
        row_count = len(self.rows)
        input_ids = torch.zeros(row_count, dtype=torch.int64)
        for table in feature_tables:
            input_ids = renumber_groups(
                input_ids * row_count + renumber_groups(group_equal_rows([table]))
            )
            if input_ids.max() == row_count - 1:  # all rows differ: skip the other tables
                break
        for index, bucket in enumerate(self.rows.buckets):
            if bucket.inputs:
                bucket_ids = group_equal_rows(list(bucket.inputs.values()))
                input_ids[bucket.rows] = bucket_ids + 2 * (index + 1) * row_count
        if len(input_ids.unique()) in (row_count, 1):
            return
        target_ids = torch.empty(row_count, dtype=torch.int64)
        for bucket, y in zip(self.rows.buckets, self.targets, strict=True):
            target_ids[bucket.rows] = group_equal_rows(
                [bucket.y if self.task.kind == "custom" else y]
            )
        self.duplicate_ids = find_duplicate_groups(input_ids, target_ids)
        if self.duplicate_ids is not None:
            self.add_groups(self.duplicate_ids)

    def add_groups(self, groups: Tensor) -> None:
        groups = renumber_groups(groups)
        self.groups = groups if self.groups is None else merge_partitions(self.groups, groups)

    def split(self, seed: int, holdout_fraction: float) -> tuple[Tensor, Tensor]:
        """Return the indices of the training rows and the holdout rows, in stratified order."""
        generator = torch.Generator().manual_seed(seed)
        rows = self.labelled.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=generator)]
        rows = rows[interleave_strata(self.strata[rows], generator)]
        if self.groups is None:
            count, is_holdout = (
                len(rows),
                torch.arange(len(rows)) < round(holdout_fraction * len(rows)),
            )
            train_count = count - int(is_holdout.sum())
        else:
            groups = renumber_groups(self.groups[rows])
            count = int(groups.max()) + 1
            strata = torch.zeros(count, dtype=torch.int64)
            strata.scatter_reduce_(0, groups, self.strata[rows], "amax")
            order = torch.randperm(count, generator=generator)
            min_holdout = 1 if holdout_fraction > 0 and count > 2 else 0
            train_count = count - max(round(holdout_fraction * count), min_holdout)
            order = order[interleave_strata(strata[order], generator)]
            is_holdout = torch.isin(groups, order[: count - train_count])
        if train_count < 2:
            unit = "rows" if self.groups is None else "distinct rows or groups"
            raise ValueError(f"too few {unit}: at least 2 must be left to fit, not {train_count}")
        return rows[~is_holdout], rows[is_holdout]

    def locate_rows(self, rows: Tensor) -> tuple[list[tuple[int, Tensor]], Tensor | None, Tensor]:
        """Return where `rows` are stored, and how their tokens map to observations.

        That is: (bucket index, indices in it) pairs; `Block.observation_indices`; and for each
        observation, the position of its row in `rows`.
        """
        if len(self.targets) == 1 and not self.task.per_token:
            return [(0, rows)], None, torch.arange(len(rows))
        buckets = self._bucket_indices[rows]
        locations, parts = [], []
        for bucket in buckets.unique().tolist():
            positions = (buckets == bucket).nonzero()[:, 0]
            index = self._indices_in_bucket[rows[positions]]
            locations.append((bucket, index))
            mask = get_label_mask(self.targets[bucket][index])
            parts.append(positions[:, None].where(mask, -1).flatten())
        owners, order = torch.cat(parts).sort(stable=True)
        return locations, order[owners >= 0], owners[owners >= 0]


def read_groups(groups: Any, row_count: int) -> Tensor:
    """Return the caller's `groups`, which may be numbers or strings, as group ids from 0."""
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"groups must hold one label for each of {row_count} rows, not {labels.shape}"
        )
    labels = labels.astype(str) if labels.dtype == object else labels
    return torch.from_numpy(np.unique(labels.reshape(-1), return_inverse=True)[1])


def get_label_mask(targets: Tensor) -> Tensor:
    """Return a (rows, tokens) mask of the positions that have a target."""
    if targets.is_floating_point():
        per_token = targets.shape[1] > 1
        return (targets != IGNORE_INDEX).any(2) | (not per_token)
    return targets != IGNORE_INDEX


def interleave_strata(strata: Tensor, generator: torch.Generator) -> Tensor:
    """Return a permutation that spaces each stratum evenly and keeps the order within it."""
    strata, by_stratum = strata.sort(stable=True)
    sizes = strata.bincount()
    rank = torch.arange(len(strata)) - (sizes.cumsum(0) - sizes)[strata]
    jitter = torch.rand(len(strata), generator=generator, dtype=torch.float64)
    return by_stratum[((rank + jitter) / sizes[strata]).argsort(stable=True)]
