"""Chooses what is returned: the winner, and the front of quality against cost."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import replace

from l1sel.pipeline.finalists import Finalists
from l1sel.pipeline.reference import Reference
from l1sel.reporting.records import CandidateResult


def choose_winner(finalists: Finalists, reference: Reference | None) -> CandidateResult:
    """Return the best finalist or, with `max_drop`, the cheapest one within it."""
    if reference is not None and reference.max_drop is not None:
        return _find_cheapest(finalists, reference, reference.max_drop)
    best = finalists.finalize(finalists.race.leaders[0])
    assert best is not None  # the race has refitted it
    return best.result


def find_front(finalists: Finalists) -> list[CandidateResult]:
    """Return the leaders that are cheaper than every better one, cheapest first, if asked for."""
    race, requested = finalists.race, finalists.race.budget.config.front
    if not requested:
        return []

    def get_cost(result: CandidateResult) -> float:
        return result.after.nonzero if requested is True else race.costs[result.winner]

    front: list[CandidateResult] = []
    for refit in filter(None, map(finalists.finalize, race.leaders)):
        if not front or get_cost(refit.result) < get_cost(front[-1]):
            front.append(refit.result)
    return front[::-1]


def _find_cheapest(finalists: Finalists, reference: Reference, max_drop: float) -> CandidateResult:
    """Return the cheapest model within `max_drop` or, with a note, the closest one."""
    race = finalists.race
    bounds: dict[CandidateResult, float] = {}

    def is_within_limit(key: Hashable) -> bool:
        refit = finalists.finalize(key)
        if refit is None:
            return False
        bounds[refit.result] = reference.compute_drop_bound(refit)
        return bounds[refit.result] <= max_drop

    def bisect_by_cost(keys: list[Hashable]) -> CandidateResult | None:
        """Bisect `keys`, since quality rises with cost and a repair takes time."""
        bisect_left(keys, True, key=is_within_limit)
        return next((result for result in reversed(bounds) if bounds[result] <= max_drop), None)

    if cheapest := bisect_by_cost(race.leaders[::-1]):
        return cheapest
    # The front follows the total loss, and max_drop accuracy or each target's error. So a
    # candidate that costs more than the race's winner may be within it.
    best_by_cost = {race.costs[key]: key for key in reversed(race.rank_candidates())}
    higher_costs = sorted(cost for cost in best_by_cost if cost > race.costs[race.leaders[0]])
    if cheapest := bisect_by_cost([best_by_cost[cost] for cost in higher_costs]):
        return cheapest
    closest = min(bounds, key=bounds.__getitem__)
    note = (
        f"These rows cannot show any candidate to be within max_drop={max_drop:g} of the dense "
        f"network. This is the closest one, with a drop of at most {bounds[closest]:.2g}."
    )
    return replace(closest, notes=[note, *closest.notes])
