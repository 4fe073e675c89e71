"""Candidates' fitting problems, and each observation's loss under given heads."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.data.deduplication import SCRATCH_VALUES
from l1sel.data.losses import (
    compute_custom_losses,
    compute_records,
    compute_task_losses,
    get_record_width,
)
from l1sel.data.targets import Task


class Heads(NamedTuple):
    weight: Tensor  # (..., outputs, width)
    bias: Tensor  # (..., outputs)

    def at(self, index: object) -> "Heads":
        return Heads(self.weight[index], self.bias[index])  # type: ignore[index]

    def transpose(self) -> "Heads":
        """Swap the first two axes, such as folds and candidates."""
        return Heads(self.weight.transpose(0, 1), self.bias.transpose(0, 1))


@dataclass(frozen=True)
class ProblemBatch:
    """The fitting problems of m candidates on the same n observations, zero-padded in width."""

    features: Tensor  # (m, n, width)
    widths: np.ndarray  # (m,), before padding
    intercept: np.ndarray  # (m,): whether a bias is fitted
    mask: Tensor  # (m, outputs, width): the weights that may be nonzero
    original_head: Heads | None  # multiplied by `scale`
    scale: Tensor
    resolution: float  # a feature that varies by less, relative to its size, is constant
    output_dtype: torch.dtype
    output_builder: list[Callable[[Tensor], Any]]  # for the caller's loss, if there is one

    def __len__(self) -> int:
        return len(self.widths)

    def take(self, index: np.ndarray | list[int]) -> "ProblemBatch":
        if len(index) == len(self):
            return self
        indices = torch.as_tensor(index, device=self.features.device)
        return ProblemBatch(
            self.features.index_select(0, indices),
            self.widths[index],
            self.intercept[index],
            self.mask[indices],
            self.original_head and self.original_head.at(indices),
            self.scale[indices],
            self.resolution,
            self.output_dtype,
            self.output_builder and [self.output_builder[i] for i in index],
        )

    def split_by_width(self) -> list[Tensor]:
        """Return the unpadded features of each run of candidates of equal width."""
        stacks, start = [], 0
        for width, run in itertools.groupby(self.widths.tolist()):
            stop = start + len(list(run))
            stacks.append(self.features[start:stop, :, :width])
            start = stop
        return stacks

    def measure_heads(
        self,
        task: Task,
        features: Tensor,
        heads: Heads,
        y: Tensor,
        given_y: Tensor | None = None,
        with_predictions: bool = False,
    ) -> Tensor:
        """Return (m, h, 1, n) float64 losses under (m, h) `heads`, or records `with_predictions`.

        The outputs are first rounded to the model's precision. `given_y` is for the caller's loss.
        """
        is_rounded = self.output_dtype.itemsize < 4
        if task.kind == "regression" and not (is_rounded or task.loss):
            # Subtracting the targets' offset first keeps small errors on large targets exact.
            heads, y = Heads(heads.weight, heads.bias - y[0]), y - y[0]
        shape = *heads.bias.shape[:2], get_record_width(task) if with_predictions else 1, len(y)
        result = features.new_empty(shape, dtype=torch.float64)
        for batch, rows, z in iterate_logits(features, heads):
            z = z.to(self.output_dtype).to(z.dtype) if is_rounded else z
            if with_predictions:
                result[batch, :, :, rows] = compute_records(task, z, y[rows])
            elif task.loss is None:
                result[batch, :, 0, rows] = compute_task_losses(task, z, y[rows])
            if task.loss is not None:
                assert given_y is not None
                if task.outputs < task.fitted_outputs:
                    z = z[:, :, 1:] - z[:, :, :1]
                for m, h in np.ndindex(*z.shape[:2]):
                    output = self.output_builder[batch.start + m](z[m, h].T.to(self.output_dtype))
                    result[batch.start + m, h, 0, rows] = compute_custom_losses(
                        task, output, given_y[rows]
                    )
        return result


def iterate_logits(features: Tensor, heads: Heads) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield (m, h, outputs, n) logits in chunks, each after its slices of candidates and rows."""
    count, row_count, _ = features.shape
    shape = heads.bias.shape[1:]
    weight, bias = (part.to(features.dtype).flatten(1, 2) for part in heads)
    budget = SCRATCH_VALUES * (64 if features.is_cuda else 1) // shape.numel()
    row_step = max(1, min(row_count, max(budget, 256)))
    step = max(1, budget // row_step)
    for m in range(0, count, step):
        for row in range(0, row_count, row_step):
            batch, rows = slice(m, m + step), slice(row, row + row_step)
            z = torch.baddbmm(bias[batch, :, None], weight[batch], features[batch, rows].mT)
            yield batch, rows, z.unflatten(1, shape)
