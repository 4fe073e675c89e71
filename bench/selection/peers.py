"""Other ways to find the row of a (candidates, rows) loss matrix that has the lowest mean.

Each peer returns an outcome for each of its settings, from the cheapest to the most careful.
"""

import math
import warnings

import optuna
import torch
from banditeval.bandits import upper_confidence_bound_exploration
from torch import Tensor

from tests.helpers.race_replay import Outcome

BUDGETS = 0.025, 0.05, 0.1, 0.2, 0.4  # as fractions of all evaluations
P_THRESHOLDS = 0.3, 0.1, 0.02
BLOCK_ROWS = 100  # rows per step; a signed-rank test on block means is close to a test of the mean


def _get_outcome(losses: Tensor, winner: int, evaluation_count: int) -> Outcome:
    means = losses.mean(1)
    return Outcome(float(means[winner] / means.min()) - 1, evaluation_count / losses.numel())


def run_successive_halving(losses: Tensor) -> list[Outcome]:
    """Spend an equal part of the budget in each round, on all rows so far, and drop half."""
    outcomes, round_count = [], math.ceil(math.log2(len(losses)))
    for budget in BUDGETS:
        survivors, row_count, evaluation_count = torch.arange(len(losses)), 0, 0
        while len(survivors) > 1:
            step = math.ceil(budget * losses.numel() / round_count / len(survivors))
            step = min(step, losses.shape[1] - row_count)
            row_count, evaluation_count = row_count + step, evaluation_count + step * len(survivors)
            ranking = losses[survivors, :row_count].mean(1).argsort()
            survivors = survivors[ranking[: math.ceil(len(survivors) / 2)]]
        outcomes.append(_get_outcome(losses, int(survivors), evaluation_count))
    return outcomes


def run_wilcoxon_pruner(losses: Tensor) -> list[Outcome]:
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    blocks, outcomes = losses.split(BLOCK_ROWS, 1), []
    block_means = torch.stack([block.mean(1) for block in blocks], 1).tolist()
    for p_threshold in P_THRESHOLDS:
        study = optuna.create_study(pruner=optuna.pruners.WilcoxonPruner(p_threshold=p_threshold))
        evaluation_count = 0
        for index, values in enumerate(block_means):
            trial = study.ask()
            for step, value in enumerate(values):
                trial.report(value, step)
                evaluation_count += blocks[step].shape[1]
                if step + 1 < len(values) and trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break
            else:
                study.tell(trial, float(losses[index].mean()))
        outcomes.append(_get_outcome(losses, study.best_trial.number, evaluation_count))
    return outcomes


def run_banditeval(losses: Tensor) -> list[Outcome]:
    """UCB-E, on scores that are scaled to the unit variance that its default bonus suits."""
    scores = (-losses / losses.std()).float()
    observed, evaluation_count, outcomes = torch.full_like(scores, torch.nan), 0, []
    for budget in BUDGETS:
        while evaluation_count < budget * losses.numel():
            candidates, rows = upper_confidence_bound_exploration(observed, batch_size=BLOCK_ROWS)
            observed[candidates, rows] = scores[candidates, rows]
            evaluation_count += len(rows)
        winner = int(observed.nanmean(1).nan_to_num(-torch.inf).argmax())
        outcomes.append(_get_outcome(losses, winner, evaluation_count))
    return outcomes


PEERS = {
    "successive halving": run_successive_halving,
    "WilcoxonPruner": run_wilcoxon_pruner,
    "banditeval": run_banditeval,
}
