"""Keeps a model's configs in step with the removal of blocks.

The entries that describe a list of blocks are found by
building the model from edited configs on the meta device. A removal is allowed only if some config
builds exactly the remaining blocks, so that `from_pretrained` can load the result.
"""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from l1sel.models.adapters.huggingface.config_paths import (
    ConfigPath,
    get_entry,
    set_entry,
    walk_configs,
    walk_entries,
)
from l1sel.models.adapters.huggingface.config_search import build_skeleton
from l1sel.models.adapters.huggingface.configs import copy_configs
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.scalars import SCALAR_TYPES
from l1sel.utils.limits import reraise_out_of_memory

logger = logging.getLogger(__name__)

Removals = Mapping[str, Sequence[int]]  # by container name, the indices of the removed blocks
AttributeUpdates = dict[str, dict[str, Any]]  # by module name


class _DepthEntries(NamedTuple):
    """The config entries that describe one container of blocks."""

    length: ConfigPath
    per_block_lists: list[ConfigPath]


class BlockConfigEditor:
    """Edits the configs of copies of `dense`. `containers` maps names to the keys to remove.

    `copy_dense` returns a copy of `dense` to experiment on, and `run_model` runs such a copy.
    """

    def __init__(
        self,
        dense: nn.Module,
        copy_dense: Callable[[], nn.Module],
        run_model: Callable[[nn.Module], object],
    ) -> None:
        self._dense, self._copy_dense, self._run_model = dense, copy_dense, run_model
        self._entries: dict[tuple[str, str], _DepthEntries | None] = {}
        self._skeletons: dict[str, nn.Module | None] = {}

    def edit_configs(self, model: nn.Module, containers: Mapping[str, list[str]]) -> None:
        """Give `model` private configs without the blocks, which `plan_updates` has accepted."""
        if owners := self._group_by_owner(containers):
            copy_configs(model)
        for owner, removals in owners.items():
            self._edit_config(model.get_submodule(owner).config, owner, removals)

    def find_owners(self, container: str) -> list[str]:
        """Return the names of the enclosing models whose own config builds `container`."""
        parts, owners, configs = container.split("."), [], set[int]()
        for name in (".".join(parts[:depth]) for depth in range(len(parts))):
            model: Any = self._dense.get_submodule(name)
            if not is_pretrained(model):
                continue
            if name not in self._skeletons:
                self._skeletons[name] = build_skeleton(model, model.config)
            described = _count_children(self._skeletons[name]).get(_strip_prefix(container, name))
            if described is not None and id(model.config) not in configs:
                owners.append(name)
                configs.update(id(config) for _, config in walk_configs(model.config))
        return owners

    def plan_updates(self, containers: Mapping[str, list[str]]) -> AttributeUpdates | None:
        """Return the attributes, such as layer indices, to update; None if no config fits."""
        updates: AttributeUpdates = {}
        for owner, removals in self._group_by_owner(containers).items():
            for name in removals:
                if (owner, name) not in self._entries:
                    self._entries[owner, name] = self._find_entries(owner, name)
                if self._entries[owner, name] is None:
                    logger.debug("no config entry gives the length of %r", name)
                    return None
            model = self._dense.get_submodule(owner)
            config = copy.deepcopy(model.config)
            self._edit_config(config, owner, removals)
            before, after = self._skeletons[owner], build_skeleton(model, config)
            if before is None or after is None:
                return None
            removed = tuple(
                f"{_strip_prefix(name, owner)}.{key}."
                for name in removals
                for key in containers[name]
            )
            if (changes := _compare_skeletons(before, after, removed)) is None:
                return None
            updates |= {
                f"{owner}.{name}".strip("."): attributes for name, attributes in changes.items()
            }
        present = dict(self._dense.named_modules(remove_duplicate=False))
        return {name: attributes for name, attributes in updates.items() if name in present}

    def _group_by_owner(self, containers: Mapping[str, list[str]]) -> dict[str, Removals]:
        owners: dict[str, dict[str, Sequence[int]]] = defaultdict(dict)
        for name, keys in containers.items():
            order = list(self._dense.get_submodule(name)._modules)
            for owner in self.find_owners(name):
                owners[owner][name] = [order.index(key) for key in keys]
        return dict(owners)

    def _edit_config(self, config: Any, owner: str, removals: Removals) -> None:
        for name, indices in removals.items():
            entries = self._entries[owner, name]
            assert entries is not None
            _remove_from_config(config, entries, indices)

    def _find_entries(self, owner: str, container: str) -> _DepthEntries | None:
        """Find the entry whose decrement shortens `container` and no other container."""
        model: Any = self._dense.get_submodule(owner)
        length = len(self._dense.get_submodule(container)._modules)
        before = _count_children(self._skeletons[owner])
        name = _strip_prefix(container, owner)
        if before[name] != length:
            return None
        entries = list(walk_entries(model.config))
        lists = [
            path
            for path, value in entries
            if isinstance(value, list | tuple) and len(value) == length
            if self._needs_every_item(owner, path)
        ]
        for path in (path for path, value in entries if type(value) is int and value == length):
            # A list of another container, or of its stages, may have this length by coincidence.
            siblings = [other for other in lists if other[:-1] == path[:-1]]
            for depth_entries in _DepthEntries(path, siblings), _DepthEntries(path, []):
                config = copy.deepcopy(model.config)
                _remove_from_config(config, depth_entries, [length - 1])
                after = _count_children(build_skeleton(model, config))
                changed = {key: count for key, count in after.items() if before.get(key) != count}
                if changed == {name: length - 1}:
                    return depth_entries
        return None

    def _needs_every_item(self, owner: str, path: ConfigPath) -> bool:
        """Tell a per-block list from one like `eos_token_id`: the model fails if it is shorter."""
        trial = self._copy_dense()
        copy_configs(trial)
        model = trial.get_submodule(owner)
        try:
            set_entry(model.config, path, get_entry(model.config, path)[:-1])
            self._run_model(trial)
        except Exception as error:  # only the model's and the config's own code runs here
            reraise_out_of_memory(error)
            return True
        return build_skeleton(model, model.config) is None


def _strip_prefix(name: str, owner: str) -> str:
    return name.removeprefix(f"{owner}.") if owner else name


def _count_children(model: nn.Module | None) -> dict[str, int]:
    modules = () if model is None else model.named_modules(remove_duplicate=False)
    return {name: len(module._modules) for name, module in modules}


def _compare_skeletons(
    before: nn.Module, after: nn.Module, removed: tuple[str, ...]
) -> AttributeUpdates | None:
    """Return the attributes of `after` that differ, by their module's name in `before`.

    Return None unless `after` is `before` without the `removed` prefixes, up to lower indices and
    counts and shorter lists. Any other difference would change what the remaining blocks compute.
    """
    kept = [
        (name, module)
        for name, module in before.named_modules(remove_duplicate=False)
        if not f"{name}.".startswith(removed)
    ]
    built = [module for _, module in after.named_modules(remove_duplicate=False)]
    if [_describe_layer(module) for _, module in kept] != list(map(_describe_layer, built)):
        return None
    changes: AttributeUpdates = defaultdict(dict)
    for (name, old_module), new_module in zip(kept, built, strict=True):
        for key, new in vars(new_module).items():
            old: Any = vars(old_module).get(key)
            if _is_plain_value(new) and old != new:
                renumbered = type(old) is type(new) is int and 0 < old - new <= len(removed)
                shortened = type(old) is type(new) in (list, tuple) and len(new) < len(old)
                if not (renumbered or shortened):
                    return None
                changes[name][key] = new
    return changes


def _describe_layer(module: nn.Module) -> tuple[str, list[torch.Size]]:
    # By name, since each parametrised layer has a class of its own.
    return type(module).__name__, [
        parameter.shape for parameter in module.parameters(recurse=False)
    ]


def _is_plain_value(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain_value, value))
    return type(value) in SCALAR_TYPES


def _renumber_stages(state: dict[str, Any], length: int, indices: Sequence[int]) -> None:
    """A backbone's config names the stem and each block, and rejects an output beyond the last."""
    if len(state.get("stage_names") or ()) == length + 1 and state.get("_out_indices"):
        names = state["stage_names"] = state["stage_names"][: -len(indices)]
        outputs = [output % (length + 1) for output in state["_out_indices"]]
        state["_out_indices"] = [n - sum(index < n for index in indices) for n in outputs]
        state["_out_features"] = [names[output] for output in state["_out_indices"]]


def _remove_from_config(config: Any, entries: _DepthEntries, indices: Sequence[int]) -> None:
    length = get_entry(config, entries.length)
    set_entry(config, entries.length, length - len(indices))
    if isinstance(entries.length[-1], str):
        _renumber_stages(vars(get_entry(config, entries.length[:-1])), length, indices)
    for path in entries.per_block_lists:
        items = get_entry(config, path)
        kept = [item for index, item in enumerate(items) if index not in indices]
        set_entry(config, path, type(items)(kept))
