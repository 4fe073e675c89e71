"""Runs one model eagerly: up to its head or, if it has no head to refit, to its output."""

import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from l1sel.data.deduplication import SCRATCH_VALUES
from l1sel.data.losses import compute_custom_losses, compute_records, get_record_width
from l1sel.data.rows import Inputs, call_model, clone_inputs, move_inputs, split_inputs
from l1sel.data.sample import Block, BlockPart
from l1sel.data.targets import OutputSpec, Task
from l1sel.execution.batchnorm_folding import can_rewrite, generate_rewrites
from l1sel.models import padding
from l1sel.models.cloning import count_nonzero, get_placement, get_weights, weight_sharing_copy
from l1sel.models.errors import CandidateError, HeadError, wrap_candidate_errors
from l1sel.models.head import HeadLayer, get_float_outputs, is_close
from l1sel.models.inspection import RunContext, get_layout
from l1sel.models.output import OutputReader
from l1sel.models.token_skipping import copy_with_token_skipping
from l1sel.utils.arrays import get_compute_device

logger = logging.getLogger(__name__)

# Each pair is for a CPU and for a GPU.
BATCH_BYTES = 2**22, 2**28  # of a batch's largest activation: it fits the cache, or fills the GPU
REWRITE_BYTES = 2**24, 2**27  # of activations, from which folding BatchNorm pays
BATCH_TOKENS = 512, 2**15  # in a batch of sentences of like length


class Runner:
    """One candidate network. It works on a copy, and keeps the caller's as `source`."""

    def __init__(self, source: nn.Module, context: RunContext) -> None:
        if not isinstance(source, nn.Module):
            raise CandidateError(f"the candidate is a {type(source).__name__}, not an nn.Module")
        self.source, self.context = source, context
        with wrap_candidate_errors():
            self.model = (
                source if context.disposable else weight_sharing_copy(source, forward_only=True)
            )
        weights = get_weights(self.model)
        if not weights:
            raise HeadError("the model has no weights, and so no linear layer or 1x1 convolution")
        original_device, self.dtype = get_placement(self.model)
        self.device = context.device or get_compute_device(original_device)
        self.nonzero_count = count_nonzero(weights)
        self.weight_count = sum(weight.numel() for weight in weights)
        if self.device != original_device:
            if context.disposable:  # `source` must stay where it is
                self.model = weight_sharing_copy(source, forward_only=True)
            with wrap_candidate_errors():
                self.model = self.model.to(self.device)
        self.probe = self._move_inputs(context.probe)
        self.layout = get_layout(self.model, source, self.probe, context)
        self.head = self.layout.head
        if self.head is not None:
            layer = cast(HeadLayer, self.model.get_submodule(self.head.name))
            self.head = replace(self.head, layer=layer)
        context.device = self.device
        on_gpu = self.device.type != "cpu"
        # Large weights are read once for each batch, so they ask for more rows than a cache holds.
        self.batch_bytes = max(BATCH_BYTES[on_gpu], self.layout.bytes // 4)
        self._rewrite_bytes = REWRITE_BYTES[on_gpu]
        self._loader_batches: dict[tuple[nn.Module, int, int], Tensor] | None = None

    @property
    def _static_outputs(self) -> OutputSpec:
        return (
            self.head.outputs
            if self.head
            else cast(OutputReader, self.layout.output_reader).outputs
        )

    @cached_property
    def may_output_probabilities(self) -> bool:
        """Whether `outputs` depends on the weights, because the targets lie between 0 and 1."""
        outputs, y = self._static_outputs, self.context.probe_y
        if y is None or not outputs.size or not y.is_floating_point() or outputs.probabilities:
            return False
        return bool(((y >= 0) & (y <= 1)).all())

    @property
    def outputs(self) -> OutputSpec:
        head, y, outputs = self.head, self.context.probe_y, self._static_outputs
        if y is None or not self.may_output_probabilities:
            return outputs
        if head is None:
            task = Task("regression", outputs.size, outputs.per_token)
            z = cast(OutputReader, self.layout.output_reader).get_logits(
                self._call_model(self.model, self.probe), self.probe, task
            )
        else:
            features = self.run_model(self.model, self.probe).to(head.weight)
            z = nn.functional.linear(features, head.weight, head.bias)
        return outputs._replace(fraction_like=_resembles_probabilities(z.float().cpu(), y))

    def compute_features(self, block: Block) -> Tensor:
        """Return the (observations, width) inputs of the head or, without one, the records."""
        if self.layout.ignores_padding and not block.task.per_token:
            block = padding.batch_by_length(block, BATCH_TOKENS[self.device.type != "cpu"]) or block
        size = self._get_activation_bytes(block)
        # The choice depends only on the block, so that a resumed run rounds as the first did.
        model = (
            self._optimized_model if size * block.prefix_ratio > self._rewrite_bytes else self.model
        )
        results = [self._run_part(model, part, block.task) for part in block.parts]
        if self.layout.token_layers.first and model is not self.model:
            # NaN shows rows on which the head does read later tokens.
            results = [
                values if values.isfinite().all() else self._run_part(self.model, part, block.task)
                for values, part in zip(results, block.parts, strict=True)
            ]
        return block.gather_observations(results)

    def compute_plain_features(self, block: Block) -> Tensor:
        """Return `compute_features` with no shortcut, and no branch on values."""
        parts = [self._run_in_batches(self.model, part, block.task) for part in block.parts]
        return block.gather_observations(parts)

    def _get_activation_bytes(self, block: Block) -> float:
        """Return the size of the largest activation, if all rows of `block` ran in one batch."""
        inputs = (x for part in block.parts for x in part.inputs.values())
        return self.layout.activation_bytes_per_value * sum(x.numel() for x in inputs)

    def _run_part(self, model: nn.Module, part: BlockPart, task: Task) -> Tensor:
        if self._loader_batches is None:
            try:
                return self._run_in_batches(model, part, task)
            except CandidateError:
                # A model that packs sequences may need them sorted, or the longest among them.
                lengths = (x.ndim == 1 and not x.is_floating_point() for x in part.inputs.values())
                if part.bucket is None or part.bucket.batches is None or not any(lengths):
                    raise
                logger.debug("the model runs only on the loader's original batches")
                self._loader_batches = {}
        bucket, results = part.bucket, []
        assert bucket is not None and bucket.batches is not None and part.indices is not None  # noqa: PT018
        for row, batch_index in zip(
            part.indices.tolist(), bucket.batches[part.indices].tolist(), strict=True
        ):
            start, stop = torch.searchsorted(
                bucket.batches, torch.tensor([batch_index, batch_index + 1])
            )
            if (key := (model, id(bucket), batch_index)) not in self._loader_batches:
                inputs = {name: x[start:stop] for name, x in bucket.inputs.items()}
                batch = BlockPart(
                    inputs, task.encode_targets(bucket.y[start:stop]), bucket.y[start:stop]
                )
                self._loader_batches[key] = self._run_batch(model, batch, task)
            results.append(
                self._loader_batches[key].unflatten(0, (int(stop - start), -1))[row - start]
            )
        return torch.cat(results)

    def _run_in_batches(self, model: nn.Module, part: BlockPart, task: Task) -> Tensor:
        rows, size = (
            len(part.y),
            self.layout.activation_bytes_per_value * sum(x.numel() for x in part.inputs.values()),
        )
        while True:
            count = min(rows, math.ceil(size / self.batch_bytes))
            if count == 1:
                batches = [part]
            else:
                splits = part.targets.tensor_split(count), part.y.tensor_split(count)
                batches = list(map(BlockPart, split_inputs(part.inputs, count), *splits))
            try:
                results = [self._run_batch(model, batch, task) for batch in batches]
                return results[0] if count == 1 else torch.cat(results)
            except torch.OutOfMemoryError:
                if count >= rows:
                    raise
                self.batch_bytes = math.ceil(size / count / 2)

    def _run_batch(self, model: nn.Module, batch: BlockPart, task: Task) -> Tensor:
        rows, tokens = batch.targets.shape[:2]
        if task.kind == "custom":
            output = self._call_model(model, batch.inputs)
            return compute_custom_losses(task, output, batch.y.to(self.device))[:, None]
        if self.head is not None:
            results = self.run_model(model, batch.inputs, batch.y.shape[1:])
        else:
            output = self._call_model(model, batch.inputs)
            results = cast(OutputReader, self.layout.output_reader).get_logits(
                output, batch.inputs, task
            )
        if len(results) != rows * tokens:
            raise CandidateError(
                f"the model gives {len(results) // rows} outputs for a row with {tokens} labels"
            )
        if self.head is not None:
            return results
        y = batch.targets.flatten(0, 1).to(self.device)
        y = y if y.is_floating_point() else y.clamp(min=0)
        step = max(1, SCRATCH_VALUES * (64 if results.is_cuda else 1) // results.shape[1])
        row_records = results.new_empty((len(y), get_record_width(task)), dtype=torch.float64)
        for destination, z, values in zip(
            *(each.split(step) for each in (row_records, results, y)), strict=True
        ):
            destination.copy_(_compute_row_records(task, z, values))
        if task.loss is not None:
            row_records[:, 0] = compute_custom_losses(task, output, batch.y.to(self.device))
        return row_records

    def _call_model(self, model: nn.Module, inputs: Inputs) -> Any:
        with wrap_candidate_errors():
            return call_model(model, clone_inputs(self._move_inputs(inputs)))

    def run_model(self, model: nn.Module, inputs: Inputs, label_size: Sequence[int] = ()) -> Tensor:
        """Return the features of `model`, which is this candidate or an optimized copy of it."""
        if (head := self.head) is None:
            outputs = get_float_outputs(self._call_model(model, inputs)).values()
            return torch.cat([torch.empty(0, device=self.device), *(z.flatten() for z in outputs)])
        return head.compute_features(model, self._move_inputs(inputs), label_size)

    def _move_inputs(self, inputs: Inputs) -> Inputs:
        return move_inputs(inputs, self.device, self.dtype)

    @property
    def has_shortcuts(self) -> bool:
        """Whether `compute_features` can be faster than `compute_plain_features`."""
        layout = self.layout
        rewrites = self.device.type == "cpu" and can_rewrite(self.model)
        return rewrites or layout.ignores_padding or any(layout.token_layers)

    @cached_property
    def _optimized_model(self) -> nn.Module:
        model, layers = self._rewrite_model(), self.layout.token_layers
        return copy_with_token_skipping(model, layers) if any(layers) else model

    def _rewrite_model(self) -> nn.Module:
        """Return the first rewritten copy whose features match, or else the model itself."""
        expected = None
        for rewritten_model in generate_rewrites(
            self.model, lambda model: self.run_model(model, self.probe)
        ):
            expected = self.run_model(self.model, self.probe) if expected is None else expected
            # For example, a model may `view` an activation whose layout has changed.
            with contextlib.suppress(CandidateError):
                if is_close(self.run_model(rewritten_model, self.probe), expected):
                    return rewritten_model
            logger.debug("a rewritten copy of %s gave other features", type(self.model).__name__)
        return self.model


def _compute_row_records(task: Task, z: Tensor, y: Tensor) -> Tensor:
    """Return (rows, record width) records. A vocabulary is reduced fastest in its own layout."""
    if task.predicts_class and y.ndim == 1:
        # Not cross_entropy: under vmap it imports torch's compiler, which takes a second.
        losses = -z.log_softmax(1).gather(1, y[:, None])[:, 0]
        return torch.stack([losses.double(), z.max(1).indices.double()], 1)
    return compute_records(task, z.T, y).T


def _resembles_probabilities(z: Tensor, y: Tensor) -> bool:
    """Return whether the (n, outputs) values `z` could be probabilities, and not logits."""
    deviation = float((z - 0.5).abs().max())
    if z.shape[1] > 1:
        return deviation < 1 and float((z.sum(1) - 1).abs().max()) < 0.5
    y = y.reshape(-1, 1)
    return deviation < 2 and (len(y) != len(z) or bool(z.dist(y) <= 2 * z.sigmoid().dist(y)))
