"""Converts arrays to tensors, and validates their values."""

import math
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def get_compute_device(device: torch.device) -> torch.device:
    """Return `device`, or the CPU for MPS, which lacks the float64 that fits and losses need."""
    return torch.device("cpu") if device.type == "mps" else device


def as_tensor(value: Any, name: str) -> Tensor:
    """View `value` as a tensor, copying only where torch cannot share its memory."""
    if isinstance(value, Tensor):
        value = value.detach() if value.requires_grad else value
        return value if get_compute_device(value.device) == value.device else value.cpu()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not dtype {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)  # torch has few operations on these
    if not array.dtype.isnative or any(s < 0 or s % array.itemsize for s in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        # l1sel never writes to the array, and a memory-mapped array must not be copied.
        array = np.asarray(_WritableView(array))
    return torch.from_numpy(array)


class _WritableView:
    def __init__(self, array: np.ndarray) -> None:
        self.base = array
        self.__array_interface__ = {**array.__array_interface__, "data": (array.ctypes.data, False)}


def get_working_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """Return the dtype in which features of `dtypes` are stored and fitted."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


def as_class_labels(y: Tensor, classes: int | None) -> Tensor:
    """Return `y` as int64. Raise ValueError unless it holds integers in [0, `classes`)."""
    if y.is_floating_point() and not torch.equal(y, y.round()):
        raise ValueError("class labels must be whole numbers, and y has fractions or NaN")
    labels = y.long()
    low, high = (int(end) for end in labels.aminmax())
    if low < 0 or (classes is not None and high >= classes):
        allowed = "0 or more" if classes is None else f"0 to {classes - 1}"
        raise ValueError(f"labels out of range: y runs from {low} to {high}, not {allowed}")
    return labels


def is_binary(y: Tensor) -> bool:
    return y.dtype == torch.bool or bool(((y == 0) | (y == 1)).all())


def are_probabilities(y: Tensor) -> bool:
    """Return whether `y` is a probability distribution along its last axis."""
    # The tolerance covers the rounding of half precision, or of a few printed digits.
    tolerance = 1e-2 if y.element_size() < 4 else 2e-3
    return y.shape[-1] > 1 and bool((y >= 0).all() & ((y.sum(-1) - 1).abs() <= tolerance).all())


def normalize_probabilities(probabilities: Tensor) -> Tensor:
    return probabilities / probabilities.sum(-1, keepdim=True, dtype=torch.float64)


def compute_loss_scale(y: Tensor, classifies: bool) -> float:
    """Return the mean variance of (n, outputs) regression targets; 1 if constant or classes."""
    return 1.0 if classifies else float(y.var(0, correction=0).mean()) or 1.0


def are_slices_finite(values: Tensor) -> list[bool]:
    """Return whether each slice of `values` along the first axis is finite."""
    # A sum is the fastest test, but finite values can overflow it.
    totals = values.sum(tuple(range(1, values.ndim))).tolist()
    return [math.isfinite(t) or bool(values[i].isfinite().all()) for i, t in enumerate(totals)]


def require_finite(values: Tensor, name: str) -> None:
    if not are_slices_finite(torch.atleast_1d(values)[None])[0]:
        raise ValueError(f"{name} has NaN or infinite values")


def create_permutation(length: int, seed: int) -> Tensor:
    if not isinstance(seed, Integral):
        raise ValueError(f"seed must be a whole number, not {seed!r}")
    return torch.randperm(length, generator=torch.Generator().manual_seed(int(seed)))
