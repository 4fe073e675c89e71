"""`make_pool`: runs the one-shot pruners on a dense model."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Unpack

import torch
from torch import nn

from l1sel.data.rows import Inputs, Rows, read_rows
from l1sel.graph.trace import UntraceableError
from l1sel.models.adapters.huggingface.decoders import add_decoder_inputs
from l1sel.models.cloning import weight_sharing_copy
from l1sel.models.teacher import get_arity
from l1sel.options import document_options
from l1sel.pruning.memory import require_pool_memory
from l1sel.pruning.plan import (
    DEFAULT_METHODS,
    METHODS_REQUIRING_DATA,
    METHODS_REQUIRING_LABELS,
    PruningPlan,
    Settings,
    SettingTypes,
    to_list,
)
from l1sel.pruning.structured import prune_structured
from l1sel.pruning.unstructured.chita import prune_chita
from l1sel.pruning.unstructured.gradients import GradientSampler
from l1sel.pruning.unstructured.layerwise import LayerwisePruner
from l1sel.pruning.unstructured.mfac import prune_mfac
from l1sel.pruning.unstructured.simple import prune_by_magnitude, prune_randomly
from l1sel.pruning.weights import PrunableWeights
from l1sel.reconstruction.batches import compute_activation_budget, draw_batches, validate_forward
from l1sel.reconstruction.layers import format_layer_names
from l1sel.solvers.subsets import SparsityPattern
from l1sel.utils.context import isolate_torch_state
from l1sel.utils.limits import get_row_memory_budget
from l1sel.utils.progress import Progress


@isolate_torch_state()
def make_pool(
    model: nn.Module,
    data: Any,
    sparsities: float | Iterable[float] | None = None,
    methods: str | Iterable[str] = DEFAULT_METHODS,
    **options: Unpack[SettingTypes],
) -> dict[str, nn.Module]:
    """Prune copies of `model` by each method to each sparsity, with no retraining.

    Args:
        model: the dense network, which is not changed.
        data: training rows, as `select` takes them. "layerwise" and "narrow" need no labels, and
            "random" and "magnitude" no data at all.
        sparsities: the fractions of the linear and convolution weights to set to zero, or for
            "narrow" of the multiply-adds to remove. A `pattern` needs none.
        methods: any of "random", "magnitude", "mfac", "chita", "layerwise" (the most accurate)
            and "narrow" (which removes whole units, so that the network is smaller and faster).

    Returns:
        Plain modules in eval mode, under keys such as "mfac-90" that serve as file stems.
    """
    plan = PruningPlan(sparsities, methods, **options)
    settings = plan.settings
    for method in plan.methods:
        if data is None and method in METHODS_REQUIRING_DATA:
            raise ValueError(f"{method} needs data; only random and magnitude accept data=None")
    weights = PrunableWeights(model, to_list(settings.exclude), settings.device)
    require_pool_memory(weights, plan)
    pool: dict[str, nn.Module] = {}
    gpus = [weights.dense.device] if weights.dense.is_cuda else []
    # A shuffling loader draws from the global generator, which is seeded here and then restored.
    with torch.random.fork_rng(gpus), Progress(settings.progress) as progress:
        torch.default_generator.manual_seed(int(settings.seed))
        builder = _PoolBuilder(plan, weights, data, progress)
        if weights.unrecognised and plan.methods != ["narrow"]:
            builder.notes.append(
                f"Not pruned or counted: {format_layer_names(weights.unrecognised)}, since no "
                "layer's weight has such a name and shape."
            )
        for method in plan.methods:
            progress.title = method
            try:
                pool.update(
                    zip(plan.list_keys(method), builder.build_networks(method), strict=True)
                )
            except UntraceableError as error:
                raise ValueError(f"{method} cannot trace the model: {error}") from error
    if builder.notes:
        warnings.warn(" ".join(dict.fromkeys(builder.notes)), UserWarning, stacklevel=3)
    return pool


document_options(make_pool, Settings)


@dataclass
class _PoolBuilder:
    """Runs the methods of a plan, and caches the rows and gradients that they share."""

    plan: PruningPlan
    weights: PrunableWeights
    data: Any
    progress: Progress
    notes: list[str] = field(default_factory=list)

    def build_networks(self, method: str) -> Iterator[nn.Module]:
        weights, sparsities, settings = self.weights, self.plan.sparsities, self.plan.settings
        if method == "layerwise":
            return map(weights.restore_device, self._prune_layerwise())
        if method == "narrow":
            return map(weights.restore_device, self._prune_structured())
        if method == "random":
            vectors = prune_randomly(weights.dense, sparsities, settings.draws, int(settings.seed))
        elif method == "magnitude":
            vectors = prune_by_magnitude(weights.dense, sparsities)
        else:
            prune = {"mfac": prune_mfac, "chita": prune_chita}[method]
            vectors = prune(self.gradients, sparsities, settings)
        return map(weights.build_model, vectors)

    def _prune_layerwise(self) -> Iterable[nn.Module]:
        pruner = LayerwisePruner(self.weights, self.batches, self.memory, self.progress, self.notes)
        if self.plan.pattern:
            return [pruner.prune_to_pattern(SparsityPattern(*self.plan.pattern))]
        return pruner.prune_to_sparsities(self.plan.sparsities)

    def _prune_structured(self) -> list[nn.Module]:
        sparsities, excluded = self.plan.sparsities, self.weights.excluded
        dense = weight_sharing_copy(self.weights.model).to(self.weights.dense.device)
        return prune_structured(
            dense, self.batches, sparsities, excluded, memory=self.memory, progress=self.progress
        )

    @cached_property
    def rows(self) -> Rows:
        needs_labels = set(METHODS_REQUIRING_LABELS) & set(self.plan.methods)
        arity = None if needs_labels else get_arity(self.weights.model)
        rows = read_rows(
            self.data, "data", get_row_memory_budget(self.plan.settings.memory_mb), arity
        )
        return add_decoder_inputs(self.weights.model, rows)

    @cached_property
    def gradients(self) -> GradientSampler:
        return GradientSampler(self.weights, self.rows, self.plan.settings, self.progress)

    @cached_property
    def batches(self) -> list[Inputs]:
        batches = draw_batches(self.rows, self.plan.settings.max_rows, self.plan.settings.seed)
        validate_forward(self.weights.model, self.rows.get_probe(), "model")
        return batches

    @property
    def memory(self) -> float:
        return compute_activation_budget(self.plan.settings.memory_mb, self.weights.dense.device)
