"""Separates a candidate's errors, which are recorded, from l1sel's own, which are raised.

The innermost enclosing `wrap_candidate_errors` or `propagate_library_errors` block decides which.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from l1sel.data.rows import Inputs, call_model
from l1sel.utils.limits import is_out_of_memory

_LIBRARY_ERROR_FLAG = "_raised_by_l1sel"


class CandidateError(ValueError):
    """One candidate failed. The run continues with the others."""


class HeadError(CandidateError):
    """No layer of the model can be refitted as its head."""


@contextmanager
def wrap_candidate_errors() -> Iterator[None]:
    """Convert any error from the user's model or file to a CandidateError.

    Out-of-memory errors and errors from a nested `propagate_library_errors` block are unchanged.
    """
    try:
        yield
    except CandidateError:
        raise
    except Exception as error:
        if is_out_of_memory(error) or _LIBRARY_ERROR_FLAG in vars(error):
            raise
        message = str(error) if isinstance(error, ValueError) else ""
        raise CandidateError(message or f"{type(error).__name__}: {error}") from error


@contextmanager
def propagate_library_errors() -> Iterator[None]:
    """Mark l1sel's own code that runs inside `wrap_candidate_errors`.

    Only an explicit CandidateError from this block fails the candidate.
    """
    try:
        yield
    except Exception as error:
        vars(error)[_LIBRARY_ERROR_FLAG] = True
        raise


def call_candidate(model: nn.Module, inputs: Inputs) -> Any:
    """Run `model` on `inputs`. Raise CandidateError if its forward pass fails."""
    with wrap_candidate_errors():
        return call_model(model, inputs)
