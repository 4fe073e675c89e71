"""Categories of torch operations, shared by the liveness and channel propagation rules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Only those that map finite inputs to finite outputs; see liveness_rules.py.
POINTWISE = (
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus softsign sigmoid logsigmoid "
    "hardsigmoid hardswish tanh hardtanh threshold hardshrink softshrink tanhshrink clamp clip "
    "clamp_min clamp_max abs neg sin cos erf"
)
ARITHMETIC = "add radd iadd sub rsub isub mul rmul imul maximum minimum"
COPIES = "clone contiguous detach to type_as float double half bfloat16"
DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout"
REDUCTIONS = "mean sum amax amin max min"
POOLS = {
    n: f"avg_pool{n}d max_pool{n}d adaptive_avg_pool{n}d adaptive_max_pool{n}d" for n in (1, 2, 3)
}

_get_signature = functools.cache(inspect.signature)


def index_by_function[Rule](rules: dict[str, Rule]) -> dict[Any, Rule]:
    """Map each name in the keys to its torch function, method, in-place form and operator."""
    return {
        function: rule
        for names, rule in rules.items()
        for name in names.split()
        for namespace in (torch, Tensor, nn.functional)
        for form in (name, f"{name}_", f"__{name}__")
        if callable(function := getattr(namespace, form, None))
    }


def accepts_arguments(rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Return whether `rule` handles this overload of its operation."""
    try:
        _get_signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
