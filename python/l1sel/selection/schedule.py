"""The number of rows in each epoch of a race."""

import math

from l1sel.data.sample import Sample
from l1sel.refit.folds import EPOCH_FOLDS
from l1sel.selection.config import RaceConfig

# The fewest rows of the first epoch, and the epochs per doubling. The coarse schedule is for races
# whose time goes to the fits of each epoch and not to the rows.
COARSE_SCHEDULE, FINE_SCHEDULE = (128, 1), (32, 2)


def compute_epoch_sizes(config: RaceConfig, sample: Sample, do_fits_dominate: bool) -> list[int]:
    """Return each epoch's row count. The last is the whole `sample`."""
    total, task = len(sample), sample.task
    if config.method == "exhaustive":
        return [total]
    tokens_per_row = sample.count_observations(total) / total
    is_fine = config.method == "race" and not config.epochs and not do_fits_dominate
    min_first, steps = FINE_SCHEDULE if is_fine else COARSE_SCHEDULE
    first = max(min_first, min(4 * task.fitted_outputs / tokens_per_row, total / 8) / steps**2)
    epochs = config.epochs or 1 + int(steps * math.log2(max(1, total / first)))
    if config.method == "paper" and task.kind == "regression":
        epochs = min(epochs, total)
        return [math.ceil(total * step / epochs) for step in range(1, epochs + 1)]
    min_size = 1 if config.method == "paper" else EPOCH_FOLDS
    sizes = {math.ceil(total / 2 ** (step / steps)) for step in range(min(epochs, 64))}
    return sorted(size for size in sizes if size >= min(min_size, total))
