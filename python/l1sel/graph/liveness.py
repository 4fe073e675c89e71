"""Walks a graph backwards from its outputs, to find the weight entries that they depend on."""

import functools
from collections import defaultdict

import numpy as np

from l1sel.graph.graph import Graph, Step, Value, get_op_name
from l1sel.graph.liveness_rules import LiveMask, get_operand_masks, make_uniform_mask


class LivenessAnalysis:
    """The live entries of each weight, and messages on what kept unused ones alive."""

    def __init__(self, graph: Graph) -> None:
        self.consumers: dict[Value, list[tuple[Step | None, LiveMask]]] = defaultdict(list)
        self.reasons: dict[str, str] = {}  # by cause, the message nearest to the outputs
        for value in graph.outputs + graph.retained:
            self.consumers[value].append((None, make_uniform_mask(value, True)))
        for step in reversed(graph.steps):
            self._visit_step(step)
        self.weight_masks = {
            name: self._merge_masks(value)
            for name, value in graph.weights.items()
            if value in self.consumers
        }

    def _visit_step(self, step: Step) -> None:
        result_masks = [self._merge_masks(v) for v in step.results if v in self.consumers]
        if not result_masks and step.function is None:
            return  # the alias is never read again
        operand_masks = get_operand_masks(step, result_masks)
        for value, mask in operand_masks:
            self.consumers[value].append((step, _compact_mask(mask)))
        if all(mask.all() for mask in result_masks):
            return
        weighted = [(value, mask) for value, mask in operand_masks if value.layer is not None]
        if weighted and all(mask.all() for _, mask in weighted):
            name = _describe_step(step)
            self.reasons.setdefault(
                name,
                f"Weights of {weighted[0][0].layer!r} were left: unused units pass through "
                f"{name}, where they may affect the others.",
            )

    def _merge_masks(self, value: Value) -> LiveMask:
        consumers = self.consumers[value]
        mask = _compact_mask(functools.reduce(np.logical_or, (mask for _, mask in consumers)))
        if len(consumers) > 1 and value.layer is not None:
            self._explain_extra_consumer(value)
        return mask

    def _explain_extra_consumer(self, value: Value) -> None:
        consumers = self.consumers[value]
        # A consumer with an all-false mask reads only the shape, or is itself dead.
        partial_masks = [mask for _, mask in consumers if mask.size > 1]
        for step, mask in consumers:
            if partial_masks and (mask & ~partial_masks[0]).any():
                use = f"read by {_describe_step(step)}" if step else "returned or kept by the model"
                self.reasons.setdefault(
                    "reader" if step else "output",
                    f"Weights of {value.layer!r} were left: units that one reader ignores are "
                    f"also {use}.",
                )


def _compact_mask(mask: LiveMask) -> LiveMask:
    if mask.size != 1 and (mask.all() or not mask.any()):
        return np.full((1,) * mask.ndim, mask.any())
    return np.asarray(mask)


def _describe_step(step: Step) -> str:
    if step.function is None:
        return "a write to a view"
    name = get_op_name(step.function)
    weights = [v.layer for v in step.operands if v.constant is not None and v.layer is not None]
    return f"{name} in {weights[0]!r}" if weights else name
