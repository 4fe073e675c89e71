"""Zeroes the weights that the graph shows to be unused, and checks the outputs afterwards."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import collect_tensors, is_dense_float
from l1sel.graph.liveness import LivenessAnalysis
from l1sel.graph.trace import UntraceableError, run_on_copies, trace_static_graph
from l1sel.models.exclusion import get_excluded_names
from l1sel.models.head import is_close


@torch.inference_mode(False)
@torch.no_grad()
def zero_unused_weights(model: nn.Module, inputs: Inputs, head: str | None) -> list[str]:
    """Zero the unused weights of `model`, an independent copy. Return notes on those left.

    Limits of the analysis are reported only if the layer named `head` ignores a feature.
    """
    weight = None if head is None else model.get_submodule(head).get_parameter("weight")
    should_report = weight is not None and not weight.bool().any(0).all()
    with preserve_random_state(next(iter(inputs.values()))):
        try:
            graph, outputs = trace_static_graph(model, inputs)
        except UntraceableError as error:
            reason = (
                "Weights that feed unused features were left, since the model cannot be traced:"
            )
            return [f"{reason} {error}."] if should_report else []
        liveness = LivenessAnalysis(graph)
        if not zero_dead_weights(
            model, inputs, liveness, collect_tensors(outputs), excluded=weight
        ):
            return ["Unused weights were left: the outputs were not the same without them."]
    return list(liveness.reasons.values()) if should_report else []


def zero_dead_weights(
    model: nn.Module,
    inputs: Inputs,
    liveness: LivenessAnalysis,
    outputs: list[Tensor],
    excluded: Tensor | None = None,
) -> bool:
    """Zero the weights that are not live. Undo that and return False if `outputs` change."""
    saved: list[tuple[Tensor, Tensor]] = []
    excluded_names = get_excluded_names(model)
    for name, is_live in liveness.weight_masks.items():
        parameter = model.get_parameter(name)
        is_excluded = parameter is excluded or name in excluded_names
        if is_dense_float(parameter) and not is_excluded and not is_live.all():
            saved.append((parameter, parameter.data))
            unused = torch.from_numpy(~is_live).to(parameter.device)
            parameter.data = parameter.data.clone().masked_fill_(unused, 0)
    if saved and not are_outputs_equal(collect_tensors(run_on_copies(model, inputs)), outputs):
        for changed, data in saved:
            changed.data = data
        return False
    return True


def preserve_random_state(tensor: Tensor) -> AbstractContextManager[None]:
    """Restore the CPU's and `tensor`'s random state on exit, since a forward pass may draw."""
    return torch.random.fork_rng([tensor.device] if tensor.is_cuda else [])


def are_outputs_equal(outputs: list[Tensor], expected: list[Tensor]) -> bool:
    return len(outputs) == len(expected) and all(
        torch.equal(a, b) or (a.is_floating_point() and is_close(a, b))
        for a, b in zip(outputs, expected, strict=True)
    )
