"""Searches for a config that builds a pruned model's shapes.

No config entry is known by name. Each trial scales one entry as one size of the model was scaled,
and builds the result on the meta device.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from l1sel.models.adapters.huggingface.loading import silence_loading
from l1sel.models.adapters.huggingface.modeling import get_architecture
from l1sel.models.adapters.huggingface.module_edits import changes_structure, find_module_edits
from l1sel.utils.limits import reraise_out_of_memory

Sizes = dict[tuple[str, int], int]  # by name and axis; a list of blocks has one axis


def build_skeleton(model: nn.Module, config: Any) -> Any:
    """Build the architecture of `model` without weights, from `config`; None on failure."""
    try:
        with torch.device("meta"), silence_loading():
            return get_architecture(model)(type(config).from_dict(config.to_dict()))
    except Exception as error:  # transformers validates a config in many ways
        reraise_out_of_memory(error)
        return None


def find_matching_config(model: nn.Module, config: Any) -> Any:
    """Return `config`, or an edited copy, that builds the shapes of `model`; None if none does."""
    expected = _list_sizes(model)

    def search_configs(config: Any, skeleton: nn.Module) -> Iterator[tuple[int, Any]]:
        sizes = _list_sizes(skeleton)
        key = next((key for key, size in sizes.items() if expected.get(key, size) != size), None)
        if key is None:
            if not changes_structure(edits := find_module_edits(skeleton, model)):
                yield sum(len(edit.get("settings", ())) for edit in edits.values()), config
            return
        for trial in _scale_each_entry(config, sizes[key], expected[key]):
            if (trial_skeleton := build_skeleton(model, trial)) is None:
                continue
            changed = dict(_list_sizes(trial_skeleton).items() - sizes.items())
            if key in changed and all(expected.get(k, size) == size for k, size in changed.items()):
                yield from search_configs(trial, trial_skeleton)

    # Half the heads and half their width give the same shapes, but not the same attributes.
    skeleton = build_skeleton(model, config)
    matches = () if skeleton is None else search_configs(config, skeleton)
    return min(matches, key=lambda match: match[0], default=(0, None))[1]


def _list_sizes(model: nn.Module) -> Sizes:
    """Return the lengths of the lists of blocks, and then the sizes of all tensors."""
    sizes = {
        (name, 0): len(module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        sizes |= {(name, axis): size for axis, size in enumerate(tensor.shape)}
    return sizes


def _scale_each_entry(config: Any, old: int, new: int) -> Iterator[Any]:
    """Yield copies of `config` in which one entry, at any depth, is multiplied by `new / old`."""
    for key, value in vars(config).items():
        for scaled in () if key.startswith("_") else _scale_value(value, old, new):
            trial = copy.copy(config)
            vars(trial)[key] = scaled
            yield trial


def _scale_value(value: Any, old: int, new: int) -> Iterator[Any]:
    if value is None:  # a default that is derived from other entries, such as GPT-2's n_inner
        yield new
    elif type(value) in (int, float):
        if value >= 1 and old and (type(value) is float or value * new % old == 0):
            yield type(value)(value * new / old)
    elif type(value) in (list, tuple):
        for index, item in enumerate(value):
            for scaled in _scale_value(item, old, new):
                yield type(value)([*value[:index], scaled, *value[index + 1 :]])
    elif hasattr(value, "model_type"):
        yield from _scale_each_entry(value, old, new)
