"""A forward pass as a list of steps, each of which computes new values from earlier ones."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn


@dataclass(eq=False, slots=True)
class Value:
    """One version of a tensor. An in-place write creates a new Value."""

    shape: tuple[int, ...]
    constant: Tensor | None = None  # its entries, if they are the same for every input
    layer: str | None = None  # the nearest upstream layer that has weights
    name: str | None = None  # if it is a parameter or a buffer


@dataclass(slots=True)
class Step:
    function: Callable[..., Any] | None  # None for the effect of a write on an alias
    args: tuple[Any, ...]  # with a Value in place of each tensor
    kwargs: dict[str, Any]
    operands: list[Value]
    results: list[Value]
    mutated_indices: tuple[int, ...] = ()  # indices of the operands that are modified in place
    python_result: Any = None  # the return value, if it holds no tensor, as from `item`


@dataclass
class Graph:
    steps: list[Step]
    weights: dict[str, Value]  # by parameter name
    outputs: list[Value]  # what the model returns
    retained: list[Value]  # activations that outlive the pass
    inputs: list[Value]
    captured: dict[Value, Tensor]  # pre-existing tensors other than parameters and buffers
    sizes: dict[Value, int]  # the sizes that the model received as tensors
    prediction_indices: list[int]  # in `outputs`, of the tensors that `get_predictions` returns
    kv_cache: set[Value]  # the outputs and retained values that belong to a key-value cache
    excluded: set[str]  # the names of the parameters and buffers that must not change

    def without_kv_cache(self) -> "Graph":
        """Return a graph in which the key-value cache is neither an output nor retained."""
        outputs = [value for value in self.outputs if value not in self.kv_cache]
        return replace(
            self,
            outputs=outputs,
            retained=[value for value in self.retained if value not in self.kv_cache],
            prediction_indices=[outputs.index(self.outputs[i]) for i in self.prediction_indices],
        )

    @cached_property
    def last_uses(self) -> dict[int, list[Value]]:
        """For each step index, the values that can be freed after that step."""
        last = {v: i for i, step in enumerate(self.steps) for v in step.operands + step.results}
        values_by_step = defaultdict(list)
        for value in last.keys() - self.outputs:
            values_by_step[last[value]].append(value)
        return values_by_step


def get_owner(model: nn.Module, name: str) -> nn.Module:
    """Return the module that holds the parameter, buffer or module with the qualified `name`."""
    return model.get_submodule(name.rpartition(".")[0])


def get_model_tensor(model: nn.Module, name: str) -> Tensor:
    """Return the parameter or buffer with the qualified `name`."""
    return getattr(get_owner(model, name), name.rpartition(".")[2])


def get_transposed_operand(step: Step) -> Value | None:
    """Return the parameter whose last two axes `step` swaps, or None if it does anything else."""
    if len(step.operands) != 1 or step.operands[0].name is None:
        return None
    name, rank = get_op_name(step.function), len(step.operands[0].shape)
    axes = {axis % rank for axis in step.args[1:] if type(axis) is int and rank}
    is_swap = name == "transpose" and axes == {rank - 2, rank - 1}
    is_swap |= (name in ("t", "T") and rank == 2) or name == "mT"
    return step.operands[0] if is_swap else None


def is_dense_float(tensor: Tensor | None) -> TypeGuard[Tensor]:
    """Return whether `tensor` is strided and floating-point, and not a quantised subclass."""
    if tensor is None or type(tensor.data) is not Tensor:
        return False
    return tensor.layout == torch.strided and tensor.is_floating_point()


def get_op_name(function: Any) -> str:
    """Return the name of a torch function, or of the attribute behind a descriptor's `__get__`."""
    name = getattr(function, "__name__", "an operation")
    return (function.__self__.__name__ if name in ("__get__", "__set__") else name).strip("_")


def collect_tensors(value: Any, visited: set[int] | None = None) -> list[Tensor]:
    """Return the tensors in nested containers and objects, skipping the ids in `visited`."""
    if isinstance(value, Tensor):
        return [value]
    if value is None or isinstance(value, int | float | str | type | ModuleType | nn.Module):
        return []
    visited = set() if visited is None else visited
    if id(value) in visited:
        return []
    visited.add(id(value))
    if isinstance(value, Mapping):
        items = list(value.values())
    elif isinstance(value, tuple | list | set):
        items = list(value)
    else:
        fields = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
        items = [getattr(value, name, None) for name in fields]
    return [tensor for item in items for tensor in collect_tensors(item, visited)]


def map_arguments(argument: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Return `argument` with `replace` applied to each nested instance of `kind`."""
    if isinstance(argument, kind):
        return replace(argument)
    if isinstance(argument, tuple | list):
        items = [map_arguments(item, kind, replace) for item in argument]
        return tuple(items) if isinstance(argument, tuple) else items
    if isinstance(argument, dict):
        return {key: map_arguments(item, kind, replace) for key, item in argument.items()}
    if isinstance(argument, slice):
        return slice(*map_arguments((argument.start, argument.stop, argument.step), kind, replace))
    return argument


def call_op(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if "pool" in get_op_name(function):  # torch 2.6 rejects a tensor as the kernel size
        args = [int(a) if isinstance(a, Tensor) and not a.ndim else a for a in args]
    if function is torch.tensor and args and isinstance(args[0], Tensor):
        # `torch.tensor(x.size(1))` gets its size as a tensor when traced, and torch would warn.
        return function(
            args[0].tolist(), **{"dtype": args[0].dtype, "device": args[0].device} | kwargs
        )
    return function(*args, **kwargs)


def collect_results(result: Any, mutated: list[Tensor]) -> list[Tensor]:
    """Return the distinct tensors that a step returned or mutated, in the order of `results`."""
    return list({id(x): x for x in collect_tensors(result) + mutated}.values())
