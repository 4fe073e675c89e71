"""Recomputes the running statistics of every BatchNorm, which needs no dense network."""

from collections.abc import Sequence

import torch
from torch import nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import Step
from l1sel.reconstruction.layers import bind_step_arguments, get_stored_tensor
from l1sel.reconstruction.moments import ColumnMoments
from l1sel.reconstruction.passes import Recording, count_rows, find_next_key, start_passes
from l1sel.reconstruction.storage import ActivationBudget
from l1sel.utils.arrays import get_working_dtype, require_finite
from l1sel.utils.progress import Progress


def refresh_statistics(
    model: nn.Module,
    batches: Sequence[Inputs],
    memory: float,
    progress: Progress,
    device: torch.device | None,
) -> list[str]:
    """Set each BatchNorm's statistics in turn, and return the names of the running means set.

    Each is measured on all rows before the next, so batch sizes and order do not matter.
    """
    budget, visited, refreshed = ActivationBudget(memory), set[str](), []
    passes = start_passes(model, batches, budget, device)

    def list_pending_names(recording: Recording) -> list[str]:
        return [name for name in recording.batch_norms if name not in visited]

    def get_next_step(recording: Recording) -> Step | None:
        return next((recording.batch_norms[name] for name in list_pending_names(recording)), None)

    progress.start_bar(sum(map(count_rows, batches)) * len(passes[0].recording.batch_norms))
    while name := find_next_key([list_pending_names(forward.recording) for forward in passes]):
        budget.rotate_file()
        moments = ColumnMoments()
        for forward in passes:
            with forward.load_activations():
                reached = forward.run_to_target(get_next_step)
                if reached and list_pending_names(forward.recording)[0] == name:
                    arguments = bind_step_arguments(forward.recording.batch_norms[name])
                    x = forward.get_tensor(arguments["input"]).movedim(1, -1)
                    moments.add_chunk(x.reshape(1, -1, x.shape[-1]).to(get_working_dtype(x.dtype)))
            progress.skip_rows(count_rows(forward.inputs))
        visited.add(name)
        if moments.count:
            mean, variance = moments.mean.flatten(), moments.variance.flatten()
            require_finite(variance, f"on these rows, the input of {name.rpartition('.')[0]!r}")
            get_stored_tensor(model, arguments["running_mean"]).copy_(mean)
            get_stored_tensor(model, arguments["running_var"]).copy_(variance)
            refreshed.append(name)
    return refreshed
