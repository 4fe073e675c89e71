"""Addresses the entries of a config, also in its lists and nested configs."""

from collections.abc import Iterator
from typing import Any

ConfigPath = tuple[str | int, ...]  # attribute names, and perhaps a final list index


def walk_configs(config: Any, path: ConfigPath = ()) -> Iterator[tuple[ConfigPath, Any]]:
    """Yield `config` and its nested configs, such as `text_config`."""
    yield path, config
    for name, value in vars(config).items():
        if hasattr(value, "to_dict"):
            yield from walk_configs(value, (*path, name))


def walk_entries(config: Any) -> Iterator[tuple[ConfigPath, Any]]:
    """Yield every attribute, and every item of a list such as ResNet's `depths`."""
    for path, nested in walk_configs(config):
        for name, value in vars(nested).items():
            yield (*path, name), value
            if isinstance(value, list | tuple):
                yield from (((*path, name, index), item) for index, item in enumerate(value))


def get_entry(config: Any, path: ConfigPath) -> Any:
    for part in path:
        config = config[part] if isinstance(part, int) else getattr(config, part)
    return config


def set_entry(config: Any, path: ConfigPath, value: Any) -> None:
    parent = get_entry(config, path[:-1])
    if isinstance(last := path[-1], int):
        set_entry(config, path[:-1], type(parent)([*parent[:last], value, *parent[last + 1 :]]))
    else:
        vars(parent)[last] = value
