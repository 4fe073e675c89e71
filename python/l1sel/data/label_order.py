"""Detects labels whose numbering differs from that of the model's classes."""

import math

import torch
from torch import Tensor

MIN_ACCURACY = 0.6  # under another numbering; a damaged model rarely reaches it by chance


def require_same_numbering(labels: Tensor, predicted: Tensor, classes: int) -> None:
    """Raise ValueError if `predicted` matches `labels` under an offset or a permutation.

    A refit would learn that numbering, and change the meaning of the model's outputs.
    """
    labels, predicted = labels.cpu(), predicted.cpu()
    correct = labels == predicted
    for offset in (1, -1):
        matched = labels - offset == predicted
        if _is_clearly_better(matched, correct) and len(labels[matched].unique()) > 1:
            change = "subtract 1 from" if offset == 1 else "add 1 to"
            raise ValueError(
                f"the labels seem to count from {offset}, and the model's classes from 0: "
                f"{_format_accuracies(matched, correct)} To fix it, {change} every label"
            )
    pair_ids = labels * classes + predicted
    pairs, inverse, counts = pair_ids.unique(return_inverse=True, return_counts=True)
    mapping: dict[int, int] = {}
    assigned = set()
    for pair in pairs[counts.argsort(descending=True, stable=True)].tolist():
        label, prediction = divmod(pair, classes)
        if label not in mapping and prediction not in assigned:
            mapping[label] = prediction
            assigned.add(prediction)
    table = torch.full((classes,), -1)  # an unmapped label matches nothing
    table[list(mapping)] = torch.tensor(list(mapping.values()))
    # A pair that occurs once would fit any numbering.
    matched = (table[labels] == predicted) & (counts[inverse] > 1)
    sizes = labels.bincount(minlength=classes)
    moved = (sizes > 0) & (table != torch.arange(classes))
    matches = (labels.bincount(matched.double(), classes) >= MIN_ACCURACY * sizes)[moved]
    # Pruning damage merges one class into another. A permutation moves several, onto used labels.
    maps_to_used = sizes[table[moved].clamp(min=0)].all() or moved.sum() > sizes.count_nonzero() / 2
    is_permuted = matches.sum() > max(1, MIN_ACCURACY * len(matches)) and maps_to_used
    if is_permuted and _is_clearly_better(matched[moved[labels]], correct[moved[labels]]):
        changes = [f"{a} as {b}" for a, b in sorted(mapping.items()) if a != b]
        raise ValueError(
            f"the labels seem to be a permutation of the model's classes. It predicts label "
            f"{', '.join(changes[:12])}{', ...' * (len(changes) > 12)}: "
            f"{_format_accuracies(matched, correct)} Renumber the labels"
        )


def _is_clearly_better(matched: Tensor, correct: Tensor) -> bool:
    """Return whether `matched` covers most rows, and several times as many as `correct`."""
    match_count, correct_count = int(matched.sum()), int(correct.sum())
    is_significant = match_count - 4 * correct_count > 3 * math.sqrt(match_count)
    return is_significant and match_count >= MIN_ACCURACY * len(matched)


def _format_accuracies(matched: Tensor, correct: Tensor) -> str:
    new, old = float(matched.double().mean()), float(correct.double().mean())
    return f"the accuracy is {new:.0%} with that numbering, and {old:.0%} with the given one."
