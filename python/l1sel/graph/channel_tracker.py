"""Tracks each output channel of each layer through a forward pass, to the columns that read it.

Every index along an axis of a parameter has an id. An activation's `Labels` give, for each entry,
the id of the index that produced it. Where an operation needs two entries to match, as a sum does,
their ids are joined. An operation without a rule joins its operands to FIXED_UNIT, which is never
removed.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from l1sel.graph.graph import Step, Value, get_op_name, get_transposed_operand, is_dense_float
from l1sel.graph.replay import Replay

FIXED_UNIT = 0
Axis = tuple[str, int]  # the name of a parameter or buffer, and one of its axes


class Labels(NamedTuple):
    """Both fields have the activation's rank, with length one on axes where they do not vary."""

    ids: Tensor
    constant: Tensor  # whether the entry is the same for every input


class Join(NamedTuple):
    """Two tensors of ids that broadcast together. Each pair of entries belongs to one unit."""

    first: Tensor
    second: Tensor
    operation: str | None  # None for a tensor that the model returns or stores


RuleResult = Labels | list[Labels] | None


@dataclass
class LayerCall:
    """One call of a linear or convolution layer."""

    weight: str
    column_axis: int  # of the weight; its rows lie along the other of its first two
    constant_inputs: Tensor  # the value of each input that is constant, and NaN for the others
    fold_target: tuple[str, int] | None  # the tensor that absorbs constant inputs, and the sign

    @property
    def rows(self) -> Axis:
        return self.weight, 1 - self.column_axis

    @property
    def columns(self) -> Axis:
        return self.weight, self.column_axis


class ChannelTracker:
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.id_count = FIXED_UNIT + 1
        self.axes: dict[Axis, Tensor] = {}
        self.joins: list[Join] = []
        self.layer_calls: list[LayerCall] = []
        self.source_axes: set[Axis] = set()  # the axes that produce activations
        self.head_ids: dict[int, Tensor] = {}  # by step index, the ids of attention heads
        # By step index: the step's MACs are proportional to the kept fraction of each of these.
        self.cost_ids: dict[int, list[Tensor]] = {}
        # The input axes of layers that have no LayerCall: experts, and torch's fused attention.
        self.fused_input_axes: list[Axis] = []
        self.grouped_axes: set[Axis] = set()  # of the weights of grouped convolutions
        self.transposed_weights: dict[Value, Value] = {}  # by the result of the transposition
        self._operation: str | None = None
        self._labels: dict[Value, Labels] = {}
        self._fixed_names: dict[str, str | None] = {}  # with the operation that fixed each
        self._unclaimed: list[Value] = []
        self._unbiased: dict[Value, LayerCall] = {}
        self._use_counts = Counter(value for step in replay.graph.steps for value in step.operands)

    def label_step(self, step: Step, rule: Callable[[], RuleResult]) -> None:
        """Label the results of `step` with `rule`, and run the step.

        Operands that `rule` does not claim become fixed; all of them if it returns None.
        """
        self._unclaimed = list(step.operands)
        self._operation = get_op_name(step.function)
        if (weight := get_transposed_operand(step)) is not None:
            self.transposed_weights[step.results[0]] = weight  # its readers claim or fix it
        else:
            results = rule()
            self._fix_values(step.operands if results is None else self._unclaimed)
            if isinstance(results, Labels):  # also for a second result, such as a maximum's indices
                results = [results] * len(step.results)
            self._labels.update(zip(step.results, results or [], strict=False))
        self.replay.run_step()

    def fix_outputs(self) -> None:
        self._operation = None
        self._fix_values(self.replay.graph.outputs + self.replay.graph.retained)
        for (name, _), ids in self.axes.items():
            if name in self._fixed_names:
                self._operation = self._fixed_names[name]
                self.fix_ids(ids)

    def _fix_values(self, values: Iterable[Value]) -> None:
        for value in values:
            if (name := self.transposed_weights.get(value, value).name) is not None:
                self._fixed_names.setdefault(name, self._operation)
            elif value in self._labels:
                self.fix_ids(self._labels[value].ids)

    def join_ids(self, first: Tensor, *others: Tensor) -> None:
        self.joins += [Join(first, other, self._operation) for other in others]

    def fix_ids(self, ids: Tensor) -> None:
        self.join_ids(ids, torch.tensor(FIXED_UNIT))

    def record_cost(self, *ids: Tensor) -> None:
        """Record that the current step's MACs are proportional to the kept part of each `ids`."""
        self.cost_ids[self.replay.index] = list(ids)

    def is_read(self, value: Value) -> bool:
        return self._use_counts[value] > 0 or value in self.replay.graph.outputs

    def claim_matrix(self, value: Value) -> tuple[Value, int]:
        """Return the parameter behind the right operand of a product, and its input axis."""
        if value not in self.transposed_weights:
            return value, len(value.shape) - 2
        self._unclaimed.remove(value)
        return self.transposed_weights[value], len(value.shape) - 1

    def get_axis_ids(self, value: Value, axis: int) -> Tensor:
        """Return the ids along `axis` of a parameter, and claim the operand."""
        assert value.name is not None
        if value in self._unclaimed:
            self._unclaimed.remove(value)
        if (value.name, axis) not in self.axes:
            self.axes[value.name, axis] = self.id_count + torch.arange(value.shape[axis])
            self.id_count += value.shape[axis]
        return self.axes[value.name, axis]

    def get_labels(self, value: Value) -> Labels:
        """Return an operand's labels and claim it: the calling rule must account for its ids."""
        long_axes = [axis for axis, size in enumerate(value.shape) if size > 1]
        if value.name is not None and len(long_axes) == 1:  # a bias, a scale or a mask
            ids = self.get_axis_ids(value, long_axes[0]).reshape(value.shape)
            return Labels(ids, torch.ones_like(ids, dtype=torch.bool))
        if value in self._labels:
            if value in self._unclaimed:
                self._unclaimed.remove(value)
            return self._labels[value]
        shape = [1] * len(value.shape)
        return Labels(torch.full(shape, FIXED_UNIT), torch.full(shape, value.constant is not None))

    def reduce_labels(self, value: Value, axes: Iterable[int], zeros_only: bool = False) -> Labels:
        """Return the labels of a reduction of `value` over `axes`, whose ids are joined.

        The result is constant if its inputs are equal constants; with `zeros_only`, if all are 0.
        """
        ids, constant = self.get_labels(value)
        axes = sorted({axis % ids.ndim for axis in axes})
        if not axes:
            return Labels(ids, constant)
        min_ids = ids.amin(axes, keepdim=True)
        self.join_ids(ids, min_ids)
        if min_ids.numel() == 1 < ids.numel():  # a layer's only unit cannot be removed
            self.fix_ids(min_ids)
        constant = constant.all(axes, keepdim=True)
        if constant.any():
            x = self.replay.get_tensor(value)
            low, high = (f(axes, keepdim=True).cpu() for f in (x.amin, x.amax))
            same = (low == 0) & (high == 0) if zeros_only else torch.isclose(low, high, atol=0)
            constant = constant & same
        return Labels(min_ids, collapse_axes(constant))

    def get_channels(
        self, value: Value, axis: int, zeros_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the id of each index along `axis`, and its value if constant, or else NaN."""
        axis, count = axis % len(value.shape), value.shape[axis]
        others = set(range(len(value.shape))) - {axis}
        labels = self.reduce_labels(value, others, zeros_only)
        ids, constant = (x.flatten().expand(count) for x in labels)
        x = self.replay.get_tensor(value).movedim(axis, -1)
        return ids, x[(0,) * len(others)].cpu().double().where(constant, torch.nan)

    def is_weight(self, value: Value, min_rank: int) -> bool:
        named = value.name is not None and len(value.shape) >= min_rank
        return named and is_dense_float(self.replay.get_tensor(value))

    def label_layer(
        self, step: Step, input: Value, weight: Value, bias: Any, column_axis: int, padded: bool
    ) -> Labels | None:
        """Label the output of a linear or convolution layer. Return None if it is unsupported.

        If `padded`, a nonzero constant input gives an output that differs at the border.
        """
        if not self.is_weight(weight, 2):
            return None
        assert weight.name is not None
        axis = 1 - len(weight.shape)
        ids, constant_inputs = self.get_channels(input, axis)
        self.join_ids(self.get_axis_ids(weight, column_axis), ids)
        rows = self.get_axis_ids(weight, 1 - column_axis)
        self.record_cost(ids, rows)
        views = [view for view, source in self.transposed_weights.items() if source is weight]
        if max(self._use_counts[value] for value in (weight, *views)) > 1:
            # Each call would need a fold of its own.
            constant_inputs = constant_inputs.where(constant_inputs == 0, torch.nan)
        call = LayerCall(weight.name, column_axis, constant_inputs, None)
        self.layer_calls.append(call)
        self.source_axes.add(call.rows)
        varying = constant_inputs != 0 if padded else constant_inputs.isnan()
        constant = ~compute_connectivity(self.replay.get_tensor(weight), column_axis)[
            :, varying
        ].any(1)
        if isinstance(bias, Value):
            bias_labels = self.get_labels(bias)
            bias_ids = (
                bias_labels.ids.flatten() if len(bias.shape) == 1 else torch.tensor(FIXED_UNIT)
            )
            self.join_ids(rows, bias_ids)
            constant &= bias_labels.constant.all()
            if bias.name is not None and self._use_counts[bias] == 1 and not padded:
                call.fold_target = bias.name, 1
        elif not padded and self._use_counts[step.results[0]] == 1:
            self._unbiased[step.results[0]] = call
        return align_to_axis(Labels(rows, constant), axis, step.results[0])

    def register_batch_norm(self, input: Value, running_mean: Any) -> None:
        """Let the bias-free layer that produced `input` fold constants into `running_mean`."""
        call, graph = self._unbiased.get(input), self.replay.graph
        if call is None or input in graph.outputs + graph.retained or running_mean is None:
            return
        by_channel = len(input.shape) == len(graph.weights[call.weight].shape)
        if by_channel and running_mean.name is not None and self._use_counts[running_mean] == 1:
            call.fold_target = running_mean.name, -1


def compute_connectivity(weight: Tensor, column_axis: int) -> Tensor:
    """Return a (rows, columns) mask of the pairs that a nonzero weight connects."""
    connected = weight.bool().reshape(*weight.shape[:2], -1).any(2).cpu()
    return connected if column_axis else connected.T


def align_to_axis(labels: Labels, axis: int, value: Value) -> Labels:
    shape = [1] * len(value.shape)
    shape[axis] = -1
    return Labels(*(x.reshape(shape) for x in labels))


def collapse_axes(x: Tensor) -> Tensor:
    """Shrink each axis along which `x` does not vary to length one."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1 and bool((x == x.narrow(axis, 0, 1)).all()):
            x = x.narrow(axis, 0, 1).clone()
    return x
