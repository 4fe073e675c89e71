"""The split stage: the rows to fit, and the hold-out that the reported figures come from."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from torch import nn

from l1sel.data.labelled import LabelledRows, read_groups
from l1sel.data.sample import Sample
from l1sel.data.targets import OutputSpec, infer_task_from_heads
from l1sel.pipeline.dataset import Dataset

HOLDOUT_FRACTION = 0.1
# To show a drop from dense: on this many rows, an accuracy of 90 % is known within four points.
COMPARISON_ROW_COUNT = 200
MAX_HOLDOUT_FRACTION = 0.25  # most rows must remain for the fits


@dataclass(frozen=True, kw_only=True)
class SplitConfig:
    """Each field is the option of `select` with that name."""

    holdout: Any
    dense: nn.Module | None
    max_drop: float | None
    groups: Any
    class_weight: Any
    seed: int
    method: str
    refit: bool
    penalty: float | None
    max_nonzero: int | None


@dataclass(frozen=True)
class Split:
    train: Sample
    holdout: Sample | None

    @property
    def reported(self) -> Sample:
        """The rows that the reported figures come from."""
        return self.holdout or self.train

    @property
    def is_holdout_separate(self) -> bool:
        """Whether the caller gave the hold-out as data of its own. It can then veto a refit."""
        return self.holdout is not None and self.holdout.source is not self.train.source


def split_rows(dataset: Dataset, config: SplitConfig) -> Split:
    """Return the split of `dataset`. No group has rows on both sides."""
    rows = LabelledRows(dataset.parts[0], dataset.task, dataset.device)
    rows.set_class_weight(config.class_weight)
    if config.groups is not None:
        rows.add_groups(read_groups(config.groups, len(dataset.parts[0])))
    is_paper = config.method == "paper"
    if not is_paper:
        rows.group_duplicates(dataset.feature_tables[0])
    # A fit that the caller has specified weighs the rows as they are.
    is_specified = config.penalty is not None or config.max_nonzero is not None or is_paper
    rows.reweighted = dataset.may_reweight and config.refit and not is_specified
    fraction = 0 if is_paper else _choose_holdout_fraction(config, int(rows.labelled.sum()))
    train, holdout = rows.split(int(config.seed), fraction)
    if len(dataset.parts) > 1:
        return Split(Sample(rows, train), _read_separate_holdout(dataset, rows))
    return Split(Sample(rows, train), Sample(rows, holdout) if len(holdout) else None)


def _choose_holdout_fraction(config: SplitConfig, row_count: int) -> float:
    if not isinstance(config.holdout, str):
        return float(config.holdout) if isinstance(config.holdout, Real) else 0
    # `max_drop` bounds the drop on the training rows, and needs as many of them as possible.
    if config.dense is None or config.max_drop is not None:
        return HOLDOUT_FRACTION
    return max(HOLDOUT_FRACTION, min(MAX_HOLDOUT_FRACTION, COMPARISON_ROW_COUNT / row_count))


def _read_separate_holdout(dataset: Dataset, train_rows: LabelledRows) -> Sample:
    task, part = train_rows.task, dataset.parts[1]
    if task.softmax:  # the hold-out may have hard labels where the other rows have soft ones
        head = OutputSpec(task.outputs, task.per_token, channels_first=task.channels_first)
        is_soft = infer_task_from_heads(part, [head], "classification", task.ignore_index).soft
        task = replace(task, soft=is_soft)
    rows = LabelledRows(part, task, dataset.device)
    rows.group_duplicates(dataset.feature_tables[1])
    return Sample(rows, rows.labelled.nonzero()[:, 0])
