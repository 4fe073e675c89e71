"""The stages of `compress`, in order."""

import time
from dataclasses import replace
from typing import Any

from l1sel.goal import Goal
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.exclusion import clear_excluded, is_excluded, mark_excluded
from l1sel.options import Options
from l1sel.pipeline.dataset import load_dataset
from l1sel.pipeline.finalists import Finalists
from l1sel.pipeline.generation import GenerationConfig, generate_candidates
from l1sel.pipeline.pool import PoolLoader
from l1sel.pipeline.race import run_race
from l1sel.pipeline.reference import create_reference
from l1sel.pipeline.repair import RepairConfig
from l1sel.pipeline.report import build_report
from l1sel.pipeline.split import SplitConfig, split_rows
from l1sel.pipeline.verification import verify_goal
from l1sel.pipeline.winner import choose_winner
from l1sel.reporting.result import Selection


def run_compression(data: Any, goal: Goal, options: Options) -> Selection:
    """Return the best network that meets `goal`, among candidates pruned from `options.dense`."""
    start_time = time.perf_counter()
    assert options.dense is not None
    dense = weight_sharing_copy(options.dense)
    mark_excluded(dense, goal.excluded_modules)
    with PoolLoader(options) as loader:
        # The dense network alone settles the task, so it needs no cluster.
        models = {"dense": options.dense}
        dataset, dense_pool, options = load_dataset(models, data, options, loader, local=True)
        head = dense_pool.metadata["dense"].head_name
        if head is not None and is_excluded(dense, head):
            options = replace(options, refit=False)
            dataset.context = replace(dataset.context, as_is="exclude names the head", layouts={})
        split = split_rows(dataset, options.create_config(SplitConfig))
        reference = create_reference(dataset, split, options)
        generated = generate_candidates(dense, split, goal, options.create_config(GenerationConfig))
        pool = loader.load_models(generated.models, dataset.context)
        race = run_race(pool, split, reference, options)
        finalists = Finalists(race, options.create_config(RepairConfig), generated.repair_policy)
        winner = choose_winner(finalists, reference)
        verify_goal(winner, goal, generated, reference)
        assert winner.model is not None
        clear_excluded(winner.model)
        return build_report(winner, [], race, reference, options, start_time)
