"""One layer's least-squares problem: from its current inputs to the dense layer's outputs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from l1sel.reconstruction.layers import Layer, get_stored_tensor
from l1sel.reconstruction.moments import ColumnMoments, NormalEquations
from l1sel.reconstruction.storage import ActivationBudget, StoredViews, read_chunks
from l1sel.reconstruction.unit_matching import match_units
from l1sel.solvers.least_squares import solve_masked_least_squares

# Times an input's variance and the free weights per position, which is what overfitting grows with.
BASE_RIDGE = 0.4
RIDGE_MULTIPLIERS = 0.02, 0.15, 1, 4, 16, 64  # the best ridge differs a hundredfold between layers
RIDGE_SEARCH_UNITS = 12  # each multiplier costs a solve, so only this many units are tried
CG_STEP_RANGE = 8, 24  # conjugate-gradient steps; within it, they cost about as much as `gram`
CG_STEPS_PER_ROUND = 8  # a layer that can afford this many more gets another Gauss-Newton round


class SampleChunk(NamedTuple):
    """Some positions of a layer's sample."""

    inputs: Tensor  # (groups, positions, inputs)
    targets: Tensor  # (positions, dense units): the input of the dense layer's activation
    shortcut: Tensor | None  # (positions, units)
    has_activation: bool


class LayerRegression:
    """The regression of one layer, on a sample of positions (pixels or tokens).

    The sample is reduced to its moments chunk by chunk. It is stored, within a budget, only to
    match narrowed units and to fit through an activation function.

    Weights are (groups, units, inputs), and include the scale of a BatchNorm that follows. A
    convolution's inputs are ordered by kernel entry, then by channel. Inputs are centred if the
    layer has an intercept. All attributes are on the sample's device, wherever `model` is.

    Attributes:
        gram: (groups, inputs, inputs): the mean outer product of the inputs.
        target_moments: the mean and the variance of each unit's target.
        weights: the layer's weights before any update.
        offset: (groups, 1, units): what its bias and BatchNorm add before any update.
        matched: (groups, units, 1): whether each unit has a target.
        has_unmatched_units: whether a unit that is not dead lacks a target.
    """

    def __init__(
        self,
        model: nn.Module,
        layer: Layer,
        inputs: Tensor,
        targets: Tensor,
        shortcut: Tensor | None,
        has_activation: bool,
        dense_weight: Tensor | None,
        *,
        later_chunks: Iterable[SampleChunk] = (),
        expected_positions: int | None = None,
        budget: ActivationBudget | None = None,
    ) -> None:
        """`inputs` to `has_activation` are the first `SampleChunk`. Inputs are shifted in place.

        The targets have the units of `dense_weight`, which may be more than the layer has. With
        None they are the layer's own outputs. `expected_positions` is the size of all chunks.
        """
        self.model, self.layer, self.device = model, layer, inputs.device
        self._budget = budget or ActivationBudget(math.inf)
        scale, shift = (x.to(self.device) for x in layer.compute_norm_affine(model, inputs.dtype))
        bias = layer.get_bias(model)
        bias = None if bias is None else bias.to(self.device)
        self.scale = scale.view(len(inputs), -1, 1)
        self.weights = self.read_weight() * self.scale
        self.offset = self._split_groups((shift if bias is None else shift + scale * bias)[None])
        self.matched = torch.ones_like(self.scale, dtype=torch.bool)
        self.has_unmatched_units = False
        # A bias with zeros has been pruned too, and is not changed.
        is_live = self.weights.any(2).flatten()
        has_free_bias = bias is not None and layer.owns_bias and bool(bias[is_live].all())
        self.has_intercept = layer.norm is not None or has_free_bias
        self.has_activation = dense_weight is not None
        chunks: Iterator[SampleChunk] = itertools.chain(
            [SampleChunk(inputs, targets, shortcut, has_activation)], later_chunks
        )
        if dense_weight is not None and targets.shape[1] != len(scale):
            chunks = self._match_targets(chunks, dense_weight)
        # The first positions validate the ridge. They come from other rows than the rest.
        validation_count = (expected_positions or inputs.shape[1]) // 5
        self._equations = NormalEquations(self.weights, validation_count, dense_weight is not None)
        self._reduce_chunks(chunks)

    def read_weight(self) -> Tensor:
        """Return the layer's current weight without BatchNorm, on `device`. Do not write to it."""
        return self.layer.get_weight(self.model).to(self.device).flatten(2)

    def _split_groups(self, outputs: Tensor | None) -> Tensor:
        if outputs is None:
            return torch.zeros_like(self.scale).mT
        return outputs.unflatten(1, (len(self.scale), -1)).movedim(1, 0).contiguous()

    def _match_targets(
        self, chunks: Iterable[SampleChunk], dense_weight: Tensor
    ) -> Iterator[SampleChunk]:
        """Match the units on all `chunks`, and then yield those with one target for each unit."""
        stored = []

        def compute_outputs(chunk: SampleChunk) -> tuple[Tensor, Tensor]:
            parts = [self._budget.store(x) for x in chunk[:3] if isinstance(x, Tensor)]
            stored.append((parts, chunk.has_activation))
            outputs = chunk.inputs @ self.weights.mT + self._split_groups(chunk.shortcut)
            return outputs.movedim(0, 1).flatten(1), chunk.targets

        weights = (
            weight.to(self.weights).flatten(2).flatten(0, 1)
            for weight in (self.read_weight(), dense_weight)
        )
        dense_units, variance = match_units(map(compute_outputs, chunks), *weights)
        self.matched = (dense_units >= 0).view_as(self.scale)
        is_varying = variance > torch.finfo(variance.dtype).eps * variance.max()
        is_live = self.weights.any(2).flatten()
        self.has_unmatched_units = bool((is_varying & is_live)[dense_units < 0].any())
        while stored:
            parts, has_activation = stored.pop(0)
            inputs, targets, *rest = (part.read()[0] for part in parts)
            del parts  # frees their bytes in the budget
            yield SampleChunk(
                inputs, targets[:, dense_units], next(iter(rest), None), has_activation
            )

    def _reduce_chunks(self, chunks: Iterable[SampleChunk]) -> None:
        """Compute the moments, and store the sample if there is an activation to fit through."""
        self.target_moments = ColumnMoments()
        self._sample: tuple[list[StoredViews], ...] = [], [], []
        for index, chunk in enumerate(chunks):
            targets, shortcut = map(self._split_groups, (chunk.targets, chunk.shortcut))
            self.target_moments.add_chunk(targets)
            inputs, outputs = chunk.inputs, targets - shortcut
            if index == 0:
                input_origin = inputs.mean(1, keepdim=True) * self.has_intercept
                output_origin = outputs.mean(1, keepdim=True) if self.has_intercept else self.offset
            self._equations.add_chunk(inputs.sub_(input_origin), outputs.sub_(output_origin))
            self.has_activation &= chunk.has_activation
            if self.has_activation:
                parts = inputs, self.layer.apply_activation(targets), shortcut
                for column, x in zip(self._sample, parts, strict=True):
                    column.append(self._budget.store(x))
        # The stored inputs keep the mean `_input_shift`.
        self._input_shift, output_shift = self._equations.finalize(self.has_intercept)
        self.input_mean = input_origin + self._input_shift
        self._intercept = output_origin + output_shift
        self.position_count, self.gram = self._equations.counts[0], self._equations.grams[0]

    @cached_property
    def _cross_moments(self) -> Tensor:
        accumulated = self._equations.cross_moments
        return accumulated if len(accumulated) else self.weights @ self._equations.grams

    @property
    def cross_moment(self) -> Tensor:
        """(groups, units, inputs): the right-hand side of the normal equations."""
        return self._cross_moments[0]

    @cached_property
    def input_scale(self) -> Tensor:
        """(groups, 1, inputs): each input's variance, plus the median variance.

        The median keeps an input that is rarely active from getting a huge weight.
        """
        variance = self.gram.diagonal(dim1=1, dim2=2)[:, None]
        return variance + variance.where(variance > 0, torch.nan).nanmedian().nan_to_num(1)

    def compute_ridge(self, density: float) -> Tensor:
        """Return the (groups, 1, inputs) ridge towards `weights`, for a mask of that `density`."""
        weights_per_position = max(1, density * self.weights.shape[2]) / self.position_count
        return BASE_RIDGE * weights_per_position * self.input_scale

    def search_ridge(self, mask: Tensor) -> Tensor:
        """Return the multiple of `compute_ridge` with the least validation error under `mask`."""
        ridge, grams = self.compute_ridge(float(mask.float().mean())), self._equations.grams
        count, train_count = self._equations.counts
        if train_count in (0, count):
            return ridge
        units = slice(None, None, math.ceil(mask.shape[1] / RIDGE_SEARCH_UNITS))
        mask = (mask & self.matched)[:, units]
        rhs = self._cross_moments[:, :, units] - (self.weights[:, units] * mask) @ grams
        multipliers = ridge.new_tensor(RIDGE_MULTIPLIERS)
        ridges = ridge * multipliers.repeat_interleave(mask.shape[1])[:, None]
        rhs, mask = (x.tile(len(multipliers), 1) for x in (rhs, mask))
        steps = self.count_solver_steps(*CG_STEP_RANGE)
        deltas = solve_masked_least_squares(grams[1], rhs[1], ridges, mask, steps)
        # The change in the squared error, on all positions and on the training positions.
        changes = ((deltas @ grams - 2 * rhs) * deltas).unflatten(2, (len(multipliers), -1))
        change, train_change = changes.sum((1, 3, 4))
        return ridge * multipliers[(count * change - train_count * train_change).argmin()]

    def count_solver_steps(self, minimum: int, maximum: int) -> int:
        """Return how many products of the weights with `gram` cost as much as computing `gram`."""
        return min(maximum, max(minimum, self.position_count // (2 * self.weights.shape[1])))

    def refit(
        self, start: Tensor | None = None, mask: Tensor | None = None, ridge: Tensor | None = None
    ) -> None:
        """Fit the weights inside `mask` from `start`, and write them into the model.

        The defaults are `weights`, the layer's nonzero weights, and `search_ridge(mask)`.
        """
        if mask is None:
            mask = self.read_weight() != 0
        weights = (self.weights if start is None else start) * mask
        free = mask & self.matched & (self.scale != 0)
        ridge = self.search_ridge(mask) if ridge is None else ridge
        rhs = self.cross_moment - weights @ self.gram + ridge * (self.weights - weights)
        steps = self.count_solver_steps(*CG_STEP_RANGE)
        weights += solve_masked_least_squares(self.gram, rhs, ridge, free, steps)
        intercept = self._intercept
        if self.has_activation:
            weights, intercept = self._fit_activations(weights, intercept, ridge, free, steps)
        self._write_parameters(weights, intercept - self.input_mean @ weights.mT, mask)

    def _fit_activations(
        self, weights: Tensor, intercept: Tensor, ridge: Tensor, free: Tensor, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Return weights and an intercept with a lower error after the activation function.

        Each round is a Gauss-Newton step with the shared Gram matrix in place of each unit's own,
        a step length per unit, and no change to a unit whose loss would rise.
        """
        (inputs, expected, shortcuts), store = self._sample, self._budget.store
        activate, count = self.layer.apply_activation, self.position_count

        def sum_squares(x: Tensor) -> Tensor:
            return x.square_().sum(1, keepdim=True) / count

        def compute_penalty(weights: Tensor) -> Tensor:
            return (ridge * (weights - self.weights).square()).sum(2)[:, None]

        bias = intercept - self._input_shift @ weights.mT
        z = [store((x @ weights.mT).add_(bias + s)) for x, s in read_chunks(inputs, shortcuts)]
        for _ in range(max(1, steps // CG_STEPS_PER_ROUND)):
            loss, rhs = compute_penalty(weights), ridge * (self.weights - weights)
            intercept_delta, derivatives, z_deltas = torch.zeros_like(intercept), [], []
            for x, y, z_chunk in read_chunks(inputs, expected, z):
                with torch.enable_grad():
                    output = activate(leaf := z_chunk.detach().requires_grad_())
                    (derivative,) = torch.autograd.grad(output.sum(), leaf)
                derivatives.append(store(derivative))
                residual = y - output.detach()
                z_descent = derivative * residual
                rhs.baddbmm_(z_descent.mT, x, alpha=1 / count)
                intercept_delta += z_descent.sum(1, keepdim=True) * (self.has_intercept / count)
                loss += sum_squares(residual)
            rhs.baddbmm_(intercept_delta.mT, self._input_shift, alpha=-1)
            delta = solve_masked_least_squares(self.gram, rhs, ridge, free, steps // 2)
            bias = intercept_delta - self._input_shift @ delta.mT
            curvature = (ridge * delta.square()).sum(2)[:, None]
            for (x,) in read_chunks(inputs):
                z_deltas.append(store(z_delta := torch.baddbmm(bias, x, delta.mT)))
                curvature += sum_squares(derivatives.pop(0).read()[0] * z_delta)
            length = ((rhs * delta).sum(2)[:, None] + intercept_delta.square()) / curvature
            trial_loss = compute_penalty(weights + length.mT * delta)
            for y, z_chunk, z_delta in read_chunks(expected, z, z_deltas):
                trial_loss += sum_squares(y - activate(z_chunk.addcmul(z_delta, length)))
            length = length.where(trial_loss < loss, 0)
            weights, intercept = weights + length.mT * delta, intercept + length * intercept_delta
            z = [store(z.pop(0).read()[0].addcmul_(d, length)) for (d,) in read_chunks(z_deltas)]
        return weights * self._compute_variance_gain(z, intercept), intercept

    def _compute_variance_gain(self, z: list[StoredViews], intercept: Tensor) -> Tensor | float:
        """Return the factor that undoes half of each unit's shrinkage. Overwrites `z`.

        Least squares lowers the variance of its outputs, and that compounds over the layers.
        """
        if not self.has_intercept:
            return 1.0
        shortcut_mean = self.target_moments.mean - self._intercept
        sums = intercept.new_zeros(3, *intercept[:, 0].shape)
        for z_chunk, shortcut in read_chunks(z, self._sample[2]):
            branch = z_chunk.sub_(shortcut).sub_(intercept)
            shortcut = (shortcut - shortcut_mean).expand_as(branch)
            pairs = (branch, branch), (branch, shortcut), (shortcut, shortcut)
            sums += torch.stack([(first * second).sum(1) for first, second in pairs])
        # The gain g at which g * branch + shortcut has the targets' variance solves a quadratic.
        a, b, c = sums / self.position_count
        c = c - self.target_moments.variance[:, 0]
        gain = ((b * b - a * c).sqrt() - b) / a
        return gain.nan_to_num(1, 1, 1).clamp(1, 2).sqrt()[..., None]

    def _write_parameters(self, weights: Tensor, offset: Tensor, mask: Tensor) -> None:
        """Write the fit, except for units without a target or whose values overflow the dtype."""
        weight, bias = self.layer.get_weight(self.model), self.layer.get_bias(self.model)
        new_weight = (weights / self.scale).to(weight.dtype)
        shift = (offset - self.offset).mT / self.scale
        valid = self.matched & self.weights.any(2, keepdim=True)
        valid &= new_weight.isfinite().all(2, keepdim=True) & shift.to(weight.dtype).isfinite()
        weight.copy_(new_weight.where(valid, self.read_weight()).where(mask, 0).view_as(weight))
        shift = shift.where(valid, 0).flatten().to(weight.device)
        if self.layer.norm is not None:
            get_stored_tensor(self.model, self.layer.norm["running_mean"]).sub_(shift)
        elif self.has_intercept and bias is not None:
            bias.add_(shift)
