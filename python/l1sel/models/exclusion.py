"""Marks the modules that `exclude` names, so that no stage of `compress` changes them.

The mark is an attribute of the module. Unlike a name, it survives the removal of earlier blocks.
"""

import itertools
from collections.abc import Collection, Iterable

from torch import nn

_MARK = "_l1sel_excluded"


def require_modules(model: nn.Module, names: Iterable[str]) -> None:
    """Raise ValueError unless each of `names`, from the option `exclude`, is a submodule."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in names if name not in modules]:
        raise ValueError(f"exclude names {unknown[0]!r}, which is not a module of the model")


def mark_excluded(model: nn.Module, names: Collection[str]) -> None:
    """Mark the submodules `names` of `model`, which is a copy. Raise as `require_modules` does."""
    require_modules(model, names)
    for name in names:
        vars(model.get_submodule(name))[_MARK] = True


def clear_excluded(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)


def is_excluded(model: nn.Module, name: str) -> bool:
    """Return whether submodule `name` has a parameter that a marked module holds."""
    parameters = set(model.get_submodule(name).parameters())
    excluded = get_excluded_names(model)
    return any(key in excluded and x in parameters for key, x in model.named_parameters())


def get_excluded_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers in the marked submodules of `model`."""
    marked = [module for module in model.modules() if _MARK in vars(module)]
    if not marked:
        return set()
    ids = {id(x) for module in marked for x in (*module.parameters(), *module.buffers())}
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name for name, tensor in tensors if id(tensor) in ids}
