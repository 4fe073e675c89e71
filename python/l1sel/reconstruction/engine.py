"""The loop over a network's layers. Repair and the pruners plug into it as a `LayerUpdate`."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.graph.graph import is_dense_float
from l1sel.models.exclusion import get_excluded_names
from l1sel.models.tensor_unpacking import is_layer_weight
from l1sel.reconstruction.joint import JointFit
from l1sel.reconstruction.layer_regression import LayerRegression
from l1sel.reconstruction.layers import Layer, format_layer_names
from l1sel.reconstruction.passes import count_rows, find_next_key, get_model_device
from l1sel.reconstruction.sampling import LayerSample, LayerSampler, build_regression
from l1sel.reconstruction.storage import ActivationBudget
from l1sel.utils.arrays import get_working_dtype
from l1sel.utils.limits import get_memory_capacity
from l1sel.utils.progress import Progress

# A sample has this many positions (pixels or tokens) per input, so that the fit is overdetermined.
POSITIONS_PER_INPUT = 6
# A layer with few inputs is cheap to fit, so it gets a larger sample, within a number of values.
TARGET_POSITIONS = 20_000
TARGET_SAMPLE_VALUES = 2**24


class LayerUpdate(Protocol):
    """The algorithm that `ReconstructionEngine.run` applies to each layer."""

    def apply(self, regression: LayerRegression) -> None:
        """Change or measure `regression.layer`. Later layers see the changed weights.

        Keep no reference to `regression`: it holds the layer's Gram matrix, and may hold its
        sample. Its tensors are on the engine's device, and the model's may be on another.
        """


class ReconstructionEngine:
    """Advances all batches through `model` and `dense` one layer at a time.

    Each operation runs once per batch, so time is linear in depth. Only one layer's statistics and
    the activations that later layers read are live, so working memory is independent of depth.

    Args:
        dense: the network that gives the targets. With None they are the outputs of `model`.
        memory: the bytes of activations and samples to keep in memory, half for each. The rest go
            to a temporary file.
        weight_names: the weights whose layers are visited. By default all.
        device: the device to compute on, by default that of `model`. Both networks stay where they
            are, and each step copies only the tensors that it reads.

    Attributes:
        updated_layers: the layers that the update was applied to, by key.
        oversized_weights: the names of the weights whose fit would exceed the device's memory.

    Raises:
        UntraceableError: if either network cannot be traced, here or in `run`.
    """

    def __init__(
        self,
        model: nn.Module,
        dense: nn.Module | None,
        batches: Sequence[Inputs],
        *,
        memory: float = math.inf,
        progress: Progress | None = None,
        weight_names: Container[str] | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model, self.dense, self.progress = model, dense, progress or Progress(False)
        self.updated_layers: dict[str, Layer] = {}
        self.oversized_weights: set[str] = set()
        self.device, self.memory = device or get_model_device(model), memory
        # A sample is read many times, so the activations must not leave it without memory.
        self._budget = ActivationBudget(memory / 2)
        self._sampler = LayerSampler(model, dense, batches, self._budget, weight_names, self.device)
        self._passes = self._sampler.passes

    def run(self, update: LayerUpdate, *, fit_jointly: bool = False) -> None:
        """Apply `update` to each layer in execution order. Call it once per engine.

        With `fit_jointly` and a dense network, a `JointFit` of the updated layers follows.
        """
        joint_fit = None
        if fit_jointly and self.dense is not None:
            joint_fit = JointFit(self.model, self.dense, self._passes, self.progress)
        row_count = sum(count_rows(forward.inputs) for forward in self._passes)
        self.progress.start_bar(row_count * len(self._list_pending_keys()[0]))
        while key := find_next_key(self._list_pending_keys()):
            regression = self._collect_regression(key)
            self._sampler.visited_keys.add(key)
            if regression is not None:
                update.apply(regression)
                self.updated_layers[key] = regression.layer
                if joint_fit is not None:
                    joint_fit.add_layer(regression)
            del regression  # frees this layer's sample before the next one is drawn
        for forward in *self._passes, *self._sampler.dense_passes:
            forward.stored.clear()
        if joint_fit is not None:
            joint_fit.run(ActivationBudget(self.memory))

    def describe_skipped_layers(self, excluded_weights: Iterable[str] = ()) -> list[str]:
        """Return a note for each reason why `run` skipped weights outside `excluded_weights`."""
        graphs = {id(forward.graph): forward.graph for forward in self._passes}.values()
        used = {value.name for graph in graphs for step in graph.steps for value in step.operands}
        refittable = {layer.name for layer in self._sampler.layers.values()}
        handled = {*excluded_weights, *(layer.name for layer in self.updated_layers.values())}
        handled |= get_excluded_names(self.model)
        # A graph knows a tied weight by its first name.
        first_names = {id(weight): name for name, weight in self.model.named_parameters()}
        names_by_reason = defaultdict(list)
        for name, weight in _list_layer_weights(self.model):
            if name in handled or first_names[id(weight)] in handled:
                continue
            if name in self.oversized_weights:
                reason = "the fit would need more memory than the device has"
            elif name in refittable:
                reason = "no layer of the dense network gives matching outputs"
            elif not is_dense_float(weight):
                reason = "the weights are quantised or packed"
            elif first_names[id(weight)] not in used:
                reason = "the forward pass on these rows does not use the weights"
            else:
                reason = "the weights are shared, or not used as one linear or convolution layer's"
            names_by_reason[reason].append(name)
        return [
            f"Not refitted: {format_layer_names(names)}, since {reason}."
            for reason, names in names_by_reason.items()
        ]

    def _list_pending_keys(self) -> list[list[str]]:
        return [self._sampler.list_pending_keys(forward.recording) for forward in self._passes]

    def _collect_regression(self, key: str) -> LayerRegression | None:
        """Sample layer `key` batch by batch. Return None if no batch gives a sample."""
        self._budget.rotate_file()
        counts = self._sampler.count_positions(key)
        fraction = min(1, self._compute_sample_size(key) / max(1, sum(counts)))
        position_count = sum(math.ceil(fraction * count) for count in counts)
        samples = self._generate_samples(key, fraction)
        budget = ActivationBudget(self.memory / 2)
        return build_regression(self.model, samples, position_count, budget)

    def _generate_samples(self, key: str, fraction: float) -> Iterator[LayerSample]:
        for index, forward in enumerate(self._passes):
            if fraction > 0 and key in forward.recording.layers:
                sample = self._sampler.sample_batch(index, key, fraction)
                if sample is not None:
                    yield sample
            self.progress.skip_rows(count_rows(forward.inputs))

    def _compute_sample_size(self, key: str) -> int:
        """Return how many of the layer's positions to sample, or 0 if the fit is too large."""
        layer = next(p.recording.layers[key] for p in self._passes if key in p.recording.layers)
        weight = layer.get_weight(self.model)
        groups, units, inputs = *weight.shape[:2], weight.shape[2:].numel()
        # The fit holds several arrays of the Gram matrix's size, and several of the weight's.
        value_count = 6 * groups * inputs**2 + 12 * weight.numel()
        if value_count * get_working_dtype(weight.dtype).itemsize > get_memory_capacity(
            self.device
        ):
            self.oversized_weights.add(layer.name)
            return 0
        affordable_size = min(TARGET_POSITIONS, TARGET_SAMPLE_VALUES // (groups * (units + inputs)))
        return max(POSITIONS_PER_INPUT * inputs, affordable_size)


def _list_layer_weights(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the named weights outside embeddings and normalisation, also those tied to one."""
    ignored_types = nn.Embedding | nn.EmbeddingBag | nn.LayerNorm | nn.RMSNorm
    return [
        (name, weight)
        for prefix, module in model.named_modules()
        if not isinstance(module, ignored_types)
        for name, weight in module.named_parameters(prefix, recurse=False)
        if is_layer_weight(name, weight) and "mask" not in name.rpartition(".")[2]
    ]
