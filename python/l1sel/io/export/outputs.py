"""Chooses the outputs of an exported model, and their names."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from l1sel.graph.graph import collect_tensors
from l1sel.models.adapters.huggingface.outputs import find_kv_caches


def simplify_output(output: Any) -> Any:
    """Return only tensors, tuples and dicts: loading another class would need its import."""
    fields = _list_fields(output)
    tensors = collect_tensors(list(fields.values()))
    if type(output) is not dict and len(tensors) == 1:
        return tensors[0]
    if isinstance(output, Mapping) and all(isinstance(x, Tensor) for x in fields.values()):
        return fields
    return tuple(tensors)


def list_output_names(output: Any, input_names: Collection[str]) -> list[str]:
    """Return a distinct name for each tensor in `simplify_output(output)`, from its field's."""
    names: list[str] = []
    visited: set[int] = set()
    for key, field in _list_fields(output).items():
        for index in range(len(collect_tensors(field, visited))):
            name = str(key) if isinstance(field, Tensor) else f"{key}_{index}"
            while not name or name in input_names or name in names:
                name += "_output"
            names.append(name)
    return names


def _list_fields(output: Any) -> dict[Any, Any]:
    """Return the fields by name, without key-value caches, for which the file has no input."""
    caches = find_kv_caches(output)
    if isinstance(output, Mapping):
        fields = dict(output.items())
    elif isinstance(output, tuple) and hasattr(output, "_fields"):
        fields = dict(zip(output._fields, output, strict=True))
    elif dataclasses.is_dataclass(output):
        fields = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, tuple | list):
        fields = {f"output_{index}": field for index, field in enumerate(output)}
    else:
        fields = {"output": output}
    return {key: field for key, field in fields.items() if id(field) not in caches}
