"""Splits an epoch's candidates into batches that fit in memory, and rejects a job that cannot."""

import shutil
import tempfile
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from l1sel.refit.folds import EPOCH_FOLDS, FINAL_FOLDS
from l1sel.selection.job import Job
from l1sel.sources.base import CandidateMetadata
from l1sel.utils.arrays import get_working_dtype
from l1sel.utils.limits import require_memory

MAX_WIDTH_RATIO = 1.5  # within a batch, which bounds the work wasted on padding


def _count_feature_bytes(job: Job, metadata: CandidateMetadata, row_count: int) -> int:
    value_count = job.sample.count_observations(row_count) * job.get_stored_width(metadata)
    return value_count * get_working_dtype(metadata.dtype).itemsize


def _count_total_bytes(job: Job, metadata: CandidateMetadata, row_count: int) -> int:
    """Return the bytes of a candidate's model, two copies of its features, heads and losses."""
    fold_count = FINAL_FOLDS if row_count == len(job.sample) else EPOCH_FOLDS
    heads = 48 * fold_count * job.sample.task.fitted_outputs * metadata.width
    losses = 64 * job.sample.count_observations(row_count)
    features = 2 * _count_feature_bytes(job, metadata, row_count)
    return (metadata.bytes or 0) + features + heads + losses


def split_candidates(
    job: Job,
    metadata: Mapping[Hashable, CandidateMetadata],
    keys: Iterable[Hashable],
    row_count: int,
    is_remote: bool,
) -> Iterator[list[Hashable]]:
    """Yield batches of `keys` with equal dtypes and similar widths, in a quarter of the budget."""
    batch: list[Hashable] = []
    used_bytes = 0
    for key in sorted(keys, key=lambda key: (str(metadata[key].dtypes), metadata[key].width)):
        current, first = metadata[key], metadata[batch[0] if batch else key]
        size = _count_total_bytes(job, current, row_count) - is_remote * (current.bytes or 0)
        differs = current.dtypes != first.dtypes or current.width > MAX_WIDTH_RATIO * first.width
        if batch and (differs or used_bytes + size > job.memory_bytes / 4):
            yield batch
            batch, used_bytes = [], 0
        batch.append(key)
        used_bytes += size
    if batch:
        yield batch


def stack_padded(tensors: Sequence[Tensor], width: int) -> Tensor:
    pad = torch.nn.functional.pad
    return torch.stack(
        [t if t.shape[-1] == width else pad(t, (0, width - t.shape[-1])) for t in tensors]
    )


def require_capacity(job: Job, metadata: Mapping[Hashable, CandidateMetadata]) -> None:
    """Raise ValueError unless the largest final fit and the first epoch's features have space."""
    sample, total, first_size = job.sample, len(job.sample), job.epoch_sizes[0]
    key = max(metadata, key=lambda key: _count_total_bytes(job, metadata[key], total))
    outputs, width = sample.task.fitted_outputs, metadata[key].width
    needed = _count_total_bytes(job, metadata[key], total) + 16 * len(metadata) * first_size
    if width:
        # A solver holds the features and the logits, as much again for Hessians, and 30 heads.
        data = _count_feature_bytes(job, metadata[key], total) + 4 * len(sample.y) * outputs
        needed += (3 * data + 240 * outputs * width) * min(FINAL_FOLDS, torch.get_num_threads())
    operation = f"fitting {key!r} ({outputs:,} x {width:,}) on {len(sample.y):,} rows"
    require_memory(needed, sample.source.device, operation, "use fewer rows, or refit=False")

    features = sum(_count_feature_bytes(job, each, first_size) for each in metadata.values())
    spilled = features - job.memory_bytes / 2
    if spilled > 0 and spilled > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise ValueError(
            f"the first epoch's features need {spilled / 1e9:,.1f} GB in {tempfile.gettempdir()}, "
            f"which has {free / 1e9:,.1f} GB; point TMPDIR elsewhere, or raise memory_mb"
        )
