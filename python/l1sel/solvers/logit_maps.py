"""The linear map from a head to logits, for all (row, class) pairs or for a subset of them."""

import warnings
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


class LogitMap(Protocol):
    """`x` is (n, columns) and a head (outputs, columns). Logits are (n, slots), one class each."""

    def multiply(self, x: Tensor, head: Tensor, out: Tensor) -> Tensor:
        """Write the logits of `head` to `out`, and return it."""

    def multiply_transposed(self, x: Tensor, values: Tensor, out: Tensor) -> Tensor:
        """Return each class's sum of the rows of `x`, weighted by `values`. May write to `out`."""


class DenseLogitMap:
    """Slot k of each row is class k."""

    def multiply(self, x: Tensor, head: Tensor, out: Tensor) -> Tensor:
        return torch.mm(x, head.T, out=out)

    def multiply_transposed(self, x: Tensor, values: Tensor, out: Tensor) -> Tensor:
        return torch.mm(values.T, x, out=out)


class SparseLogitMap:
    """A row's classes that are true in `active` (n, outputs) fill its slots from 1 on.

    Slot 0 and the padding after a row's classes have a logit of 0.
    """

    def __init__(self, active: Tensor, dtype: torch.dtype) -> None:
        row_count, outputs = active.shape
        rows, classes = active.nonzero().T.contiguous()
        indices = torch.arange(max(len(rows), row_count + 1, outputs), device=active.device)
        row_starts = torch.searchsorted(rows, indices[: row_count + 1])
        self._slot_count = int(row_starts.diff().max()) + 1
        slots = 1 + indices[: len(rows)] - row_starts[rows]
        # Flat indices of the active pairs, into (n, outputs) and into (n, slots).
        self.pair_indices = rows * outputs + classes
        self.slot_indices = rows * self._slot_count + slots
        sorted_classes, order = classes.sort(stable=True)
        self._class_starts = torch.searchsorted(sorted_classes, indices[:outputs])
        self._rows_by_class, self._slots_by_class = rows[order], self.slot_indices[order]
        zeros = torch.zeros_like(rows, dtype=dtype)
        with warnings.catch_warnings(action="ignore"):  # torch warns that CSR tensors are in beta
            self._pattern = torch.sparse_csr_tensor(
                row_starts, classes, zeros, active.shape, check_invariants=False
            )

    def multiply(self, x: Tensor, head: Tensor, out: Tensor) -> Tensor:
        logits = torch.sparse.sampled_addmm(self._pattern, x, head.T).values()
        return put_values(out.zero_(), self.slot_indices, logits)

    def multiply_transposed(self, x: Tensor, values: Tensor, out: Tensor) -> Tensor:
        weights = values.take(self._slots_by_class)
        return embedding_bag(
            self._rows_by_class, x, self._class_starts, mode="sum", per_sample_weights=weights
        )

    def extract_slots(self, values: Tensor) -> Tensor:
        """Move the active pairs of `values` (n, outputs) to slots, and sum the rest in slot 0.

        `values` is left with zeros at the active pairs. The padding is zero.
        """
        extracted = values.take(self.pair_indices)
        slots = values.new_zeros(len(values), self._slot_count)
        slots[:, 0] = put_values(values, self.pair_indices, 0).sum(1)
        return put_values(slots, self.slot_indices, extracted)


def put_values(tensor: Tensor, flat_indices: Tensor, values: Tensor | float) -> Tensor:
    """Write `values` to `tensor`, and return it. `Tensor.put_` raises in deterministic mode."""
    tensor.view(-1)[flat_indices] = values
    return tensor
