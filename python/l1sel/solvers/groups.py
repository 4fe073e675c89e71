"""A penalty that drops whole features: the group bridge, by reweighted Lasso fits."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import pad

from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch, Solution
from l1sel.solvers.scaling import compute_moments

GROUP_ROUNDS = 4  # each costs one more Lasso fit of the batch


def solve_group_bridge(batch: Batch) -> Solution:
    """Solve with the penalty 2 sqrt(outputs * sum_k |W_kj|) for each standardised feature j.

    That is concave, so each round minimises its tangent, which is a weighted L1 penalty.
    """
    assert batch.mask is not None
    stds = [compute_moments(x, batch.row_weights).std[:, 0] for x in batch.stacks]
    padded = [pad(std, (0, batch.max_width - std.shape[1])) for std in stds]
    feature_std = torch.cat(padded).repeat(len(batch.row_sets), 1)
    target_scale = 1.0
    if not batch.softmax:
        variance = compute_moments(batch.y, batch.row_weights).std.square().mean()
        target_scale = math.sqrt(variance or 1)
    fit = solve_batch(batch)
    for _ in range(GROUP_ROUNDS):
        column_norms = fit.weight.abs().sum(1)
        scaled_norms = column_norms * feature_std / (target_scale * batch.outputs)
        factors = scaled_norms.rsqrt().where(scaled_norms > 0, 1)
        mask = batch.mask & (column_norms > 0)[:, None]
        fit = solve_batch(replace(batch, factors=factors, mask=mask, start=fit.heads))
    return fit
