"""The verify stage of `compress`: measures the returned model against the goal."""

import warnings
from dataclasses import replace

from torch import nn

from l1sel.goal import Goal
from l1sel.models.cloning import get_placement, weight_sharing_copy
from l1sel.models.costs import count_macs, measure_ms
from l1sel.models.exclusion import get_excluded_names
from l1sel.pipeline.generation import GeneratedPool
from l1sel.pipeline.reference import Reference
from l1sel.pruning.structured.pools import SPEED_TRIALS
from l1sel.pruning.weights import find_prunable_weights
from l1sel.reporting.records import CandidateResult


def verify_goal(
    winner: CandidateResult, goal: Goal, generated: GeneratedPool, reference: Reference | None
) -> None:
    """Raise ValueError if `winner` misses `macs`, `sparsity` or `pattern`.

    For `speedup`, set the times of `winner` and `reference`, and warn if the goal is missed.
    """
    assert winner.model is not None
    if goal.macs is not None:
        _verify_macs(winner.model, generated, goal.macs)
    if goal.pattern is not None:
        _verify_pattern(winner.model, generated, goal.pattern)
    elif goal.sparsity is not None:
        _verify_sparsity(winner.model, goal.sparsity)
    if goal.speedup is not None:
        assert reference is not None
        reference.ms = _verify_speedup(winner, generated, goal.speedup)


def _verify_macs(model: nn.Module, generated: GeneratedPool, macs: float) -> None:
    device, _ = get_placement(generated.dense)
    actual, dense = (
        count_macs(weight_sharing_copy(each).to(device), generated.inputs)
        for each in (model, generated.dense)
    )
    if actual / dense > macs:
        raise ValueError(f"macs={macs:g} was missed: the result has {actual / dense:.4f}")


def _verify_sparsity(model: nn.Module, sparsity: float) -> None:
    excluded = get_excluded_names(model)
    weights = [x for name, x in find_prunable_weights(model).items() if name not in excluded]
    total = sum(weight.numel() for weight in weights)
    zeros = total - sum(int(weight.count_nonzero()) for weight in weights)
    if zeros < round(round(sparsity, 7) * total):  # as `make_pool` rounds it
        raise ValueError(
            f"sparsity={sparsity:g} was missed: {zeros:,} of {total:,} weights are zero"
        )


def _verify_pattern(model: nn.Module, generated: GeneratedPool, pattern: str) -> None:
    """The pruner chose the zeros, in the layers that `pattern` fits. All must still be zero."""
    (pruned,) = generated.models.values()
    weights = find_prunable_weights(model)
    for name, weight in find_prunable_weights(pruned).items():
        if weights[name][(weight == 0).to(weights[name].device)].any():
            raise ValueError(f"pattern={pattern!r} was missed: {name!r} has regained weights")


def _verify_speedup(winner: CandidateResult, generated: GeneratedPool, speedup: float) -> float:
    """Set the time of `winner`, and return the dense network's. Warn if it is a miss."""
    assert winner.model is not None
    models = [generated.dense, weight_sharing_copy(winner.model)]
    for _ in range(SPEED_TRIALS):
        dense_ms, ms = measure_ms(models, generated.inputs)
        if dense_ms >= speedup * ms:
            break
    else:
        note = (
            f"speedup={speedup:g} was missed in the final timing, which gave {dense_ms / ms:.2f}."
        )
        winner.notes.append(note)
        warnings.warn(note, RuntimeWarning, stacklevel=6)
    winner.after = replace(winner.after, ms=ms)
    winner.before = winner.before and replace(winner.before, ms=ms)
    return dense_ms
