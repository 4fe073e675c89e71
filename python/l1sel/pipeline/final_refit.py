"""The refit stage: a finalist's last head fit, the model that holds it, and its metrics."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from l1sel.data.label_order import require_same_numbering
from l1sel.models.errors import CandidateError, HeadError
from l1sel.pipeline.scoring import extract_features, score_head
from l1sel.pipeline.split import Split
from l1sel.refit.acceptance import is_worse
from l1sel.refit.folds import Folds
from l1sel.refit.losses import Heads
from l1sel.refit.problem import HeadProblem
from l1sel.refit.strategies import EXACT_GAP, FinalFit
from l1sel.reporting.metrics import compute_metrics
from l1sel.reporting.records import CandidateResult
from l1sel.selection.evaluator import Finalist
from l1sel.selection.job import Job
from l1sel.sources.base import Candidate, RebuiltModel

logger = logging.getLogger(__name__)

TUNING_ROWS = 8192  # more would tell apart only heads within 0.001 in log-likelihood


class RefitResult(NamedTuple):
    """A returned candidate, and its records (see data/losses.py) for comparisons with others."""

    result: CandidateResult
    validation_indices: Tensor  # the training observations that were cross-validated
    compute_validation_records: Callable[[], Tensor]  # on those, each under a head that omits it
    reported_records: Tensor  # on `Split.reported`

    def prepend_notes(self, *notes: str) -> "RefitResult":
        return self._replace(result=replace(self.result, notes=[*notes, *self.result.notes]))


class _RefitRejected(Exception):
    """The new head cannot replace the original one."""


@dataclass
class FinalRefit:
    job: Job
    split: Split
    key: Hashable
    candidate: Candidate
    holdout_candidate: Candidate  # the same one, unless ready features have a separate hold-out
    finalist: Finalist
    prune_unused: bool

    def run(self) -> RefitResult:
        """Return the candidate with its final head. Raise CandidateError if it fails."""
        train = self.split.train
        folds = Folds(self.job.strategy, train, len(train), TUNING_ROWS)
        indices = folds.validated_indices
        if indices is None:
            indices = torch.arange(len(folds.y), device=folds.y.device)
        if self.candidate.metadata.width:
            return self._refit_head(folds, indices)
        return self._keep_model(indices)

    @cached_property
    def _reported_features(self) -> Tensor:
        if self.split.holdout is None:
            return self.finalist.features
        return extract_features(self.holdout_candidate, self.split.holdout)

    def _keep_model(self, indices: Tensor) -> RefitResult:
        """For a candidate without a head to refit, whose features are its records."""
        train_records = self.finalist.features[0].T
        self._check_label_order(train_records)
        rebuilt = self.candidate.rebuild_model(None, False)
        records = self._reported_features[0].T
        metrics = compute_metrics(self.split.reported, records, self.candidate.metadata)
        result = CandidateResult(
            self.key, rebuilt.model, metrics, metrics, rebuilt.notes, rebuilt.dtypes
        )
        return RefitResult(result, indices, lambda: train_records[:, indices], records)

    def _refit_head(self, folds: Folds, indices: Tensor) -> RefitResult:
        job, candidate, metadata = self.job, self.candidate, self.candidate.metadata
        strategy, reported, features = job.strategy, self.split.reported, self.finalist.features
        original = candidate.original_head and Heads(*candidate.original_head)
        problems = strategy.build_problems(
            [candidate], [metadata], features, original and original.at(None)
        )
        old_records = None
        if original is not None:
            self._check_label_order(score_head(job, problems, original, job.sample, features))
            old_records = score_head(job, problems, original, reported, self._reported_features)

        start = self.finalist.heads.at(slice(len(folds.validation_sets)))
        fit = strategy.fit_winner(folds, problems, self.finalist.level, start)
        head, notes = self._round_head(fit, original), list(fit.notes)
        records = score_head(job, problems, head, reported, self._reported_features)
        may_keep_head = original is not None and strategy.may_keep_original
        has_veto = may_keep_head and self.split.is_holdout_separate
        try:
            rebuilt = self._install_head(head, records, old_records if has_veto else None)
            if has_veto and fit.strengths:
                notes.append("The hold-out was also used to check that the refit is no worse.")
        except _RefitRejected as rejection:
            logger.info("the refit of %r was rejected: %s", self.key, rejection)
            if not may_keep_head:
                raise CandidateError(str(rejection)) from None
            assert original and problems.original_head and old_records is not None  # noqa: PT018
            unchanged = folds.get_baselines(problems)
            fit = FinalFit(problems, folds.targets, None, problems.original_head, 0.0, unchanged)
            head, records = Heads(*(part.clone() for part in original)), old_records
            rebuilt = candidate.rebuild_model(None, self.prune_unused)
            notes = [f"The head was kept: {rejection}."]

        def compute_validation_records() -> Tensor:
            fold_count = len(folds.validation_sets)
            heads = Heads(*(part.expand(fold_count, *part.shape[1:]) for part in fit.fold_heads))
            return folds.compute_records(fit.problems, [heads])[0, 0]

        result = self._describe_result(rebuilt, fit, head, records, notes)
        if old_records is not None:
            result.before = compute_metrics(reported, old_records, metadata)
        return RefitResult(result, indices, compute_validation_records, records)

    def _install_head(
        self, head: Heads, records: Tensor, veto_records: Tensor | None
    ) -> RebuiltModel:
        """Return a copy of the model with `head`, which must be no worse than `veto_records`."""
        if not (head.weight.isfinite().all() and records.isfinite().all()):
            raise _RefitRejected("the new head would overflow the model's precision")
        if veto_records is not None and is_worse(self.split.reported, veto_records, records):
            raise _RefitRejected(
                "the hold-out, which was used for this check, shows the refit to be worse"
            )
        bias = head.bias if self.candidate.metadata.has_bias else None
        try:
            return self.candidate.rebuild_model((head.weight, bias), self.prune_unused)
        except HeadError as error:
            raise _RefitRejected(str(error)) from error

    def _describe_result(
        self, rebuilt: RebuiltModel, fit: FinalFit, head: Heads, records: Tensor, notes: list[str]
    ) -> CandidateResult:
        train, metadata = self.split.train, self.candidate.metadata
        head_nonzero = int(head.weight.count_nonzero())
        returned = metadata._replace(nonzero=rebuilt.nonzero, head_nonzero=head_nonzero)
        penalty, pull = fit.strengths or (None, None)
        given_y = train.raw_y if train.task.loss else None
        return CandidateResult(
            winner=self.key,
            model=rebuilt.model,
            before=None,
            after=compute_metrics(self.split.reported, records, returned),
            notes=[*rebuilt.notes, *notes, *self._list_warnings(fit)],
            stored_dtypes=rebuilt.dtypes,
            head=metadata.head_name,
            weight=head.weight,
            bias=head.bias if metadata.has_bias else None,
            penalty=penalty,
            pull=pull,
            scale=float(fit.problems.scale[0]),
            converged=fit.gap <= EXACT_GAP,
            problem=HeadProblem(self.job.strategy, fit, train.observation_rows, given_y),
        )

    def _check_label_order(self, train_records: Tensor) -> None:
        train = self.split.train
        if train.task.softmax and not train.task.soft and self.job.strategy.may_keep_original:
            predictions = train_records[1].long()
            require_same_numbering(train.labels, predictions, train.task.fitted_outputs)

    def _list_warnings(self, fit: FinalFit) -> list[str]:
        """Return notes on what may be wrong with `fit`."""
        notes, train = [], self.split.train
        # The default refit preserves rare classes. A fit that the caller specifies does not.
        if (
            fit.problems.original_head
            and not self.job.strategy.may_keep_original
            and train.missing_class_count
        ):
            notes.append(
                f"{int(train.rare_classes.sum()):,} of the {train.task.fitted_outputs:,} classes "
                "had few or no rows. The requested fit may have unlearned them."
            )
        if not fit.gap <= EXACT_GAP:
            notes.append(
                f"The winner's fit did not converge: its objective may be {fit.gap:.1g} (relative) "
                "above the optimum. A larger penalty would help."
            )
        return notes

    def _round_head(self, fit: FinalFit, original: Heads | None) -> Heads:
        """Return the head of `fit` in the layer's shape, rounded as it will be saved."""
        task, (weight, bias) = self.split.train.task, fit.head.at(0)
        if fit.strengths is None and original is not None:
            weight, bias = (float(fit.problems.scale[0]) * part.double() for part in original)
        elif task.outputs < task.fitted_outputs:
            weight, bias = weight[1:], bias[1:] - bias[0]
        saved_weight_dtype, dtype = self.candidate.get_storage_dtypes("weight")
        saved_bias_dtype, _ = self.candidate.get_storage_dtypes("bias")
        rounded = weight.to(saved_weight_dtype).to(dtype)
        if fit.problems.intercept[0]:  # the bias absorbs the mean effect of the rounding
            bias = bias + (weight - rounded.double()) @ fit.problems.features[0].mean(0).double()
        return Heads(rounded, bias.to(saved_bias_dtype).to(dtype))
