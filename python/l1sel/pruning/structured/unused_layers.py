"""Handles the layers that the traced forward pass does not run."""

import logging

from torch import nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_groups import UnitGroup, UnitPartition
from l1sel.graph.graph import Graph
from l1sel.graph.trace import find_unused_weights, record_training_graph
from l1sel.pruning.unused import preserve_random_state
from l1sel.utils.limits import reraise_out_of_memory

logger = logging.getLogger(__name__)


def add_training_axes(model: nn.Module, probe: Inputs, graph: Graph, units: UnitPartition) -> None:
    """Extend `units` to the layers that only training runs, so that the result can be trained."""
    if not find_unused_weights(model, graph):
        return
    try:
        with preserve_random_state(next(iter(probe.values()))):
            training_graph = record_training_graph(model, probe).without_kv_cache()
            units.add_axes(UnitPartition(model, probe, training_graph))
    except Exception as error:  # the model may need targets in training mode
        reraise_out_of_memory(error)
        logger.info("the forward pass cannot be traced in training mode: %r", error)


def find_untraced_readers(
    model: nn.Module, graph: Graph, units: UnitPartition
) -> dict[UnitGroup, str]:
    """Return the groups that a layer on an untraced branch may read, with that layer's name.

    Other rows take other branches only if the forward pass reads a tensor's value in Python.
    """
    if not any(
        step.python_result is not None and any(x.constant is None for x in step.operands)
        for step in graph.steps
    ):
        return {}
    traced, readers = {name for name, _ in units.axes}, {}
    for name in find_unused_weights(model, graph):
        shape = graph.weights[name].shape
        if name in traced or sum(size > 1 for size in shape) < 2:
            continue
        # The innermost module that ran sees the outputs of its children, but not their internals.
        parts = name.split(".")
        prefixes = ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts))]
        scope = next((x for x in prefixes[::-1] if any(n.startswith(x) for n in traced)), "")
        for group in units.groups:
            children = {
                other.removeprefix(scope).partition(".")[0] if other.startswith(scope) else None
                for other, _ in group.axes
            }
            lengths = {len(units.axes[axis]) for axis in group.axes}
            if len(children) > 1 and any(size % n == 0 for size in shape[:2] for n in lengths):
                readers[group] = name.removesuffix(".weight")
    return readers
