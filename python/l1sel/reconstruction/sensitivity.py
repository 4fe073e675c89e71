"""How much an error in each unit changes the network's output. This needs no labels."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.predictions import compute_output_scale
from l1sel.reconstruction.layers import Layer
from l1sel.reconstruction.passes import PausedPass, Recording, count_rows, start_passes
from l1sel.reconstruction.storage import ActivationBudget
from l1sel.utils.arrays import get_working_dtype
from l1sel.utils.limits import reraise_out_of_memory


def compute_sensitivities(
    model: nn.Module,
    batches: Sequence[Inputs],
    memory: float = math.inf,
    device: torch.device | None = None,
) -> dict[str, Tensor]:
    """Return, by layer key, the ratio of the output's squared error per row to each unit's.

    A unit's error is that of a `LayerRegression`: the mean over positions, after any BatchNorm.
    One backward pass from random signs estimates all ratios. It computes on `device`, and its
    activations beyond `memory` bytes go to a temporary file. The ratios are on the model's device.
    Layers without a gradient are omitted.
    """
    generator = torch.Generator().manual_seed(0)
    sums: dict[str, Tensor] = {}
    budget = ActivationBudget(memory)
    for forward in start_passes(model, batches, budget, device):
        with torch.enable_grad(), budget.store_saved_tensors():
            for key, squares in _sum_squared_gradients(forward, generator).items():
                layer = forward.recording.layers[key]
                scale, _ = layer.compute_norm_affine(model, squares.dtype)
                squares = (squares.to(scale.device) / scale.square()).nan_to_num(0, 0, 0)
                sums[key] = sums.get(key, 0) + squares
    row_count = sum(count_rows(batch) for batch in batches)
    return {key: total / row_count for key, total in sums.items() if total.any()}


def _sum_squared_gradients(forward: PausedPass, generator: torch.Generator) -> dict[str, Tensor]:
    """Return each unit's squared gradient of a random projection of the predictions."""
    sums: dict[str, Tensor] = {}

    def reduce_gradient(layer: Layer, gradient: Tensor) -> None:
        gradient = gradient.movedim(1, -1) if layer.window else gradient
        gradient = gradient.reshape(-1, gradient.shape[-1]).to(get_working_dtype(gradient.dtype))
        sums[layer.key] = gradient.square().sum(0)

    # Every layer's output depends on this leaf, so that its gradient passes through all of them.
    zero = torch.zeros((), device=forward.device, requires_grad=True)
    recording = forward.recording
    for key, layer in recording.layers.items():
        forward.run_to_target(partial(Recording.get_layer_step, key=key))
        if forward.recording is not recording:
            return _sum_squared_gradients(forward, generator)
        forward.values[layer.output] = forward.run_step() + zero
        forward.values[layer.output].register_hook(partial(reduce_gradient, layer))
    forward.run_to_target(lambda current: current.graph.steps[-1] if current.layers else None)
    if forward.recording is not recording:
        forward.record_again()
        return _sum_squared_gradients(forward, generator)
    outputs = [x for x in forward.get_predictions() if x.requires_grad] if recording.layers else []
    forward.values.clear()
    if not outputs:
        return {}
    # Each output counts relative to its own variance, in the unit of the first.
    scales = [compute_output_scale([x.detach()]) for x in outputs] if outputs[1:] else [1]
    projections = []
    for output, scale in zip(outputs, scales, strict=True):
        bits = torch.randint(2, output.shape, generator=generator, dtype=torch.int8)
        projections.append(bits.to(output).mul_(2).sub_(1).mul_(math.sqrt(scales[0] / scale)))
    try:
        torch.autograd.grad(outputs, zero, projections, allow_unused=True)
    except RuntimeError as error:  # in-place operations can prevent a backward pass
        reraise_out_of_memory(error)
        return {}
    return sums
