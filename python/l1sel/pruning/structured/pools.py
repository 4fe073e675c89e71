"""Narrowed networks for a goal: one, many of one size, or a series of sizes."""

import functools
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from torch import nn

from l1sel.data.rows import Inputs, move_inputs
from l1sel.models.cloning import get_weights, independent_copy, weight_sharing_copy
from l1sel.models.costs import count_macs, measure_ms
from l1sel.pruning.structured.pruner import StructuredPruner
from l1sel.pruning.structured.structure import PrunableStructure
from l1sel.pruning.structured.widths import FloatArray, WidthConfig
from l1sel.reconstruction.engine import ReconstructionEngine
from l1sel.reconstruction.repair import MaskedRefit
from l1sel.utils.progress import Progress

logger = logging.getLogger(__name__)

LOSS_NOISE_SIGMA = 0.6  # of the log-normal factor that models the error of a group's estimated loss
MIN_SERIES_FRACTION = 0.1  # of the MACs; a lower limit would space the sizes further apart
SPEED_MARGIN = 1.05  # by which a measured speed-up must exceed the goal, since timings vary
SPEED_TRIALS = 3  # sizes that are timed before the search settles for one that is fast enough
TIMING_GROUP_SIZE = 16  # candidates that are timed in alternation, and so are in memory at once


def prune_structured(
    dense: nn.Module,
    batches: Sequence[Inputs],
    sparsities: Sequence[float],
    excluded: Collection[str] = (),
    *,
    memory: float = math.inf,
    progress: Progress | None = None,
) -> list[nn.Module]:
    """Return a refitted independent copy of `dense` for each fraction of the MACs to remove.

    `dense` is a weight-sharing copy. The weights named in `excluded` are not changed.
    """
    weight = get_weights(dense)[0]
    probe = move_inputs({key: x[:3] for key, x in batches[0].items()}, weight.device, weight.dtype)
    structure = PrunableStructure(dense, probe, excluded)
    if 1 - max(sparsities) < structure.narrowest_fraction:
        raise ValueError(
            f"sparsities has {max(sparsities):g}, but 'narrow' cannot remove that fraction of the "
            f"MACs; the most is {math.floor(1000 * (1 - structure.narrowest_fraction)) / 1000}. "
            + structure.describe_remaining_macs(structure.cost_model.narrowest)
        )
    pruner, models = StructuredPruner(structure, batches, memory=memory, progress=progress), []
    for sparsity in sparsities:
        model = independent_copy(
            pruner.build_model(pruner.cost_model.allocate_widths(pruner.losses, 1 - sparsity))
        )
        names = dict(model.named_parameters()).keys() - excluded
        if sparsity > 0:
            ReconstructionEngine(
                model, dense, batches, memory=memory, progress=progress, weight_names=names
            ).run(MaskedRefit())
        models.append(model)
    return models


class StructuredPool(Mapping[str, nn.Module]):
    """Builds each network when it is looked up. Keys are "macs-<percent of the MACs>-<index>"."""

    def __init__(self, pruner: StructuredPruner, configs: Sequence[WidthConfig]) -> None:
        self.pruner = pruner
        self.configs = {
            f"macs-{100 * pruner.cost_model.predict_fraction(config):.0f}-{index}": config
            for index, config in enumerate(configs)
        }

    def __getitem__(self, key: str) -> nn.Module:
        return self.pruner.build_model(self.configs[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.configs)

    def __len__(self) -> int:
        return len(self.configs)


def _sample_configs(
    pruner: StructuredPruner, fraction: float, count: int, seed: int, for_speed: bool = False
) -> list[WidthConfig]:
    """Return up to `count` configs within `fraction` of the MACs, the best estimated one first.

    The others come from losses with a random factor per group. Every second one drops its minimal
    blocks; with `for_speed` all do, since such a block has few MACs but still takes time. In a
    depth search, the others have other depths instead.
    """
    if pruner.structure.needs_depth_search(fraction):
        return _keep_described(pruner, pruner.list_best_configs(fraction))[:count]
    costs, generator = pruner.cost_model, np.random.default_rng(seed % 2**32)
    can_drop_blocks = functools.cache(pruner.structure.can_drop_blocks)

    def allocate_config(losses: Sequence[FloatArray], drop_blocks: bool) -> WidthConfig:
        config = costs.allocate_widths(losses, fraction)
        blocks = costs.find_minimal_blocks(config) if drop_blocks else ()
        if blocks and can_drop_blocks(blocks):
            return costs.allocate_widths(losses, fraction, blocks)
        return config

    configs = {allocate_config(pruner.losses, for_speed): None}
    for draw in range(3 * count):  # a small network has few distinct configs
        if len(configs) == count:
            break
        sigma = LOSS_NOISE_SIGMA * (draw + 1) / len(configs)  # grows if configs recur
        factors = generator.lognormal(0, min(sigma, 5), len(pruner.losses))
        losses = [loss * factor for loss, factor in zip(pruner.losses, factors, strict=True)]
        configs[allocate_config(losses, for_speed or draw % 2 == 1)] = None
    return _keep_described(pruner, list(configs))


def _keep_described(pruner: StructuredPruner, configs: list[WidthConfig]) -> list[WidthConfig]:
    described = list(filter(pruner.structure.is_described, configs))
    if not described:
        raise ValueError(
            f"no config describes the widths {configs[0].widths}; try a slightly different goal"
        )
    return described


def build_macs_error(structure: PrunableStructure, macs: float, reached: float) -> ValueError:
    """Return the error for a goal of `macs`, when the smallest network keeps `reached`."""
    return ValueError(
        f"macs={macs:g} is out of reach. {structure.describe_remaining_macs(structure.smallest)} "
        f"So the nearest is macs={math.ceil(1000 * reached) / 1000}"
    )


def generate_configs_for_macs(
    pruner: StructuredPruner, fraction: float, count: int, seed: int
) -> list[WidthConfig]:
    """Return up to `count` configs whose counted MACs are within `fraction` of the dense ones."""
    structure, target = pruner.structure, fraction
    dense_macs = count_macs(weight_sharing_copy(structure.dense), structure.probe)
    while True:
        configs = _sample_configs(pruner, target, count, seed)
        counted = {config: structure.count_macs(config) / dense_macs for config in configs}
        actual = counted[configs[0]]
        if actual <= fraction:
            return [config for config in configs if counted[config] <= fraction]
        if target <= structure.min_macs_fraction:
            raise build_macs_error(structure, fraction, actual)
        # The prediction was too low, as it can be where the size of a product depends on values.
        target = min(target, pruner.cost_model.predict_fraction(configs[0])) * fraction / actual
        logger.info("counted %.4f of the MACs; lowering the target to %.4f", actual, target)


def generate_size_series(pruner: StructuredPruner, count: int) -> list[WidthConfig]:
    """Return the best config at each of `count` sizes, from the dense network down."""
    structure = pruner.structure
    varies_depth = structure.standard_config or not structure.groups
    lowest = structure.min_macs_fraction if varies_depth else structure.narrowest_fraction
    fractions = np.geomspace(1, max(lowest, MIN_SERIES_FRACTION), count)
    configs = dict.fromkeys(pruner.list_best_configs(float(x))[0] for x in fractions)
    return _keep_described(pruner, list(configs))


def generate_configs_for_speedup(
    pruner: StructuredPruner, speedup: float, inputs: Inputs, count: int, seed: int
) -> list[WidthConfig]:
    """Return up to `count` configs that ran `inputs` `speedup` times as fast as the dense model."""
    target, min_fraction = speedup * SPEED_MARGIN, pruner.structure.min_macs_fraction

    def measure_speedups(configs: list[WidthConfig]) -> list[float]:
        models = [weight_sharing_copy(pruner.dense), *map(pruner.build_model, configs)]
        dense_ms, *candidate_ms = measure_ms(models, inputs)
        return [dense_ms / ms for ms in candidate_ms]

    fraction, largest_passed = max(min_fraction, 1 / target), 0.0
    for trial in itertools.count(1):
        (measured,) = measure_speedups(_sample_configs(pruner, fraction, 1, seed, for_speed=True))
        logger.debug("measured a speed-up of %.2f at %.3f of the MACs", measured, fraction)
        if measured >= target:
            largest_passed = max(largest_passed, fraction)
        elif fraction <= min_fraction and not largest_passed:
            raise _build_speedup_error(pruner.structure, speedup, measured)
        is_close = target <= measured <= target * SPEED_MARGIN
        if largest_passed and (is_close or trial >= SPEED_TRIALS):
            break
        # The time saved is assumed to be proportional to the MACs removed.
        estimate = 1 - (1 - fraction) * (1 - 1 / target) / max(1 - 1 / measured, 1e-3)
        if measured < target:
            estimate = min(estimate, 0.95 * fraction)
        fraction = max(min_fraction, fraction / 2, estimate)
    best, *others = _sample_configs(pruner, largest_passed, count, seed, for_speed=True)
    passed = [best]
    for start in range(0, len(others), TIMING_GROUP_SIZE):
        configs = others[start : start + TIMING_GROUP_SIZE]
        passed += itertools.compress(configs, [x >= target for x in measure_speedups(configs)])
    return passed


def _build_speedup_error(
    structure: PrunableStructure, speedup: float, measured: float
) -> ValueError:
    nearest = math.floor(100 * measured / SPEED_MARGIN) / 100
    advice = f"the nearest is about speedup={nearest}"
    return ValueError(
        f"speedup={speedup:g} is out of reach on this device: "
        + (advice if nearest > 1 else "even the narrowest network is no faster")
        + f". {structure.describe_remaining_macs(structure.smallest)}"
    )
