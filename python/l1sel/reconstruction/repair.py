"""Repairs a whole network, and reports the layers that were skipped."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import is_dense_float
from l1sel.graph.trace import UntraceableError, record_graph
from l1sel.reconstruction.engine import ReconstructionEngine
from l1sel.reconstruction.layer_regression import LayerRegression
from l1sel.reconstruction.layers import format_layer_names
from l1sel.reconstruction.masks import apply_masks
from l1sel.reconstruction.passes import prepare_batch
from l1sel.reconstruction.statistics import refresh_statistics
from l1sel.utils.progress import Progress


class MaskedRefit:
    """The `LayerUpdate` that refits each layer's nonzero weights."""

    def __init__(self) -> None:
        self.layer_count = 0
        self.partly_matched_weights: list[str] = []

    def apply(self, regression: LayerRegression) -> None:
        regression.refit()
        self.layer_count += 1
        if regression.has_unmatched_units:
            self.partly_matched_weights.append(regression.layer.name)


def repair_layers(
    model: nn.Module,
    dense: nn.Module | None,
    batches: Sequence[Inputs],
    *,
    memory: float = math.inf,
    progress: Progress | None = None,
    device: torch.device | None = None,
) -> list[str]:
    """Refit the layers of `model` in place, or only its BatchNorm statistics if `dense` is None.

    `model` is an independent copy, and `dense` a weight-sharing one that is only read. Activations
    beyond `memory` bytes go to a temporary file. Both networks stay where they are while `device`
    computes, by default that of `model`. Return notes that name the skipped layers.
    """
    if not any(map(is_dense_float, model.parameters())):
        return ["Nothing was repaired, since the network has no plain floating-point weights."]
    update = MaskedRefit()
    try:
        if dense is None:
            refreshed = refresh_statistics(
                model, batches, memory, progress or Progress(False), device
            )
            return _describe_skipped_statistics(model, refreshed)
        apply_masks(model, record_graph(model, prepare_batch(model, batches[0])))
        engine = ReconstructionEngine(
            model, dense, batches, memory=memory, progress=progress, device=device
        )
        engine.run(update, fit_jointly=True)
    except UntraceableError as error:
        outcome = "The repair stopped early" if update.layer_count else "Nothing was repaired"
        return [f"{outcome}, since the network or the dense one cannot be traced: {error}."]
    notes = engine.describe_skipped_layers()
    if update.partly_matched_weights:
        names = format_layer_names(update.partly_matched_weights)
        notes.append(f"Some units of {names} match no dense unit, and were not refitted.")
    return notes


def _describe_skipped_statistics(model: nn.Module, refreshed: list[str]) -> list[str]:
    means = [name for name, _ in model.named_buffers() if name.endswith("running_mean")]
    if not means:
        return ["Nothing was repaired: the network has no BatchNorm, and no dense one was given."]
    skipped = [name.removesuffix(".running_mean") for name in means if name not in refreshed]
    reason = "only a BatchNorm that runs once per forward pass can be measured"
    note = f"The statistics of {format_layer_names(skipped)} were not refreshed, since {reason}."
    return [note] if skipped else []
