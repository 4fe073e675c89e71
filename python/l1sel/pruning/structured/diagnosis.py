"""Says which layers hold the MACs that cannot be removed, and why."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

MAX_CAUSES, MAX_LAYERS = 4, 3  # that a message lists; the largest come first


def describe_macs(steps: Iterable[tuple[str, str, float]]) -> str:
    """Summarise `steps`, given as (layer name, cause, fraction of the dense network's MACs)."""
    layers_by_cause: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    names_by_pattern = defaultdict(set)
    totals: dict[str, float] = defaultdict(float)
    for name, cause, fraction in steps:
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name)  # one entry for a layer in every block
        names_by_pattern[cause, pattern].add(name)
        layers_by_cause[cause][pattern] += fraction
        totals[cause] += fraction
    parts = []
    for cause, total in Counter(totals).most_common(MAX_CAUSES):
        patterns = [pattern for pattern, _ in Counter(layers_by_cause[cause]).most_common()]
        names = [
            pattern if len(members := names_by_pattern[cause, pattern]) > 1 else min(members)
            for pattern in patterns[:MAX_LAYERS]
        ]
        others = f" and {len(patterns) - len(names)} more" if len(patterns) > len(names) else ""
        layers = ", ".join(map(repr, names)) + others
        parts.append(f"{100 * total:.3g} % in {layers}, whose units are {cause}")
    return "; ".join(parts)
