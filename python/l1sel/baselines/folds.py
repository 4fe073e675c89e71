"""K-fold cross-validation (Stone, 1977), on l1sel's solvers."""

import math
from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from l1sel.baselines.inputs import check_matrix, check_targets
from l1sel.data.targets import Kind
from l1sel.refit.folds import FINAL_GAP
from l1sel.refit.losses import Heads
from l1sel.solvers.backends import solve_batch
from l1sel.solvers.batch import Batch
from l1sel.sources.base import as_keyed_pool
from l1sel.utils.arrays import as_tensor, create_permutation, get_working_dtype
from l1sel.utils.openmp import limit_threads_after_fork


@limit_threads_after_fork()
def cross_validation(
    features: Any,
    y: Any,
    folds: int = 5,
    *,
    task: Kind | None = None,
    penalty: float | None = None,
    intercept: bool = True,
    standardise: bool = True,
    masks: Any = None,
    seed: int = 0,
) -> dict[Hashable, float]:
    """Return each candidate's mean held-out accuracy, or negated MSE, under a Lasso head.

    Args:
        features: a sequence or mapping of (n, d) arrays, whose widths may differ.
        y: class labels or regression targets, distinguished as in `select_features`.
        folds: the number of folds, in one shuffled split that all candidates share.
        penalty: λ0 in λ = λ0 / √(rows fitted); 0.1, times the std of y in regression.
        intercept: whether to fit a bias.
        standardise: whether the penalty is on standardised features.
        masks: with the keys of `features`, (K, d) arrays that are true where a weight may be
            nonzero. A network's head serves as its own mask.
    """
    pool = _prepare_features(features)
    first = next(iter(pool.values()))
    y = check_targets(y, first, task)
    if not (isinstance(folds, Integral) and 2 <= int(folds) <= len(y)):
        raise ValueError(f"folds must be an integer from 2 to {len(y)}, not {folds!r}")
    regression = y.is_floating_point()
    if penalty is None:
        penalty = 0.1 * (math.sqrt(y.var(0, correction=0).mean()) if regression else 1)
    if not (isinstance(penalty, Real) and 0 <= penalty < math.inf):
        raise ValueError(f"penalty must be a finite number, 0 or more, not {penalty!r}")

    fold = (create_permutation(len(y), seed) % folds).to(y.device)
    train_rows = [(fold != index).nonzero()[:, 0] for index in range(folds)]
    penalties = torch.tensor([len(rows) for rows in train_rows]).double().rsqrt() * penalty
    batch = Batch(
        [x[None] for x in pool.values()],
        y,
        not regression,
        y.shape[1] if regression else int(y.max()) + 1,
        penalties.repeat_interleave(len(pool)).numpy(),
        bool(intercept),
        train_rows,
        resolution=16 * torch.finfo(first.dtype).eps if standardise else 0.0,
        tolerance=FINAL_GAP,
        verify=False,
    )
    if masks is not None:
        batch.mask = _pad_masks(as_keyed_pool(masks, "masks"), pool, batch).repeat(folds, 1, 1)
        batch.outputs = batch.mask.shape[1]
    fit = solve_batch(batch)
    weights, biases = (part.unflatten(0, (folds, -1)).transpose(0, 1) for part in fit.heads)
    held_out = [(fold == index).nonzero()[:, 0] for index in range(folds)]
    return {
        key: _score_folds(x, y, held_out, Heads(weight[..., : x.shape[1]], bias))
        for (key, x), weight, bias in zip(pool.items(), weights, biases, strict=True)
    }


def _prepare_features(features: Any) -> dict[Hashable, Tensor]:
    """Return the feature matrices by key: contiguous, in one dtype and on one device."""
    pool = {
        key: as_tensor(x, f"the features of {key!r}")
        for key, x in as_keyed_pool(features, "candidates").items()
    }
    first, dtype = next(iter(pool.values())), get_working_dtype(*(t.dtype for t in pool.values()))
    for key, x in pool.items():
        pool[key] = check_matrix(x, f"the features of {key!r}", dtype).to(first.device).contiguous()
        if len(x) != len(first):
            raise ValueError(f"lengths differ: {key!r} has {len(x)} rows, not {len(first)}")
    return pool


def _pad_masks(
    masks: Mapping[Hashable, Any], pool: Mapping[Hashable, Tensor], batch: Batch
) -> Tensor:
    if masks.keys() != pool.keys():
        raise ValueError(f"masks needs the same keys as features, {[*pool]}, not {[*masks]}")
    tensors = [as_tensor(masks[key], f"the mask of {key!r}").bool() for key in pool]
    # A head may have classes that y lacks.
    outputs = batch.outputs if batch.y.is_floating_point() else max(batch.outputs, len(tensors[0]))
    padded = batch.y.new_zeros((len(tensors), outputs, batch.max_width), dtype=torch.bool)
    for destination, mask, (key, x) in zip(padded, tensors, pool.items(), strict=True):
        expected = (outputs, x.shape[1])
        if mask.shape != expected:
            raise ValueError(f"the mask of {key!r} is {tuple(mask.shape)}, not {expected}")
        destination[:, : x.shape[1]] = mask
    return padded


def _score_folds(x: Tensor, y: Tensor, held_out: list[Tensor], heads: Heads) -> float:
    """Return one candidate's mean score, given its head and the held-out rows of each fold."""
    total = heads.bias.new_zeros(())
    for rows, weight, bias in zip(held_out, *heads, strict=True):
        output, target = torch.addmm(bias, x[rows].double(), weight.T), y[rows]
        scores = (
            -(output - target).square().sum(1)
            if y.is_floating_point()
            else output.argmax(1) == target
        )
        total += scores.double().mean()
    return float(total) / len(held_out)
