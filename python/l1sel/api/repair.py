"""`repair`: refits a pruned network to the dense one."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, read_rows
from l1sel.graph.predictions import compute_output_scale, compute_squared_error
from l1sel.models.adapters.huggingface.decoders import add_decoder_inputs
from l1sel.models.cloning import independent_copy, weight_sharing_copy
from l1sel.models.teacher import get_arity
from l1sel.options import COUNT, Options
from l1sel.pruning.plan import DEFAULT_MAX_ROWS
from l1sel.reconstruction import repair_layers
from l1sel.reconstruction.batches import draw_labelled_batches, validate_forward
from l1sel.reconstruction.passes import count_rows
from l1sel.reconstruction.refresh_check import find_rejection_reason
from l1sel.utils.context import isolate_torch_state
from l1sel.utils.limits import get_memory_budget, get_row_memory_budget
from l1sel.utils.progress import Progress

MAX_COMPARED_VALUES = 2**21  # of the outputs that check a repair; comparing copies them in float64


@isolate_torch_state()
def repair(
    model: nn.Module,
    dense: nn.Module | None,
    data: Any,
    *,
    max_rows: int = DEFAULT_MAX_ROWS,
    memory_mb: float | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> nn.Module:
    """Return a copy of `model` with every linear and convolution layer refitted to `dense`.

    Every zero stays. A warning names the layers that had to be left, and why. The copy is in eval
    mode, with masks multiplied out, and with the dtype and device of `model`.

    Args:
        model: the pruned network. It may be narrower than `dense`, or lack some of its blocks.
        dense: the network before pruning. With None, only BatchNorm statistics are refreshed,
            and only if the rows show that to help.
        data: rows as `select` takes them, or the inputs alone. Labels serve only to check
            refreshed statistics.
        max_rows: the maximum number of rows to use. More are sampled down to this many.
        memory_mb: the memory for activations; the rest go to a temporary file. By default 128,
            or a quarter of a GPU's.
        device: the device to compute on. By default that of `model`. The networks stay where they
            are, and only the weights that a step reads are copied to it.
        seed: fixes which rows are used.
        progress: show a bar. By default on a terminal or in a notebook.
    """
    for name, network in (("model", model), ("dense", model if dense is None else dense)):
        if not isinstance(network, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, not {type(network).__name__}")
    if not COUNT.allows(max_rows):
        raise ValueError(f"max_rows must be {COUNT.description}, not {max_rows!r}")
    Options(memory_mb=memory_mb, device=device, seed=seed, progress=progress)
    repaired = independent_copy(model)
    parameter = next(repaired.parameters(), None)
    if parameter is None:
        raise ValueError("model has no weights to repair")
    work_device = torch.device(device or parameter.device)
    if dense is not None:
        dense = weight_sharing_copy(dense, forward_only=True)
    gpus = [work_device] if work_device.type == "cuda" else []
    # A shuffling loader draws from the global generator, which is seeded here and then restored.
    with torch.random.fork_rng(gpus), Progress(progress) as bar:
        torch.default_generator.manual_seed(int(seed))
        bar.title = "repair"
        rows = read_rows(data, memory=get_row_memory_budget(memory_mb), arity=get_arity(model))
        rows = add_decoder_inputs(repaired, rows)
        batches, labels = draw_labelled_batches(rows, max_rows, seed)
        probe = _select_probe_rows(repaired, batches[0])
        unrepaired_outputs = validate_forward(repaired, probe, "model")
        expected = None if dense is None else validate_forward(dense, probe, "dense")
        memory = get_memory_budget(memory_mb, work_device)
        notes = repair_layers(
            repaired, dense, batches, memory=memory, progress=bar, device=work_device
        )
        if expected is not None:
            error = _compute_distance(unrepaired_outputs, expected)
            repaired_outputs = validate_forward(repaired, probe, "model")
            if _compute_distance(repaired_outputs, expected) > error:
                repaired = independent_copy(model)
                if error > 0:
                    notes = ["The repair was undone: it moved the outputs further from dense's."]
        else:
            original = independent_copy(model)
            if _have_different_statistics(original, repaired):
                reason = find_rejection_reason(original, repaired, batches, labels)
                if reason is not None:
                    repaired, notes = original, [f"The BatchNorm statistics were kept: {reason}."]
    if notes:
        warnings.warn(" ".join(notes), UserWarning, stacklevel=3)
    return repaired


def _select_probe_rows(model: nn.Module, batch: Inputs) -> Inputs:
    """Return the first rows of `batch` whose outputs fit MAX_COMPARED_VALUES, and at least two."""
    outputs = validate_forward(model, batch, "model")
    row_count = count_rows(batch) * MAX_COMPARED_VALUES // max(1, sum(x.numel() for x in outputs))
    return {key: x[: max(2, row_count)] for key, x in batch.items()}


def _compute_distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Sum the relative squared errors of the outputs that both networks have in the same shape."""
    return sum(
        compute_squared_error(output, reference.to(output.device))
        / compute_output_scale([reference])
        for output, reference in zip(actual, expected, strict=False)
        if output.shape == reference.shape
    )


def _have_different_statistics(first: nn.Module, second: nn.Module) -> bool:
    return any(
        not torch.equal(buffer, second.get_buffer(name))
        for name, buffer in first.named_buffers()
        if name.endswith(("running_mean", "running_var"))
    )
