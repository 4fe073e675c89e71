"""The features of a batch of candidates: kept from the last epoch, cached on disk, or computed."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from l1sel.data.sample import Block
from l1sel.execution.executor import Executor
from l1sel.models.errors import CandidateError
from l1sel.selection.candidate_cache import CandidateCache
from l1sel.selection.job import Job, RowRange
from l1sel.sources.base import Candidate, FailureLog
from l1sel.utils.arrays import are_slices_finite, get_working_dtype
from l1sel.utils.progress import Progress
from l1sel.utils.store import SpillingStore

logger = logging.getLogger(__name__)


class FeatureExtractor:
    """Keeps features between epochs, so that a candidate runs each row only once."""

    def __init__(self, job: Job, cache: CandidateCache, failures: FailureLog, progress: Progress):
        self.job, self._cache, self.failures, self.progress = job, cache, failures, progress
        # Half of the memory is for features, and the rest for models, heads and rows.
        self._store = SpillingStore(job.memory_bytes / 2)
        self._row_counts: dict[Hashable, int] = {}  # in `_store`
        self._blocks: dict[RowRange, Block] = {}  # the latest one only

    def retain_keys(self, keys: Sequence[Hashable]) -> None:
        self._row_counts = {key: self._row_counts[key] for key in keys if key in self._row_counts}
        self._store.retain_keys(self._row_counts)

    def reorder_rows(self, job: Job) -> None:
        """Adopt the order of `job.draw`, which moves only rows beyond its pilot."""
        self.job, self._blocks = job, {}
        assert job.draw is not None
        for key, row_count in self._row_counts.items():
            if row_count > job.draw.pilot_rows:
                (stored,) = self._store.get(key)
                self._store.put(key, [stored[job.observation_order.to(stored.device)]])

    def count_missing_rows(self, key: Hashable, row_count: int) -> int:
        return max(0, row_count - self._row_counts.get(key, 0))

    def get_features(self, candidates: Mapping[Hashable, Candidate], row_count: int) -> Tensor:
        """Return zero-padded (candidates, observations, width) features, undefined on failure."""
        sample = self.job.ordered_sample
        metadata = [self._cache.metadata[key] for key in candidates]
        widths = [self.job.get_stored_width(each) for each in metadata]
        allocate = torch.empty if min(widths) == max(widths) else torch.zeros
        shape = len(candidates), sample.count_observations(row_count), max(widths)
        stack = allocate(shape, dtype=get_working_dtype(metadata[0].dtype), device=sample.y.device)
        views = {}
        for key, view, width in zip(candidates, stack.unbind(), widths, strict=True):
            views[key] = view[:, :width] if width < shape[2] else view
            for stored in self._store.get(key):
                views[key][: len(stored)] = stored[: shape[1]]
        indices = {key: index for index, key in enumerate(candidates)}
        stored_counts = {key: self._row_counts.get(key, 0) for key in candidates}
        for start, stop in self.job.get_row_ranges(min(stored_counts.values()), row_count):
            missing = {key: each for key, each in candidates.items() if stored_counts[key] <= start}
            span = slice(sample.count_observations(start), sample.count_observations(stop))
            for keys, features in self._load_features(missing, (start, stop)):
                first, last = indices[keys[0]], indices[keys[-1]]
                is_contiguous = last - first + 1 == len(keys)
                index = slice(first, last + 1) if is_contiguous else [indices[k] for k in keys]
                stack[index, span, : features.shape[2]] = features.to(stack)
        for key, finite in zip(candidates, are_slices_finite(stack), strict=True):
            if not finite and key not in self.failures:
                self.failures[key] = "the candidate gives NaN or infinite values on some rows"
            if stored_counts[key] < row_count:
                self._store.put(key, [views[key]])
                self._row_counts[key] = row_count
        return stack

    def _load_features(
        self, candidates: Mapping[Hashable, Candidate], rows: RowRange
    ) -> Iterator[tuple[Sequence[Hashable], Tensor]]:
        """Yield keys with their (keys, observations, width) features, leaving out failures."""
        cache, (start, stop) = self._cache, rows
        name = "features", self.job.get_rows_digest(stop) if cache.disk_cache else None, rows
        by_executor: defaultdict[Executor, list[Hashable]] = defaultdict(list)
        for key, candidate in candidates.items():
            if key in self.failures:
                continue
            if cached := cache.get(key, name):
                self.progress.skip_rows(stop - start)
                yield [key], cached[0][None]
            else:
                by_executor[candidate.executor].append(key)
        for executor, all_keys in by_executor.items():
            block = self._get_block(rows)
            for batch in itertools.batched(all_keys, executor.get_capacity(block)):
                for keys, features in self._execute({key: candidates[key] for key in batch}, block):
                    if cache.disk_cache:
                        for key, entry in zip(keys, features, strict=True):
                            cache.put(key, name, [entry.to(get_working_dtype(entry.dtype))])
                    yield keys, features
                self.progress.add_rows(len(batch) * (stop - start))

    def _execute(
        self, batch: Mapping[Hashable, Candidate], block: Block
    ) -> list[tuple[list[Hashable], Tensor]]:
        """Run candidates of one executor together or, to find which of them fails, one by one."""
        keys, candidates = list(batch), list(batch.values())
        executor = candidates[0].executor
        if len(keys) == 1:
            with self.failures.capture_errors(keys[0]):
                return [(keys, executor.compute_features(candidates, block))]
            return []
        try:
            return [(keys, executor.compute_features(candidates, block))]
        except CandidateError:
            logger.debug("a batch of %d candidates failed; running them one by one", len(keys))
        return [result for key in keys for result in self._execute({key: batch[key]}, block)]

    def _get_block(self, rows: RowRange) -> Block:
        if rows not in self._blocks:
            self._blocks.clear()  # first, so that two blocks are never in memory
            self._blocks[rows] = self.job.ordered_sample.get_block(*rows)
        return self._blocks[rows]
