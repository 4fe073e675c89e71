"""Finds the edits that turn the model which a config builds into a pruned model.

`modeling_pruned.py` defines their format, and applies them.
"""

from typing import Any

from torch import nn

from l1sel.models.adapters.huggingface.configs import SOURCE_KEYS, get_config

ModuleEdits = dict[str, dict[str, Any]]


def find_module_edits(skeleton: Any, model: Any) -> ModuleEdits:
    """Return the edits from `skeleton` to `model`. Differences with no such edit are left out.

    The names in the base model start with "base_model", so that they hold under any task's head.
    """
    edits: ModuleEdits = {}

    def visit(built: nn.Module, actual: nn.Module, name: str) -> None:
        name = "base_model" if actual is model.base_model else name
        edit: dict[str, Any] = {}
        children = dict(built._modules)
        if isinstance(built, nn.ModuleList | nn.Sequential) and len(actual._modules) < len(built):
            edit["blocks"] = _find_kept_blocks(built, actual)
            children = {str(new): built[old] for new, old in enumerate(edit["blocks"])}
        edit |= _compare_modules(built, actual, children)
        if (config := get_config(actual)) is not None and get_config(built) is not None:
            edit["config"] = find_changed_settings(built.config, config)
        if edit := {kind: value for kind, value in edit.items() if value or kind == "blocks"}:
            edits[name] = edit
        for key, child in children.items():
            other = actual._modules.get(key)
            # By name, since each parametrised layer has a class of its own.
            if (
                child is not None
                and other is not None
                and type(other).__name__ == type(child).__name__
            ):
                visit(child, other, f"{name}.{key}".lstrip("."))

    visit(skeleton, model, "")
    return edits


def changes_structure(edits: ModuleEdits) -> bool:
    """Return whether `edits` change any tensor or child, and not only attributes."""
    return any(edit.keys() - {"settings", "config"} for edit in edits.values())


def find_changed_settings(built: Any, actual: Any) -> dict[str, Any]:
    """Return the public attributes of `actual` that JSON can hold and that differ in `built`."""
    before = vars(built)
    return {
        key: value
        for key, value in vars(actual).items()
        if not key.startswith("_") and key not in ("training", *SOURCE_KEYS) and key in before
        if _is_plain_value(value) and _is_plain_value(before[key])
        if _convert_tuples(value) != _convert_tuples(before[key])
    }


def _compare_modules(
    built: nn.Module, actual: nn.Module, children: dict[str, nn.Module | None]
) -> dict[str, Any]:
    before, after = (module._parameters | module._buffers for module in (built, actual))
    members = after | actual._modules
    return {
        "identities": [
            key
            for key, child in children.items()
            if isinstance(members.get(key), nn.Identity) and not isinstance(child, nn.Identity)
        ],
        "removed": [
            key
            for key, member in (children | built._parameters).items()
            if member is not None and getattr(actual, key, None) is None
        ],
        "shapes": {
            key: list(tensor.shape)
            for key, tensor in after.items()
            if tensor is not None and key in before
            if tensor.shape != getattr(before[key], "shape", None)
        },
        "settings": find_changed_settings(built, actual),
    }


def _find_kept_blocks(built: nn.Module, actual: nn.Module) -> list[int]:
    """Return the earliest indices in `built` whose blocks have the classes of those in `actual`."""

    def count_differences(first: nn.Module, second: nn.Module) -> int:
        classes = [{(n, type(m)) for n, m in block.named_modules()} for block in (first, second)]
        return len(classes[0] ^ classes[1])

    candidates, blocks = list(built.children()), list(actual.children())
    kept: list[int] = []
    for position, block in enumerate(blocks):
        indices = range(kept[-1] + 1 if kept else 0, len(candidates) - len(blocks) + position + 1)
        kept.append(min((count_differences(candidates[i], block), i) for i in indices)[1])
    return kept


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_value, value))
    return value is None or type(value) in (bool, int, float, str)


def _convert_tuples(value: Any) -> Any:
    return list(map(_convert_tuples, value)) if isinstance(value, list | tuple) else value
