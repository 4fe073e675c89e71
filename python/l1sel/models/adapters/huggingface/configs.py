"""Reads and copies the config objects that a model's modules hold."""

import copy
from typing import Any

from torch import nn

from l1sel.models.scalars import SCALAR_TYPES

SOURCE_KEYS = ("name_or_path", "_name_or_path")  # where a model and its config record their source


def get_config(module: nn.Module) -> Any:
    """Return the transformers config that `module` itself holds, or None."""
    config = vars(module).get("config")
    return config if hasattr(type(config), "model_type") else None


def is_config_attribute(name: str, value: Any) -> bool:
    return name.endswith("config") and hasattr(value, "to_dict")


def get_source(model: Any) -> str:
    """Return the directory or hub name that holds the tokenizer of `model`; empty if unknown."""
    return str(model.config.name_or_path or "")


def set_source(model: Any, source: str) -> None:
    """Set the result of `get_source`, on a private copy of the config."""
    shared, private = model.config, copy.deepcopy(model.config)
    private.name_or_path = source
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = private


def get_max_positions(model: nn.Module) -> int | None:
    """Return the config's upper bound on the sequence length, or None if it has none."""
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    return positions if isinstance(positions, int) and positions > 0 else None


def copy_attention_implementation(source: Any, destination: Any) -> None:
    """Copy the choice of attention kernel between models. A config.json does not store it."""
    destination.config._attn_implementation = source.config._attn_implementation


def copy_configs(model: nn.Module) -> None:
    """Give a cloned `model` private configuration objects. Modules that shared one still do."""
    states = [vars(module) for module in model.modules()]
    # A configuration may refer to layers, which must not be duplicated.
    memo: dict[int, Any] = {id(module): module for module in model.modules()}
    for state in states:
        for name, value in state.items():
            if not name.endswith("config") or type(value) in SCALAR_TYPES or id(value) in memo:
                continue
            try:
                copy.deepcopy(value, trial_memo := dict(memo))
            except (TypeError, RuntimeError):  # it holds a lock, a file or an activation
                memo[id(value)] = copy.copy(value)
            else:
                memo = trial_memo
    for state in states:
        state.update({name: memo[id(value)] for name, value in state.items() if id(value) in memo})


def get_size_entries(config: Any) -> dict[str, Any]:
    """Return the public integers and lists of scalars, which include the depth and layer types."""
    entries = {k: list(v) if type(v) is tuple else v for k, v in vars(config).items()}
    return {
        key: value
        for key, value in entries.items()
        if not key.startswith("_")
        and (type(value) is int or (type(value) is list and {*map(type, value)} <= SCALAR_TYPES))
    }


def restore_size_entries(model: nn.Module, entries: dict[str, dict[str, Any]]) -> None:
    """Give `model` copies of its configs, updated from `entries`, which is keyed by module name."""
    memo: dict[int, Any] = {}  # modules that shared a config share its copy
    for name, module in list(model.named_modules()):
        if (config := get_config(module)) is not None:
            module.config = config = copy.deepcopy(config, memo)
            for key, old in get_size_entries(config).items():
                new = entries.get(name, {}).get(key)
                if type(new) is type(old) and new != old:
                    vars(config)[key] = new
