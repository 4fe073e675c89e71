"""Identifies models that differ only in the values of their tensors."""

from collections.abc import Hashable
from typing import Any

from torch import nn

from l1sel.models.adapters.huggingface.configs import SOURCE_KEYS, is_config_attribute
from l1sel.models.origin import ORIGIN_ATTRIBUTE
from l1sel.models.scalars import SCALAR_TYPES

_TENSOR_TABLES = ("_parameters", "_buffers")
_SKIPPED = frozenset([*_TENSOR_TABLES, *SOURCE_KEYS, "_modules", ORIGIN_ATTRIBUTE])


class _IdentityKey:
    """Compares `value` by identity, and keeps it alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityKey) and other.value is self.value


def _make_key(value: Any) -> Hashable:
    """Return a key that compares scalars and containers by value, and the rest by identity."""
    if type(value) in SCALAR_TYPES:
        return value
    if type(value) is dict:
        return tuple(
            (key, _make_key(item)) for key, item in value.items() if key not in SOURCE_KEYS
        )
    if type(value) in (tuple, list, set):
        return (frozenset if type(value) is set else tuple)(map(_make_key, value))
    return _IdentityKey(value)


def get_architecture_key(model: nn.Module) -> Hashable:
    """Return a key that is equal for two models only if they can share a `ModelLayout`."""
    parts: list[Any] = []
    for name, module in model.named_modules():
        state = vars(module)
        parts += name, type(module), tuple(state["_modules"])
        for key, value in state.items():
            if key in _SKIPPED or (isinstance(value, dict | set) and not value):
                continue
            if type(value) in SCALAR_TYPES:
                parts += key, value
            elif is_config_attribute(key, value):
                # Each Hugging Face model has its own, which its layers share.
                parts += key, None if name else _make_key(value.to_dict())
            else:
                parts += key, _make_key(value)
        for group in _TENSOR_TABLES:
            parts += [(key, t.shape, t.dtype) for key, t in state[group].items() if t is not None]
    return tuple(parts)
