"""Computes the losses of candidates: loads them in batches, gets their features, and refits."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.data.importance_sampling import ImportanceOrder
from l1sel.refit.folds import Folds
from l1sel.refit.losses import Heads, ProblemBatch, iterate_logits
from l1sel.refit.regularization_search import Evaluation
from l1sel.refit.strategies import WarmStart
from l1sel.selection.candidate_batches import require_capacity, split_candidates, stack_padded
from l1sel.selection.candidate_cache import CandidateCache
from l1sel.selection.feature_extraction import FeatureExtractor
from l1sel.selection.job import Job
from l1sel.selection.scores import Scores
from l1sel.sources.base import Candidate, CandidateMetadata, FailureLog, Source
from l1sel.utils.arrays import are_slices_finite
from l1sel.utils.cache import DiskCache
from l1sel.utils.progress import Progress
from l1sel.utils.store import SpillingStore


class Finalist(NamedTuple):
    features: Tensor  # (1, observations, width), in the sample's original order
    level: int
    heads: Heads  # (folds, 1)


class Evaluator:
    """The `Scorer` of a race."""

    def __init__(self, source: Source, cache: DiskCache | None, progress: Progress) -> None:
        self.source, self.progress, self.failures = source, progress, FailureLog()
        self._cache = CandidateCache(source, cache, self.failures)
        # The row counts at which each candidate was scored. Each fit starts from the previous one.
        self.histories: dict[Hashable, tuple[int, ...]] = {}

    def inspect_candidates(self, keys: Sequence[Hashable]) -> dict[Hashable, CandidateMetadata]:
        """Return the metadata of the candidates `keys`, omitting those that fail."""
        known = self._cache.metadata
        self._cache.load_metadata([k for k in keys if k not in known and k not in self.failures])
        return {key: known[key] for key in keys if key not in self.failures}

    def start_job(self, job: Job, keys: Sequence[Hashable]) -> None:
        """Reset the state for a race among `keys`. Raise ValueError if it exceeds the memory."""
        if keys:
            require_capacity(job, {key: self._cache.metadata[key] for key in keys})
        self.job, self.histories = job, {}
        self._final_results: dict[Hashable, Evaluation] = {}  # from `score_all_rows`
        self.extractor = FeatureExtractor(job, self._cache, self.failures, self.progress)
        self._fits = SpillingStore(job.memory_bytes / 16)  # the latest level, weight and bias

    def score(self, keys: Sequence[Hashable], row_count: int) -> Scores:
        self.histories = {key: self.histories.get(key, ()) for key in keys}
        self.source.retain_keys(self.histories)
        self._fits.retain_keys(self.histories)
        self.extractor.retain_keys(keys)
        return self._compute_scores(keys, row_count, is_ahead=False)

    def score_all_rows(self, keys: Sequence[Hashable]) -> Scores:
        return self._compute_scores(keys, len(self.job.sample), is_ahead=True)

    def reorder_rows(self, draw: ImportanceOrder) -> None:
        self.job = self.job.with_draw(draw)
        self.extractor.reorder_rows(self.job)

    def get_finalist(self, key: Hashable) -> Finalist | None:
        """Return the state of `key`, which was scored on all rows, or None if it has failed."""
        keys, features, _ = self._load_batch([key], len(self.job.sample))
        if not keys:
            return None
        level, weight, bias = self._fits.get(key)
        return Finalist(features, int(level), Heads(weight, bias).transpose())

    def _compute_scores(self, keys: Sequence[Hashable], row_count: int, is_ahead: bool) -> Scores:
        """Score `keys`. If `is_ahead` of the race, their next fits start where they would have."""
        folds, indices = self._create_folds(row_count), {key: i for i, key in enumerate(keys)}
        validation_loss = folds.y.new_zeros((len(keys), row_count), dtype=torch.float64)
        is_one_loss = folds.is_final or not self.job.has_refits
        train_loss = validation_loss if is_one_loss else torch.zeros_like(validation_loss)
        scores = Scores(list(keys), train_loss, validation_loss, train_loss.new_empty(len(keys)))
        # The features of a full pass before the draw are cached in that order, so they load now.
        must_load = is_ahead and self.job.draw is None
        for batch, result in self._iterate_evaluations(keys, folds, must_load):
            index = torch.tensor([indices[key] for key in batch])
            scores.train_loss[index] = result.train_loss
            scores.validation_loss[index] = result.validation_loss
            scores.penalty[index] = result.penalty
            if is_ahead:
                self._final_results |= {key: result.take(i) for i, key in enumerate(batch)}
            else:
                self._store_fits(batch, result)
        is_finite = (train_loss.sum(1) + validation_loss.sum(1)).isfinite()
        for invalid in (~is_finite).nonzero()[:, 0].tolist():
            self.failures.setdefault(keys[invalid], "the loss is NaN or infinite")
        return scores.select_candidates([i for i, k in enumerate(keys) if k not in self.failures])

    def _iterate_evaluations(
        self, keys: Sequence[Hashable], folds: Folds, must_load: bool
    ) -> Iterator[tuple[list[Hashable], Evaluation]]:
        """Yield batches of the `keys` that do not fail, with their cached or new evaluations."""
        pending, row_count = [], folds.row_count
        for key in keys:
            if not must_load and (cached := self._get_cached_result(key, folds)):
                yield [key], cached
            else:
                pending.append(key)
        missing_rows = sum(self.extractor.count_missing_rows(key, row_count) for key in pending)
        self.progress.start_bar(missing_rows)
        warm = [key for key in pending if self.histories[key]]
        cold = [key for key in pending if not self.histories[key]]  # new, or reinstated
        metadata, is_remote = self._cache.metadata, self.source.is_remote
        for group in (warm, cold):
            for batch in split_candidates(self.job, metadata, group, row_count, is_remote):
                valid_keys, evaluation = self._evaluate_batch(batch, folds)
                if evaluation is not None:
                    yield valid_keys, evaluation

    def _create_folds(self, row_count: int) -> Folds:
        job = self.job
        sample = job.sample if row_count == len(job.sample) else job.ordered_sample
        return Folds(job.strategy, sample, row_count)

    def _get_cached_result(self, key: Hashable, folds: Folds) -> Evaluation | None:
        if folds.is_final and key in self._final_results:
            return self._final_results[key]
        cached = self._cache.disk_cache and self._cache.get(key, self._get_entry_name(key, folds))
        return Evaluation(*cached).to(folds.y.device) if cached else None

    def _get_entry_name(self, key: Hashable, folds: Folds) -> object:
        job, history, stop = self.job, self.histories[key], folds.row_count
        if folds.is_final and job.race_config.method != "paper":
            history, stop = (), 0  # a final fit depends on neither earlier epochs nor the draw
        return "losses", job.get_rows_digest(stop), job.fits_digest, history, folds.row_count

    def _evaluate_batch(
        self, keys: list[Hashable], folds: Folds
    ) -> tuple[list[Hashable], Evaluation | None]:
        """Return the `keys` that do not fail and their evaluation, which is None if all fail."""
        keys, features, problems = self._load_batch(keys, folds.row_count)
        if not keys:
            return [], None
        if problems is None:
            evaluation = Evaluation.from_losses(folds.reduce_to_rows(features[..., 0]))
        else:
            previous = None
            if self.histories[keys[0]]:
                levels, weights, biases = zip(*map(self._fits.get, keys), strict=True)
                heads = Heads(stack_padded(weights, features.shape[2])[:, 0], torch.cat(biases))
                previous = WarmStart(torch.cat(levels), heads.transpose())
            evaluation = self.job.strategy.evaluate(folds, problems, previous)
        if self._cache.disk_cache:
            for index, key in enumerate(keys):
                entry = evaluation.take(index)
                entry = entry._replace(weight=entry.weight[..., : self._cache.metadata[key].width])
                self._cache.put(key, self._get_entry_name(key, folds), entry)
        return keys, evaluation

    def _load_batch(
        self, keys: list[Hashable], row_count: int
    ) -> tuple[list[Hashable], Tensor, ProblemBatch | None]:
        """Return the `keys` that do not fail, their features and, if refitted, their problems."""
        opened: dict[Hashable, Candidate] = {}
        for key in keys:
            with self.failures.capture_errors(key):
                opened[key] = self.source.open(key)
        if not opened:
            return [], torch.empty(0), None
        job, keys, features = self.job, list(opened), self.extractor.get_features(opened, row_count)
        if job.draw is not None and row_count == len(job.sample):
            features = features.index_select(1, job.observation_order.argsort())
        metadata, problems = [self._cache.metadata[key] for key in keys], None
        if metadata[0].width:
            heads = self._stack_original_heads(opened, features, metadata[0].output_dtype)
            problems = job.strategy.build_problems(list(opened.values()), metadata, features, heads)
        valid = [index for index, key in enumerate(keys) if key not in self.failures]
        problems = problems.take(valid) if problems and valid else None
        features = problems.features if problems else features[valid]
        return [keys[index] for index in valid], features, problems

    def _stack_original_heads(
        self, opened: dict[Hashable, Candidate], features: Tensor, dtype: torch.dtype
    ) -> Heads | None:
        """Return the heads of `opened`. Record a failure for each that is not finite in `dtype`."""
        originals = [candidate.original_head for candidate in opened.values()]
        if not any(originals):
            return None
        weights, biases = zip(*filter(None, originals), strict=True)
        heads = Heads(stack_padded(weights, features.shape[2]), torch.stack(biases))
        checks = [(slice(None), torch.cat([heads.weight.flatten(1), heads.bias], 1))]
        if dtype == torch.float16:  # its range ends at 65,504
            chunks = iterate_logits(features, heads.at((slice(None), None)))
            checks += [(span, z.to(dtype).abs().amax((1, 2, 3))[:, None]) for span, _, z in chunks]
        for span, values in checks:
            for key, finite in zip(list(opened)[span], are_slices_finite(values), strict=True):
                if not finite:
                    self.failures.setdefault(key, "the head has or gives NaN or infinite values")
        return heads

    def _store_fits(self, keys: list[Hashable], result: Evaluation) -> None:
        fits = zip(result.level.split(1), result.weight.split(1), result.bias.split(1), strict=True)
        for key, (level, weight, bias) in zip(keys, fits, strict=True):
            self._fits.put(key, [level, weight[..., : self._cache.metadata[key].width], bias])
            self.histories[key] += (result.train_loss.shape[1],)
