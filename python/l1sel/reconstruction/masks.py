"""Layers that multiply their weight by a mask as they run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from l1sel.graph.graph import Graph, Step, Value, get_op_name, is_dense_float, map_arguments
from l1sel.reconstruction.layers import get_stored_tensor
from l1sel.utils.arrays import is_binary


def apply_masks(model: nn.Module, graph: Graph) -> None:
    """Write the masks' zeros into the weights, which changes no output."""
    for _, weight, mask in _find_masked_weights(model, graph):
        get_stored_tensor(model, weight).mul_(mask)


def remove_mask_steps(model: nn.Module, graph: Graph) -> list[Step]:
    """Return the steps with each masked product replaced by its weight, if the two are equal."""
    replacements = {
        product: weight
        for product, weight, mask in _find_masked_weights(model, graph)
        if torch.equal(get_stored_tensor(model, weight) * mask, get_stored_tensor(model, weight))
    }
    steps = []
    for step in graph.steps:
        if replacements.keys() & step.operands:
            parts = step.args, step.kwargs, step.operands
            args, kwargs, operands = map_arguments(parts, Value, lambda v: replacements.get(v, v))
            steps.append(replace(step, args=args, kwargs=kwargs, operands=operands))
        elif not replacements.keys() & step.results:
            steps.append(step)
    return steps


def _find_masked_weights(model: nn.Module, graph: Graph) -> Iterator[tuple[Value, Value, Tensor]]:
    """Yield (product, weight, mask) for each weight that is only read to multiply it by a mask."""
    read_counts = Counter(value for step in graph.steps for value in step.operands)
    written = {step.operands[index] for step in graph.steps for index in step.mutated_indices}
    for step in graph.steps:
        if get_op_name(step.function) != "mul" or len(step.operands) != 2:
            continue
        product = step.results[0]
        for weight, operand in (step.operands, step.operands[::-1]):
            mask = (
                get_stored_tensor(model, operand) if operand.name else graph.captured.get(operand)
            )
            if (
                weight in graph.weights.values()
                and is_dense_float(weight.constant)
                and read_counts[weight] == 1
                and weight.shape == product.shape
                and product not in {*written, *graph.outputs}
                and mask is not None
                and is_binary(mask)
            ):
                yield product, weight, mask
                break
