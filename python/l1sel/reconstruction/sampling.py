"""Samples a layer's inputs in the model, and its outputs in the dense network."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import Step
from l1sel.models.adapters.huggingface.masks import MASK_KEY
from l1sel.reconstruction.layer_regression import LayerRegression, SampleChunk
from l1sel.reconstruction.layers import Layer
from l1sel.reconstruction.matching import match_layers
from l1sel.reconstruction.passes import PausedPass, Recording, start_passes
from l1sel.reconstruction.storage import ActivationBudget
from l1sel.utils.arrays import get_working_dtype, require_finite

# Batches are joined into chunks of this many values, which share the overhead of each operation and
# still fit in the CPU cache. A larger Gram matrix sets the size, since every chunk rewrites it.
MIN_CHUNK_VALUES = 2**20


class LayerSample(NamedTuple):
    """One batch's part of the arguments of a `LayerRegression`."""

    layer: Layer
    inputs: Tensor
    targets: Tensor
    shortcut: Tensor | None
    has_activation: bool
    dense_weight: Tensor | None


class LayerSampler:
    """Holds a paused pass of each batch in `model`, and one in `dense` unless that is None."""

    def __init__(
        self,
        model: nn.Module,
        dense: nn.Module | None,
        batches: Sequence[Inputs],
        budget: ActivationBudget,
        weight_names: Container[str] | None,
        device: torch.device,
    ) -> None:
        self.passes = start_passes(model, batches, budget, device)
        self.dense_passes = [] if dense is None else start_passes(dense, batches, budget, device)
        self.dense_keys: dict[str, str] = {}
        if dense is not None:
            dense_layers = _collect_layers(self.dense_passes)
            self.dense_keys = match_layers(model, self.layers, dense, dense_layers)
        self.weight_names = weight_names
        self.visited_keys: set[str] = set()
        self.generator = torch.Generator().manual_seed(0)

    @property
    def layers(self) -> dict[str, Layer]:
        """The refittable layers of the model, by key."""
        return _collect_layers(self.passes)

    def list_pending_keys(self, recording: Recording) -> list[str]:
        """Return the keys of the unvisited layers in `weight_names`, in execution order."""
        return [
            key
            for key, layer in recording.layers.items()
            if key not in self.visited_keys
            if self.weight_names is None or layer.name in self.weight_names
        ]

    def count_positions(self, key: str) -> list[int]:
        """Count the output positions of layer `key` in each batch, without padding."""
        return [
            len(_find_unpadded_positions(forward.recording.layers[key], forward.inputs))
            for forward in self.passes
            if key in forward.recording.layers
        ]

    def sample_batch(self, index: int, key: str, fraction: float) -> LayerSample | None:
        """Advance batch `index` to layer `key`, and sample `fraction` of its positions.

        Return None if the batch does not reach the layer, or the dense network has no match.
        """
        forward = self.passes[index]
        with forward.load_activations():
            recording = forward.recording
            reached = forward.run_to_target(self._get_next_step)
            if forward.recording is not recording and self.dense_passes:
                # The batch took other branches than the recorded ones, so it may in dense too.
                self.dense_passes[index].record_again()
            if not reached or self.list_pending_keys(forward.recording)[0] != key:
                return None
            layer = forward.recording.layers[key]
            positions = _find_unpadded_positions(layer, forward.inputs)
            if not len(positions):
                return None
            if fraction < 1:
                order = torch.randperm(len(positions), generator=self.generator)
                positions = positions[order[: math.ceil(fraction * len(order))].sort().values]
            x = forward.get_tensor(layer.arguments["input"])
            positions, dtype = positions.to(x.device), get_working_dtype(x.dtype)
            inputs = layer.gather_inputs(x, positions).to(dtype)
            shortcut = _gather_shortcut(forward, layer, positions, dtype)
            if not self.dense_passes:
                targets = _run_layer(forward, layer, positions, dtype)
                if shortcut is not None:
                    targets = targets + shortcut
                has_activation = layer.activation is not None
                return LayerSample(layer, inputs, targets, shortcut, has_activation, None)
        return self._add_dense_targets(self.dense_passes[index], layer, positions, inputs, shortcut)

    def _get_next_step(self, recording: Recording) -> Step | None:
        keys = self.list_pending_keys(recording)
        return recording.get_layer_step(keys[0]) if keys else None

    def _add_dense_targets(
        self,
        dense_pass: PausedPass,
        layer: Layer,
        positions: Tensor,
        inputs: Tensor,
        shortcut: Tensor | None,
    ) -> LayerSample | None:
        key = self.dense_keys.get(layer.key, layer.key)
        with dense_pass.load_activations():
            if not dense_pass.run_to_target(lambda recording: recording.get_layer_step(key)):
                return None
            dense_layer = dense_pass.recording.layers[key]
            if dense_layer.position_shape != layer.position_shape:
                return None
            weight = dense_layer.get_weight(dense_pass.model)
            dense_shortcut = _gather_shortcut(dense_pass, dense_layer, positions, inputs.dtype)
            targets = _run_layer(dense_pass, dense_layer, positions, inputs.dtype)
            # The output is still in the CPU cache, and pooling may shrink it before it is stored.
            dense_pass.run_to_target(lambda recording: recording.get_next_layer_step(key))
        has_activation = bool(layer.activation and dense_layer.activation)
        if shortcut is not None and dense_shortcut is not None:
            targets += dense_shortcut  # so the layer also compensates for its shortcut's error
        elif shortcut is not None or dense_shortcut is not None:
            shortcut, has_activation = None, False
        return LayerSample(layer, inputs, targets, shortcut, has_activation, weight)


def build_regression(
    model: nn.Module, samples: Iterator[LayerSample], position_count: int, budget: ActivationBudget
) -> LayerRegression | None:
    """Consume one layer's `samples`, of about `position_count` positions. None if it is empty."""
    first = next(samples, None)
    if first is None:
        return None
    chunks = _generate_chunks(itertools.chain([first], samples))
    return LayerRegression(
        model,
        first.layer,
        *next(chunks),
        first.dense_weight,
        later_chunks=chunks,
        expected_positions=position_count,
        budget=budget,
    )


def _generate_chunks(samples: Iterable[LayerSample]) -> Iterator[SampleChunk]:
    pending, value_count = [], 0
    for sample in samples:
        pending.append(sample)
        value_count += sample.inputs.numel() + sample.targets.numel()
        groups, _, inputs = sample.inputs.shape
        if value_count >= max(MIN_CHUNK_VALUES, groups * inputs**2):
            yield _concatenate_samples(pending)
            value_count = 0
    if pending:
        yield _concatenate_samples(pending)


def _concatenate_samples(samples: list[LayerSample]) -> SampleChunk:
    """Join `samples`, and empty the list to free them."""
    layer = samples[0].layer
    inputs = torch.cat([sample.inputs for sample in samples], 1)
    targets = torch.cat([sample.targets for sample in samples])
    require_finite(inputs, f"on these rows, the input of {layer.key!r}")
    require_finite(targets, f"on these rows, the dense network's output of {layer.key!r}")
    shortcut = next((sample.shortcut for sample in samples if sample.shortcut is not None), None)
    if shortcut is not None:
        zeros = shortcut.new_zeros(1, shortcut.shape[1])  # for batches that take another branch
        parts = (
            zeros.expand(len(s.targets), -1) if s.shortcut is None else s.shortcut for s in samples
        )
        shortcut = torch.cat(list(parts))
    has_activation = all(sample.has_activation for sample in samples)
    samples.clear()
    return SampleChunk(inputs, targets, shortcut, has_activation)


def _collect_layers(passes: list[PausedPass]) -> dict[str, Layer]:
    return {key: layer for forward in passes for key, layer in forward.recording.layers.items()}


def _find_unpadded_positions(layer: Layer, batch: Inputs) -> Tensor:
    """Return the flat indices of the layer's output positions that are not padding."""
    shape, mask = layer.position_shape, batch.get(MASK_KEY)
    if mask is not None and mask.ndim == 2:
        # torch's attention puts the token axis before the row axis.
        if shape == tuple(mask.T.shape) and (shape != tuple(mask.shape) or layer.tokens_first):
            return mask.T.flatten().nonzero()[:, 0].cpu()
        if shape in (tuple(mask.shape), (mask.numel(),)):
            return mask.flatten().nonzero()[:, 0].cpu()
    return torch.arange(math.prod(shape))


def _gather_shortcut(
    forward: PausedPass, layer: Layer, positions: Tensor, dtype: torch.dtype
) -> Tensor | None:
    if layer.shortcut is None:
        return None
    return layer.gather_outputs(forward.get_tensor(layer.shortcut), positions).to(dtype)


def _run_layer(forward: PausedPass, layer: Layer, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """Run the layer, and return its (positions, units) outputs after its BatchNorm."""
    scale, shift = (x.to(forward.device) for x in layer.compute_norm_affine(forward.model, dtype))
    return shift.addcmul(layer.gather_outputs(forward.run_step(), positions).to(dtype), scale)
