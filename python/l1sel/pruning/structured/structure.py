"""What can be narrowed or dropped in a network, and what that saves."""

import itertools
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_groups import UnitGroup, UnitPartition
from l1sel.graph.graph import Graph, get_model_tensor, get_op_name, get_owner
from l1sel.graph.predictions import get_uncached_tensors
from l1sel.graph.replay import Replay
from l1sel.graph.trace import UntraceableError, record_graph, run_on_copies
from l1sel.models.adapters.huggingface.width_entries import WidthConfigEditor
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.costs import MacCounter, count_macs
from l1sel.models.padding import strip_padding
from l1sel.pruning.structured.blocks import BlockRemover, find_repeated_blocks
from l1sel.pruning.structured.channel_removal import (
    find_prunable_groups,
    remove_units,
    run_if_consistent,
)
from l1sel.pruning.structured.config_ties import ConfigTie, TieFinder, get_scaling
from l1sel.pruning.structured.diagnosis import describe_macs
from l1sel.pruning.structured.unused_layers import add_training_axes, find_untraced_readers
from l1sel.pruning.structured.widths import MacCostModel, WidthConfig, list_aligned_widths
from l1sel.reconstruction.attention import split_attention
from l1sel.reconstruction.layers import find_layer_calls, find_layers
from l1sel.utils.limits import reraise_out_of_memory


class PrunableStructure:
    """The prunable groups and droppable blocks of `dense`, which is a weight-sharing copy.

    Finding them takes only a few passes of `probe`, so an unreachable goal fails early. The weights
    named in `excluded` are neither narrowed nor refitted. With `standard_config`, every network has
    shapes that its Hugging Face config describes.

    Attributes:
        groups_by_consumer: by weight name, in execution order, the groups that the layer reads.
        single_call_weights: the weights of the layers that the reconstruction engine can visit.
        narrowest_fraction: the fraction of the MACs at the narrowest widths, with all blocks.
    """

    def __init__(
        self,
        dense: nn.Module,
        probe: Inputs,
        excluded: Collection[str] = (),
        *,
        standard_config: bool = False,
    ) -> None:
        probe = strip_padding(weight_sharing_copy(dense, forward_only=True), probe)
        self.dense, self.probe, self.block_remover = dense, probe, BlockRemover(dense, probe)
        self.standard_config, self._excluded = standard_config, excluded
        try:
            graph = record_graph(dense, probe).without_kv_cache()
        except UntraceableError as error:
            raise ValueError(f"the network cannot be narrowed: {error}") from error
        self.units = UnitPartition(dense, probe, graph)
        add_training_axes(dense, probe, graph, self.units)
        self._output_shapes = [value.shape for value in graph.outputs]
        self.prediction_count = len(set(graph.prediction_indices))
        self._input_axes = dict([call.columns for call in self.units.layer_calls])
        self._input_axes |= self.units.fused_input_axes
        steps = [part for step in graph.steps for part in split_attention(step)]
        split_graph = replace(graph, steps=steps)
        self.single_call_weights = {layer.name for layer in find_layers(split_graph)}

        self._tie_finder = TieFinder(WidthConfigEditor(dense), self.units)
        self._ties: list[ConfigTie] = []
        self._causes: dict[
            UnitGroup, str
        ] = {}  # completes "its units are ...", if it is not pruned
        self.groups = self._find_groups(split_graph)
        self.groups_by_consumer = {
            name: groups
            for name in dict.fromkeys(v.name for step in steps for v in step.operands if v.name)
            if (groups := [g for g in self.groups if (name, self._input_axes.get(name)) in g.axes])
        }
        blocks = find_repeated_blocks(dense, graph, self.units.groups, excluded)
        self._term_sources: list[tuple[str, str]] = []  # each cost term's weight and operation
        self.cost_model = self._build_cost_model(
            graph, [block for block in blocks if self.can_drop_blocks((block,))]
        )
        self.narrowest_fraction = self.cost_model.predict_fraction(self.cost_model.narrowest)
        if not (self.groups or self.smallest.dropped_blocks):
            raise ValueError(
                "the network has no channels, neurons or heads that can be removed. "
                + self.describe_remaining_macs(self.smallest)
            )

    @cached_property
    def smallest(self) -> WidthConfig:
        """The config with the fewest MACs. Finding it takes a forward pass for each block."""
        *_, dropped = self.accumulate_blocks(list(self.cost_model.blocks)[::-1])
        return self.cost_model.narrowest._replace(dropped_blocks=dropped)

    @property
    def min_macs_fraction(self) -> float:
        return self.cost_model.predict_fraction(self.smallest)

    def needs_depth_search(self, fraction: float) -> bool:
        """Return whether widths alone are too limited a way to keep `fraction` of the MACs."""
        return self.standard_config or fraction < self.narrowest_fraction

    def can_reach(self, fraction: float) -> bool:
        return fraction >= self.narrowest_fraction or fraction >= self.min_macs_fraction

    def get_input_units(self, weight: str) -> Tensor:
        """Return the unit of each input of the layer whose weight is named `weight`."""
        return self.units.axes[weight, self._input_axes[weight]]

    def _find_groups(self, graph: Graph) -> list[UnitGroup]:
        """Return the prunable groups. Set `_ties`, and `_causes` for the other groups."""
        refittable = self.single_call_weights | find_layer_calls(graph).keys()
        for group, layer in find_untraced_readers(self.dense, graph, self.units).items():
            self._causes[group] = f"possibly read by {layer!r}, on a branch that was not traced"
        for group in self.units.groups:
            if (cause := self._find_obstacle(group, refittable)) is not None:
                self._causes[group] = cause
        regular = [group for group in self.units.groups if group not in self._causes]
        free = [] if self.standard_config else find_prunable_groups(regular, self._can_narrow)
        # Code that reads a width from the config still works if the config follows.
        for tie in self._tie_finder.find_ties(regular) if len(free) < len(regular) else ():
            tied = {group for other in self._ties for group in other.groups}
            if tied.isdisjoint(tie.groups) and not set(tie.groups) <= set(free):
                self._ties.append(tie)
                if not self._can_narrow(tie.groups):
                    self._ties.pop()
        accepted = {*free, *(group for tie in self._ties for group in tie.groups)}
        cause = "fixed in number by the model's " + ("config" if self.standard_config else "code")
        self._causes |= {group: cause for group in regular if group not in accepted}
        return [group for group in regular if group in accepted]

    def _find_obstacle(self, group: UnitGroup, refittable: set[str]) -> str | None:
        consumers = {name for name, axis in group.axes if self._input_axes.get(name) == axis}
        if any(name in self._excluded for name, _ in group.axes):
            return "shared with an excluded module"
        if len(self._list_width_choices(group)) < 2:
            return "too few to split"
        if not consumers or not consumers <= refittable:
            return "read by no layer that can be refitted"
        stacked = [name for name, axis in self.units.fused_input_axes if (name, axis) in group.axes]
        if any(get_model_tensor(self.dense, name).ndim == 3 for name in stacked):
            # Each expert keeps its own neurons, so every tensor needs a slice for each expert.
            expert_count = len(get_model_tensor(self.dense, stacked[0]))
            is_shared = len(self.get_input_units(stacked[0]).unique()) > len(group.units)
            if (
                is_shared
                or len(consumers) > 1
                or not all(
                    axis and len(get_model_tensor(self.dense, name)) == expert_count
                    for name, axis in group.axes
                )
            ):
                return "shared between experts"
        return None

    def _list_width_choices(self, group: UnitGroup) -> NDArray[np.int64]:
        for tie in self._ties:
            if group in tie.groups:
                return np.array([int(fraction * len(group.units)) for fraction in tie.fractions])
        return list_aligned_widths(len(group.units), bool(group.attention_steps))

    def _can_narrow(self, groups: list[UnitGroup]) -> bool:
        """Try `groups` at their narrowest, and at widths that differ between neighbours.

        The second trial finds code that needs equal widths, such as `chunk` after `cat`.
        """
        leaders = {group: tie.groups[0] for tie in self._ties for group in tie.groups}
        for stride in 0, 1:
            kept = torch.ones(self.units.count, dtype=torch.bool)
            for group in groups:
                choices = self._list_width_choices(group)
                index = stride * (1 + groups.index(leaders.get(group, group))) % len(choices)
                kept[group.units[: -int(choices[index])]] = False
            model = self.build_model(kept, {})
            if not self._has_dense_shapes(run_if_consistent(model, self.probe, self.units, kept)):
                return False
        return True

    def _has_dense_shapes(self, returned: object) -> bool:
        shapes = [x.shape for x in get_uncached_tensors(returned)]
        return returned is not None and shapes == self._output_shapes

    def can_drop_blocks(self, blocks: tuple[str, ...]) -> bool:
        if not self.block_remover.can_remove(blocks):
            return False
        model = self.block_remover.remove(weight_sharing_copy(self.dense), blocks)
        try:
            returned = run_on_copies(model, self.probe)
        except Exception as error:  # only the model's own code runs here
            reraise_out_of_memory(error)
            return False
        return self._has_dense_shapes(returned)

    def accumulate_blocks(self, blocks: list[str]) -> list[tuple[str, ...]]:
        """Return growing sets of `blocks` to drop, from none. Each container keeps one block."""
        remaining = {b.rpartition(".")[0]: len(get_owner(self.dense, b)._modules) for b in blocks}
        series: list[tuple[str, ...]] = [()]
        for block in blocks:
            container = block.rpartition(".")[0]
            if remaining[container] > 1 and self.can_drop_blocks((*series[-1], block)):
                remaining[container] -= 1
                series.append((*series[-1], block))
        return series

    def build_model(
        self, kept: Tensor, replacements: dict[str, Tensor], dropped_blocks: tuple[str, ...] = ()
    ) -> nn.Module:
        """Return a weight-sharing copy of `dense`, as `remove_units` does, with its configs."""
        model, fractions = remove_units(self.dense, self.units, kept, replacements), {}
        for tie in self._ties:
            units = tie.groups[0].units
            fractions[tie] = Fraction(int(kept[units].sum()), len(units))
        self._tie_finder.editor.apply_scaling(model, get_scaling(fractions))
        return self.block_remover.remove(model, dropped_blocks)

    def is_described(self, config: WidthConfig) -> bool:
        """Return whether the tied widths of `config`, each of which is valid, are so together."""
        widths = dict(zip(self.groups, config.widths, strict=True))
        firsts = {tie: tie.groups[0] for tie in self._ties}
        return self._tie_finder.is_described(
            {tie: Fraction(widths[group], len(group.units)) for tie, group in firsts.items()}
        )

    def count_macs(self, config: WidthConfig) -> int:
        """Count the MACs of `config` by running its network; the cost model only predicts them."""
        kept = torch.ones(self.units.count, dtype=torch.bool)
        for group, width in zip(self.groups, config.widths, strict=True):
            kept[group.units[width:]] = False
        return count_macs(self.build_model(kept, {}, config.dropped_blocks), self.probe)

    def describe_remaining_macs(self, config: WidthConfig) -> str:
        """Return a sentence on why the MACs of `config`, which has the narrowest widths, remain."""
        causes = {
            name: f"read together by {operation!r}" if operation else "returned or stored"
            for name, operation in self.units.find_fixing_operations().items()
        }
        for group, cause in self._causes.items():
            causes |= {name: cause for name, _ in group.axes if name not in self._excluded}
        causes |= dict.fromkeys(self._excluded, "excluded")
        terms = []
        for (weight, operation), powers, fraction in zip(
            self._term_sources,
            self.cost_model.powers,
            self.cost_model.predict_step_fractions(config),
            strict=True,
        ):
            cause = causes.get(weight, f"computed by {operation!r}, which cannot be narrowed")
            if fraction > 0:
                cause = "at their minimum count" if powers.any() else cause
                terms.append((weight.rpartition(".")[0] or weight, cause, float(fraction)))
        return f"Of the dense network's MACs, there remain {describe_macs(terms) or 'none'}."

    def _build_cost_model(self, graph: Graph, blocks: list[str]) -> MacCostModel:
        """A step that reads a concatenation has one cost term for each of its groups."""
        forward = Replay.from_graph(graph, self.dense, self.probe)
        group_indices = torch.full(
            (self.units.count,), len(self.groups)
        )  # the last stands for none
        for index, group in enumerate(self.groups):
            group_indices[group.units] = index
        macs, powers, owner = [], [], ""
        for index, step in enumerate(graph.steps):
            with MacCounter() as counter:
                forward.run_step()
            weights = [value.name for value in step.operands if value.name and value.layer]
            owner = weights[0] if weights else owner  # attention belongs where its projections do
            factors = [
                [
                    (group, n / len(units))
                    for group, n in Counter(group_indices[units].tolist()).items()
                ]
                for units in self.units.cost_units.get(index, ())
            ]
            for term in itertools.product(*factors) if counter.macs else ():
                macs.append(counter.macs * math.prod(fraction for _, fraction in term))
                powers.append([sum(g == i for g, _ in term) for i in range(len(self.groups))])
                self._term_sources.append((owner, get_op_name(step.function)))
        inside = {
            block: np.array([name.startswith(f"{block}.") for name, _ in self._term_sources])
            for block in blocks
        }
        return MacCostModel(
            np.array(macs, float),
            np.array(powers, np.int64).reshape(len(macs), len(self.groups)),
            inside,
            list(map(self._list_width_choices, self.groups)),
            [list(map(self.groups.index, tie.groups)) for tie in self._ties],
        )
