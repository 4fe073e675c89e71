"""Removes the units that no output depends on, and those that are constant."""

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.channel_groups import UnitGroup, UnitPartition
from l1sel.graph.channel_tracker import FIXED_UNIT, LayerCall, compute_connectivity
from l1sel.graph.graph import collect_tensors, get_model_tensor
from l1sel.graph.liveness import LivenessAnalysis
from l1sel.graph.trace import UntraceableError, trace_static_graph
from l1sel.models.cloning import independent_copy
from l1sel.pruning.structured.channel_removal import (
    find_prunable_groups,
    remove_units,
    restrict_to_groups,
    run_if_consistent,
)
from l1sel.pruning.unused import are_outputs_equal, zero_dead_weights
from l1sel.reconstruction.layers import format_layer_names


def shrink_model(model: nn.Module, inputs: Inputs) -> tuple[nn.Module, list[str]]:
    """Return a smaller independent copy with the same outputs, and notes on the units left."""
    model = independent_copy(model)
    try:
        graph, output = trace_static_graph(model, inputs)
    except UntraceableError as error:
        return model, [f"No unit was removed, since the model cannot be traced: {error}."]
    expected = collect_tensors(output)
    # The residual stream keeps a channel that any block reads, but later blocks need not write it.
    zero_dead_weights(model, inputs, LivenessAnalysis(graph), expected)
    units = UnitPartition(model, inputs, graph)
    kept = _find_required_units(model, units)

    def narrow_groups(groups: list[UnitGroup]) -> nn.Module:
        mask = restrict_to_groups(groups, kept)
        return remove_units(model, units, mask, _fold_constants(model, units, mask))

    def preserves_outputs(groups: list[UnitGroup]) -> bool:
        mask = restrict_to_groups(groups, kept)
        returned = run_if_consistent(
            narrow_groups(groups), inputs, units, mask, fixes_kv_cache=True
        )
        return returned is not None and are_outputs_equal(collect_tensors(returned), expected)

    groups = [group for group in units.groups if not kept[group.units].all()]
    accepted = find_prunable_groups(groups, preserves_outputs)
    if units.find_ungrouped_units(restrict_to_groups(accepted, kept)):
        return shrink_model(
            narrow_groups(accepted), inputs
        )  # their channels are now separate units
    skipped = [group.axes[0][0] for group in groups if group not in accepted]
    note = (
        f"Units of {format_layer_names(skipped)} were left: the model does not give the same "
        "outputs without them. Its forward pass may rely on a fixed width."
    )
    return independent_copy(narrow_groups(accepted)), [note] if skipped else []


def _find_required_units(model: nn.Module, units: UnitPartition) -> Tensor:
    """Return the mask of the non-constant units on which a required unit has a nonzero weight."""
    kept = torch.zeros(units.count, dtype=torch.bool)
    kept[FIXED_UNIT] = True
    for axis in units.fused_input_axes:  # the weights that read these units are not analysed
        kept[units.axes[axis]] = True
    connections = [
        compute_connectivity(get_model_tensor(model, r.weight), r.column_axis)
        for r in units.layer_calls
    ]
    while True:
        count = int(kept.sum())
        for reader, connected in zip(units.layer_calls[::-1], connections[::-1], strict=True):
            columns = units.axes[reader.columns]
            read = connected[kept[units.axes[reader.rows]]].any(0)
            kept[columns[read & reader.constant_inputs.isnan()]] = True
            index = _find_largest_constant(reader, read) if reader.fold_target is None else None
            if index is not None:
                kept[columns[index]] = True
        if kept.sum() == count:
            # torch's layers cannot be empty.
            empty = next((axis for axis in units.axes.values() if not kept[axis].any()), None)
            if empty is None:
                return kept
            kept[empty[0]] = True


def _find_largest_constant(reader: LayerCall, mask: Tensor) -> int | None:
    """Return the largest constant input in `mask`. Without a bias, it absorbs the others."""
    magnitudes = reader.constant_inputs.nan_to_num(0).abs() * mask
    return int(magnitudes.argmax()) if magnitudes.any() else None


def _fold_constants(model: nn.Module, units: UnitPartition, kept: Tensor) -> dict[str, Tensor]:
    """Return new values for the tensors that absorb the removed constant units, by name."""
    replacements = {}
    for reader in units.layer_calls:
        is_kept = kept[units.axes[reader.columns]]
        constants = reader.constant_inputs.nan_to_num(0) * ~is_kept
        if not constants.any():
            continue
        weight = get_model_tensor(model, reader.weight).data
        by_column = weight.movedim(reader.column_axis, -1)
        added = by_column.double() @ constants.to(weight.device)  # (rows, *kernel)
        if reader.fold_target is not None:
            name, sign = reader.fold_target
            offset = get_model_tensor(model, name).data
            shift = sign * added.reshape(len(added), -1).sum(1)
            replacements[name] = (offset + shift).to(offset.dtype)
        elif (index := _find_largest_constant(reader, is_kept)) is not None:
            replacements[reader.weight] = weight = weight.clone()
            weight.select(reader.column_axis, index).add_(
                added / float(reader.constant_inputs[index])
            )
    return replacements
