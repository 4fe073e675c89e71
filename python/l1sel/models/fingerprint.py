"""Describes models and functions reproducibly across processes, for cache keys."""

import argparse
import contextlib
import copyreg
import functools
import math
import pickle
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, call_model, move_inputs
from l1sel.models.cloning import get_placement, get_weights, independent_copy, weight_sharing_copy
from l1sel.models.head import get_float_outputs
from l1sel.models.origin import ORIGIN_ATTRIBUTE
from l1sel.models.tensor_unpacking import is_sparse
from l1sel.utils.limits import reraise_out_of_memory

PROBE_GAINS = 1, 100, -100  # rows this many times larger reach clamps that ordinary ones may miss

_MODULE_INTERNALS = {*vars(nn.Module()), ORIGIN_ATTRIBUTE}
_SCALAR_TYPES = bool | int | float | complex | str | bytes | torch.dtype | None


def describe_model(source: nn.Module, probe: Inputs) -> Iterator[object]:
    """Yield the model's tensors, attributes, reachable code, and outputs on `probe`."""
    model = weight_sharing_copy(source, forward_only=True)
    describe = _Describer(follow_modules=False).describe
    yield from (*probe, *probe.values())
    for tensor in (*model.parameters(), *model.buffers(), *get_weights(model)):
        is_plain = type(tensor.data) is Tensor and not tensor.is_quantized
        yield tensor if is_plain else tensor.dequantize()
    for name, module in model.named_modules():
        yield from (name, *describe(type(module)))
        if isinstance(module, torch.fx.GraphModule):
            yield module.code
            continue
        for key, value in vars(module).items():
            if key not in _MODULE_INTERNALS:
                yield from (key, *describe(value))
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        yield from describe(hooks)
    for gain in PROBE_GAINS:
        inputs = {key: x * gain if x.is_floating_point() else x.clone() for key, x in probe.items()}
        try:
            yield from get_float_outputs(
                call_model(model, move_inputs(inputs, *get_placement(model)))
            ).values()
        except Exception as error:  # the run reports it when it loads the candidate
            reraise_out_of_memory(error)
            yield type(error).__name__


def copy_with_fixed_values(template: nn.Module) -> nn.Module:
    """Return a copy of `template` with reproducible weights, since a factory draws random ones."""
    model, generator = independent_copy(template), torch.Generator()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point() and not is_sparse(tensor):
            values = torch.rand(tensor.shape, generator=generator)
            scale = 4 / math.sqrt(tensor[0].numel()) if tensor.ndim > 1 else 0
            tensor.copy_((values - 0.5) * scale if scale else values + 0.5)
        elif is_sparse(tensor):
            tensor.zero_()
    return model


def describe_value(value: Any, skipped_ids: set[int]) -> Iterator[object]:
    """Yield what the behaviour of `value` depends on, and nothing that differs between processes.

    The user's own functions and classes are followed into whatever they name. Installed ones are
    known by their name and their package's version, and their instances also by their state.
    Objects whose ids are in `skipped_ids` are skipped.
    """
    describer = _Describer(follow_modules=True)
    describer.visited.update(dict.fromkeys(skipped_ids))
    return describer.describe(value)


class _Describer:
    """`follow_modules` is False within a model, whose layers `describe_model` lists itself."""

    def __init__(self, follow_modules: bool) -> None:
        self.skipped_types = types.ModuleType if follow_modules else (types.ModuleType, nn.Module)
        # Keeps each object alive, since a new one could reuse the id of a freed temporary.
        self.visited: dict[int, Any] = {}

    def describe(self, value: Any) -> Iterator[object]:
        if isinstance(value, _SCALAR_TYPES | Tensor):
            yield value
        elif isinstance(value, np.ndarray | np.generic):
            yield value.tolist()
        elif isinstance(value, list | tuple | set | frozenset):
            yield len(value)
            for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
                yield from self.describe(item)
        elif not (isinstance(value, self.skipped_types) or id(value) in self.visited):
            self.visited[id(value)] = value
            yield getattr(value, "__qualname__", type(value).__qualname__)
            yield from self.describe(_get_parts(value))


def _get_parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, nn.Module):
        return [type(value), vars(value)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    module_name = getattr(value, "__module__", None) or type(value).__module__
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
        if _is_installed(value.__globals__.get("__name__", "")):
            return [value.__code__, getattr(value, "__wrapped__", None)]
        return [*parts, _find_referenced_globals(value.__code__, value.__globals__)]
    if _is_installed(module_name) and "config" not in type(value).__name__.lower():
        package = sys.modules.get(module_name.partition(".")[0])
        # Not `getattr`: the standard library warns on that attribute from Python 3.15 on.
        version = str(getattr(package, "__dict__", {}).get("__version__", ""))
        return [_get_instance_state(value), version, getattr(value, "__wrapped__", None)]
    members = getattr(value, "__dict__", {})
    if isinstance(value, type):
        own_members = {k: v for k, v in members.items() if callable(v) or not k.startswith("__")}
        return [own_members, value.__bases__]
    return [type(value), dict(members)]


def _get_instance_state(value: Any) -> Any:
    """Return the data of an instance of an installed class.

    A class that defines its own pickling, such as slice, range, Enum, Fraction or re.Pattern, gives
    its whole value. Of any other, only scalar and array attributes count: following references
    would lead from a model to its trainer, its data sets and their process-specific state.
    """
    kind: Any = type(value)
    if callable(value) and hasattr(value, "__qualname__"):  # a class or a built-in function
        return None
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    with contextlib.suppress(TypeError, RuntimeError, pickle.PickleError):  # it refuses pickling
        if kind in copyreg.dispatch_table:
            return copyreg.dispatch_table[kind](value)[1:]
        if (kind.__reduce__, kind.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
            parts = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[1:]
            return [list(part) if isinstance(part, Iterator) else part for part in parts]
    attributes = getattr(value, "__dict__", {}).items()
    return [
        (name, item)
        for name, item in attributes
        if isinstance(item, _SCALAR_TYPES | Tensor | np.ndarray | np.generic)
    ]


def _find_referenced_globals(code: types.CodeType, scope: Mapping[str, Any]) -> list[Any]:
    """Return the globals that `code` names, including attributes of the user's own modules."""
    names, codes = set[str](), [code]
    for current in codes:
        names.update(current.co_names)
        codes += [inner for inner in current.co_consts if isinstance(inner, types.CodeType)]
    values, scopes = [], [scope]
    for namespace in scopes:
        for value in [namespace[name] for name in sorted(names) if name in namespace]:
            if not isinstance(value, types.ModuleType):
                values.append(value)
            elif not _is_installed(value.__name__) and all(vars(value) is not s for s in scopes):
                scopes.append(vars(value))
    return values


@functools.cache
def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in sys.stdlib_module_names:
        return True
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
