"""Compares the outputs of a written model with those of the model in memory."""

from torch import Tensor

from l1sel.models.head import is_close


def outputs_match(actual: list[Tensor], expected: list[Tensor]) -> bool:
    """Return whether all pairs are equal up to rounding, with the same non-finite values."""
    return len(actual) == len(expected) and all(map(_tensors_match, actual, expected))


def _tensors_match(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual = actual.to(expected.device)
    identical = (actual == expected) | (actual.isnan() & expected.isnan())
    if identical.all():
        return True
    ignored = identical & ~expected.isfinite()
    return expected.is_floating_point() and is_close(
        actual.masked_fill(ignored, 0), expected.masked_fill(ignored, 0)
    )
