"""Classifies a model's tensors, and unpacks the quantised and sparse ones."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor

_SPARSE_LAYOUTS = frozenset(
    [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
)


def unpack_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the dense tensors that make up a packed, quantised or sparse `value`."""
    if isinstance(value, torch.ScriptObject):
        yield from unpack_tensors(value.__getstate__())
    elif isinstance(value, tuple | list):
        for item in value:
            yield from unpack_tensors(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from unpack_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, Tensor):
        if value.layout == torch.sparse_coo:
            yield from (value._indices(), value._values())
        elif value.layout in (torch.sparse_csr, torch.sparse_bsr):
            yield from (value.crow_indices(), value.col_indices(), value.values())
        elif value.layout in (torch.sparse_csc, torch.sparse_bsc):
            yield from (value.ccol_indices(), value.row_indices(), value.values())
        else:
            yield value


def is_sparse(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return tensor is not None and tensor.layout in _SPARSE_LAYOUTS


def get_sparse_values(tensor: Tensor) -> Tensor:
    """Return the stored values of a sparse tensor, with duplicate COO entries summed."""
    return (tensor.coalesce() if tensor.layout == torch.sparse_coo else tensor).values()


def is_layer_weight(name: str, parameter: Tensor) -> bool:
    """Return whether a parameter outside embedding and normalisation layers multiplies its inputs.

    It is named as a weight, or is a stack of matrices, as the experts of a mixture are. Position
    tables and class tokens also have three axes, but one of those has size 1.
    """
    if "weight" in name.rpartition(".")[2]:
        return parameter.ndim > 1
    return parameter.ndim == 3 and min(parameter.shape) > 1 and not is_additive(name)


def is_additive(name: str) -> bool:
    """Return whether a parameter is named as a bias or a table, which is added to activations."""
    return re.search("bias|emb|pos|token", name.rpartition(".")[2]) is not None
