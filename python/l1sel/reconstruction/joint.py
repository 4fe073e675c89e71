"""Fits all layers together to the dense network's outputs, if the network is cheap to run.

A layer that is fitted alone ignores which of its errors later layers tolerate. That matters most
in a small network with few weights left, and there many passes cost only seconds. So the fit runs
on the model's own device, whichever one the engine computes on.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, call_model, clone_inputs
from l1sel.graph.predictions import compute_output_scale, get_predictions, group_by_output
from l1sel.graph.trace import run_on_copies
from l1sel.models.adapters.huggingface.masks import MASK_KEY
from l1sel.models.cloning import independent_copy
from l1sel.reconstruction.layer_regression import LayerRegression
from l1sel.reconstruction.passes import PausedPass, count_rows, prepare_batch
from l1sel.reconstruction.storage import ActivationBudget
from l1sel.solvers.quasi_newton import iterate_lbfgs
from l1sel.utils.arrays import are_probabilities
from l1sel.utils.limits import reraise_out_of_memory
from l1sel.utils.progress import Progress

logger = logging.getLogger(__name__)

JOINT_PASSES = 80  # L-BFGS evaluations, each a forward and a backward pass over the rows
JOINT_MAX_MACS = 1e11  # over all those passes, which limits the fit to seconds
MACS_PER_STEP = 1e6  # multiply-adds that take as long as the overhead of one torch call
# All weights are free at once, so the fit needs many rows: of all rows, and of a subsample.
JOINT_MIN_ROWS = 500
JOINT_MIN_SUBSAMPLED_ROWS = 2000
JOINT_MAX_OUTPUT_VALUES = 2**24  # the dense outputs of all rows are held, and logits can be large


class JointFit:
    """Collects the layers that the engine updates, and then fits their parameters at once."""

    def __init__(
        self, model: nn.Module, dense: nn.Module, passes: Sequence[PausedPass], progress: Progress
    ) -> None:
        self.model, self.dense, self.progress = model, dense, progress
        self.batches = _select_affordable_batches(model, passes)
        shapes = ([v.shape for step in x.graph.steps for v in step.results] for x in passes)
        self.activation_count = (
            max(sum(map(math.prod, each)) for each in shapes) if self.batches else 0
        )
        # A diagonal preconditioner, by parameter name. It is zero for entries that must not change.
        self.step_sizes: dict[str, Tensor] = {}

    def add_layer(self, regression: LayerRegression) -> None:
        """Include the nonzero weights of a layer that has just been refitted."""
        layer = regression.layer
        stored_weight = layer.get_weight(self.model)
        if not self.batches or stored_weight.element_size() < 4:
            return
        weight = regression.read_weight()
        output_std = regression.target_moments.variance.mean().sqrt() / regression.scale.abs()
        is_free = regression.matched & weight.any(2, keepdim=True)
        output_std = output_std.where(is_free, 0).nan_to_num(0, 0, 0)
        input_rms = (regression.input_scale + regression.input_mean.square()).sqrt()
        sizes = (output_std / input_rms * (weight != 0)).reshape(stored_weight.shape)
        layer.view_by_unit(self._get_step_sizes(layer.name)).copy_(sizes)
        if regression.has_intercept and layer.norm is None:
            bias_sizes = self._get_step_sizes(layer.arguments["bias"].name)
            layer.slice_bias(bias_sizes).copy_(output_std.flatten())

    def _get_step_sizes(self, name: str) -> Tensor:
        return self.step_sizes.setdefault(name, torch.zeros_like(self.model.get_parameter(name)))

    def run(self, budget: ActivationBudget) -> None:
        """Write the iterate with the least error on every fifth row, which the gradient omits.

        The activations that a backward pass reads count against `budget`.
        """
        if not self.step_sizes:
            logger.debug("skipping the joint fit: too few rows, too many MACs, or low precision")
            return
        trial = independent_copy(self.model).requires_grad_(False)
        parameters = [trial.get_parameter(name).requires_grad_() for name in self.step_sizes]
        start, sizes = _concatenate(parameters), _concatenate(list(self.step_sizes.values()))
        free = sizes.nonzero()[:, 0]
        expected = [
            get_predictions(run_on_copies(self.dense, prepare_batch(self.dense, x)))
            for x in self.batches
        ]
        objective = _Objective(expected)
        row_count, validation_error = sum(map(count_rows, self.batches)), math.inf

        # The hooks would take longer than the steps of a network whose activations all fit.
        may_spill = self.activation_count * start.element_size() > budget.free_bytes
        store_activations = budget.store_saved_tensors if may_spill else nullcontext

        def write_iterate(network: nn.Module, x: Tensor) -> None:
            parts = start.index_add(0, free, sizes[free] * x).split([p.numel() for p in parameters])
            for name, part in zip(self.step_sizes, parts, strict=True):
                network.get_parameter(name).data.copy_(part.view_as(self.step_sizes[name]))

        def evaluate_iterate(x: Tensor) -> tuple[float, Tensor]:
            nonlocal validation_error
            write_iterate(trial, x)
            trial.zero_grad()
            train_error, validation_error, first_row = 0.0, 0.0, 0
            for batch, targets in zip(self.batches, expected, strict=True):
                inputs = clone_inputs(prepare_batch(trial, batch))
                with torch.enable_grad(), store_activations():
                    outputs = get_predictions(call_model(trial, inputs))
                    errors = objective.compute_row_errors(outputs, targets, batch) / row_count
                    is_validation = (first_row + torch.arange(len(errors))) % 5 == 0
                    loss = errors[~is_validation].sum()
                    loss.backward()
                train_error += loss.item()
                validation_error += errors[is_validation].sum().item()
                first_row += len(errors)
            self.progress.skip_rows(row_count)
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
            return train_error, (_concatenate(gradients) * sizes)[free]

        self.progress.start_bar(row_count * JOINT_PASSES)
        try:
            iterates = iterate_lbfgs(evaluate_iterate, torch.zeros_like(start[free]), JOINT_PASSES)
            # `iterate_lbfgs` is lazy, so `validation_error` is that of the iterate just yielded.
            best = min(iterates, key=lambda _: validation_error)
        except RuntimeError as error:  # mismatched outputs, or no backward pass
            reraise_out_of_memory(error)
            logger.info("discarding the joint fit: %s", error)
            return
        write_iterate(self.model, best)


def _select_affordable_batches(model: nn.Module, passes: Sequence[PausedPass]) -> list[Inputs]:
    """Return as many batches as JOINT_MAX_MACS allows, or none if they have too few rows."""
    costs = []
    for forward in passes:
        layers = forward.recording.layers.values()
        macs = sum(math.prod(x.position_shape) * x.get_weight(model).numel() for x in layers)
        # A backward pass costs two forward ones.
        costs.append(3 * (macs + MACS_PER_STEP * len(forward.graph.steps)))
    budget = JOINT_MAX_MACS / JOINT_PASSES
    output_count = sum(math.prod(v.shape) for forward in passes for v in forward.graph.outputs)
    stride = math.ceil(max(1, sum(costs) / budget, output_count / JOINT_MAX_OUTPUT_VALUES))
    batches = [forward.inputs for forward in passes[::stride]]
    min_rows = JOINT_MIN_ROWS if stride == 1 else JOINT_MIN_SUBSAMPLED_ROWS
    return batches if sum(map(count_rows, batches)) >= min_rows and max(costs) <= budget else []


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


class _Objective:
    """Sums the errors of all outputs, each relative to its variance in the unit of the first.

    `expected` holds the dense network's outputs, indexed [batch][output].
    """

    def __init__(self, expected: Sequence[Sequence[Tensor]]) -> None:
        outputs = group_by_output(expected)
        self.is_log_probability = [
            all(x.ndim > 1 and are_probabilities(x.exp()) for x in parts) for parts in outputs
        ]
        # A divergence has no unit, so its scale is the number of distributions.
        self.scales = [
            sum(x.shape[:-1].numel() for x in parts) if is_log else compute_output_scale(parts)
            for parts, is_log in zip(outputs, self.is_log_probability, strict=True)
        ]

    def compute_row_errors(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], batch: Inputs
    ) -> Tensor:
        """Return each row's error, without outputs that lack a row axis or changed shape."""
        errors = [
            _compute_output_errors(output, target, batch, is_log) * (self.scales[0] / scale)
            for output, target, is_log, scale in zip(
                outputs, targets, self.is_log_probability, self.scales, strict=False
            )
            if output.shape == target.shape and output.shape[:1] == (count_rows(batch),)
        ]
        if not errors:
            raise RuntimeError("no output has the dense network's shape and one entry per row")
        return torch.stack(errors).sum(0)


def _compute_output_errors(output: Tensor, target: Tensor, batch: Inputs, is_log: bool) -> Tensor:
    """Return each row's Kullback-Leibler divergence if `is_log`, or else its squared error."""
    target, mask = target.to(output), batch.get(MASK_KEY)
    errors = target.exp() * (target - output) if is_log else (output - target).square()
    if mask is not None and errors.shape[:-1] == mask.shape:
        errors = errors * (mask != 0).to(errors)[..., None]
    return errors.reshape(len(errors), -1).sum(1)
