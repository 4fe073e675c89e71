"""The forward passes of all batches, paused between layers."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs, move_inputs
from l1sel.graph.graph import Graph, Step, Value, map_arguments
from l1sel.graph.replay import Replay
from l1sel.graph.trace import UntraceableError, record_graph
from l1sel.reconstruction.attention import split_attention
from l1sel.reconstruction.layers import Layer, find_layers, match_batch_norm, reorder_shortcuts
from l1sel.reconstruction.masks import remove_mask_steps
from l1sel.reconstruction.storage import ActivationBudget, StoredViews, is_spillable
from l1sel.utils.limits import reraise_out_of_memory

logger = logging.getLogger(__name__)


@dataclass
class Recording:
    """The trace of one batch, and its refittable layers by key, in execution order."""

    graph: Graph
    layers: dict[str, Layer]
    channels_last: bool

    def get_layer_step(self, key: str) -> Step | None:
        return self.layers[key].step if key in self.layers else None

    def get_next_layer_step(self, key: str) -> Step | None:
        successors = dict(zip(self.layers, list(self.layers.values())[1:], strict=False))
        return successors[key].step if key in successors else None

    @cached_property
    def last_reads(self) -> dict[Value, int]:
        """For each value, the index of the last step that reads it."""
        return {value: i for i, step in enumerate(self.graph.steps) for value in step.operands}

    @cached_property
    def batch_norms(self) -> dict[str, Step]:
        """The BatchNorms that run once, by the name of their running mean."""
        calls = [(match_batch_norm(step), step) for step in self.graph.steps]
        steps = [(call["running_mean"].name, step) for call, step in calls if call is not None]
        counts = Counter(name for name, _ in steps)
        return {name: step for name, step in steps if counts[name] == 1}


def _record_batch(model: nn.Module, batch: Inputs, device: torch.device) -> Recording:
    """Trace `model` on its own device, and return a recording that computes on `device`.

    Images use the faster channels-last layout if the model allows.
    """
    channels_last = any(x.ndim == 4 for x in batch.values())
    try:
        graph = record_graph(model, prepare_batch(model, batch, channels_last))
    except RuntimeError as error:  # the model may call `view` on an activation
        reraise_out_of_memory(error)
        if not channels_last:
            raise
        logger.debug("falling back from the channels-last layout: %s", error)
        channels_last = False
        graph = record_graph(model, prepare_batch(model, batch))
    steps = [part for step in remove_mask_steps(model, graph) for part in split_attention(step)]
    if (model_device := get_model_device(model)) != device:
        for step in steps:  # such as `torch.arange(n, device=x.device)`
            step.args, step.kwargs = map_arguments(
                (step.args, step.kwargs), torch.device, lambda x: device if x == model_device else x
            )
    graph = replace(graph, steps=reorder_shortcuts(steps))
    layers = {layer.key: layer for layer in find_layers(graph)}
    # Outputs live until the end of a pass, and a key-value cache has some for every block.
    graph.outputs = [graph.outputs[index] for index in graph.prediction_indices]
    graph.prediction_indices = list(range(len(graph.outputs)))
    return Recording(graph, layers, channels_last)


class PausedPass(Replay):
    """The pass of one batch. Its activations can be read only inside `load_activations`.

    It computes on `device`, and copies a model's tensor there only for the step that reads it.
    """

    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        recording: Recording,
        budget: ActivationBudget,
        device: torch.device,
    ) -> None:
        self.model, self.inputs, self.budget, self.device = model, inputs, budget, device
        self.recording, self.graph, self.index = recording, recording.graph, 0
        self.values = {}
        self.stored: list[tuple[list[Value], StoredViews]] = []

    def get_tensor(self, value: Value) -> Tensor:
        if value in self.values:
            return self.values[value]
        return super().get_tensor(value).detach().to(self.device)

    @contextmanager
    def load_activations(self) -> Iterator[None]:
        """Read the stored activations. On exit, store those that a later step reads."""
        while self.stored:
            self.values.update(zip(self.stored[-1][0], self.stored.pop()[1].read(), strict=True))
        yield
        self._store_activations()

    def run_to_target(self, get_target: Callable[[Recording], Step | None]) -> bool:
        """Stop before the step that `get_target` returns. Return False if that is not ahead."""
        try:
            return self._run_to_target(get_target(self.recording))
        except UntraceableError as error:  # this batch takes other branches than the recorded one
            logger.debug("recording a batch again: %s", error)
            self.record_again()
            return self._run_to_target(get_target(self.recording))

    def record_again(self) -> None:
        """Restart the pass, with a recording of its own batch."""
        self.recording = _record_batch(self.model, self.inputs, self.device)
        self.graph, self.index = self.recording.graph, 0

    def _run_to_target(self, target: Step | None) -> bool:
        if not any(target is step for step in self.graph.steps[self.index :]):
            return False
        if self.index == 0:
            inputs = prepare_batch(self.model, self.inputs, self.recording.channels_last)
            # A model may write into its input.
            clones = (x.to(self.device, copy=True) for x in inputs.values())
            self.values = dict(zip(self.graph.inputs, clones, strict=True))
        while self.graph.steps[self.index] is not target:
            self.run_step()
        return True

    def _store_activations(self) -> None:
        views_by_storage: dict[Hashable, dict[Value, Tensor]] = {}
        for value, x in self.values.items():
            if self.recording.last_reads.get(value, -1) >= self.index:  # unlike finished logits
                key = x.untyped_storage().data_ptr() if is_spillable(x) else value
                views_by_storage.setdefault(key, {})[value] = x
        self.values = {}
        for views in views_by_storage.values():
            self.stored.append((list(views), self.budget.store(*views.values())))


def start_passes(
    model: nn.Module,
    batches: Sequence[Inputs],
    budget: ActivationBudget,
    device: torch.device | None = None,
) -> list[PausedPass]:
    """Return a pass for each batch. Batches with equal shapes and dtypes share one recording.

    The passes compute on `device`, by default that of `model`.
    """
    device = device or get_model_device(model)
    recordings: dict[Hashable, Recording] = {}
    passes = []
    for batch in batches:
        signature = tuple((key, x.shape, x.dtype) for key, x in batch.items())
        if signature not in recordings:
            recordings[signature] = _record_batch(model, batch, device)
        passes.append(PausedPass(model, batch, recordings[signature], budget, device))
    return passes


def prepare_batch(model: nn.Module, batch: Inputs, channels_last: bool = False) -> Inputs:
    """Return `batch` on the device of `model`, and in its floating-point dtype."""
    weight = _get_first_weight(model)
    return {
        key: x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x
        for key, x in move_inputs(batch, weight.device, weight.dtype).items()
    }


def get_model_device(model: nn.Module) -> torch.device:
    return _get_first_weight(model).device


def _get_first_weight(model: nn.Module) -> Tensor:
    return next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))


def count_rows(batch: Inputs) -> int:
    return len(next(iter(batch.values())))


def find_next_key(queues: list[list[str]]) -> str | None:
    """Return the first key of some queue, if possible one that no other queue has later."""
    first_keys = [queue[0] for queue in queues if queue]
    later_keys = {key for queue in queues for key in queue[1:]}
    return min(first_keys, key=lambda key: key in later_keys, default=None)
