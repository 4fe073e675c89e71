"""For each operation, the live entries of its operands, given the live entries of its result.

A LiveMask is a boolean array of the tensor's rank, with length one along any axis on which it does
not vary. A rule takes the step, the result's mask and the operation's arguments under torch's
names. An operand that the rule does not yield is live everywhere.

Dead entries change when weights are zeroed, and are later multiplied by zero. So only operations
that map finite inputs to finite outputs may have a rule: no log, root, power or exponential.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from l1sel.graph import operations
from l1sel.graph.graph import Step, Value, is_dense_float

LiveMask = NDArray[np.bool_]
Masks = Iterator[tuple[Value, LiveMask]]


def make_uniform_mask(value: Value, live: bool) -> LiveMask:
    return np.full((1,) * len(value.shape), live)


def get_operand_masks(step: Step, result_masks: list[LiveMask]) -> list[tuple[Value, LiveMask]]:
    """Return the mask of each operand of `step`, given the masks of its live results."""
    masks = []
    # A step with unused results keeps its operands live: another call might return them.
    if result_masks and step.function in RULES and "out" not in step.kwargs:
        live = reduce(np.logical_or, result_masks)
        rule = RULES[step.function]
        if operations.accepts_arguments(rule, step, live, *step.args, **step.kwargs):
            masks = list(rule(step, live, *step.args, **step.kwargs))
    remaining = list(step.operands)
    for value, _ in masks:
        remaining.remove(value)
    return masks + [(value, make_uniform_mask(value, True)) for value in remaining]


def _are_static(*axes: Any) -> bool:
    """Return whether all `axes` are Python integers. A tensor could vary with the input."""
    return all(isinstance(axis, int) for axis in axes)


def _reduce_any(live: LiveMask, axes: Iterable[int]) -> LiveMask:
    """Mark every entry along `axes` as live if one of them is."""
    return np.asarray(live.any(tuple(axes), keepdims=True))


def _get_live_units(live: LiveMask, axis: int, count: int) -> LiveMask:
    """Return, for each of the `count` indices along `axis`, whether any entry is live."""
    return _reduce_any(live, set(range(live.ndim)) - {axis}).ravel() | np.zeros(count, bool)


def _align_to_axis(units: LiveMask, axis: int, value: Value) -> LiveMask:
    return units.reshape([-1 if i == axis else 1 for i in range(len(value.shape))])


def _unbroadcast(live: LiveMask, value: Value) -> LiveMask:
    extra = live.ndim - len(value.shape)
    live = np.asarray(live.any(tuple(range(extra))))
    return _reduce_any(live, (axis for axis, size in enumerate(value.shape) if size == 1))


def _visit_pointwise(step: Step, live: LiveMask, input: Value, *_: Any, **__: Any) -> Masks:
    """Propagate to the first operand only: a divisor, for example, must not become zero."""
    if isinstance(input, Value):
        yield input, _unbroadcast(live, input)


def _visit_arithmetic(step: Step, live: LiveMask, *_: Any, **__: Any) -> Masks:
    return ((value, _unbroadcast(live, value)) for value in step.operands)


def _visit_expand_as(step: Step, live: LiveMask, input: Value, other: Value) -> Masks:
    yield input, _unbroadcast(live, input)
    yield other, make_uniform_mask(other, False)


def _visit_dropout(
    step: Step, live: LiveMask, input: Value, p: float, training: bool, inplace: bool = False
) -> Masks:
    if not training:
        yield input, live


def _visit_channel_norm(
    step: Step, live: LiveMask, input: Value, *_: Any, eps: float, **__: Any
) -> Masks:
    """Batch statistics mix rows and positions, but never channels."""
    if eps > 0:  # a zeroed channel has no variance
        yield input, _align_to_axis(_get_live_units(live, 1, input.shape[1]), 1, input)


def _visit_group_norm(
    step: Step, live: LiveMask, input: Value, num_groups: int, *_: Any, eps: float, **__: Any
) -> Masks:
    if eps > 0 and _are_static(num_groups):
        groups = _get_live_units(live, 1, input.shape[1]).reshape(num_groups, -1)
        yield input, _align_to_axis(np.repeat(groups.any(1), groups.shape[1]), 1, input)


def _visit_pool(
    axis_count: int, step: Step, live: LiveMask, input: Value, *_: Any, **__: Any
) -> Masks:
    yield input, _reduce_any(live, range(live.ndim - axis_count, live.ndim))


def _visit_resize(step: Step, live: LiveMask, input: Value, *_: Any, **__: Any) -> Masks:
    return _visit_pool(live.ndim - 2, step, live, input)


def _visit_pad(
    step: Step, live: LiveMask, input: Value, pad: list[Any], *_: Any, **__: Any
) -> Masks:
    yield (
        input,
        _reduce_any(live, {-1 - index // 2 for index, width in enumerate(pad) if width != 0}),
    )


def _visit_reduce(
    step: Step, live: LiveMask, input: Value, dim: Any, keepdim: bool = False, dtype: Any = None
) -> Masks:
    axes = tuple(dim if isinstance(dim, tuple | list) else [dim])
    if axes and input.shape and _are_static(*axes):
        yield input, live if keepdim else np.expand_dims(live, axes)


def _visit_reshape(step: Step, live: LiveMask, input: Value, *args: Any, **kwargs: Any) -> Masks:
    """Handle axes that are kept or merged. The layout of a split one depends on the input size."""
    old, new = input.shape, step.results[0].shape
    if any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
        return
    if len(old) == len(new) and old != new:
        return
    before, after = ([1, *itertools.accumulate(shape, operator.mul)] for shape in (old, new))
    shape = [1] * len(old)
    for axis in np.flatnonzero(np.array(live.shape) > 1):
        if after[axis] not in before or after[axis + 1] not in before:
            return
        merged = slice(before.index(after[axis]), before.index(after[axis + 1]))
        shape[merged] = old[merged]
    yield input, live.reshape(shape)


def _visit_transpose(step: Step, live: LiveMask, input: Value, dim0: int, dim1: int) -> Masks:
    if input.shape and _are_static(dim0, dim1):
        yield input, live.swapaxes(dim0, dim1)


def _visit_reverse_axes(step: Step, live: LiveMask, input: Value) -> Masks:
    yield input, live.T


def _visit_permute(
    step: Step, live: LiveMask, input: Value, *order: Any, dims: Any = None
) -> Masks:
    dims = dims or (order[0] if order and isinstance(order[0], tuple | list) else order)
    if _are_static(*dims):
        yield input, live.transpose(np.argsort([axis % live.ndim for axis in dims]))


def _visit_index(step: Step, live: LiveMask, input: Value, index: Any) -> Masks:
    """Handle integers, slices and new axes. Only an axis that is taken whole keeps its mask."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        return
    parts += [] if ... in parts else [...]
    skipped = len(input.shape) - sum(type(part) in (int, slice) for part in parts)
    parts[parts.index(...) : parts.index(...) + 1] = [slice(None)] * skipped
    kept = [part for part in parts if not isinstance(part, int)]
    live = _reduce_any(live, (axis for axis, part in enumerate(kept) if part != slice(None)))
    sizes = (size for size, part in zip(live.shape, kept, strict=True) if part is not None)
    shape = [1 if isinstance(part, int) else next(sizes) for part in parts if part is not None]
    yield input, live.reshape(shape)


def _visit_cat(step: Step, live: LiveMask, tensors: list[Value], dim: int = 0) -> Masks:
    if not _are_static(dim) or any(len(value.shape) != live.ndim for value in tensors):
        return
    ends = np.cumsum([value.shape[dim] for value in tensors])
    parts = np.split(live, ends[:-1], dim) if live.shape[dim] > 1 else [live] * len(tensors)
    yield from zip(tensors, parts, strict=True)


def _visit_layer(
    live: LiveMask, input: Value, weight: Value, groups: int, transposed: bool
) -> Masks:
    """An input unit is live if a live output unit has a nonzero weight on it."""
    if len(weight.shape) < 2:
        return
    axis = len(input.shape) - len(weight.shape) + 1
    rows, columns = weight.shape[:2]
    blocks = (groups, rows // groups, columns)
    units = _get_live_units(live, axis, groups * columns if transposed else rows)
    used = np.broadcast_to(
        units.reshape((groups, 1, -1) if transposed else (groups, -1, 1)), blocks
    )
    yield weight, used.reshape(rows, columns, *[1] * len(weight.shape[2:]))
    if is_dense_float(weight.constant) and input.layer is not None:
        nonzero = weight.constant.bool().reshape(*blocks, -1).any(3).cpu().numpy()
        yield (
            input,
            _align_to_axis(np.ravel((used & nonzero).any(2 if transposed else 1)), axis, input),
        )


def _visit_linear(
    step: Step, live: LiveMask, input: Value, weight: Value, bias: Any = None
) -> Masks:
    return _visit_layer(live, input, weight, 1, False)


def _visit_matmul(step: Step, live: LiveMask, input: Value, other: Value) -> Masks:
    if len(other.shape) == 2:
        yield from _visit_layer(live, input, other, 1, True)


def _visit_convolution(
    transposed: bool, step: Step, live: LiveMask, input: Value, weight: Value, *_: Any, **__: Any
) -> Masks:
    in_channels = input.shape[1 - len(weight.shape)]
    out_channels = step.results[0].shape[1 - len(weight.shape)]
    groups = (out_channels if transposed else in_channels) // weight.shape[1]
    return _visit_layer(live, input, weight, groups, transposed)


def _visit_embedding(
    step: Step, live: LiveMask, input: Value, weight: Value, *_: Any, **__: Any
) -> Masks:
    yield weight, _get_live_units(live, live.ndim - 1, weight.shape[1])[None]


RULES: dict[Any, Callable[..., Masks]] = operations.index_by_function(
    {
        operations.POINTWISE: _visit_pointwise,
        "prelu div truediv itruediv masked_fill expand": _visit_pointwise,
        operations.COPIES: _visit_pointwise,
        operations.ARITHMETIC: _visit_arithmetic,
        "expand_as": _visit_expand_as,
        operations.DROPOUTS: _visit_dropout,
        "batch_norm instance_norm": _visit_channel_norm,
        "group_norm": _visit_group_norm,
        **{names: partial(_visit_pool, axes) for axes, names in operations.POOLS.items()},
        "interpolate": _visit_resize,
        "pad": _visit_pad,
        operations.REDUCTIONS: _visit_reduce,
        "view reshape flatten squeeze unsqueeze": _visit_reshape,
        "transpose": _visit_transpose,
        "t": _visit_reverse_axes,
        "permute": _visit_permute,
        "getitem": _visit_index,
        "cat concat concatenate": _visit_cat,
        "linear": _visit_linear,
        "matmul mm": _visit_matmul,
        "conv1d conv2d conv3d": partial(_visit_convolution, False),
        "conv_transpose1d conv_transpose2d conv_transpose3d": partial(_visit_convolution, True),
        "embedding": _visit_embedding,
    }
) | {Tensor.T.__get__: _visit_reverse_axes}  # type: ignore[attr-defined]
