"""Reads the signatures of user code."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, even if its annotations use undefined names.

    Since Python 3.14, `inspect.signature` evaluates annotations by default, which raises NameError
    for a name that is imported only under `TYPE_CHECKING`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    return inspect.signature(function).parameters
