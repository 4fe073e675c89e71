"""Times the candidates of a pool, for `max_ms` and `front="ms"`."""

from collections.abc import Hashable

import torch

from l1sel.data.rows import Inputs, move_inputs
from l1sel.data.sample import Sample
from l1sel.models.costs import measure_ms
from l1sel.pipeline.pool import Pool
from l1sel.pipeline.reference import Reference
from l1sel.sources.modules import ModuleSource
from l1sel.sources.network import NetworkCandidate

TIMED_ROW_COUNT = 32  # in the timed batch: a usual batch size for inference


def time_candidates(
    pool: Pool, sample: Sample, reference: Reference | None
) -> dict[Hashable, float]:
    """Return each candidate's milliseconds for a row, and set those of `reference`.

    Each is timed in turns with one baseline network, so that drifts in the machine's speed cancel.
    """
    if not isinstance(pool.source, ModuleSource):
        return {}
    parts = sample.get_block(0, min(len(sample), TIMED_ROW_COUNT)).parts
    inputs = max(parts, key=lambda part: len(part.y)).inputs
    baseline = reference.network if reference else None
    baseline_times, ratios = [], {}
    for key in pool.metadata:
        with pool.evaluator.failures.capture_errors(key):
            network = pool.source.get_network(key)
            baseline = baseline or network
            baseline_ms, ms = _time_pair(baseline, network, inputs)
            baseline_times.append(baseline_ms)
            ratios[key] = ms / baseline_ms
    median_ms = float(torch.tensor(baseline_times).median())
    if reference is not None:
        reference.ms = median_ms
    return {key: median_ms * ratio for key, ratio in ratios.items()}


def _time_pair(first: NetworkCandidate, second: NetworkCandidate, inputs: Inputs) -> list[float]:
    if first.dtype == second.dtype:
        return measure_ms(
            [first.model, second.model], move_inputs(inputs, second.device, second.dtype)
        )
    return [
        measure_ms([each.model], move_inputs(inputs, each.device, each.dtype))[0]
        for each in (first, second)
    ]
