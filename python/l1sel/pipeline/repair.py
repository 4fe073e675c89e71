"""The repair stage: reconstructs the layers of the best few candidates, and races the results."""

import enum
import logging
import os
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from l1sel.data.rows import Inputs
from l1sel.models.cloning import independent_copy, weight_sharing_copy
from l1sel.models.fingerprint import describe_model
from l1sel.models.origin import get_origin
from l1sel.pipeline.final_refit import RefitResult
from l1sel.pipeline.pool import Pool
from l1sel.pipeline.race_runner import RaceRunner
from l1sel.pipeline.scoring import evaluate_original
from l1sel.reconstruction import repair_layers
from l1sel.reconstruction.batches import draw_batches
from l1sel.refit.acceptance import is_improvement, is_worse
from l1sel.selection.evaluator import LocalEvaluator
from l1sel.sources.base import AllCandidatesFailedError
from l1sel.sources.modules import ModuleSource
from l1sel.utils.cache import DiskCache, compute_digest
from l1sel.utils.limits import get_memory_budget

logger = logging.getLogger(__name__)

# The best candidate before a repair is not always the best after it, and each takes several passes.
DEFAULT_CANDIDATE_COUNT = 3
MAX_REPAIR_ROWS = 1000  # bounds the time of a repair, which grows with its rows


class RepairPolicy(enum.Enum):
    # For the caller's own candidates, and for max_drop: the repair sees at most half of the
    # training rows, and must be significantly better on the others.
    REQUIRE_GAIN = enum.auto()
    # For narrowed networks, which are incomplete without it: the repair sees all training rows, and
    # is kept unless their targets show it to be worse. The pool's first candidate also competes.
    REJECT_HARM = enum.auto()


@dataclass(frozen=True, kw_only=True)
class RepairConfig:
    """Each field is the option of `select` with that name."""

    repair: bool | int | None
    dense: nn.Module | None
    seed: int
    memory_mb: float | None
    cache: str | os.PathLike[str] | None

    @property
    def candidate_count(self) -> int:
        """The number of candidates to repair for each returned model."""
        count = self.dense is not None if self.repair is None else self.repair
        return DEFAULT_CANDIDATE_COUNT if count is True else int(count)


class RepairStage:
    def __init__(self, runner: RaceRunner, config: RepairConfig, policy: RepairPolicy) -> None:
        source = runner.pool.source
        assert isinstance(source, ModuleSource)  # `select_features` refuses `repair`
        self.runner, self.source, self.config, self.policy = runner, source, config, policy
        self.train = runner.split.train
        self.cache = None if config.cache is None else DiskCache(config.cache)

    def run(self, unrepaired: RefitResult, keys: list[Hashable]) -> RefitResult:
        """Return the best repair of the candidates `keys` if it is accepted, else `unrepaired`."""
        if self.policy is RepairPolicy.REJECT_HARM:
            keys = self._add_first_candidate(keys)
        repairs = {key: self._repair_candidate(key) for key in keys}
        try:
            repaired = self._race_models({key: model for key, (model, _) in repairs.items()})
        except AllCandidatesFailedError:
            return unrepaired.prepend_notes(
                "No repair was kept: the repaired networks did not run."
            )
        key, split = repaired.result.winner, self.runner.split
        _, notes = repairs[key]

        indices = repaired.validation_indices
        is_unbiased = ~self._is_excluded_row.to(indices.device)[
            self.train.observation_rows[indices]
        ]
        indices, records = (
            indices[is_unbiased],
            repaired.compute_validation_records()[:, is_unbiased],
        )
        old_records = unrepaired.compute_validation_records()[:, is_unbiased]
        if not self._is_accepted(old_records, records, indices):
            return unrepaired.prepend_notes("No repair was clearly better.", *notes)
        if split.is_holdout_separate and is_worse(
            split.reported, unrepaired.reported_records, repaired.reported_records
        ):
            return unrepaired.prepend_notes(
                "No repair was kept: the hold-out shows it to be worse."
            )

        logger.info("the repair of %r replaces %r", key, unrepaired.result.winner)
        before = unrepaired.result.before
        if key != unrepaired.result.winner:
            before = evaluate_original(self.runner.job, self.source.open(key), split.reported)
        result = replace(repaired.result, before=before, repaired=True)
        refit = RefitResult(result, indices, lambda: records, repaired.reported_records)
        return refit.prepend_notes(*notes)

    def _add_first_candidate(self, keys: list[Hashable]) -> list[Hashable]:
        """Add the pool's first candidate, which often ends best. It replaces the last on a tie."""
        pool = self.runner.pool
        first = pool.keys[0]
        if first in keys or first in pool.evaluator.failures:
            return keys
        is_tied = first in self.runner.history[-1].survivors
        return [*keys[:-1], first] if is_tied else [*keys, first]

    @cached_property
    def _is_excluded_row(self) -> Tensor:
        """For each training row, whether repairs use it, so that it cannot validate them."""
        train = self.train
        if self.policy is RepairPolicy.REJECT_HARM:
            return torch.zeros(len(train), dtype=torch.bool)
        groups = torch.arange(len(train)) if train.groups is None else train.groups
        shuffled = torch.randperm(train.group_count, generator=torch.Generator().manual_seed(0))
        fraction = min(0.5, MAX_REPAIR_ROWS / len(train))
        return torch.isin(groups, shuffled[: max(1, int(fraction * train.group_count))])

    @cached_property
    def _batches(self) -> list[Inputs]:
        indices = self.train.order
        if self.policy is RepairPolicy.REQUIRE_GAIN:
            indices = indices[self._is_excluded_row]
        rows = self.train.source.rows.subset(indices)
        return draw_batches(rows, MAX_REPAIR_ROWS, int(self.config.seed))

    def _is_accepted(self, old_records: Tensor, records: Tensor, indices: Tensor) -> bool:
        if self.policy is RepairPolicy.REJECT_HARM:
            return not is_worse(self.train, old_records, records, indices)
        # A repair fits all outputs of the dense network, so no class counts as lacking rows.
        return bool(is_improvement(self.train, old_records, records, indices, 0))

    def _race_models(self, models: dict[Hashable, nn.Module]) -> RefitResult:
        """Return the best of `models`, refitted. Raise AllFailed if none runs."""
        runner, progress = self.runner, self.runner.pool.progress
        context = replace(self.source.context, disposable=False)
        source = ModuleSource(models, context, self.config.memory_mb)
        evaluator = LocalEvaluator(source, self.cache, progress)
        pool = Pool(
            list(models), source, evaluator, evaluator.inspect_candidates(list(models)), progress
        )
        second_race = RaceRunner(pool, runner.job, runner.split, runner.prune_unused)
        leaders = second_race.run(dict.fromkeys(pool.get_valid_keys(), 0.0))
        best = second_race.refit_candidate(leaders[0])
        assert best is not None
        return best

    def _repair_candidate(self, key: Hashable) -> tuple[nn.Module, list[str]]:
        """Return a repaired copy on the original's device, and notes on the layers left alone."""
        network, progress = self.source.get_network(key), self.runner.pool.progress
        model, dense = independent_copy(network.source), self.config.dense
        entry_name = self._get_cache_key(key) if self.cache is not None else None
        if self.cache is not None and (cached := self.cache.get(entry_name)) is not None:
            encoded_notes, *values = cached
            for tensor, value in zip(_list_tensors(model), values, strict=True):
                tensor.copy_(value)
            return model, encoded_notes.numpy().tobytes().decode().splitlines()

        progress.title = f"repairing {key!r}"
        notes = repair_layers(
            model,
            dense and weight_sharing_copy(dense),
            self._batches,
            memory=get_memory_budget(self.config.memory_mb, network.device),
            progress=progress,
            device=network.device,
        )
        for name, dtype in get_origin(model).dtypes.items():  # as `save` will round them
            tensor = model.state_dict()[name]
            tensor.copy_(tensor.to(dtype))
        tensors = _list_tensors(model)
        if self.cache is not None and all(type(tensor) is Tensor for tensor in tensors):
            encoded_notes = torch.tensor(list("\n".join(notes).encode()), dtype=torch.uint8)
            self.cache.put([encoded_notes, *tensors], entry_name)
        return model, notes

    def _get_cache_key(self, key: Hashable) -> object:
        dense = self.config.dense
        dense_parts = () if dense is None else describe_model(dense, self.source.context.probe)
        inputs = (tensor for batch in self._batches for tensor in batch.values())
        return "repair", self.source.compute_digest(key), compute_digest([*dense_parts, *inputs])


def _list_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor.data for tensor in (*model.parameters(), *model.buffers())]
