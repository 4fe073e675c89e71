"""Removes units from a model's tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_groups import UnitGroup, UnitPartition
from l1sel.graph.graph import get_model_tensor, get_owner
from l1sel.graph.trace import record_graph, run_on_copies
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.layer_settings import update_group_count, update_head_count, update_layer_sizes
from l1sel.utils.limits import reraise_out_of_memory


def remove_units(
    model: nn.Module, units: UnitPartition, kept: Tensor, replacements: dict[str, Tensor]
) -> nn.Module:
    """Return a weight-sharing copy of `model` with only the `kept` units.

    `replacements` has new values for some tensors, by name, at their old or their new shape.
    """
    model = weight_sharing_copy(model)
    for name, value in replacements.items():
        get_model_tensor(model, name).data = value
    changed_ids = {id(get_model_tensor(model, name)) for name in replacements}
    for (name, axis), axis_units in units.axes.items():
        tensor, is_kept = get_model_tensor(model, name), kept[axis_units]
        if not is_kept.all() and tensor.shape[axis] == len(axis_units):
            tensor.data = tensor.data.index_select(axis, is_kept.nonzero()[:, 0].to(tensor.device))
            changed_ids.add(id(tensor))
    for layer in model.modules():  # a tied tensor belongs to several layers
        tensors = *layer._parameters.values(), *layer._buffers.values()
        if not changed_ids.isdisjoint(map(id, tensors)):
            update_group_count(layer)
            update_layer_sizes(layer)
    for group in units.groups:
        if group.attention_steps:
            layers = {name.rpartition(".")[0] for name, _ in group.axes}
            head_count = int(kept[group.units].sum())
            for owner in {get_owner(model, layer) for layer in layers}:
                update_head_count(owner, len(group.units), head_count)
    return model


def run_if_consistent(
    narrowed: nn.Module,
    inputs: Inputs,
    units: UnitPartition,
    kept: Tensor,
    *,
    fixes_kv_cache: bool = False,
) -> Any:
    """Return the output, or None if the model relies on old widths, as `x.view(-1, 400)` does.

    `fixes_kv_cache` says whether `units` counts a key-value cache among the outputs.
    """
    try:
        outputs = run_on_copies(narrowed, inputs)
    except Exception as error:  # only the model's own code runs here
        reraise_out_of_memory(error)
        return None
    graph = record_graph(narrowed, inputs)
    graph = graph if fixes_kv_cache else graph.without_kv_cache()
    is_consistent = units.is_preserved(kept, UnitPartition(narrowed, inputs, graph))
    return outputs if is_consistent else None


def find_prunable_groups(
    groups: list[UnitGroup], is_valid: Callable[[list[UnitGroup]], bool]
) -> list[UnitGroup]:
    """Return a subset of `groups` that `is_valid` accepts, by bisection. Usually all pass."""

    def extend_accepted(accepted: list[UnitGroup], candidates: list[UnitGroup]) -> list[UnitGroup]:
        if not candidates or is_valid(accepted + candidates):
            return accepted + candidates
        if len(candidates) == 1:
            return accepted
        half = len(candidates) // 2
        return extend_accepted(extend_accepted(accepted, candidates[:half]), candidates[half:])

    return extend_accepted([], groups)


def restrict_to_groups(groups: list[UnitGroup], kept: Tensor) -> Tensor:
    """Return a mask that equals `kept` on the units of `groups`, and is true elsewhere."""
    result = torch.ones_like(kept)
    for group in groups:
        result[group.units] = kept[group.units]
    return result
