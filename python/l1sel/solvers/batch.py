"""A batch of problems, with the field names and memory layout of csrc/core/batch.h."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PROBLEM_FIELDS = "x", "stride", "width", "rows", "count", "intercept", "row_weights"
PROBLEM_DTYPE = np.dtype([(name, np.int64) for name in PROBLEM_FIELDS])


class RowSet(NamedTuple):
    """The rows that one problem is fitted on, as the solvers read them."""

    rows: Tensor | None  # None for all
    weights: Tensor | None  # of those rows, positive and with a mean of 1; None if all are equal

    def select_rows(self, values: Tensor, dim: int = 0) -> Tensor:
        return values if self.rows is None else values.index_select(dim, self.rows)


class Solution(NamedTuple):
    """All in float64. The objective is NaN where the features are not finite."""

    weight: Tensor
    bias: Tensor
    objective: Tensor
    gap: Tensor
    iterations: Tensor

    @property
    def heads(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.bias


@dataclass
class Batch:
    """Every candidate, fitted on every set of rows; problems are ordered by row set first.

    Heads of all widths share (problems, outputs, max_width) tensors, padded with zeros.
    """

    stacks: Sequence[Tensor]  # each (candidates, n, width), contiguous in the last axis
    y: Tensor  # int64 (n,) labels; or float64 (n, outputs) probabilities or real targets
    softmax: bool  # or else the squared loss
    outputs: int
    penalty: float | np.ndarray
    intercept: bool | np.ndarray  # for each candidate
    row_sets: Sequence[Tensor | None] = (None,)
    mask: Tensor | None = None
    start: tuple[Tensor, Tensor] | None = None
    resolution: float = 0.0  # if positive, standardise; see batch.h
    tolerance: float | np.ndarray = 1e-5
    max_iterations: int = 5000
    verify: bool = True  # on a GPU, have a separate kernel recompute the certificates
    factors: Tensor | None = None  # (problems, max_width), on each feature's penalty
    pull: float | np.ndarray = 0.0  # towards the anchor; see batch.h
    anchor: tuple[Tensor, Tensor] | None = None  # for each candidate; also the default start
    width: int = 0  # of the heads, if that is more than the widest problem's
    # float64 (n,), not negative, indexed like y. Losses and standardisation use weighted means.
    row_weights: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.row_sets) * sum(stack.shape[0] for stack in self.stacks)

    @property
    def max_width(self) -> int:
        return max(self.width, *(stack.shape[2] for stack in self.stacks))

    def require_layout(self) -> None:
        """Validate the tensors: the extensions get raw addresses, and cannot check them."""
        y, dtype = self.y, self.stacks[0].dtype
        labels = self.softmax and y.dtype == torch.int64 and y.ndim == 1
        if not labels and (y.dtype != torch.float64 or y.shape[1:] != (self.outputs,)):
            raise TypeError(f"y must be int64 labels or float64 (n, outputs), not {_describe(y)}")
        for x in self.stacks:
            if x.dtype != dtype or dtype not in (torch.float32, torch.float64):
                raise TypeError(f"features must be all float32 or all float64, not {_describe(x)}")
            if x.ndim != 3 or x.shape[1] != len(y) or (x.stride(2) != 1 and x.shape[2] > 1):
                raise TypeError(f"features must be {len(y)} contiguous rows, not {_describe(x)}")
        row_sets = [rows for rows in self.row_sets if rows is not None]
        for rows in row_sets:
            if rows.dtype != torch.int64 or rows.ndim != 1 or not rows.is_contiguous():
                raise TypeError(f"a row set must be a contiguous int64 list, not {_describe(rows)}")
            if not len(rows):
                raise ValueError("row_sets holds a tensor of length 0")
        if self.row_weights is not None and self.row_weights.shape != y.shape[:1]:
            raise TypeError(f"row_weights must be ({len(y)},), not {_describe(self.row_weights)}")
        others = [self.mask, self.factors, self.row_weights, *(self.anchor or ())]
        for tensor in *self.stacks, *row_sets, *others:
            if tensor is not None and tensor.device != y.device:
                raise TypeError(f"a batch on {y.device} holds {_describe(tensor)}")

    def allocate_solution(self) -> Solution:
        shape = (self.size, self.outputs, self.max_width)
        weight = torch.zeros(shape, dtype=torch.float64, device=self.y.device)
        return Solution(weight, weight.new_zeros(shape[:2]), *weight.new_zeros((self.size, 3)).T)

    def build_row_sets(self) -> list[RowSet]:
        """Return the row sets with their weights, without the rows of weight zero."""
        return [self._build_row_set(rows) for rows in self.row_sets]

    def _build_row_set(self, rows: Tensor | None) -> RowSet:
        if self.row_weights is None:
            return RowSet(rows, None)
        weights = self.row_weights if rows is None else self.row_weights[rows]
        low, high = torch.stack(weights.aminmax()).tolist()
        if not 0 <= low <= high < math.inf or high == 0:
            raise ValueError(f"row_weights must be finite, >= 0 and not all 0: got {low} to {high}")
        if low == 0:
            kept = weights.nonzero()[:, 0]
            return self._build_row_set(kept if rows is None else rows[kept])
        if low == high:
            return RowSet(rows, None)
        weights = weights.double() / high
        return RowSet(rows, weights / weights.mean())

    def build_table(self, row_sets: Sequence[RowSet]) -> np.ndarray:
        """Return an array with one `Problem` struct of batch.h for each problem."""
        addresses, strides, widths, steps, counts = np.array(
            [(x.data_ptr(), x.stride(1), x.shape[2], x.stride(0), len(x)) for x in self.stacks]
        ).T
        index_in_stack = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        offsets = index_in_stack * steps.repeat(counts) * self.stacks[0].element_size()
        table = np.empty((len(row_sets), len(offsets)), PROBLEM_DTYPE)
        table["x"], table["intercept"] = addresses.repeat(counts) + offsets, self.intercept
        table["stride"], table["width"] = strides.repeat(counts), widths.repeat(counts)
        for problems, (rows, weights) in zip(table, row_sets, strict=True):
            problems["rows"], problems["row_weights"] = _get_address(rows), _get_address(weights)
            problems["count"] = len(self.y if rows is None else rows)
        return table.reshape(-1).view(np.int64)


def _get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}, strides {tensor.stride()}, on {tensor.device}"


class NativeCall:
    """The arguments of an extension call. Keeps alive every tensor whose address it passes."""

    def __init__(self, batch: Batch, verify: bool = False) -> None:
        batch.require_layout()
        size, device = batch.size, batch.y.device
        outputs, width = batch.outputs, batch.max_width
        self.solution = batch.allocate_solution()
        self.solution.gap.fill_(math.inf)
        weight, bias = self.solution.heads
        count = size // len(batch.row_sets)
        if batch.start is not None:
            for part, start in zip((weight, bias), batch.start, strict=True):
                part.copy_(start)
        elif batch.anchor is not None:
            for part, anchor in zip((weight, bias), batch.anchor, strict=True):
                part.unflatten(0, (-1, count)).copy_(anchor)
        self.row_sets = batch.build_row_sets()
        self.table = batch.build_table(self.row_sets)
        has_labels = batch.y.dtype == torch.int64
        scalars = np.empty((3, size))
        scalars[0], scalars[1], scalars[2] = batch.penalty, batch.pull, batch.tolerance
        penalty, pull, self.tolerance = torch.from_numpy(scalars).to(device)
        anchor_weight, anchor_bias = batch.anchor or (None, None)

        def to_layout(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor | None:
            return None if tensor is None else tensor.to(dtype).expand(shape).contiguous()

        self.tensors = {
            "problems": torch.from_numpy(self.table).to(device),
            "penalty": penalty,
            "pull": pull,
            "tolerance": self.tolerance,
            "mask": to_layout(batch.mask, torch.bool, size, outputs, width),
            "factors": to_layout(batch.factors, torch.float64, size, width),
            "anchor_weight": to_layout(anchor_weight, torch.float64, count, outputs, width),
            "anchor_bias": to_layout(anchor_bias, torch.float64, count, outputs),
            "labels": batch.y.contiguous() if has_labels else None,
            "targets": None if has_labels else batch.y.contiguous(),
            "weight": weight,
            "bias": bias,
            "outcomes": self.solution.objective,  # the first column of three
            "unrounded": weight.new_zeros((size, outputs, width + 1)) if verify else None,
            "verified": weight.new_zeros(size, dtype=torch.bool) if verify else None,
        }
        self.fields: dict[str, int | float] = {
            **{name: _get_address(tensor) for name, tensor in self.tensors.items()},
            "size": size,
            "softmax": batch.softmax,
            "outputs": outputs,
            "max_width": width,
            "doubles": batch.stacks[0].dtype == torch.float64,
            "resolution": batch.resolution,
            "max_iterations": batch.max_iterations,
            "warm": batch.start is not None or batch.anchor is not None,
            "anchors": count,
        }

    def count_uncertified(self) -> int:
        return len(self.tolerance) - int((self.solution.gap <= self.tolerance).sum())
