"""The public `lasso` and `multinomial`: they validate their arguments and build a Batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch
from l1sel.utils.arrays import (
    are_probabilities,
    as_class_labels,
    as_tensor,
    get_working_dtype,
    is_binary,
    normalize_probabilities,
    require_finite,
)
from l1sel.utils.context import isolate_torch_state

# Weights are indexed with 32 bits inside one problem.
MAX_HEAD_WEIGHTS = 2**30


@dataclass(frozen=True)
class Fits:
    """One fit for each problem, on the device of `x`."""

    weight: Tensor | list[Tensor]
    """(M, K, d), or a list of (K, d) if widths differ. float64 if `x` is, else float32."""
    bias: Tensor
    """(M, K); zeros without an intercept."""
    objective: Tensor
    """(M,): mean loss + penalty * sum |weight|."""
    gap: Tensor
    """(M,): the certificate, a bound on (objective - optimum) / objective."""
    converged: Tensor
    """(M,): whether `gap` is within the tolerance."""
    iterations: Tensor


@isolate_torch_state()
def lasso(
    x: Any,
    y: Any,
    penalty: float | Sequence[float] | Tensor,
    *,
    sample_weight: Any = None,
    intercept: bool = True,
    mask: Any = None,
    warm_start: Fits | tuple[Any, Any] | None = None,
    tolerance: float = 1e-5,
    max_iterations: int = 5000,
) -> Fits:
    """Minimise `mean ||y - W x - b||^2 + penalty * sum |W|` for each of M feature sets.

    Args:
        x: (M, n, d), or a list of (n, d) whose widths may differ.
        y: (n,) or (n, K), shared by all problems.
        penalty: one number, or one for each problem. scikit-learn's `alpha` is half of it.
        sample_weight: (n,), not negative. The mean over rows is then weighted, so an integer
            weight counts as that many copies of its row.
        intercept: whether to fit an unpenalised bias.
        mask: true where a weight may be nonzero; (K, d) for all problems, or one for each.
        warm_start: an earlier result, or `(weight, bias)`.
        tolerance: how far above the optimum the objective may be, relative to itself.
        max_iterations: the limit at which a fit is returned with `converged` false.
    """
    stacks, y = _prepare_inputs(x, y)
    if y.ndim > 2 or y.numel() == 0:
        raise ValueError(f"y must be (n,) or (n, K), not {tuple(y.shape)}")
    require_finite(y, "y")
    y = y.double().reshape(y.shape[0], -1)
    batch = Batch(stacks, y, False, y.shape[1], 0.0, bool(intercept))
    return _fit_batch(batch, penalty, sample_weight, mask, warm_start, tolerance, max_iterations)


@isolate_torch_state()
def multinomial(
    x: Any,
    y: Any,
    penalty: float | Sequence[float] | Tensor,
    *,
    sample_weight: Any = None,
    intercept: bool = True,
    mask: Any = None,
    classes: int | None = None,
    warm_start: Fits | tuple[Any, Any] | None = None,
    tolerance: float = 1e-5,
    max_iterations: int = 5000,
) -> Fits:
    """Minimise `mean -log softmax(W x + b)[y] + penalty * sum |W|` for each of M feature sets.

    `y` holds class labels, or one row of probabilities for each row. `classes` is K; by default the
    rows of `mask` or of `warm_start`, or else the largest label plus one. The other arguments are
    those of `lasso`.
    """
    stacks, y = _prepare_inputs(x, y)
    start_weight, _ = _unpack_warm_start(warm_start) if warm_start else (None, None)
    if y.ndim == 2 and are_probabilities(y):
        classes = classes or y.shape[1]
        y = y.byte().argmax(1) if is_binary(y) else normalize_probabilities(y)
    if y.ndim == 2 and y.shape[1] > 1:
        if y.shape[1] != classes or not are_probabilities(y):
            expected = "one label per row, or one-hot rows, or probabilities for all classes"
            raise ValueError(f"y must hold {expected}, not shape {tuple(y.shape)}")
    elif y.numel() != y.shape[0]:
        raise ValueError(f"y must hold one label per row, not shape {tuple(y.shape)}")
    else:
        classes = classes or _infer_class_count(mask) or _infer_class_count(start_weight)
        y = as_class_labels(y.reshape(-1), classes)
    batch = Batch(stacks, y, True, classes or max(2, int(y.max()) + 1), 0.0, bool(intercept))
    return _fit_batch(batch, penalty, sample_weight, mask, warm_start, tolerance, max_iterations)


def _prepare_inputs(x: Any, y: Any) -> tuple[list[Tensor], Tensor]:
    if isinstance(x, Sequence):
        stacks = [as_tensor(part, f"x[{index}]")[None] for index, part in enumerate(x)]
    else:
        stacks = [as_tensor(x, "x")]
    y = as_tensor(y, "y")
    if not stacks or stacks[0].shape[:1] == (0,):
        raise ValueError("x holds no problems: its length is 0")
    if y.ndim == 0 or y.shape[0] == 0:
        raise ValueError(f"y has no rows: its shape is {tuple(y.shape)}")
    dtype, device = get_working_dtype(*(stack.dtype for stack in stacks)), stacks[0].device
    for index, stack in enumerate(stacks):
        shape = stack.shape
        if len(shape) != 3 or shape[2] == 0:
            actual = f"x[{index}] is {tuple(shape[1:])}"
            raise ValueError(f"x must be (M, n, d) or a list of (n, d) with d > 0, but {actual}")
        if shape[1] != y.shape[0]:
            raise ValueError(f"lengths differ: x[{index}] has {shape[1]} rows and y has {len(y)}")
        if stack.device != device:
            raise ValueError(f"x[{index}] is on {stack.device} and x[0] on {device}")
        if stack.dtype != dtype or stack.stride(2) != 1:
            stacks[index] = stack.new_empty(shape, dtype=dtype).copy_(stack)
    return stacks, y.to(device)


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and hasattr(value[0], "shape")


def _infer_class_count(heads: Any) -> int | None:
    shape = np.shape(heads[0] if _is_list_of_arrays(heads) else heads)
    return shape[-2] if len(shape) >= 2 and shape[-2] > 1 else None


def _pad_heads(heads: Any, name: str, batch: Batch, widths: list[int]) -> Tensor:
    """Expand one (K, d) array, or one for each problem, to (M, K, max_width)."""
    size, outputs, max_width = len(widths), batch.outputs, max(widths)
    try:
        if not _is_list_of_arrays(heads):
            heads = as_tensor(heads, name)
            if outputs == 1 and heads.ndim == 2:
                heads = heads[:, None]
            if min(widths) != max_width:
                raise ValueError(f"widths {sorted(set(widths))} differ, so {name} must be a list")
            return heads.to(batch.y.device).expand(size, outputs, max_width)
        if len(heads) != size:
            raise ValueError(f"{name} has {len(heads)} entries for {size} problems")
        padded = torch.zeros(size, outputs, max_width, dtype=torch.float64, device=batch.y.device)
        for destination, head, width in zip(padded, heads, widths, strict=True):
            destination[:, :width] = as_tensor(head, name).expand(outputs, width)
        return padded
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{name} must be ({outputs}, d) for each problem: {error}") from None


def _fit_batch(
    batch: Batch,
    penalty: Any,
    sample_weight: Any,
    mask: Any,
    warm_start: Fits | tuple[Any, Any] | None,
    tolerance: float,
    max_iterations: int,
) -> Fits:
    widths = [width for stack in batch.stacks for width in [stack.shape[2]] * len(stack)]
    if batch.outputs * (max(widths) + 8) > MAX_HEAD_WEIGHTS:
        raise ValueError(f"a head of {batch.outputs} x {max(widths)} has over 2**30 weights")
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance!r}")
    if max_iterations < 1:
        raise ValueError(f"max_iterations must be at least 1, not {max_iterations!r}")
    batch.tolerance, batch.max_iterations = float(tolerance), min(int(max_iterations), 2**31 - 1)
    batch.penalty = np.asarray(penalty.tolist() if isinstance(penalty, Tensor) else penalty, float)
    if batch.penalty.shape not in [(), (len(widths),)]:
        raise ValueError(f"penalty must be one number or {len(widths)}, not {batch.penalty.shape}")
    if not 0 <= batch.penalty.min() <= batch.penalty.max() < math.inf:
        raise ValueError(f"penalty must be finite and not negative, not {penalty}")
    if sample_weight is not None:
        batch.row_weights = _check_weights(sample_weight, batch.y)
    if mask is not None:
        batch.mask = _pad_heads(mask, "mask", batch, widths) != 0
    if warm_start is not None:
        batch.start = _prepare_start(warm_start, batch, widths)

    solution = solve_batch(batch)
    finite = np.isfinite(solution.objective.cpu().numpy())
    if not finite.all():
        raise ValueError(f"x[{finite.argmin()}] has NaN or infinite values")
    dtype = batch.stacks[0].dtype
    weight = solution.weight.to(dtype)
    ragged = min(widths) != max(widths)
    return Fits(
        [w[:, :d].contiguous() for w, d in zip(weight, widths, strict=True)] if ragged else weight,
        solution.bias.to(dtype),
        solution.objective,
        solution.gap,
        solution.gap <= tolerance,
        solution.iterations.long(),
    )


def _check_weights(sample_weight: Any, y: Tensor) -> Tensor:
    weights = as_tensor(sample_weight, "sample_weight").to(y.device, torch.float64)
    if weights.shape != y.shape[:1]:
        raise ValueError(f"sample_weight must be ({len(y)},), not {tuple(weights.shape)}")
    require_finite(weights, "sample_weight")
    if weights.min() < 0 or weights.max() == 0:
        actual = f"the range is {weights.min():g} to {weights.max():g}"
        raise ValueError(f"sample_weight must not be negative or all zero, but {actual}")
    return weights


def _unpack_warm_start(start: Fits | tuple[Any, Any]) -> tuple[Any, Any]:
    return (start.weight, start.bias) if isinstance(start, Fits) else start


def _prepare_start(start: Any, batch: Batch, widths: list[int]) -> tuple[Tensor, Tensor]:
    weight, bias = _unpack_warm_start(start)
    weight = _pad_heads(weight, "warm_start's weight", batch, widths)
    bias = torch.zeros(1) if bias is None else as_tensor(bias, "warm_start's bias")
    shape = (len(widths), batch.outputs)
    if bias.shape not in [(1,), (batch.outputs,), shape]:
        raise ValueError(f"warm_start's bias must be {shape}, not {tuple(bias.shape)}")
    require_finite(weight, "warm_start's weight")
    require_finite(bias, "warm_start's bias")
    return weight, bias
