"""The stages of `select` and `select_features`, in order."""

import time
from collections.abc import Hashable, Mapping
from typing import Any

from l1sel.options import Options
from l1sel.pipeline.dataset import load_dataset, load_feature_dataset
from l1sel.pipeline.finalists import Finalists
from l1sel.pipeline.pool import PoolLoader
from l1sel.pipeline.race import run_race
from l1sel.pipeline.reference import create_reference
from l1sel.pipeline.repair import RepairConfig
from l1sel.pipeline.report import build_report
from l1sel.pipeline.split import SplitConfig, split_rows
from l1sel.pipeline.winner import choose_winner, find_front
from l1sel.reporting.result import Selection


def run_selection(models: Mapping[Hashable, Any], data: Any, options: Options) -> Selection:
    """Return the best of `models` on `data`, refitted and repaired as `options` ask."""
    start_time = time.perf_counter()
    with PoolLoader(options) as loader:
        dataset, pool, options = load_dataset(models, data, options, loader)
        split = split_rows(dataset, options.create_config(SplitConfig))
        reference = create_reference(dataset, split, options)
        race = run_race(pool, split, reference, options)
        finalists = Finalists(race, options.create_config(RepairConfig))
        front = find_front(finalists)
        winner = choose_winner(finalists, reference)
        return build_report(winner, front, race, reference, options, start_time)


def run_feature_selection(features: Any, y: Any, options: Options) -> Selection:
    """Return the best of the precomputed `features` for the targets `y`."""
    start_time = time.perf_counter()
    with PoolLoader(options) as loader:
        dataset, pool = load_feature_dataset(features, y, options, loader)
        split = split_rows(dataset, options.create_config(SplitConfig))
        race = run_race(pool, split, reference=None, options=options)
        finalists = Finalists(race, options.create_config(RepairConfig))
        front = find_front(finalists)
        winner = choose_winner(finalists, reference=None)
        return build_report(winner, front, race, None, options, start_time)
