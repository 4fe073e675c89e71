"""The generate stage of `compress`: prunes the dense network into a pool that meets the goal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from l1sel.data.rows import Inputs, Rows, move_inputs
from l1sel.goal import Goal
from l1sel.graph.predictions import get_predictions
from l1sel.graph.trace import run_on_copies
from l1sel.models.cloning import get_weights, weight_sharing_copy
from l1sel.models.costs import count_macs
from l1sel.models.errors import HeadError
from l1sel.models.exclusion import get_excluded_names
from l1sel.models.head import find_head, get_float_outputs
from l1sel.pipeline.repair import RepairPolicy
from l1sel.pipeline.split import Split
from l1sel.pruning.pool import make_pool
from l1sel.pruning.structured.pools import (
    StructuredPool,
    build_macs_error,
    generate_configs_for_macs,
    generate_configs_for_speedup,
    generate_size_series,
)
from l1sel.pruning.structured.pruner import StructuredPruner
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import WidthConfig
from l1sel.reconstruction.batches import compute_activation_budget, draw_batches, sample_rows
from l1sel.utils.arrays import get_compute_device
from l1sel.utils.progress import Progress

RANKING_ROW_COUNT = 512  # on which units are ranked; the time of ranking grows with it
POOL_MACS = 1e12  # bounds the race: what all candidates would take if each ran on all rows
MIN_POOL_SIZE, MAX_POOL_SIZE = 1, 200
SIZE_COUNT = 20  # of the sizes that are tried for max_drop
# A speed-up is measured on a batch of about this many MACs, so that timing stays quick.
TIMED_MACS, MIN_TIMED_ROWS, MAX_TIMED_ROWS = 2e10, 8, 64


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """Each field is the option of `compress` with that name."""

    head: str | None
    device: torch.device | str | None
    seed: int
    memory_mb: float | None
    progress: bool | None


@dataclass(frozen=True)
class GeneratedPool:
    models: Mapping[str, nn.Module]
    repair_policy: RepairPolicy
    dense: nn.Module  # a weight-sharing copy, on the device that the pool was made on
    inputs: Inputs  # on which the goal is defined: MACs are counted on them, or time measured


def generate_candidates(
    dense: nn.Module, split: Split, goal: Goal, config: GenerationConfig
) -> GeneratedPool:
    """Return candidates that meet `goal`, or raise ValueError. Only training rows are used.

    `dense` is a copy in which `mark_excluded` has marked the modules of `goal.exclude`.
    """
    weight = get_weights(dense)[0]
    device = get_compute_device(torch.device(config.device or weight.device))
    dense = weight_sharing_copy(dense).to(device)
    rows = split.train.source.rows.subset(split.train.order)
    if goal.sparsity is not None:
        options: Any = {name: getattr(config, name) for name in ("seed", "memory_mb", "progress")}
        options |= {"exclude": goal.excluded_modules, "pattern": goal.pattern}
        models = make_pool(dense, rows, goal.sparsity, "layerwise", **options)
        return GeneratedPool(models, RepairPolicy.REQUIRE_GAIN, dense, {})

    probe = move_inputs(rows.get_probe(), device, weight.dtype)
    ranking_rows = sample_rows(rows, RANKING_ROW_COUNT, int(config.seed))
    structure = PrunableStructure(
        dense, probe, get_excluded_names(dense), standard_config=goal.standard_config
    )
    pruner = _rank_units(structure, ranking_rows, goal, config, device)
    # An embedding model's hidden states count only through their pooled embedding.
    is_pooled = split.train.task.kind == "embedding"
    if goal.max_drop is not None:
        shapes = generate_size_series(pruner, goal.candidates or SIZE_COUNT)
        if not is_pooled:
            scored_output = _find_scored_output(pruner.structure, dense, config.head)
            shapes = _protect_unscored_outputs(pruner, shapes, scored_output, goal.max_drop)
        # The bound on the drop must rest on rows that no repair has seen.
        return GeneratedPool(
            StructuredPool(pruner, shapes), RepairPolicy.REQUIRE_GAIN, dense, probe
        )

    def create_batch(row_count: int) -> Inputs:
        inputs = _get_median_inputs(ranking_rows)
        batch = {name: x[torch.arange(row_count) % len(x)] for name, x in inputs.items()}
        return move_inputs(batch, device, weight.dtype)

    dense_macs = count_macs(dense, create_batch(3))
    fraction = goal.macs or 1 / (goal.speedup or 1)
    count = goal.candidates or _choose_pool_size(fraction * dense_macs, len(rows))
    if pruner.structure.prediction_count > 1 and not is_pooled:
        count = 1  # the race scores one output, and would favour shapes that give up the others
    if goal.speedup is None:
        inputs = structure.probe  # without padding
        shapes = generate_configs_for_macs(pruner, fraction, count, int(config.seed))
    else:
        inputs = create_batch(int(np.clip(TIMED_MACS / dense_macs, MIN_TIMED_ROWS, MAX_TIMED_ROWS)))
        shapes = generate_configs_for_speedup(pruner, goal.speedup, inputs, count, int(config.seed))
    return GeneratedPool(StructuredPool(pruner, shapes), RepairPolicy.REJECT_HARM, dense, inputs)


def _rank_units(
    structure: PrunableStructure,
    rows: Rows,
    goal: Goal,
    config: GenerationConfig,
    device: torch.device,
) -> StructuredPruner:
    """Return a pruner that has ranked the units of `structure` on `rows`."""
    if goal.macs is not None and not structure.can_reach(goal.macs):
        raise build_macs_error(structure, goal.macs, structure.min_macs_fraction)
    with Progress(config.progress) as progress:
        progress.title = "ranking units"
        batches = draw_batches(rows, RANKING_ROW_COUNT, int(config.seed))
        memory = compute_activation_budget(config.memory_mb, device)
        return StructuredPruner(structure, batches, memory=memory, progress=progress)


def _choose_pool_size(candidate_macs: float, row_count: int) -> int:
    # Few rows make a race cheap, but cannot distinguish more candidates.
    race_macs = candidate_macs * max(row_count, RANKING_ROW_COUNT)
    return int(np.clip(POOL_MACS / race_macs, MIN_POOL_SIZE, MAX_POOL_SIZE))


def _protect_unscored_outputs(
    pruner: StructuredPruner, shapes: list[WidthConfig], scored_output: int | None, max_drop: float
) -> list[WidthConfig]:
    """Return the `shapes` whose other outputs have a relative squared error within `max_drop`.

    The later stages certify only the output that they compare with the targets.
    """
    if pruner.structure.prediction_count == 1:
        return shapes

    def is_within_limit(shape: WidthConfig) -> bool:
        errors = enumerate(pruner.measure_output_errors(shape))
        return all(error <= max_drop for index, error in errors if index != scored_output)

    return [shapes[0], *filter(is_within_limit, shapes[1:])]  # the first is the dense network


def _find_scored_output(
    structure: PrunableStructure, model: nn.Module, head: str | None
) -> int | None:
    """Return the index among the predictions of the output that the race scores, if it is known."""
    if structure.prediction_count == 1:
        return 0
    returned = run_on_copies(model, structure.probe)
    outputs = get_float_outputs(returned)
    try:
        name = find_head(weight_sharing_copy(model), structure.probe, head).output_path
    except HeadError:
        if len(outputs) != 1:
            return None
        (name,) = outputs
    predictions = enumerate(get_predictions(returned))
    return next((index for index, tensor in predictions if tensor is outputs[name]), None)


def _get_median_inputs(rows: Rows) -> Inputs:
    """Return the inputs of the bucket that holds the median-size row."""
    buckets = sorted(rows.buckets, key=lambda bucket: bucket.nbytes / len(bucket.rows))
    ends = np.cumsum([len(bucket.rows) for bucket in buckets])
    return buckets[np.searchsorted(ends, len(rows) / 2)].inputs
