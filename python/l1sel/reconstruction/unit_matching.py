"""Matches the units of a narrowed layer to those of the dense layer."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from l1sel.reconstruction.matching import MIN_SIMILARITY
from l1sel.reconstruction.moments import ColumnMoments


def match_units(
    chunks: Iterable[tuple[Tensor, Tensor]], weights: Tensor, dense_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the index of each unit's most similar dense unit or -1, and its output's variance.

    `chunks` yields both layers' (positions, units) outputs. The weights are (units, inputs).

    Near the head, many units give almost the same outputs up to scale, and a dead one gives none.
    So the weights count too, if the two layers have as many inputs. No unit is matched twice:
    each round matches the pairs that prefer each other.
    """
    moments, dense_moments = ColumnMoments(), ColumnMoments()
    scores = weights.new_zeros(1, len(weights), len(dense_weights))
    for outputs, targets in chunks:
        scores.baddbmm_(moments.add_chunk(outputs[None]).mT, dense_moments.add_chunk(targets[None]))
    scores.baddbmm_(moments.shifted_mean.mT, dense_moments.shifted_mean, alpha=-moments.count)
    norms, dense_norms = (
        (each.count * each.variance).sqrt().clamp(min=1e-12) for each in (moments, dense_moments)
    )
    scores = scores.div_(norms.mT).div_(dense_norms)[0]
    if weights.shape[1] == dense_weights.shape[1]:
        # A folded BatchNorm may flip the sign.
        scores += (normalize(weights) @ normalize(dense_weights).T).abs_()
    units = torch.arange(len(scores), device=scores.device)
    dense_units = torch.full_like(units, -1)
    while True:
        best, preferred = scores.max(1)
        is_mutual = (scores.argmax(0)[preferred] == units) & (best >= MIN_SIMILARITY)
        if not is_mutual.any():
            return dense_units, moments.variance.flatten()
        dense_units[is_mutual] = preferred[is_mutual]
        scores[is_mutual] = -1
        scores[:, preferred[is_mutual]] = -1
