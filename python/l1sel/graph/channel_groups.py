"""Finds the rows, columns and biases of a network that must be kept or removed together."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_propagation import propagate_channels
from l1sel.graph.channel_tracker import FIXED_UNIT, Axis, LayerCall
from l1sel.graph.graph import Graph
from l1sel.graph.replay import Replay


@dataclass(eq=False)
class UnitGroup:
    """Units with equally many entries on the same axes, such as a residual stream's channels.

    An axis that reads a concatenation belongs to several groups.
    """

    units: Tensor
    axes: list[Axis]
    attention_steps: list[int]  # indices of the attention steps that use the units as heads


class UnitPartition:
    """Assigns parameter entries to units: channels, neurons or attention heads.

    `axes` gives the unit of each index along each parameter axis. FIXED_UNIT stands for all indices
    that cannot be removed. `cost_units` and `fused_input_axes` are as in ChannelTracker.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, graph: Graph) -> None:
        tracker = propagate_channels(Replay.from_graph(graph, model, inputs))
        unit_by_id = _find_components(tracker.id_count, [join[:2] for join in tracker.joins])
        has_source = torch.zeros(tracker.id_count, dtype=torch.bool)
        for axis in tracker.source_axes:
            has_source[unit_by_id[tracker.axes[axis]]] = True
        unit_by_id = unit_by_id.where(has_source[unit_by_id], FIXED_UNIT)
        self.count = tracker.id_count
        self.axes = {axis: unit_by_id[ids] for axis, ids in tracker.axes.items()}
        self.layer_calls: list[LayerCall] = tracker.layer_calls
        self.fused_input_axes = tracker.fused_input_axes
        self.cost_units = {
            step: [unit_by_id[ids].flatten() for ids in factors]
            for step, factors in tracker.cost_ids.items()
        }
        self.groups = self._find_groups({i: unit_by_id[ids] for i, ids in tracker.head_ids.items()})
        self._joins, self._grouped_axes = tracker.joins, tracker.grouped_axes
        sources_last = sorted(tracker.axes, key=tracker.source_axes.__contains__)
        self._output_ids = {axis[0]: tracker.axes[axis] for axis in sources_last}

    def _find_groups(self, heads: dict[int, Tensor]) -> list[UnitGroup]:
        """Partition the units by how many entries they have on each axis."""
        labels, label_count = torch.zeros(self.count, dtype=torch.long), 1
        for axis_units in self.axes.values():
            units, counts = axis_units.unique(return_counts=True)
            keys = labels[units] * (len(axis_units) + 1) + counts
            labels[units] = label_count + keys.unique(return_inverse=True)[1]
            label_count += len(units)
        groups: dict[int, UnitGroup] = {}

        def list_labels(units: Tensor) -> list[int]:
            return labels[units[units != FIXED_UNIT]].unique().tolist()

        labels[FIXED_UNIT] = 0
        for axis, units in self.axes.items():
            for label in list_labels(units):
                if label not in groups:
                    groups[label] = UnitGroup(units[labels[units] == label].unique(), [], [])
                groups[label].axes.append(axis)
        for step, units in heads.items():
            for label in list_labels(units):
                groups[label].attention_steps.append(step)
        return list(groups.values())

    def add_axes(self, other: "UnitPartition") -> None:
        """Add the axes that only `other` has, so that they lose the same units as their inputs.

        `other` is of another pass through the same model, such as one in training mode.
        """
        own_units = torch.full((other.count,), FIXED_UNIT)
        for axis in self.axes.keys() & other.axes.keys():
            own_units[other.axes[axis]] = self.axes[axis]
        own_units[FIXED_UNIT] = FIXED_UNIT
        self.axes = {axis: own_units[units] for axis, units in other.axes.items()} | self.axes

    def find_fixing_operations(self) -> dict[str, str | None]:
        """Return, by weight name, the `Join.operation` that fixes outputs of that layer."""
        # A residual sum mostly passes on what another operation has fixed.
        joins = sorted(self._joins, key=lambda join: join.operation in ("add", "iadd"))
        pairs = [torch.stack(torch.broadcast_tensors(*join[:2])).reshape(2, -1) for join in joins]
        free = [pair[:, (pair != FIXED_UNIT).all(0)] for pair in pairs]
        roots = _find_components(self.count, [(pair[0], pair[1]) for pair in free])
        first_joins = torch.full((self.count,), len(joins))
        for index, pair in reversed(list(enumerate(pairs))):
            first_joins[roots[pair[:, (pair == FIXED_UNIT).any(0)]]] = index
        indices = {name: int(first_joins[roots[x]].min()) for name, x in self._output_ids.items()}
        return {name: joins[i].operation for name, i in indices.items() if i < len(joins)}

    def find_ungrouped_units(self, kept: Tensor) -> list[int]:
        """Return the units that are the only group left of a convolution, now an ordinary one."""
        remaining = [self.axes[axis][kept[self.axes[axis]]].unique() for axis in self._grouped_axes]
        return [int(units) for units in remaining if len(units) == 1 and units != FIXED_UNIT]

    def is_preserved(self, kept: Tensor, narrowed: "UnitPartition") -> bool:
        """Return whether each unit in the mask `kept` is still a single unit in `narrowed`.

        That fails if the model selects units by their indices, which have changed.
        """
        axes = self.axes.keys() & narrowed.axes.keys()  # a bias of length one has no units
        if not axes:
            return True
        before = torch.cat([self.axes[axis][kept[self.axes[axis]]] for axis in axes])
        after = torch.cat([narrowed.axes[axis] for axis in axes])
        for unit in self.find_ungrouped_units(kept):
            after[before == unit] = FIXED_UNIT
        first = torch.zeros(self.count, dtype=torch.long).index_put_((before,), after)
        return bool((first[before] == after).all())


def _find_components(node_count: int, edges: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Return, for each node, the smallest node of its connected component."""
    roots = torch.arange(node_count)
    if not edges:
        return roots
    pairs = [torch.stack(torch.broadcast_tensors(*edge)).reshape(2, -1) for edge in edges]
    endpoints = torch.cat(pairs, 1)
    while not torch.equal(*roots[endpoints]):
        edge_roots = roots[endpoints]
        roots = roots.scatter_reduce(0, edge_roots.amax(0), edge_roots.amin(0), "amin")
        while not torch.equal(roots[roots], roots):  # path compression
            roots = roots[roots]
    return roots
