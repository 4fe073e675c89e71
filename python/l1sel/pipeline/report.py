"""The report stage: gathers the winner and the history of the race into a `Selection`."""

import os
import time
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from l1sel.options import Options
from l1sel.pipeline.race import RaceResult
from l1sel.pipeline.reference import Reference
from l1sel.reporting.records import CandidateRecord, CandidateResult, Provenance
from l1sel.reporting.result import Selection

# The caller's objects, which a report cannot hold, and an option that changes no result.
UNREPORTED_OPTIONS = "teacher", "dense", "groups", "loss", "progress"


def build_report(
    winner: CandidateResult,
    front: list[CandidateResult],
    race: RaceResult,
    reference: Reference | None,
    options: Options,
    start_time: float,
) -> Selection:
    """Return the result of a run that began at `start_time`, on the `perf_counter` clock."""
    pool, split = race.runner.pool, race.runner.split
    if not winner.converged:
        note = next(note for note in winner.notes if "did not converge" in note)
        warnings.warn(note, RuntimeWarning, stacklevel=5)
    probe = split.train.source.rows.get_probe() if winner.model else {}
    files = {key: pool.source.get_files(key) for key in pool.keys}
    return Selection(
        **vars(winner),
        candidates=_build_records(race, winner.winner),
        history=race.runner.history,
        front=front,
        dense=reference.compute_metrics(split.reported, winner.head) if reference else None,
        task=split.train.task.kind,
        teacher=split.train.task.has_teacher,
        options=_serialize_options(options, race),
        rows=len(split.train),
        held_out=len(split.holdout or ()),
        candidate_rows=pool.progress.row_count,
        seconds=time.perf_counter() - start_time,
        example={name: tensor.cpu() for name, tensor in probe.items()},
        provenance=Provenance({key: paths for key, paths in files.items() if paths}),
    )


def _build_records(race: RaceResult, winner: Hashable) -> dict[Hashable, CandidateRecord]:
    pool, budget, scores = race.runner.pool, race.budget, race.get_last_scores()
    failures, records = pool.evaluator.failures, {}
    for key in pool.keys:
        row_count, loss = scores.get(key, (0, None))
        if key in failures:
            record = CandidateRecord("failed", row_count, None, None, failures[key])
        elif key in budget.exceeded_limits:
            record = CandidateRecord(
                "over_budget", row_count, loss, None, budget.exceeded_limits[key]
            )
        elif key == winner:
            record = CandidateRecord("winner", row_count, loss, None)
        elif row_count < len(race.runner.split.train):
            record = CandidateRecord("eliminated", row_count, loss, None)
        else:
            record = CandidateRecord("finalist", row_count, loss, None)
        if metadata := pool.metadata.get(key):
            record = replace(
                record,
                nonzero=metadata.nonzero,
                as_is=metadata.as_is,
                macs=metadata.macs,
                bytes=metadata.bytes,
                ms=budget.ms.get(key),
            )
        records[key] = record
    return records


def _serialize_options(options: Options, race: RaceResult) -> dict[str, Any]:
    """Return the options as values that JSON can hold."""
    train = race.runner.split.train
    values = {name: x for name, x in vars(options).items() if name not in UNREPORTED_OPTIONS}
    values["holdout"] = "separate" if options.has_separate_holdout else options.holdout
    values["device"] = str(train.source.device)
    values["cache"] = options.cache and os.fspath(options.cache)
    values["class_weight"] = train.task.class_weight and list(train.task.class_weight)
    if isinstance(options.front, Mapping):
        values["front"] = {str(key): cost for key, cost in race.costs.items()}
    return values
