"""Searches for each candidate's level of regularization, and returns its losses at that level."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from l1sel.refit.folds import Folds
from l1sel.refit.losses import Heads, ProblemBatch

PULLS = 0.3, 3.0, 30.0, 300.0, 3000.0  # by level; the weakest only keeps a fit on few rows finite
PROBE_STEP = 0.1  # how far a fit is moved towards the original head, to choose the next level

LevelStrengths = tuple[np.ndarray, np.ndarray]  # each candidate's penalty and pull


class Evaluation(NamedTuple):
    """One epoch's losses and fits. The first axis of each field is the candidate."""

    train_loss: Tensor  # (candidates, rows), under a head that was fitted on the row
    validation_loss: Tensor  # the same, under a head that was not
    penalty: Tensor  # added to the mean loss to choose the winner
    level: Tensor  # an index into PULLS; always on the CPU
    weight: Tensor  # (candidates, folds, outputs, width)
    bias: Tensor

    @property
    def heads(self) -> Heads:
        """The fits, indexed (folds, candidates)."""
        return Heads(self.weight, self.bias).transpose()

    def take(self, index: int) -> "Evaluation":
        """Return the evaluation of the one candidate at `index`."""
        return Evaluation(*(part[index : index + 1] for part in self))

    def to(self, device: torch.device) -> "Evaluation":
        return Evaluation(*(part if part is self.level else part.to(device) for part in self))

    @classmethod
    def from_losses(cls, losses: Tensor, heads: Heads | None = None) -> "Evaluation":
        """Return the evaluation of candidates that were not refitted."""
        zeros, empty = losses.new_zeros(len(losses)), losses.new_zeros((1, len(losses), 0))
        heads = (heads or Heads(empty[..., None], empty)).transpose()
        return cls(losses, losses, zeros, torch.full((len(losses),), len(PULLS) - 1), *heads)


def search_regularization(
    folds: Folds,
    problems: ProblemBatch,
    get_strengths: Callable[[np.ndarray], LevelStrengths],
    levels: np.ndarray,
    start: Heads | None,
    is_searching: bool,
) -> tuple[Evaluation, np.ndarray]:
    """Return each candidate's best fit, and whether its original head may be better still.

    The first fits are at `levels`. If `is_searching`, each is then moved towards the original head
    and away from it, and the direction that lowers the validation loss gives the next level.
    """
    active, direction = np.arange(len(problems)), np.zeros(len(problems), np.int64)
    best, best_loss = None, np.full(len(problems), math.inf)
    original_may_win = (levels > 0) | (not is_searching)
    while len(active):
        subset, level = problems.take(active), levels[active]
        fit = folds.fit_heads(subset, get_strengths(level), start)
        # Swapping the two folds' heads gives the training loss.
        trials = [fit] if folds.is_final else [fit, Heads(*(part.roll(1, 0) for part in fit))]
        train_index = len(trials) - 1
        if is_searching:
            baseline = folds.get_baselines(subset)
            for size in (PROBE_STEP, -PROBE_STEP) if level.any() else (PROBE_STEP,):
                trials.append(Heads(*(a.lerp(b, size) for a, b in zip(fit, baseline, strict=True))))
        losses = folds.compute_losses(subset, trials)
        mean = losses.mean(2).cpu().numpy()
        current = Evaluation(
            losses[:, train_index],
            losses[:, 0],
            losses.new_zeros(len(subset)),
            torch.from_numpy(level),
            *fit.transpose(),
        )
        is_better = mean[:, 0] < best_loss[active]
        if best is None:
            best = current
        else:
            for best_field, field in zip(best, current, strict=True):
                best_field[active[is_better].tolist()] = field[np.flatnonzero(is_better).tolist()]
        best_loss[active[is_better]] = mean[is_better, 0]
        if not is_searching:
            break
        goes_up = mean[:, train_index + 1] < mean[:, 0]
        step = np.where(goes_up, 1, -1 * ((mean[:, -1] < mean[:, 0]) & is_better))
        original_may_win[active] |= goes_up
        continues = (step != 0) & (step != -direction[active])
        continues &= (level + step >= 0) & (level + step < len(PULLS))
        active, start = active[continues], fit.at((slice(None), np.flatnonzero(continues)))
        direction[active] = step[continues]
        levels[active] += step[continues]
    assert best is not None
    return best, original_may_win
