"""Chooses each layer's zeros and its weights together, so that it gives the dense outputs."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.models.cloning import independent_copy, weight_sharing_copy
from l1sel.pruning.weights import PrunableWeights
from l1sel.reconstruction.engine import ReconstructionEngine
from l1sel.reconstruction.layer_regression import LayerRegression
from l1sel.reconstruction.layers import Layer, format_layer_names
from l1sel.reconstruction.passes import count_rows
from l1sel.reconstruction.sensitivity import compute_sensitivities
from l1sel.solvers.subsets import Admm, SparsityPattern, mask_top_k
from l1sel.utils.progress import Progress

logger = logging.getLogger(__name__)

MIN_ADMM_STEPS, MAX_ADMM_STEPS = 12, 90  # between them, they cost about as much as the Gram matrix
SENSITIVITY_FLOOR = 0.02  # of a layer's mean, added for units that the few rows left inactive
# Saliencies only divide the weights among the layers, so a sample of rows and units is enough.
SALIENCY_ROWS = 256
SALIENCY_UNITS = 64
SALIENCY_DENSITIES = 0.6, 0.35, 0.2, 0.11, 0.06, 0.03, 0.012, 0.004  # interpolated on a log scale
MIN_SALIENCY = 1e-300  # keeps the logarithm finite

Constraint = int | SparsityPattern  # on a layer's nonzero weights: their count, or an N:M pattern


@dataclass
class LayerwisePruner:
    """Prunes copies of `weights.model`, and appends to `notes` what could not be done."""

    weights: PrunableWeights
    batches: Sequence[Inputs]
    memory: float
    progress: Progress
    notes: list[str]

    def __post_init__(self) -> None:
        self.dense, self.device = weight_sharing_copy(self.weights.model), self.weights.dense.device
        self._create_engine = partial(
            ReconstructionEngine,
            memory=self.memory,
            progress=self.progress,
            weight_names=self.weights.shapes,
            device=self.device,
        )

    def prune_to_sparsities(self, sparsities: list[float]) -> Iterator[nn.Module]:
        """Yield a model per sparsity. The most salient weights stay, whichever layers hold them."""
        batches = self.batches[:: max(1, sum(map(count_rows, self.batches)) // SALIENCY_ROWS)]
        sensitivities = compute_sensitivities(self.dense, batches, self.memory, self.device)
        estimator = SaliencyEstimator(sensitivities)
        self._create_engine(self.dense, None, batches).run(estimator)
        saliencies, layers = list(estimator.saliencies.values()), estimator.layers
        # Weights that the engine cannot visit are pruned by magnitude, to the same sparsity.
        unvisited = sorted(self.weights.shapes.keys() - {layer.name for layer in layers.values()})
        weight_count = sum(self.weights.sizes)
        visited_count = sum(curve.weight_count for curve in saliencies)
        for sparsity in sparsities:
            model = independent_copy(self.dense)
            budget = weight_count - round(sparsity * weight_count)
            others = [model.get_parameter(name).data for name in unvisited]
            other_budget = round((1 - sparsity) * sum(weight.numel() for weight in others))
            budget -= _keep_largest(others, max(other_budget, budget - visited_count))
            counts = dict(zip(layers, _allocate_weights(saliencies, budget), strict=True))
            logger.debug("nonzero weights by layer at sparsity %g: %s", sparsity, counts)
            pruned_keys = self._prune_layers(model, Sparsify(counts.get, sensitivities))
            for key in counts.keys() - pruned_keys:  # the pruned network takes another branch
                _keep_largest([layers[key].get_weight(model)], counts[key])
            yield model

    def prune_to_pattern(self, pattern: SparsityPattern) -> nn.Module:
        """Return a model with `pattern` along its input channels, as sparse kernels require."""
        model, update = independent_copy(self.dense), Sparsify(lambda _: pattern, {})
        self._prune_layers(model, update)
        if update.skipped_weights:
            names = format_layer_names(update.skipped_weights)
            reason = f"the input count is not a multiple of {pattern.size}"
            self.notes.append(f"Left dense: {names}, since {reason}.")
        return model

    def _prune_layers(self, model: nn.Module, update: "Sparsify") -> set[str]:
        """Prune `model` in place, and return the keys of the layers that were reached."""
        engine = self._create_engine(model, self.dense, self.batches)
        engine.run(update, fit_jointly=True)
        self.notes += engine.describe_skipped_layers(self.weights.excluded)
        return set(engine.updated_layers)


@dataclass
class Sparsify:
    """The `LayerUpdate` that chooses a layer's zeros by ADMM, and refits the other weights."""

    get_constraint: Callable[[str], Constraint | None]  # by layer key; with None, it only refits
    sensitivities: dict[str, Tensor]
    skipped_weights: list[str] = field(default_factory=list)  # those that a pattern does not fit

    def apply(self, regression: LayerRegression) -> None:
        weight = regression.layer.get_weight(regression.model)
        constraint = self.get_constraint(regression.layer.key)
        if isinstance(constraint, SparsityPattern) and weight.shape[-1] % constraint.size:
            self.skipped_weights.append(regression.layer.name)
            constraint = None
        if constraint is None:
            regression.refit()
            return
        importance = _compute_importance(regression, self.sensitivities)
        select_mask = partial(_select_mask, regression.read_weight() != 0, importance, constraint)
        gram, dense = regression.gram, regression.weights
        input_norms = gram.diagonal(0, 1, 2)[:, None].sqrt()
        ridge = regression.search_ridge(select_mask(dense.abs() * input_norms))
        admm = Admm(gram, ridge, regression.count_solver_steps(MIN_ADMM_STEPS, MAX_ADMM_STEPS))
        start, mask = admm.solve(regression.cross_moment + ridge * dense, dense, select_mask)
        regression.refit(start, mask, ridge)


class SaliencyCurve(NamedTuple):
    """The output error that a layer's weight of each rank removes, at a few ranks."""

    log_saliencies: np.ndarray  # ascending
    log_ranks: np.ndarray
    weight_count: int

    def count_weights(self, threshold: float) -> int:
        """Count the weights whose log saliency exceeds `threshold`."""
        log_rank = np.interp(threshold, self.log_saliencies, self.log_ranks, math.inf, -math.inf)
        return int(min(math.exp(log_rank), self.weight_count))


@dataclass
class SaliencyEstimator:
    """The `LayerUpdate` that measures a layer's error at SALIENCY_DENSITIES. It changes nothing."""

    sensitivities: dict[str, Tensor]
    saliencies: dict[str, SaliencyCurve] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)

    def apply(self, regression: LayerRegression) -> None:
        self.layers[regression.layer.key] = regression.layer
        self.saliencies[regression.layer.key] = self._estimate_saliencies(regression)

    def _estimate_saliencies(self, regression: LayerRegression) -> SaliencyCurve:
        nonzero_count = int(regression.layer.get_weight(regression.model).count_nonzero())
        importance, gram = _compute_importance(regression, self.sensitivities), regression.gram
        # The error is a sum over units, so a stratified sample of them represents all.
        order = (importance * regression.weights).square().sum((0, 2)).argsort()
        stride = -(-len(order) // SALIENCY_UNITS)
        units = order[stride // 2 :: stride]
        dense, importance = regression.weights[:, units], importance[:, units]
        ridge = regression.compute_ridge(0.1)
        admm = Admm(gram, ridge, MIN_ADMM_STEPS)
        rhs, sparse = dense @ gram + ridge * dense, dense
        counts, errors = [int(dense.count_nonzero())], [0.0]
        for density in (*SALIENCY_DENSITIES, 0):
            count = round(density * counts[0])
            if count < counts[-1]:
                select_mask = partial(_select_mask, dense != 0, importance, count)
                sparse, _ = admm.solve(rhs, sparse, select_mask)
                delta = importance * (sparse - dense)
                errors.append(float((delta @ gram * delta).sum()))
                counts.append(count)
        if len(counts) == 1:
            return SaliencyCurve(np.log([MIN_SALIENCY]), np.zeros(1), nonzero_count)
        slopes = np.maximum.accumulate(np.diff(errors) / -np.diff(counts)).clip(min=MIN_SALIENCY)
        midpoints = np.add(counts[1:], counts[:-1]) / 2 * nonzero_count / counts[0]
        return SaliencyCurve(np.log(slopes), np.log(midpoints), nonzero_count)


def _allocate_weights(curves: list[SaliencyCurve], budget: int) -> list[int]:
    """Return how many of the `budget` most salient weights each layer has, by bisection."""

    def count_weights(threshold: float) -> np.ndarray:
        return np.array([curve.count_weights(threshold) for curve in curves], dtype=np.int64)

    low, high = math.log(MIN_SALIENCY) - 1, -math.log(MIN_SALIENCY)
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if count_weights(middle).sum() > budget else (low, middle)
    counts = count_weights(high)
    ties = count_weights(low) - counts  # the first layers' fill the budget
    return (counts + (budget - counts.sum() - ties.cumsum() + ties).clip(0, ties)).tolist()


def _compute_importance(regression: LayerRegression, sensitivities: dict[str, Tensor]) -> Tensor:
    """Return the (groups, units, 1) factor on each unit's error, before that is squared."""
    sensitivity = sensitivities.get(regression.layer.key)
    if sensitivity is None:  # the error is then relative to the layer's output
        moments = regression.target_moments
        output_power = (moments.variance + moments.mean.square()).sum().clamp(min=1e-30)
        sensitivity = torch.ones_like(regression.scale) / output_power
    sensitivity = sensitivity.to(regression.device)
    return (sensitivity + SENSITIVITY_FLOOR * sensitivity.mean()).sqrt().view_as(regression.scale)


def _keep_largest(weights: list[Tensor], count: int) -> int:
    """Zero all but the `count` largest weights in place, and return how many are nonzero."""
    if not weights:
        return 0
    masks = mask_top_k(torch.cat([weight.abs().flatten().float() for weight in weights]), count)
    for weight, mask in zip(weights, masks.split([w.numel() for w in weights]), strict=True):
        weight.masked_fill_(~mask.view(weight.shape), 0)
    return sum(int(weight.count_nonzero()) for weight in weights)


def _select_mask(
    allowed: Tensor, importance: Tensor, constraint: Constraint, magnitudes: Tensor
) -> Tensor:
    scores = (magnitudes * importance).where(allowed, -1)
    if isinstance(constraint, SparsityPattern):
        return constraint.compute_mask(scores) & allowed
    return mask_top_k(scores, constraint) & allowed
