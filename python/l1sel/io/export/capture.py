"""Captures a model's forward pass with `torch.export`, and resizes its example arguments."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export._patches import (
    register_gru_while_loop_decomposition,
    register_lstm_while_loop_decomposition,
)
from torch.utils import _pytree as pytree

from l1sel.data.rows import Inputs, call_model, clone_inputs
from l1sel.graph.graph import collect_tensors
from l1sel.io.export.outputs import list_output_names, simplify_output
from l1sel.models.cloning import weight_sharing_copy
from l1sel.utils.signatures import get_parameters

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Axis(NamedTuple):
    """Dynamic dimensions of the inputs that are resized together."""

    size: int  # in the example
    dimensions: tuple[tuple[int, int], ...]  # each as (input index, dimension)


class Capture:
    """The exported program of `model`. Inputs are indexed in the order of their pytree's leaves.

    With `dynamic_lengths`, all dimensions of inputs with up to three are dynamic, except those that
    the model needs at one size. Otherwise only the batch dimension is.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, dynamic_lengths: bool) -> None:
        self.model = weight_sharing_copy(model)
        self.arguments, output = record_call(self.model, inputs)
        args, kwargs = self.arguments
        self.model.register_forward_hook(lambda _, __, output: simplify_output(output))
        self.inputs: list[Tensor] = pytree.tree_leaves(self.arguments)
        traced = _declare_arguments(self.model, self.arguments)
        self.named_arguments = inspect.signature(traced.forward).bind(*args, **kwargs).arguments
        shapes: Any = torch.export.ShapesCollection()
        for x in self.inputs:
            dynamic_count = x.ndim if dynamic_lengths and x.ndim <= 3 else 1
            shapes[x] = dict.fromkeys(range(dynamic_count), torch.export.Dim.AUTO)
        with keep_recurrent_loops():
            self.program = torch.export.export(
                traced, args, kwargs, dynamic_shapes=shapes, strict=False
            )
        self.input_names = [str(name) for name in self.program.graph_signature.user_inputs]
        self.output_names = list_output_names(output, self.input_names)
        values = {node.name: node.meta.get("val") for node in self.program.graph.nodes}
        # For each input, the symbolic size of each dynamic dimension.
        self.symbols: list[dict[int, Any]] = [
            {
                dimension: size.node.expr
                for dimension, size in enumerate(values[name].shape)
                # A dimension that the model fixes remains a SymInt, with a constant expression.
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number
            }
            for name in self.input_names
        ]

    def get_batch_axis(self) -> Axis:
        return Axis(len(self.inputs[0]), tuple((index, 0) for index in range(len(self.inputs))))

    def find_length_axes(self) -> list[Axis]:
        """Group the other dynamic dimensions by size, as tokens and their mask have one length."""
        groups: dict[int, list[tuple[int, int]]] = {}
        for index, symbols in enumerate(self.symbols):
            for dimension in sorted(symbols.keys() - {0}):
                size = self.inputs[index].shape[dimension]
                groups.setdefault(size, []).append((index, dimension))
        return [Axis(size, tuple(dimensions)) for size, dimensions in groups.items()]

    def resize_arguments(self, axis: Axis, size: int) -> Arguments:
        """Resample the example to `size` along `axis`, which keeps any padding on its side."""
        inputs = [x.clone() for x in self.inputs]
        positions = torch.linspace(0, axis.size - 1, size).round().long()
        for index, dimension in axis.dimensions:
            x = inputs[index]
            inputs[index] = x.index_select(dimension, positions.to(x.device))
        return pytree.tree_unflatten(inputs, pytree.tree_structure(self.arguments))

    def run_model(self, arguments: Arguments) -> list[Tensor]:
        args, kwargs = pytree.tree_map(torch.clone, arguments)
        return collect_tensors(weight_sharing_copy(self.model, forward_only=True)(*args, **kwargs))


@contextmanager
def keep_recurrent_loops() -> Iterator[None]:
    """torch's default decompositions unroll an LSTM or GRU, which fixes the sequence length."""
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        yield


def record_call(model: nn.Module, inputs: Inputs) -> tuple[Arguments, Any]:
    """Return the arguments with which `call_model` runs `model` on `inputs`, and its output."""
    calls: list[Arguments] = []

    def record_arguments(_: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(pytree.tree_map(torch.clone, (args, kwargs)))

    model = weight_sharing_copy(model)
    model.register_forward_pre_hook(record_arguments, with_kwargs=True)
    output = call_model(model, clone_inputs(inputs))
    return calls[-1], output


def _declare_arguments(model: nn.Module, arguments: Arguments) -> nn.Module:
    """Return a copy whose `forward` declares each argument: torch.export loses `**kwargs`."""
    model = weight_sharing_copy(model)
    original = model.forward
    (args, kwargs), kind = arguments, inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = [p.name for p in get_parameters(original).values() if p.kind <= kind]
    names = [declared[n] if n < len(declared) else f"args_{n}" for n in range(len(args))]

    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    parameters = [inspect.Parameter(name, kind) for name in (*names, *kwargs)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    model.forward = forward
    return model
