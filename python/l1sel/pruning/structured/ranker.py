"""Ranks each group's units, and refits the layers that read them for any widths."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.graph.channel_groups import UnitGroup
from l1sel.graph.graph import get_model_tensor
from l1sel.pruning.structured.consumers import ConsumerProblem, convert_regression
from l1sel.pruning.structured.ranking import NestedFits, SubsetFits, UnitRegression, rank_units
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import FloatArray
from l1sel.reconstruction.layer_regression import LayerRegression
from l1sel.reconstruction.layers import Layer
from l1sel.reconstruction.storage import ActivationBudget


class _ConsumerFit(NamedTuple):
    layer: Layer
    input_mean: Tensor
    # For a layer that reads only one group, a nested fit for each expert, set once that is ranked.
    fits: SubsetFits | list[NestedFits]

    def solve_weights(self, is_kept: Tensor) -> Tensor:
        if isinstance(self.fits, SubsetFits):
            return self.fits.solve_weights(is_kept)
        width = int(is_kept.sum()) // self.fits[0].input_indices.shape[1]
        return torch.stack([fit.solve_weights(width) for fit in self.fits])


class UnitRanker:
    """The `LayerUpdate` that ranks a group's units once it has seen every layer that reads them.

    The fits take about the square of each layer's input count. Beyond `memory` bytes they are
    stored in a temporary file.

    Attributes:
        errors: for each group, by the number of units kept, the error of the layers that read it.
    """

    def __init__(self, structure: PrunableStructure, memory: float) -> None:
        self.structure, self._budget = structure, ActivationBudget(memory)
        self.errors: dict[UnitGroup, FloatArray] = {}
        self._orders: dict[UnitGroup, Tensor] = {}  # (experts, units), the most important first
        self._fits: dict[str, _ConsumerFit] = {}
        self._consumer_counts = Counter(g for x in structure.groups_by_consumer.values() for g in x)
        self._pending: dict[UnitGroup, dict[str, list[UnitRegression]]] = defaultdict(dict)

    def apply(self, regression: LayerRegression) -> None:
        self.add_consumer(convert_regression(regression))

    def add_consumer(self, problem: ConsumerProblem) -> None:
        layer, name = problem.layer, problem.layer.name
        units = self._list_input_units(layer).to(problem.gram.device)
        groups, inverse = self.structure.groups_by_consumer[name], None
        self._fits[name] = _ConsumerFit(layer, problem.input_mean, [])
        if not torch.isin(units, groups[0].units.to(units.device)).all():
            fits = SubsetFits(problem.gram[0], problem.weights[0], self._budget)
            self._fits[name] = _ConsumerFit(layer, problem.input_mean, fits)
        importance = problem.compute_relative_importance()
        for group in groups:
            (inputs,) = torch.isin(units, group.units.to(units.device)).nonzero(as_tuple=True)
            indices = units[inputs].argsort(stable=True).view(len(group.units), -1)
            grams, weights = problem.gram, problem.weights
            if len(inputs) < len(units):  # the other inputs stay, which leaves a Schur complement
                inverse = _invert(grams) if inverse is None else inverse
                grams, weights = _invert(inverse[:, inputs[:, None], inputs]), weights[..., inputs]
            self._pending[group][name] = [
                UnitRegression(gram, weight, importance, indices)
                for gram, weight in zip(grams, weights, strict=True)
            ]
            if len(self._pending[group]) == self._consumer_counts[group]:
                self._rank_group(group, self._pending.pop(group))

    def _list_input_units(self, layer: Layer) -> Tensor:
        """A convolution's inputs repeat its channels once for each entry of the kernel."""
        shape = layer.get_weight(self.structure.dense).shape[2:]
        return self.structure.get_input_units(layer.name).expand(shape).flatten()

    def _rank_group(self, group: UnitGroup, consumers: dict[str, list[UnitRegression]]) -> None:
        orders = [rank_units(list(x)) for x in zip(*consumers.values(), strict=True)]
        self._orders[group], errors = torch.stack(orders).cpu(), []
        for name, regressions in consumers.items():
            fits = [
                NestedFits(*pair, self._budget) for pair in zip(regressions, orders, strict=True)
            ]
            errors += [fit.errors.tolist() for fit in fits]
            if isinstance(nested := self._fits[name].fits, list):
                nested += fits
        self.errors[group] = np.sum(errors, 0)

    def select_units(self, widths: Mapping[UnitGroup, int]) -> Tensor:
        """Return the mask of the units that remain at `widths`. See `sort_experts` for experts."""
        kept = torch.ones(self.structure.units.count, dtype=torch.bool)
        for group, width in widths.items():
            orders = self._orders[group]
            units = group.units[orders[0]] if len(orders) == 1 else group.units
            kept[units[width:]] = False
        return kept

    def refit_consumers(self, kept: Tensor) -> dict[str, Tensor]:
        """Return new tensors for the layers that lose inputs, with zeros on those inputs."""
        tensors, dense = {}, self.structure.dense
        for name, fit in self._fits.items():
            if kept[self.structure.get_input_units(name)].all():
                continue
            layer, input_mean, old = fit.layer, fit.input_mean, fit.layer.get_weight(dense)
            new = fit.solve_weights(kept[self._list_input_units(layer)].to(old.device))
            tensors[name] = torch.empty_like(get_model_tensor(dense, name).data)
            layer.view_by_unit(tensors[name]).copy_(new.reshape(old.shape))
            if input_mean.any():
                shift = (old[0].flatten(1) - new.flatten(0, -2)) @ input_mean
                name = (layer.norm["running_mean"] if layer.norm else layer.arguments["bias"]).name
                offset = get_model_tensor(dense, name).data
                tensors[name] = (offset - shift if layer.norm else offset + shift).to(offset.dtype)
        return tensors

    def sort_experts(self, groups: Iterable[UnitGroup], tensors: dict[str, Tensor]) -> None:
        """Add to `tensors` the experts of `groups`, each with its own neurons sorted by rank."""
        for group in groups:
            orders = self._orders[group]
            for name, axis in group.axes if len(orders) > 1 else ():
                tensor = tensors.get(name, get_model_tensor(self.structure.dense, name).data)
                units = self.structure.units.axes[name, axis]
                positions = torch.stack([(units == unit).nonzero()[:, 0] for unit in group.units])
                indices = torch.arange(len(units)).repeat(len(orders), 1)
                indices[:, positions] = positions[orders]
                slices = zip(tensor, indices.to(tensor.device), strict=True)
                tensors[name] = torch.stack([x.index_select(axis - 1, i) for x, i in slices])


def _invert(gram: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(gram))
