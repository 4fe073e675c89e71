"""The least-squares problems of the layers that read prunable units."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.replay import Replay
from l1sel.graph.trace import record_graph
from l1sel.models.adapters.huggingface.masks import get_attention_mask
from l1sel.reconstruction.engine import POSITIONS_PER_INPUT, TARGET_POSITIONS
from l1sel.reconstruction.layer_regression import BASE_RIDGE, LayerRegression
from l1sel.reconstruction.layers import Layer, find_layer_calls
from l1sel.reconstruction.passes import prepare_batch
from l1sel.utils.arrays import get_working_dtype, require_finite
from l1sel.utils.limits import require_memory


@dataclass
class ConsumerProblem:
    """The leading axis of `gram` and `weights` has length one, except for a mixture's experts."""

    layer: Layer
    gram: Tensor  # (experts, inputs, inputs), with its ridge
    weights: Tensor  # (experts, outputs, inputs)
    importance: Tensor  # (outputs, 1): what each output's error is multiplied by
    input_mean: Tensor  # zero if the layer has no bias or BatchNorm to absorb a constant

    def compute_relative_importance(self) -> Tensor:
        """Return `importance`, scaled so that losing all inputs is an error of 1.

        A group's errors are summed over its consumers, and logits may be far larger than the
        normalised outputs of the others.
        """
        weights = self.weights * self.importance
        variance = (weights @ self.gram).mul_(weights).sum()
        return self.importance * variance.rsqrt().nan_to_num(1, 1)


def convert_regression(regression: LayerRegression) -> ConsumerProblem:
    layer, gram = regression.layer, regression.gram + regression.compute_ridge(1).flatten().diag()
    weights = layer.get_weight(regression.model).flatten(2).to(gram)
    return ConsumerProblem(layer, gram, weights, regression.scale[0], regression.input_mean[0, 0])


def collect_pooled_problems(
    model: nn.Module, batches: Sequence[Inputs], names: Collection[str]
) -> list[ConsumerProblem]:
    """Return the problems of the weights `names`, each over all of its calls.

    This serves the layers that the reconstruction engine cannot visit, since no single step holds
    their regression: those that run more than once, and experts. It takes one pass over `batches`.
    """
    moments: dict[Hashable, _InputMoments] = {}
    generator = torch.Generator().manual_seed(0)
    for batch in batches if names else ():
        inputs = prepare_batch(model, batch)
        graph = record_graph(model, inputs)
        calls = find_layer_calls(graph)
        layers = {id(layer.step): layer for name in names for layer in calls.get(name, ())}
        forward = Replay.from_graph(graph, model, inputs)
        for step in graph.steps:
            if (layer := layers.get(id(step))) is not None:
                if layer.name not in moments:
                    moments[layer.name] = _InputMoments(model, layer)
                call_count = len(batches) * len(calls[layer.name])
                moments[layer.name].add_call(layer, forward, call_count, generator)
            forward.run_step()
    return [each.build_problem() for each in moments.values()]


class _InputMoments:
    """Accumulates the uncentred second moments of a layer's inputs, for each expert."""

    def __init__(self, model: nn.Module, layer: Layer) -> None:
        weights = layer.get_weight(model).flatten(2)
        self.layer, self.weights = layer, weights.to(get_working_dtype(weights.dtype))
        shape = len(weights), weights.shape[2], weights.shape[2]
        byte_count = math.prod(shape) * self.weights.element_size()
        require_memory(byte_count, weights.device, f"fitting {layer.name!r}", "pass it in exclude")
        self.sums, self.counts = self.weights.new_zeros(shape), self.weights.new_zeros(shape[0])

    def add_call(
        self, layer: Layer, forward: Replay, call_count: int, generator: torch.Generator
    ) -> None:
        """Add a sample of the inputs of `layer`, which is the next step of `forward`."""
        x, mask = forward.get_tensor(layer.arguments["input"]), get_attention_mask(forward.inputs)
        if layer.has_experts:
            parts = x.tensor_split(forward.get_tensor(layer.arguments["offs"]).tolist())
        else:
            positions = torch.arange(math.prod(layer.position_shape))
            if mask is not None and layer.position_shape in (mask.shape, (mask.numel(),)):
                positions = positions[mask.flatten().bool().cpu()]
            total = max(TARGET_POSITIONS, POSITIONS_PER_INPUT * self.weights.shape[2])
            order = torch.randperm(len(positions), generator=generator)
            positions = positions[order[: math.ceil(total / call_count)]]
            parts = layer.gather_inputs(x, positions.to(x.device)).unbind()
        for expert, part in enumerate(parts[: len(self.sums)]):
            part = part.to(self.sums.dtype)
            self.sums[expert].addmm_(part.T, part)
            self.counts[expert] += len(part)

    def build_problem(self) -> ConsumerProblem:
        """The ridge is that of a `LayerRegression`. It alone ranks an unreached expert."""
        require_finite(self.sums, f"on these rows, the input of {self.layer.name!r}")
        input_count, diagonal = self.weights.shape[2], self.sums.diagonal(dim1=1, dim2=2)
        moments = diagonal / self.counts.clamp(min=1)[:, None]
        scale = moments + moments.where(moments > 0, torch.nan).nanmedian().nan_to_num(1)
        diagonal += BASE_RIDGE * input_count * scale
        gram = self.sums.div_(self.counts.sum().clamp(min=1))
        importance = gram.new_ones(self.weights.shape[1], 1)
        return ConsumerProblem(
            self.layer, gram, self.weights, importance, gram.new_zeros(input_count)
        )
