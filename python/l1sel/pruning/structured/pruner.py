"""Ranks the units of a dense network once, and then builds the network at any widths."""

import functools
import math
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import Graph
from l1sel.graph.predictions import compute_relative_errors, get_predictions
from l1sel.graph.replay import Replay
from l1sel.graph.trace import run_on_copies
from l1sel.pruning.structured.channel_removal import remove_units
from l1sel.pruning.structured.consumers import collect_pooled_problems
from l1sel.pruning.structured.ranker import UnitRanker
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import FloatArray, WidthConfig
from l1sel.reconstruction.engine import ReconstructionEngine
from l1sel.reconstruction.layers import format_layer_names
from l1sel.reconstruction.passes import count_rows, prepare_batch
from l1sel.utils.progress import Progress

CALIBRATION_ROWS = 64  # few, since each group costs a forward pass on them
MAX_CALIBRATION_FRACTION = 0.2  # of all rows, so that most remain for the ranking
CALIBRATION_BATCHES = 4  # rows come from several batches, since those may differ in length
MAX_COMPARED_VALUES = 2**20  # of one output on one batch; a language model's logits have far more


class StructuredPruner:
    """Builds narrower versions of `structure.dense`, from `batches` that need no labels.

    Attributes:
        losses: for each group and each of its widths, an estimate of the squared change in the
            network's outputs if that group alone were narrowed. Each output counts relative to its
            own variance.

    Raises:
        ValueError: if a layer's fit exceeds the device's memory, or no row reaches the layer.
    """

    def __init__(
        self,
        structure: PrunableStructure,
        batches: Sequence[Inputs],
        *,
        memory: float = math.inf,
        progress: Progress | None = None,
    ) -> None:
        self.structure, self.dense, self.cost_model = (
            structure,
            structure.dense,
            structure.cost_model,
        )
        ranking_batches, calibration_batches = _split_calibration_rows(batches)
        self._ranker, progress = UnitRanker(structure, memory / 2), progress or Progress(False)
        self._rank_units(ranking_batches, memory, progress)
        for name, groups in structure.groups_by_consumer.items():
            if not self._ranker.errors.keys() >= set(groups):
                raise ValueError(f"the network cannot be narrowed: no row reaches {name!r}")
        self._calibration_batches = [prepare_batch(self.dense, x) for x in calibration_batches]
        self.losses = self._calibrate_losses(progress)

    def _rank_units(self, batches: list[Inputs], memory: float, progress: Progress) -> None:
        consumers = self.structure.groups_by_consumer
        names = consumers.keys() & self.structure.single_call_weights
        engine = ReconstructionEngine(
            self.dense, None, batches, memory=memory, progress=progress, weight_names=names
        )
        engine.run(self._ranker)
        if engine.oversized_weights:
            layers = format_layer_names(sorted(engine.oversized_weights))
            raise ValueError(
                f"the network cannot be narrowed: fitting {layers} needs more memory than the "
                "device has (about 24 bytes times the square of the layer's input count)"
            )
        pooled_names = [name for name in consumers if name not in names]
        for problem in collect_pooled_problems(self.dense, batches, pooled_names):
            self._ranker.add_consumer(problem)

    def _calibrate_losses(self, progress: Progress) -> list[FloatArray]:
        """Return `losses`. Each group is halved once, to scale its errors to the outputs'."""
        choices = dict(zip(self.structure.groups, self.cost_model.width_choices, strict=True))
        all_units = torch.ones(self.structure.units.count, dtype=torch.bool)
        graphs: dict[Hashable, Graph] = {}
        passes = [Replay(self.dense, batch, graphs) for batch in self._calibration_batches]
        expected = [
            _subsample_outputs(forward.fork(self.dense).get_predictions()) for forward in passes
        ]
        progress.start_bar(len(choices) * sum(map(count_rows, self._calibration_batches)))
        losses = {}
        consumers = self.structure.groups_by_consumer  # in execution order
        for name, group in ((name, g) for name, groups in consumers.items() for g in groups):
            if group not in losses:
                half_width = int(choices[group][(len(choices[group]) - 1) // 2])
                refitted = self._ranker.refit_consumers(
                    self._ranker.select_units({group: half_width})
                )
                halved = remove_units(self.dense, self.structure.units, all_units, refitted)
                actual = []
                for forward in passes:
                    forward.run_to_parameter(name)
                    actual.append(_subsample_outputs(forward.fork(halved).get_predictions()))
                    progress.skip_rows(count_rows(forward.inputs))
                output_error = sum(compute_relative_errors(actual, expected))
                errors = self._ranker.errors[group]
                losses[group] = errors[choices[group]] * output_error / (errors[half_width] or 1)
        return [losses[group] for group in choices]

    def build_model(self, config: WidthConfig) -> nn.Module:
        """Return the network of `config`. It shares its unchanged tensors with the dense one."""
        groups = zip(self.structure.groups, config.widths, strict=True)
        widths = {group: width for group, width in groups if width < len(group.units)}
        kept = self._ranker.select_units(widths)
        tensors = self._ranker.refit_consumers(kept)
        self._ranker.sort_experts(widths, tensors)
        return self.structure.build_model(kept, tensors, config.dropped_blocks)

    def list_best_configs(self, fraction: float) -> list[WidthConfig]:
        """Return configs for `fraction` of the MACs, by increasing estimated loss.

        A depth search gives one for each depth that can meet it. Otherwise there is one.
        """
        costs = self.cost_model
        if not self.structure.needs_depth_search(fraction):
            return [costs.allocate_widths(self.losses, fraction)]

        def estimate_loss(config: WidthConfig) -> float:
            is_present = costs.find_present_groups(config.dropped_blocks)
            groups = zip(self.losses, costs.width_choices, config.widths, strict=True)
            losses = [loss[np.searchsorted(choices, width)] for loss, choices, width in groups]
            return np.dot(losses, is_present) + self._depth_losses[config.dropped_blocks]

        configs = [costs.allocate_widths(self.losses, fraction, x) for x in self._depth_losses]
        feasible = [config for config in configs if costs.predict_fraction(config) <= fraction]
        return sorted(feasible, key=estimate_loss) or [self.structure.smallest]

    @functools.cached_property
    def _depth_losses(self) -> dict[tuple[str, ...], float]:
        """The measured loss of dropping more and more blocks, the cheapest per MAC first."""
        costs = self.cost_model
        widths = tuple(len(group.units) for group in self.structure.groups)

        @functools.cache
        def measure_loss(blocks: tuple[str, ...]) -> float:
            return sum(self.measure_output_errors(WidthConfig(widths, blocks)))

        order = sorted(
            costs.blocks, key=lambda b: measure_loss((b,)) / costs.macs[costs.blocks[b]].sum()
        )
        return {blocks: measure_loss(blocks) for blocks in self.structure.accumulate_blocks(order)}

    def measure_output_errors(self, config: WidthConfig) -> list[float]:
        """Return each output's squared error over its variance, on the calibration rows."""
        model = self.build_model(config)
        actual = self._compute_outputs(model)
        return compute_relative_errors(actual, self._dense_predictions)

    @functools.cached_property
    def _dense_predictions(self) -> list[list[Tensor]]:
        return self._compute_outputs(self.dense)

    def _compute_outputs(self, model: nn.Module) -> list[list[Tensor]]:
        return [
            _subsample_outputs(get_predictions(run_on_copies(model, x)))
            for x in self._calibration_batches
        ]


def _split_calibration_rows(batches: Sequence[Inputs]) -> tuple[list[Inputs], list[Inputs]]:
    """Split `batches` into those for the ranking and those for the calibration.

    On its training rows, a wide layer with few positions would seem not to need half its inputs.
    """
    sizes = np.array([count_rows(batch) for batch in batches])
    row_count = min(CALIBRATION_ROWS, int(MAX_CALIBRATION_FRACTION * sizes.sum()))
    if not row_count:
        return list(batches), list(batches)
    chunk_size = min(math.ceil(row_count / CALIBRATION_BATCHES), int(sizes.max()))
    chunk_count = math.ceil(row_count / chunk_size)
    midpoints = (np.arange(chunk_count) + 0.5) * sizes.sum() / chunk_count
    chunks = np.bincount(np.searchsorted(sizes.cumsum(), midpoints), minlength=len(sizes))
    ranking, calibration = [], []
    for batch, split in zip(batches, chunk_size * chunks, strict=True):
        ranking.append({key: x[split:] for key, x in batch.items()})
        calibration.append({key: x[:split] for key, x in batch.items()})
    return list(filter(count_rows, ranking)), list(filter(count_rows, calibration))


def _subsample_outputs(outputs: list[Tensor]) -> list[Tensor]:
    """Return copies of `outputs` with about MAX_COMPARED_VALUES each, strided on the last axis."""
    return [
        torch.atleast_1d(x)[..., :: 1 + x.numel() // MAX_COMPARED_VALUES].clone() for x in outputs
    ]
