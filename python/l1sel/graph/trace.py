"""The tracer's entry points: the graph for one input, or one that is valid for all inputs.

The model runs on real tensors under a torch function mode. Unlike torch.fx, that patches nothing
for other threads, and sees hooks, closures and aliasing. Unlike torch.export, it costs little more
than the forward pass.
"""

import logging
from typing import Any

from torch import nn

from l1sel.data.rows import Inputs, call_model
from l1sel.graph.control_flow import ControlFlowRecorder, is_input_check
from l1sel.graph.graph import Graph, get_owner
from l1sel.graph.recorder import AbortTrace, LinearSkippingRecorder, Recorder
from l1sel.models.cloning import weight_sharing_copy
from l1sel.utils.limits import reraise_out_of_memory

logger = logging.getLogger(__name__)

MAX_INPUT_CHECKS = 8  # bounds the calls of `is_input_check`, each of which is a forward pass


class UntraceableError(ValueError):
    """The recorded steps do not represent the model's forward pass."""


def run_on_copies(model: nn.Module, inputs: Inputs) -> Any:
    """Call a copy of `model` on copies of `inputs`, since a forward pass may mutate either."""
    return call_model(
        weight_sharing_copy(model, forward_only=True), {k: x.clone() for k, x in inputs.items()}
    )


def record_graph(model: nn.Module, inputs: Inputs) -> Graph:
    """Return the graph of `model` on `inputs`. Other inputs may take other branches."""
    recorder: Recorder = LinearSkippingRecorder(model, inputs)
    try:
        return _build_graph(recorder, recorder.run_model())
    except AbortTrace:
        logger.debug("a branch or shape may depend on a linear layer; recording with real values")
    recorder = Recorder(model, inputs)
    return _build_graph(recorder, recorder.run_model())


def record_training_graph(model: nn.Module, inputs: Inputs) -> Graph:
    """Return the graph of the branches that `model` takes in training mode.

    Modules without children stay in eval mode, so that BatchNorm does not update its statistics.
    """
    recorder = Recorder(model, inputs)
    for module in recorder.model.modules():
        module.training = bool(module._modules)
    return _build_graph(recorder, recorder.run_model())


def trace_static_graph(model: nn.Module, inputs: Inputs) -> tuple[Graph, Any]:
    """Return a graph that is valid for all inputs, and the model's output on `inputs`."""
    recorder = ControlFlowRecorder(model, inputs)
    try:
        output = recorder.run_model()
    except Exception as error:
        reraise_out_of_memory(error)
        record_graph(model, inputs)  # raises if the tensor-valued sizes are not the cause
        message = f"the forward pass raised {error!r} when given its sizes as tensors"
        raise UntraceableError(message) from error
    graph = _build_graph(recorder, output)
    if recorder.dependencies:
        raise UntraceableError(recorder.dependencies[0])
    for index, message in enumerate(recorder.branches):
        if index == MAX_INPUT_CHECKS or not is_input_check(model, inputs, index):
            raise UntraceableError(message)
    if unused := find_unused_weights(model, graph):  # their input channels are unknown
        layer = graph.weights[unused[0]].layer
        raise UntraceableError(f"the traced model does not run its layer {layer!r}")
    return graph, output


def find_unused_weights(model: nn.Module, graph: Graph) -> list[str]:
    """Return the names of the weights that no step of `graph` reads, except embeddings."""
    operands = {value for step in graph.steps for value in step.operands}
    return [
        name
        for name, value in graph.weights.items()
        if value not in operands
        if not isinstance(get_owner(model, name), nn.Embedding | nn.EmbeddingBag)
    ]


def _build_graph(recorder: Recorder, output: Any) -> Graph:
    graph = recorder.build_graph(output)
    if recorder.errors:
        raise UntraceableError(recorder.errors[0])
    return graph
