"""For each operation, the channel labels of its results, given those of its operands.

A rule takes the tracker, the step and the operation's arguments under torch's names. It returns
None for a form that it does not support.
"""

import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from l1sel.graph import operations
from l1sel.graph.channel_tracker import (
    FIXED_UNIT,
    ChannelTracker,
    Labels,
    RuleResult,
    align_to_axis,
    collapse_axes,
    compute_connectivity,
)
from l1sel.graph.graph import Step, Value, collect_tensors, get_op_name, map_arguments
from l1sel.graph.replay import Replay


def propagate_channels(replay: Replay) -> ChannelTracker:
    tracker = ChannelTracker(replay)
    for step in replay.graph.steps:
        tracker.label_step(step, partial(_apply_rule, tracker, step))
    tracker.fix_outputs()
    return tracker


def _apply_rule(tracker: ChannelTracker, step: Step) -> RuleResult:
    rule = _RULES.get(step.function) if step.results and "out" not in step.kwargs else None
    if rule is None or not operations.accepts_arguments(
        rule, tracker, step, *step.args, **step.kwargs
    ):
        return None
    return rule(tracker, step, *step.args, **step.kwargs)


def _join_broadcast(tracker: ChannelTracker, operands: list[tuple[Tensor, Value]]) -> Tensor:
    """Join the ids of operands that broadcast together, given as (ids, value). Return them.

    Units lie along the axes on which every operand either has distinct ids or broadcasts. On any
    other axis they merge: a rotary embedding, say, makes one unit of each head's coordinates.
    """
    rank = max(ids.ndim for ids, _ in operands)
    varying = {axis for ids, _ in operands for axis in range(-ids.ndim, 0) if ids.shape[axis] > 1}
    spanned = [_find_spanned_axes(tracker, value, varying) for _, value in operands]
    merged = {
        axis
        for (ids, _), axes in zip(operands, spanned, strict=True)
        for axis in axes
        if ids.shape[axis] == 1
    }
    for (_, value), axes in zip(operands, spanned, strict=True):
        if value.layer is None and axes == {-1} and len(varying) > 1:  # all heads share it
            merged.add(-1)
    matched = []
    for (ids, _), axes in zip(operands, spanned, strict=True):
        ids = ids.reshape((1,) * (rank - ids.ndim) + ids.shape)
        if axes - merged:
            matched.append(ids.amin(sorted(merged), keepdim=True) if merged else ids)
            tracker.join_ids(ids, matched[-1])
        else:  # every unit reads it, as with a gate on positions
            tracker.fix_ids(ids)
    if not matched:
        return torch.full((1,) * rank, FIXED_UNIT)
    tracker.join_ids(*matched)
    # The fewest ids: a head's norm has one for all the coordinates that it has just joined.
    return min(matched, key=Tensor.numel)


def _find_spanned_axes(tracker: ChannelTracker, value: Value, axes: set[int]) -> set[int]:
    """Return those of the negative `axes` along which `value` does not act as a broadcast.

    A mask that is expanded over the heads acts as one, if its size follows the head count.
    """
    spanned = {axis for axis in axes if -axis <= len(value.shape) and value.shape[axis] > 1}
    if value.name is not None or value.layer is not None:
        return spanned
    x = tracker.replay.get_tensor(value)
    return {axis for axis in spanned if not (x == x.narrow(axis, 0, 1)).all()}


def _label_elementwise(tracker: ChannelTracker, step: Step, *_: Any, **__: Any) -> Labels:
    operands = [(tracker.get_labels(value), value) for value in step.operands]
    constant = reduce(torch.logical_and, (labels.constant for labels, _ in operands))
    if get_op_name(step.function) in ("mul", "rmul", "imul"):
        for labels, value in operands:
            if labels.constant.any():
                zero = labels.constant & (tracker.replay.get_tensor(value) == 0).cpu()
                constant = collapse_axes(constant | zero)
    return Labels(_join_broadcast(tracker, [(x.ids, value) for x, value in operands]), constant)


def _label_copy(tracker: ChannelTracker, step: Step, input: Value, *_: Any, **__: Any) -> Labels:
    for other in step.operands[1:]:
        if other.name is None:
            tracker.get_labels(other)  # only its dtype and device are read
    return tracker.get_labels(input)


def _label_dropout(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    p: float,
    training: bool,
    inplace: bool = False,
) -> RuleResult:
    ids, constant = tracker.get_labels(input)
    return Labels(ids, constant & (not training))


def _label_per_channel(
    tracker: ChannelTracker, step: Step, input: Value, *_: Any, **__: Any
) -> Labels | None:
    if len(input.shape) < 2:
        return None
    ids, constant_inputs = tracker.get_channels(input, 1)
    constant = ~constant_inputs.isnan()
    for value in step.operands[1:]:
        if value.shape == (input.shape[1],):
            parameter = tracker.get_labels(value)
            tracker.join_ids(ids, parameter.ids)
            constant = constant & parameter.constant
    return align_to_axis(Labels(ids, constant), 1, input)


def _label_batch_norm(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    running_mean: Any,
    running_var: Any,
    *,
    weight: Any,
    bias: Any,
    training: bool,
    **_: Any,
) -> RuleResult:
    labels = _label_per_channel(tracker, step, input)
    if labels is None or training:
        return labels
    tracker.register_batch_norm(input, running_mean)
    if all(value.name is not None for value in step.operands[1:]) and weight is not None:
        zero_scale = (tracker.replay.get_tensor(weight) == 0).cpu().reshape(labels.constant.shape)
        return Labels(labels.ids, labels.constant | zero_scale)
    return labels


def _label_group_norm(
    tracker: ChannelTracker, step: Step, input: Value, num_groups: int, *_: Any, **__: Any
) -> RuleResult:
    labels = _label_per_channel(tracker, step, input)
    if labels is None:
        return None
    _join_groups(tracker, labels.ids, int(num_groups))
    return Labels(labels.ids, torch.zeros_like(labels.constant))


def _join_groups(tracker: ChannelTracker, ids: Tensor, group_count: int) -> Tensor:
    """Make one unit of each of `group_count` consecutive runs of `ids`, and return their ids."""
    grouped = ids.reshape(group_count, -1)
    tracker.join_ids(grouped, grouped[:, :1])
    return grouped[:, 0]


def _label_pool(
    axis_count: int, tracker: ChannelTracker, step: Step, input: Value, *_: Any, **__: Any
) -> Labels:
    # avg_pool may count its padding.
    return tracker.reduce_labels(
        input, range(-axis_count, 0), get_op_name(step.function).startswith("avg")
    )


def _label_resize(tracker: ChannelTracker, step: Step, input: Value, *_: Any, **__: Any) -> Labels:
    return tracker.reduce_labels(input, range(2, len(input.shape)))


def _label_pad(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    pad: Any,
    mode: str = "constant",
    value: Any = None,
) -> Labels:
    axes = {-1 - index // 2 for index, width in enumerate(pad) if width != 0}
    ids, constant = tracker.reduce_labels(input, axes, zeros_only=True)
    return Labels(ids, constant & (not value))


def _label_reduce(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    dim: Any,
    keepdim: bool = False,
    dtype: Any = None,
) -> RuleResult:
    axes = list(dim) if isinstance(dim, tuple | list) else [dim]
    if not (axes and input.shape and all(isinstance(axis, int) for axis in axes)):
        return None
    labels = tracker.reduce_labels(input, axes, zeros_only=get_op_name(step.function) == "sum")
    return labels if keepdim else Labels(*(x.squeeze(axes) for x in labels))


def _label_softmax(
    tracker: ChannelTracker, step: Step, input: Value, dim: int, **_: Any
) -> RuleResult:
    if not (isinstance(dim, int) and input.shape):
        return None
    ids, constant = tracker.reduce_labels(input, [dim])
    return Labels(ids, torch.zeros_like(constant))


def _label_gather(
    tracker: ChannelTracker, step: Step, input: Value, dim: int, *_: Any, **__: Any
) -> RuleResult:
    """Label `gather`, whose index must be the same for all units."""
    labels = _label_softmax(tracker, step, input, dim)
    if not isinstance(labels, Labels):
        return None
    (index,) = step.operands[1:]
    index_ids = tracker.reduce_labels(index, [dim]).ids
    ids = _join_broadcast(tracker, [(labels.ids, input), (index_ids, index)])
    return Labels(ids, labels.constant)


def _label_index(tracker: ChannelTracker, step: Step, input: Value, index: Any) -> RuleResult:
    is_lookup = isinstance(index, Value) and len(input.shape) == 2 and tracker.is_weight(input, 2)
    if is_lookup and tracker.replay.get_tensor(index).dtype != torch.bool:
        return _label_embedding(tracker, step, index, input)
    return _label_move(tracker, step, input, index)


def _label_layer_norm(
    tracker: ChannelTracker, step: Step, input: Value, normalized_shape: Any, *_: Any, **__: Any
) -> Labels:
    ids, constant = tracker.reduce_labels(input, range(-len(normalized_shape), 0))
    return Labels(ids, torch.zeros_like(constant))


def _label_move(
    tracker: ChannelTracker, step: Step, *args: Any, **kwargs: Any
) -> list[Labels] | None:
    """Label an operation that only rearranges entries, by running it on the labels."""
    if not args or any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return None
    assert step.function is not None

    def pack_labels(value: Value) -> Tensor:
        ids, constant = tracker.get_labels(value)
        return (2 * ids + constant).int().expand(value.shape).contiguous()

    data = map_arguments(args[0], Value, pack_labels)
    rest, named = map_arguments(
        (args[1:], kwargs), Value, lambda v: tracker.replay.get_tensor(v).cpu()
    )
    moved = [collapse_axes(x).long() for x in collect_tensors(step.function(data, *rest, **named))]
    if len(moved) != len(step.results):
        return None
    if collect_tensors((rest, named)):  # on another input, tensor indices might select other units
        input_labels = torch.cat([collapse_axes(x).flatten() for x in collect_tensors(data)])
        if not torch.isin(input_labels // 2, torch.cat([x.flatten() for x in moved]) // 2).all():
            return None
    moved = [x if x.numel() else x.new_zeros([1] * x.ndim) for x in moved]
    return [Labels(collapse_axes(x // 2), collapse_axes(x % 2 == 1)) for x in moved]


def _label_linear(
    tracker: ChannelTracker, step: Step, input: Value, weight: Value, bias: Any = None
) -> RuleResult:
    return tracker.label_layer(step, input, weight, bias, 1, padded=False)


def _label_addmm(
    tracker: ChannelTracker, step: Step, input: Value, mat1: Value, mat2: Value
) -> RuleResult:
    return tracker.label_layer(step, mat1, mat2, input, 0, padded=False)


def _label_convolution(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    weight: Value,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> RuleResult:
    padded = padding != "valid" and any(padding if isinstance(padding, tuple | list) else [padding])
    axis = 1 - len(weight.shape)
    if not groups == input.shape[axis] == weight.shape[0]:
        if groups == 1:
            return tracker.label_layer(step, input, weight, bias, 1, padded)
        return _label_grouped(tracker, step, input, weight, bias, groups)
    if not tracker.is_weight(weight, 3):
        return None
    # A depthwise layer treats each channel alone.
    ids, constant_inputs = tracker.get_channels(input, axis, zeros_only=padded)
    tracker.join_ids(ids, tracker.get_axis_ids(weight, 0))
    tracker.record_cost(ids)
    constant = (
        ~constant_inputs.isnan() | ~compute_connectivity(tracker.replay.get_tensor(weight), 1)[:, 0]
    )
    if isinstance(bias, Value):
        bias_labels = tracker.get_labels(bias)
        tracker.join_ids(ids, bias_labels.ids)
        constant &= bias_labels.constant
    return align_to_axis(Labels(ids, constant), axis, input)


def _label_grouped(
    tracker: ChannelTracker, step: Step, input: Value, weight: Value, bias: Any, group_count: int
) -> RuleResult:
    """Label a grouped convolution. Each group, with its inputs and outputs, is one unit."""
    if not tracker.is_weight(weight, 3):
        return None
    axis, output = 1 - len(weight.shape), step.results[0]
    groups = _join_groups(tracker, tracker.get_channels(input, axis)[0], group_count)
    tracker.join_ids(groups, _join_groups(tracker, tracker.get_axis_ids(weight, 0), group_count))
    tracker.record_cost(groups)
    assert weight.name is not None
    tracker.grouped_axes.add((weight.name, 0))
    ids = groups.repeat_interleave(output.shape[axis] // group_count)
    if isinstance(bias, Value):
        tracker.join_ids(ids, tracker.get_labels(bias).ids)
    return align_to_axis(Labels(ids, torch.zeros_like(ids, dtype=torch.bool)), axis, output)


def _label_conv_transpose(
    tracker: ChannelTracker,
    step: Step,
    input: Value,
    weight: Value,
    bias: Any = None,
    *_: Any,
    **__: Any,
) -> RuleResult:
    group_count = step.results[0].shape[1 - len(weight.shape)] // weight.shape[1]
    if group_count > 1:
        return _label_grouped(tracker, step, input, weight, bias, group_count)
    return tracker.label_layer(step, input, weight, bias, 0, padded=True)


def _label_embedding(
    tracker: ChannelTracker, step: Step, input: Value, weight: Value, *_: Any, **options: Any
) -> RuleResult:
    if not tracker.is_weight(weight, 2) or options.get("max_norm") is not None:
        return None
    assert weight.name is not None
    tracker.fix_ids(tracker.get_axis_ids(weight, 0))
    tracker.source_axes.add((weight.name, 1))
    constant = ~tracker.replay.get_tensor(weight).bool().any(0).cpu()
    return align_to_axis(Labels(tracker.get_axis_ids(weight, 1), constant), -1, step.results[0])


def _label_matmul(tracker: ChannelTracker, step: Step, input: Value, other: Value) -> RuleResult:
    if len(other.shape) == 2:
        weight, column_axis = tracker.claim_matrix(other)
        return tracker.label_layer(step, input, weight, None, column_axis, padded=False)
    if min(len(input.shape), len(other.shape)) < 3:
        return None
    zero = tracker.reduce_labels(other, (-2, -1), zeros_only=True).constant
    return Labels(_join_heads(tracker, [input, other]), zero)


def _label_experts(
    tracker: ChannelTracker, step: Step, input: Value, other: Value, *_: Any, **options: Any
) -> RuleResult:
    """Label a grouped matrix product. A unit is the neuron with one index in every expert."""
    weight, column_axis = tracker.claim_matrix(other)
    is_plain = len(input.shape) == 2 and len(weight.shape) == 3 and options.get("bias") is None
    if not (is_plain and tracker.is_weight(weight, 3)):
        return None
    assert weight.name is not None
    columns, rows = (tracker.get_axis_ids(weight, axis) for axis in (column_axis, 3 - column_axis))
    tracker.join_ids(columns, tracker.get_channels(input, -1)[0])
    tracker.record_cost(columns, rows)
    tracker.source_axes.add((weight.name, 3 - column_axis))
    tracker.fused_input_axes.append((weight.name, column_axis))
    return align_to_axis(Labels(rows, torch.zeros_like(rows, dtype=torch.bool)), -1, input)


def _label_attention(
    tracker: ChannelTracker, step: Step, query: Value, key: Value, value: Value, *_: Any, **__: Any
) -> Labels:
    # A head whose values are equal for all tokens is constant, whatever its attention weights.
    constant = tracker.reduce_labels(value, [-2]).constant
    if len(key.shape) > 2 and key.shape[-3] == 1 < query.shape[-3]:
        tracker.reduce_labels(query, (-3, -2, -1))  # like any key-value head's, its queries merge
    return Labels(_join_heads(tracker, step.operands), _repeat_heads(constant, query))


def _repeat_heads(x: Tensor, query: Value) -> Tensor:
    """Repeat the labels of each key or value head for the query heads that share it."""
    if min(x.ndim, len(query.shape)) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return x.repeat_interleave(query.shape[-3] // x.shape[-3], -3)


def _join_heads(tracker: ChannelTracker, matrices: list[Value]) -> Tensor:
    """Join the matrices of each product in a batched matmul, and return one id per product."""
    operands = [
        (_repeat_heads(tracker.reduce_labels(value, (-2, -1)).ids, matrices[0]), value)
        for value in matrices
    ]
    tracker.head_ids[tracker.replay.index] = ids = _join_broadcast(tracker, operands)
    tracker.record_cost(ids)
    return ids


def _label_fused_attention(
    tracker: ChannelTracker, step: Step, *args: Any, **kwargs: Any
) -> RuleResult:
    """Label the call that nn.MultiheadAttention makes. Its heads are units, and nothing else."""
    assert step.function is not None
    arguments = inspect.signature(step.function).bind(*args, **kwargs).arguments
    names = [f"{part}_proj_weight" for part in "qkv"] + ["in_proj_weight", "in_proj_bias"]
    projections = [arguments[name] for name in names if arguments.get(name) is not None]
    output_weight, mask = arguments["out_proj_weight"], arguments.get("attn_mask")
    extras = "bias_k", "add_zero_attn", "static_k", "static_v"
    if (
        any(arguments.get(name) for name in extras)
        or (mask is not None and len(mask.shape) > 2)  # it has a matrix for each head
        or any(map(tracker.is_read, step.results[1:]))  # the attention weights
        or not all(tracker.is_weight(value, 1) for value in (*projections, output_weight))
    ):
        return None
    heads = _join_groups(tracker, tracker.get_axis_ids(output_weight, 1), arguments["num_heads"])
    head_width = output_weight.shape[1] // len(heads)
    for value in projections:
        ids = tracker.get_axis_ids(value, 0)
        tracker.join_ids(ids.view(-1, len(heads), head_width), heads[:, None])
        tracker.source_axes.add((value.name, 0))
    tracker.head_ids[tracker.replay.index] = heads
    tracker.record_cost(heads)
    tracker.fused_input_axes.append((output_weight.name, 1))
    return []


_RULES: dict[Any, Callable[..., RuleResult]] = operations.index_by_function(
    {
        f"{operations.POINTWISE} {operations.ARITHMETIC}": _label_elementwise,
        "div truediv itruediv masked_fill where pow square sqrt rsqrt exp log": _label_elementwise,
        f"{operations.COPIES} type": _label_copy,
        operations.DROPOUTS: _label_dropout,
        "prelu instance_norm": _label_per_channel,
        "batch_norm": _label_batch_norm,
        "group_norm": _label_group_norm,
        **{names: partial(_label_pool, axes) for axes, names in operations.POOLS.items()},
        "interpolate": _label_resize,
        "pad": _label_pad,
        operations.REDUCTIONS: _label_reduce,
        "softmax log_softmax": _label_softmax,
        "layer_norm rms_norm": _label_layer_norm,
        "view reshape flatten unflatten squeeze unsqueeze transpose permute": _label_move,
        "movedim expand unbind chunk split cat concat concatenate stack": _label_move,
        "repeat repeat_interleave narrow select roll flip swapaxes pixel_shuffle": _label_move,
        "getitem": _label_index,
        "gather": _label_gather,
        "grouped_mm _grouped_mm": _label_experts,
        "multi_head_attention_forward": _label_fused_attention,
        "linear": _label_linear,
        "addmm": _label_addmm,
        "matmul mm bmm": _label_matmul,
        "conv1d conv2d conv3d": _label_convolution,
        "conv_transpose1d conv_transpose2d conv_transpose3d": _label_conv_transpose,
        "embedding": _label_embedding,
        "scaled_dot_product_attention": _label_attention,
    }
)
