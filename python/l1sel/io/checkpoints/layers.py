"""A record of a model's layers, saved in the metadata of its safetensors file.

Shapes do not say how many heads a narrowed attention layer has, or which block was dropped.
"""

import enum
import functools
import hashlib
import json
import types
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn

from l1sel.models.adapters.huggingface.configs import get_config, get_size_entries
from l1sel.models.origin import ORIGIN_ATTRIBUTE
from l1sel.models.scalars import SCALAR_TYPES

# The keys of the metadata. Version 0.3.0 wrote only the first.
LAYERS_KEY = "l1sel.layers"
DIGESTS_KEY = "l1sel.digests"
CONFIGS_KEY = "l1sel.configs"

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_EMPTY_CELL = types.CellType()


@dataclass
class LayerRecord:
    """Each field is keyed by module name. All are empty for a file that l1sel did not write."""

    # The module's class name, and its numeric settings, which are restored.
    layers: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    # Its other attributes, which only identify a block. A string may hold a path of the user's.
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    # The integers and lists of its Hugging Face config, among which are the depth and layer types.
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_metadata(self) -> dict[str, str]:
        parts = {LAYERS_KEY: self.layers, DIGESTS_KEY: self.digests, CONFIGS_KEY: self.configs}
        return {key: json.dumps(part, separators=(",", ":")) for key, part in parts.items()}


def record_layers(model: nn.Module) -> LayerRecord:
    record, config_ids = LayerRecord(), set()
    for name, module in model.named_modules(remove_duplicate=False):
        record.layers[name] = type(module).__name__, _get_settings(module)
        if digests := _digest_attributes(module):
            record.digests[name] = digests
        if (config := get_config(module)) is not None and id(config) not in config_ids:
            config_ids.add(id(config))
            record.configs[name] = get_size_entries(config)
    return record


def parse_record(metadata: dict[str, str]) -> LayerRecord:
    try:
        layers, digests, configs = (
            json.loads(metadata.get(key, "{}")) for key in (LAYERS_KEY, DIGESTS_KEY, CONFIGS_KEY)
        )
        return LayerRecord(
            {name: (class_name, dict(settings)) for name, (class_name, settings) in layers.items()},
            {name: dict(each) for name, each in digests.items()},
            {name: dict(each) for name, each in configs.items()},
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"the layer record in the file's metadata is damaged ({error})") from error


def restore_settings(model: nn.Module, record: LayerRecord) -> set[str]:
    """Set the recorded numeric attributes. Return the names of the modules that were recorded."""
    restored = set()
    for name, module in model.named_modules():
        class_name, settings = record.layers.get(name, (None, {}))
        if class_name == type(module).__name__:
            for setting, old in _get_settings(module).items():
                if _is_size(new := settings.get(setting)) and old != new:
                    sequence_type = type(getattr(module, setting))
                    setattr(module, setting, sequence_type(new) if isinstance(old, list) else new)
            restored.add(name)
    return restored


def _is_size(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(type(each) is int for each in value)
    return type(value) in (int, float)


def _get_settings(module: nn.Module) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in vars(module).items()
        if _is_size(value) and not name.startswith("_")
    }


def _digest_attributes(module: nn.Module) -> dict[str, str]:
    """Digest all that neither the state dict nor the numeric settings hold."""
    excluded = {*_MODULE_INTERNALS, *_get_settings(module), "config", ORIGIN_ATTRIBUTE}
    attributes = {name: value for name, value in vars(module).items() if name not in excluded}
    attributes |= {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    return {
        name: _compute_digest(repr(_describe_value(attributes[name])))
        for name in sorted(attributes)
    }


def _compute_digest(content: str | bytes) -> str:
    encoded = content.encode(errors="replace") if isinstance(content, str) else content
    return hashlib.blake2s(encoded, digest_size=4).hexdigest()


def _describe_value(value: Any, depth: int = 3) -> Any:
    """Return a description of `value` that is the same in every process and on every device."""
    if isinstance(value, (*SCALAR_TYPES, enum.Enum, slice, range, np.generic)):
        return value
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _compute_digest(value.tobytes())
    if type(value) is Tensor and not (value.is_meta or value.is_quantized or value.is_complex()):
        return _compute_digest(value.detach().to_dense().cpu().float().numpy().tobytes())
    name = getattr(value, "__qualname__", type(value).__qualname__)
    parts: Any = ()
    if isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, dict):
        parts = [part for item in value.items() for part in item]
    elif isinstance(value, functools.partial):
        parts = value.func, *value.args, value.keywords
    elif isinstance(value, types.FunctionType):  # lambdas share one name
        code, cells = value.__code__, value.__closure__ or ()
        closure = [cell.cell_contents for cell in cells if cell != _EMPTY_CELL]
        parts = code.co_names, code.co_consts, value.__defaults__, *closure
    elif not isinstance(value, nn.Module | Tensor | type | types.ModuleType):
        parts = getattr(value, "__dict__", {}).values()
    return name, [_describe_value(part, depth - 1) for part in parts] if depth else None
