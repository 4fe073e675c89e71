"""Infers the task from the heads and the targets, and converts the targets to one format."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from l1sel.data.rows import Rows
from l1sel.options import Kind as Kind
from l1sel.utils.arrays import (
    are_probabilities,
    as_class_labels,
    is_binary,
    normalize_probabilities,
    require_finite,
)

logger = logging.getLogger(__name__)

IGNORE_INDEX = -100  # torch's default `ignore_index`
VOID_LABEL = 255  # the ignored label of segmentation masks, which are uint8
_AMBIGUOUS = "the task is ambiguous: {}. Pass task='classification' or 'regression'"


class OutputSpec(NamedTuple):
    """Describes the output of a head, or of a model that is scored without a refit."""

    size: int  # 0 if only the caller's loss can read it
    per_token: int = 0  # the number of position axes, if each position has an output
    probabilities: bool = False  # a softmax or sigmoid follows it
    fraction_like: bool = False  # its raw values are about 0 to 1, and sum to about 1
    channels_first: bool = False  # whether its axis comes before those of the positions
    independent: bool = False  # a sigmoid follows each of several outputs


@dataclass(frozen=True)
class Task:
    kind: Kind | Literal["custom"]  # "custom" if only the caller's loss can read the targets
    outputs: int  # of the head
    per_token: int
    soft: bool = False  # whether classes are given as probabilities
    channels_first: bool = False
    ignore_index: int | None = None
    class_weight: tuple[float, ...] | None = None
    loss: Callable[[Any, Tensor], Tensor] | None = field(default=None, repr=False)
    has_teacher: bool = False  # whether the targets are a network's outputs
    may_be_logits: bool = False  # whether a teacher's regression targets could be a classifier's
    is_reranker: bool = False  # whether only the order of a teacher's scores matters

    @property
    def softmax(self) -> bool:
        """Whether statistics are kept for each class. A vocabulary has too many for that."""
        return self.kind == "classification"

    @property
    def predicts_class(self) -> bool:
        """Whether each observation belongs to exactly one class, or has one next token."""
        return self.softmax or self.kind == "causal_lm"

    @property
    def classifies(self) -> bool:
        return self.predicts_class or self.kind == "multilabel"

    @property
    def misclassification_loss(self) -> float:
        """The typical loss of a misclassified row; 0 if the loss has no such scale."""
        if self.loss is not None or not self.predicts_class:
            return 0.0
        return math.log(2 * self.fitted_outputs)

    @property
    def fitted_outputs(self) -> int:
        """One logit is fitted as two classes, the first fixed at zero."""
        return max(2, self.outputs) if self.softmax else self.outputs

    @property
    def ignored_labels(self) -> list[int]:
        """The label values that mark a position without a target."""
        if self.ignore_index is not None:
            return [self.ignore_index, IGNORE_INDEX]
        has_void = self.per_token and self.fitted_outputs <= VOID_LABEL
        return [IGNORE_INDEX, VOID_LABEL] if has_void else [IGNORE_INDEX]

    def encode_targets(self, y: Tensor) -> Tensor:
        """Return `y` as int64 (rows, tokens) labels, or float64 (rows, tokens, outputs) values."""
        if self.kind == "custom":
            return torch.zeros(len(y), 1, 1, dtype=torch.float64)
        if y.is_floating_point():
            require_finite(y, "y")
        y, size = _move_channels_last(y, self), math.prod(y.shape[1:])
        if not self.predicts_class:
            if size % self.outputs if self.per_token else size != self.outputs:
                raise ValueError(f"y is {tuple(y.shape)}, but the head has {self.outputs} outputs")
            if self.classifies and not ((y >= 0) & (y <= 1) | (y == IGNORE_INDEX)).all():
                raise ValueError("y must hold values from 0 to 1 for task='multilabel'")
            return y.double().reshape(len(y), -1, self.outputs)
        if self.soft:
            return self._encode_probabilities(y)
        if _is_one_hot(y, self.per_token):
            if y.shape[-1] != self.fitted_outputs:
                raise ValueError(f"y has {y.shape[-1]} classes and the head {self.fitted_outputs}")
            y = y.byte().argmax(-1)
        elif size != 1 and not self.per_token:
            raise ValueError(f"y must hold one label a row, or one-hot rows; not {tuple(y.shape)}")
        y = y.reshape(len(y), -1)
        y = y if y.is_floating_point() else y.long()
        y = y.masked_fill(torch.isin(y, y.new_tensor(self.ignored_labels)), IGNORE_INDEX)
        labelled = y[y != IGNORE_INDEX]
        if len(labelled):
            as_class_labels(labelled, self.fitted_outputs)
        return y.long()

    def _encode_probabilities(self, y: Tensor) -> Tensor:
        has_classes = _has_class_axis(y, self.per_token)
        if self.outputs == 1 and not has_classes:
            y = torch.stack([(1 - y).where(y != IGNORE_INDEX, IGNORE_INDEX), y], -1)
        if y.shape[-1] != self.fitted_outputs:
            raise ValueError(f"y has {y.shape[-1]} classes and the head {self.fitted_outputs}")
        y = y.reshape(len(y), -1, self.fitted_outputs)
        ignored = (y == IGNORE_INDEX).all(2) & bool(self.per_token)
        if not are_probabilities(y[~ignored]) or (y.shape[1] > 1 and not self.per_token):
            raise ValueError("y must hold integer labels, or probabilities that sum to 1 per row")
        return normalize_probabilities(y).masked_fill_(ignored[..., None], IGNORE_INDEX)


def _move_channels_last(y: Tensor, spec: Task | OutputSpec) -> Tensor:
    """Move the class axis of `y` to the end, if the model's output has it first."""
    size = spec.outputs if isinstance(spec, Task) else spec.size
    first = spec.channels_first and y.ndim == spec.per_token + 2 and y.shape[1] == size
    return y.movedim(1, -1) if first else y


def sort_by_frequency(heads: Sequence[OutputSpec]) -> list[OutputSpec]:
    """Return the distinct `heads`, the most frequent first.

    `fraction_like` is made uniform so that a disagreement raises the ambiguous-task error.
    """
    single = all(head.fraction_like for head in heads if head.size == 1)
    several = any(head.fraction_like for head in heads if head.size > 1)
    kinds = Counter(
        head._replace(fraction_like=single if head.size == 1 else several) for head in heads
    )
    return [head for head, _ in kinds.most_common()]


def infer_task_from_heads(
    rows: Rows,
    heads: Sequence[OutputSpec],
    kind: Kind | None,
    ignore_index: int | None = None,
    loss: Callable[[Any, Tensor], Tensor] | None = None,
) -> Task:
    """Return the task of the most frequent head that fits the targets, or raise ValueError."""
    errors = []
    for head in sort_by_frequency(heads):
        try:
            if not head.size or (loss and head.per_token):
                raise ValueError("no single output of the model matches y; pass loss=")
            ys = [_move_channels_last(bucket.y, head) for bucket in rows.buckets]
            name = kind or _infer_kind(ys, head, ignore_index)
            if name == "regression" and head.probabilities:
                raise ValueError(
                    "task='regression' cannot be fitted, since a softmax or sigmoid follows the "
                    "head. To fit targets from 0 to 1 as probabilities, pass task='classification'"
                )
            soft = name == "classification" and any(_is_soft(y, head) for y in ys)
            task = Task(name, head.size, head.per_token, soft, head.channels_first, ignore_index)
            for bucket in rows.buckets:
                task.encode_targets(bucket.y)
        except ValueError as error:
            logger.debug("Head %s does not fit the targets: %s", head, error)
            errors.append(error)
        else:
            return replace(task, loss=loss)
    if loss is not None:
        return Task("custom", 0, 0, loss=loss)
    raise errors[0]


def infer_task_from_targets(y: Tensor, kind: Kind | None) -> Task:
    if kind in ("embedding", "causal_lm"):
        raise ValueError(f"task={kind!r} is for networks, and ready features need a head")
    require_finite(y, "y")
    one_hot, is_scalar = _is_one_hot(y, False), y.numel() == len(y)
    if kind is None:
        is_integer = is_scalar and torch.equal(y, y.round() if y.is_floating_point() else y)
        if one_hot or (is_scalar and is_binary(y)):
            kind = "classification"
        elif is_binary(y):
            kind = "multilabel"
        elif is_integer and (y.is_floating_point() or int(y.max()) >= max(len(y), 1000)):
            raise ValueError(_AMBIGUOUS.format("y holds whole numbers, which could be classes"))
        else:
            kind = "classification" if is_integer else "regression"
    if kind != "classification" or not is_scalar:
        return Task(kind, y.numel() // len(y), False, kind == "classification" and not one_hot)
    return Task(kind, max(2, int(y.max()) + 1), False)


def _infer_kind(ys: list[Tensor], head: OutputSpec, ignore_index: int | None) -> Kind:
    if head.size == 1:
        values = torch.cat([y.flatten() for y in ys]).double()
        ignored = Task(
            "classification", 1, head.per_token, ignore_index=ignore_index
        ).ignored_labels
        if head.per_token or ignore_index is not None:
            values = values[~torch.isin(values, values.new_tensor(ignored))]
        if head.probabilities or is_binary(values):
            return "classification"
        if len(values) > 2 and torch.equal(values, values.round()) and len(values.unique()) == 2:
            raise ValueError(_AMBIGUOUS.format("y has two values that are not 0 and 1"))
        if not head.fraction_like and bool(((values >= 0) & (values <= 1)).all()):
            raise ValueError(_AMBIGUOUS.format("y is in [0, 1], and the outputs look like logits"))
        return "regression"
    if not _has_class_axis(ys[0], head.per_token):
        return "classification"
    y = torch.cat([part.flatten(0, -2) for part in ys])
    y = y[(y != IGNORE_INDEX).any(-1)]
    if head.independent or (is_binary(y) and not _is_one_hot(y, 0) and not head.probabilities):
        return "multilabel"
    if head.probabilities or _is_one_hot(y, 0):
        return "classification"
    if not are_probabilities(y):
        return "regression"
    if head.fraction_like:
        raise ValueError(_AMBIGUOUS.format("y could hold class probabilities or fractions"))
    return "classification"


def _has_class_axis(y: Tensor, per_token: int) -> bool:
    return y.ndim > 1 + per_token and y.shape[-1] > 1


def _is_soft(y: Tensor, head: OutputSpec) -> bool:
    can_be_soft = head.size == 1 or _has_class_axis(y, head.per_token)
    if not (can_be_soft and y.is_floating_point()):
        return False
    padded = _has_class_axis(y, head.per_token) and bool((y == IGNORE_INDEX).any())
    return padded or not torch.equal(y, y.round())


def _is_one_hot(y: Tensor, per_token: int) -> bool:
    return _has_class_axis(y, per_token) and is_binary(y) and bool((y.sum(-1) == 1).all())
