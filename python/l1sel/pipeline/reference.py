"""The dense network as the reference for metrics, times and `max_drop`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.losses import compute_correctness, compute_mean_and_error, get_regression_outputs
from l1sel.data.sample import Sample
from l1sel.models.cloning import count_nonzero, get_weights
from l1sel.models.errors import CandidateError
from l1sel.options import Options
from l1sel.pipeline.dataset import ModelDataset
from l1sel.pipeline.final_refit import RefitResult
from l1sel.pipeline.scoring import extract_features
from l1sel.pipeline.split import Split
from l1sel.reporting.fidelity import compute_rank_errors
from l1sel.reporting.metrics import compute_metrics, compute_perplexity
from l1sel.reporting.records import Metrics
from l1sel.sources.network import NetworkCandidate

DROP_Z_SCORE = 1.645  # a one-sided 95 % bound
# A floor on the standard error, in rows: a sample without variance does not prove a drop of zero.
MIN_ERROR_IN_ROWS = 1.5


@dataclass(frozen=True, kw_only=True)
class ReferenceConfig:
    """Each field is the option of `select` with that name."""

    max_drop: float | None
    class_weight: Any


@contextmanager
def _wrap_dense_errors() -> Iterator[None]:
    try:
        yield
    except CandidateError as error:
        raise ValueError(f"dense cannot be used: {error}") from error


class Reference:
    """The dense network, and bounds on a model's drop from it on the training rows `sample`."""

    def __init__(
        self, dense: nn.Module, dataset: ModelDataset, sample: Sample, config: ReferenceConfig
    ) -> None:
        context = replace(
            dataset.context,
            device=dataset.device,
            as_is="the model is the reference",
            disposable=False,
            layouts={},
        )
        with _wrap_dense_errors():
            self.network = NetworkCandidate(dense, context)
            self.metadata = self.network.metadata
        self.sample = sample
        self.max_drop, self.class_weight = config.max_drop, config.class_weight
        self.ms: float | None = None  # for a row, if anything was timed

    def compute_metrics(self, sample: Sample, head: str | None) -> Metrics:
        """Return the metrics on `sample`. `head` is the layer name of the winner's head."""
        layer = dict(self.network.model.named_modules()).get(head)
        head_nonzero = count_nonzero(get_weights(layer)) if layer else 0
        metadata = self.metadata._replace(head_nonzero=head_nonzero)
        return replace(
            compute_metrics(sample, self._compute_row_records(sample), metadata), ms=self.ms
        )

    def _compute_row_records(self, sample: Sample) -> Tensor:
        with _wrap_dense_errors():
            return extract_features(self.network, sample)[0].T

    @cached_property
    def _train_records(self) -> Tensor:
        return self._compute_row_records(self.sample)

    def compute_drop_bound(self, refit: RefitResult) -> float:
        """Return an upper confidence bound on the drop from dense, on validation rows."""
        indices = refit.validation_indices
        dense_errors = self._compute_errors(self._train_records[:, indices], indices)
        candidate_errors = self._compute_errors(refit.compute_validation_records(), indices)
        return self._bound_increase(candidate_errors - dense_errors, indices)

    def require_certifiable(self) -> None:
        """Raise ValueError if no model could be shown to be within `max_drop` on these rows."""
        sample, max_drop = self.sample, self.max_drop
        if max_drop is None:
            return
        indices = torch.arange(len(sample.y), device=sample.y.device)
        errors = self._compute_errors(self._train_records, indices)
        # The best cases are a model without errors and, since it adds no variance, dense itself.
        best = min(self._bound_increase(each, indices) for each in (-errors, 0 * errors))
        if not best > max_drop:
            return
        problem = f"max_drop={max_drop:g} cannot be certified"
        if not self._missing_class_fraction:
            raise ValueError(
                f"{problem} on {sample.group_count:,} independent rows: the lowest possible bound "
                f"on the drop is {best:.2g}. Pass more rows, or a larger max_drop"
            )
        class_count = sample.task.fitted_outputs
        missing = (sample.class_counts == 0).nonzero()[:, 0].tolist()
        listed = ", ".join(map(str, missing[:10])) + ", ..." * (len(missing) > 10)
        raise ValueError(
            f"{problem}: {len(missing):,} of the {class_count:,} classes ({listed}) have no rows "
            f"to fit, so the lowest possible bound on the drop is {best:.2g}. Pass rows of every "
            f"class, or class_weight=[1] * {class_count} if the model will meet the class "
            "proportions of these rows"
        )

    def _compute_errors(self, records: Tensor, indices: Tensor) -> Tensor:
        """Return (measures, observations) errors, whose mean is the task's main figure.

        A regressor has one measure for each target, since the targets' scales may differ.
        """
        task, y = self.sample.task, self.sample.y
        if task.kind in ("embedding", "causal_lm"):  # 1 - cosine; the logarithm of perplexity
            return records[:1]
        if task.is_reranker:
            scores = get_regression_outputs(records, y[indices])[:, 0]
            return compute_rank_errors(scores, y[indices, 0])[None]
        if task.classifies and task.loss is None:
            return 1 - compute_correctness(task, records, y[indices])[None]
        is_per_target = task.kind == "regression" and task.loss is None
        errors, dense_errors = (
            each[1:].square() if is_per_target else each[:1]
            for each in (records, self._train_records)
        )
        scales = dense_errors.mean(1).abs()
        if task.has_teacher:  # dense has no error on its own outputs, so their variance is the unit
            scales = y.var(0) if is_per_target else y.var(0).sum()[None]
        if is_per_target:  # a constant or exactly predicted target has no unit of its own
            scales = scales.where((scales > 0) & (y != y[0]).any(0), scales.mean())
        return errors / scales[:, None]

    @cached_property
    def _missing_class_fraction(self) -> float:
        """The fraction of classes without rows, less those that a uniform sample could miss."""
        sample = self.sample
        # Explicit weights state what each class is worth. "balanced" asks for every class.
        if not sample.task.softmax or not isinstance(self.class_weight, str | None):
            return 0.0
        class_count = sample.task.fitted_outputs
        expected = class_count * (1 - 1 / class_count) ** sample.group_count
        by_chance = expected + 3 * math.sqrt(expected)  # the count's variance is below its mean
        return max(0.0, int((sample.class_counts == 0).sum()) - by_chance) / class_count

    def _bound_increase(self, increases: Tensor, indices: Tensor) -> float:
        """Bound the mean of `increases` on the observations `indices`, and on missing classes.

        The rarest classes of the sample stand for the missing ones: no fit saw much of either.
        """
        sample, fraction = self.sample, self._missing_class_fraction
        bound = self._bound_mean(increases, indices)
        if sample.task.kind == "causal_lm":  # the relative rise in perplexity
            return compute_perplexity(bound) - 1
        if not fraction:
            return bound
        is_rarest = sample.class_counts[sample.labels[indices]] <= sample.min_class_count
        rarest_bound = 1.0
        if is_rarest.any():
            rarest_bound = min(1.0, self._bound_mean(increases[:, is_rarest], indices[is_rarest]))
        # A gain on the frequent classes may come from neglecting the others, so it offsets nothing.
        return max(bound, (1 - fraction) * max(bound, 0.0) + fraction * rarest_bound)

    def _bound_mean(self, values: Tensor, indices: Tensor) -> float:
        """Return the largest of the measures' upper confidence bounds."""
        weights, group_ids = (
            each if each is None else each[indices]
            for each in (self.sample.natural_weights, self.sample.unit_ids)
        )
        mean, error = compute_mean_and_error(values, weights, group_ids)
        count = len(indices) if group_ids is None else len(group_ids.unique())
        min_error = error.new_tensor(MIN_ERROR_IN_ROWS / count)
        return float((mean + DROP_Z_SCORE * torch.hypot(error, min_error)).max())


def create_reference(dataset: ModelDataset, split: Split, options: Options) -> Reference | None:
    """Return the reference for `options.dense`, if there is one.

    Raises ValueError if that network fails, or if these rows cannot certify `max_drop`.
    """
    if options.dense is None:
        return None
    reference = Reference(
        options.dense, dataset, split.train, options.create_config(ReferenceConfig)
    )
    reference.require_certifiable()
    return reference
