"""Replays a recorded forward pass step by step, so that layers can change between steps."""

import copy
import logging
import reprlib
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import (
    Graph,
    Step,
    Value,
    call_op,
    collect_results,
    get_model_tensor,
    map_arguments,
)
from l1sel.graph.trace import UntraceableError, record_graph

logger = logging.getLogger(__name__)


class _DivergedError(UntraceableError):
    """The batch does not follow the recorded steps."""


class Replay:
    """The forward pass of one batch. Each step reads the model's current parameters.

    The replays of one model share `graphs`, so that each input shape is recorded once.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, graphs: dict[Hashable, Graph]) -> None:
        self.model, self.inputs = model, inputs
        signature = _get_signature(inputs)
        if signature not in graphs:
            graphs[signature] = record_graph(model, inputs)
        self._restart(graphs[signature])

    @classmethod
    def from_graph(cls, graph: Graph, model: nn.Module, inputs: Inputs) -> Self:
        """Replay `graph`, which was recorded on `inputs`."""
        return cls(model, inputs, {_get_signature(inputs): graph})

    def _restart(self, graph: Graph) -> None:
        self.graph, self.index = graph, 0
        copies = (x.clone() for x in self.inputs.values())  # a model may write into its input
        self.values: dict[Value, Tensor] = dict(zip(graph.inputs, copies, strict=True))
        self.values |= {value: torch.tensor(size) for value, size in graph.sizes.items()}

    def fork(self, model: nn.Module) -> Self:
        """Return a copy that continues in `model`, whose tensors have the same shapes."""
        other = copy.copy(self)
        tensors = copy.deepcopy(list(self.values.values()))  # views stay views
        other.model, other.values = model, dict(zip(self.values, tensors, strict=True))
        return other

    def get_tensor(self, value: Value) -> Tensor:
        if value.name is not None:
            return get_model_tensor(self.model, value.name)
        return self.values[value] if value in self.values else self.graph.captured[value]

    def get_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the args and kwargs of the next step."""
        step = self.graph.steps[self.index]
        return map_arguments((step.args, step.kwargs), Value, self.get_tensor)

    def run_step(self) -> Any:
        """Run the next step and return its result."""
        step = self.graph.steps[self.index]
        if step.function is None:  # the write has already reached the alias
            result = self.get_tensor(step.operands[0])
        else:
            result = call_op(step.function, *self.get_arguments())
        mutated = [self.get_tensor(step.operands[index]) for index in step.mutated_indices]
        tensors = collect_results(result, mutated)
        expected, actual = [value.shape for value in step.results], [x.shape for x in tensors]
        if actual != expected:
            raise self._make_error(expected, actual)
        if step.python_result is not None and not np.array_equal(result, step.python_result):
            raise self._make_error(step.python_result, result)
        self.values.update(zip(step.results, tensors, strict=True))
        for value in self.graph.last_uses[self.index]:
            self.values.pop(value, None)
        self.index += 1
        return result

    def _make_error(self, expected: Any, actual: Any) -> _DivergedError:
        detail = f"expected {reprlib.repr(expected)}, got {reprlib.repr(actual)}"
        return _DivergedError(f"replay diverged at operation {self.index}: {detail}")

    def run_to_parameter(self, name: str | None) -> Step | None:
        """Run up to the next step that reads parameter `name`, and return it; None at the end."""
        completed_layers = sum(map(_reads_weights, self.graph.steps[: self.index]))
        try:
            return self._advance(name)
        except _DivergedError as error:
            logger.debug("%s; recording this batch again", error)
            self._restart(record_graph(self.model, self.inputs))
            while completed_layers and self.index < len(self.graph.steps):
                completed_layers -= _reads_weights(self.graph.steps[self.index])
                self.run_step()
            return self._advance(name)

    def run_to_end(self) -> list[Tensor]:
        """Run the remaining steps and return the model's output tensors."""
        self.run_to_parameter(None)
        return [self.get_tensor(value) for value in self.graph.outputs]

    def get_predictions(self) -> list[Tensor]:
        """Finish the pass, and return the outputs that are predictions."""
        outputs = self.run_to_end()
        return [outputs[index] for index in self.graph.prediction_indices]

    def _advance(self, name: str | None) -> Step | None:
        while self.index < len(self.graph.steps):
            step = self.graph.steps[self.index]
            if name is not None and any(value.name == name for value in step.operands):
                return step
            self.run_step()
        return None


def _get_signature(inputs: Inputs) -> Hashable:
    return tuple((key, x.shape, x.dtype) for key, x in inputs.items())


def _reads_weights(step: Step) -> bool:
    return any(value.name is not None and value.layer is not None for value in step.operands)
