"""Scales the config entries that set layer widths, such as `intermediate_size`.

What an entry controls is found by building the model from an edited config on the meta device.
"""

import copy
import functools
import math
import warnings
from collections.abc import Collection, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from torch import nn

from l1sel.models.adapters.huggingface.config_paths import ConfigPath, set_entry, walk_entries
from l1sel.models.adapters.huggingface.config_search import build_skeleton
from l1sel.models.adapters.huggingface.configs import copy_configs, get_config
from l1sel.models.adapters.huggingface.modeling import is_pretrained
from l1sel.models.adapters.huggingface.module_edits import find_changed_settings

# Many architectures read this entry if it exists, and otherwise divide by the head count.
HEAD_SIZE_KEY = "head_dim"

AxisSizes = dict[tuple[str, int], int]  # by tensor name and axis


class WidthEntry(NamedTuple):
    owner: str  # the name of the model whose config holds the entry
    path: ConfigPath
    value: int | float  # in the dense model


Scaling = tuple[tuple[WidthEntry, Fraction], ...]  # each entry with its factor


class WidthConfigEditor:
    """Edits the configs of copies of `dense`, which may be or contain Hugging Face models."""

    def __init__(self, dense: nn.Module) -> None:
        self._dense = dense
        names = [name for name, module in dense.named_modules() if is_pretrained(module)]
        self.owners = [a for a in names if not any(_is_inside(a, b) for b in names)]
        self._build_skeleton = functools.lru_cache(16)(self._build_scaled_skeleton)

    def list_entries(self, widths: Collection[int]) -> Iterator[WidthEntry]:
        """Yield the entries that may set a width. An unset one may stand for any of `widths`."""
        for owner in filter(self._is_described, self.owners):
            for path, value in walk_entries(self._dense.get_submodule(owner).config):
                if str(path[-1]).startswith("_"):
                    continue
                if value is None:  # a default that other entries determine, such as GPT-2's n_inner
                    yield from (WidthEntry(owner, path, width) for width in widths)
                elif type(value) in (int, float) and 1 < value < math.inf:
                    yield WidthEntry(owner, path, value)

    def find_resized_axes(self, scaling: Scaling) -> AxisSizes | None:
        """Return the sizes that `scaling` changes; None unless it builds the same tensors."""
        resized: AxisSizes = {}
        for owner, own_scaling in _group_by_owner(scaling).items():
            if (skeleton := self._build_skeleton(owner, own_scaling)) is None:
                return None
            before, after = (_list_sizes(x, owner) for x in (self._get_base(owner), skeleton))
            if before.keys() != after.keys():
                return None
            resized |= dict(after.items() - before.items())
        return resized

    def apply_scaling(self, model: nn.Module, scaling: Scaling) -> None:
        """Give `model`, a copy of the dense one, the configs and attributes of `scaling`."""
        if scaling:
            copy_configs(model)
        for owner, own_scaling in _group_by_owner(scaling).items():
            root, skeleton = model.get_submodule(owner), self._build_skeleton(owner, own_scaling)
            modules, before = (
                dict(root.named_modules()),
                dict(self._get_base(owner).named_modules()),
            )
            for name, after in skeleton.named_modules():
                if name in modules and name in before:
                    vars(modules[name]).update(find_changed_settings(before[name], after))
                    if (config := get_config(modules[name])) is not None:
                        changes = find_changed_settings(before[name].config, after.config)
                        vars(config).update(changes)
            _scale_entries(root.config, own_scaling, root)

    def _get_base(self, owner: str) -> Any:
        return self._build_skeleton(owner, ())

    def _is_described(self, owner: str) -> bool:
        """Return whether the config of `owner` builds its shapes; a narrowed model's may not."""
        if (skeleton := self._get_base(owner)) is None:
            return False
        actual = _list_sizes(self._dense.get_submodule(owner), owner)
        return all(actual.get(axis, n) == n for axis, n in _list_sizes(skeleton, owner).items())

    def _build_scaled_skeleton(self, owner: str, scaling: Scaling) -> Any:
        from transformers.utils import logging

        model: Any = self._dense.get_submodule(owner)
        config, verbosity = copy.deepcopy(model.config), logging.get_verbosity()
        _scale_entries(config, scaling, model)
        try:
            logging.set_verbosity_error()  # a trial may scale any entry, such as a token's ID
            with warnings.catch_warnings(action="ignore"):
                return build_skeleton(model, config)
        finally:
            logging.set_verbosity(verbosity)


def _scale_entries(config: Any, scaling: Scaling, model: nn.Module) -> None:
    """Scale the entries of `config`. If one is a head count, keep the head size of `model`."""
    for entry, factor in scaling:
        set_entry(config, entry.path, type(entry.value)(Fraction(entry.value) * factor))
    if any("head" in str(entry.path[-1]) for entry, _ in scaling):
        sizes = {vars(module).get(HEAD_SIZE_KEY) for module in model.modules()} - {None}
        if len(sizes) == 1 and getattr(config, HEAD_SIZE_KEY, None) is None:
            vars(config)[HEAD_SIZE_KEY] = sizes.pop()


def _group_by_owner(scaling: Scaling) -> dict[str, Scaling]:
    owners = dict.fromkeys(entry.owner for entry, _ in scaling)
    return {owner: tuple(item for item in scaling if item[0].owner == owner) for owner in owners}


def _list_sizes(model: nn.Module, prefix: str) -> AxisSizes:
    tensors = *model.named_parameters(prefix), *model.named_buffers(prefix)
    return {(name, axis): size for name, x in tensors for axis, size in enumerate(x.shape)}


def _is_inside(name: str, parent: str) -> bool:
    return name != parent and (not parent or name.startswith(f"{parent}."))
