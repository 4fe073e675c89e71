"""A mapping of modules as a source, of which only some may be in memory at a time."""

import logging
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from l1sel.execution.batched import BatchedExecutor
from l1sel.models.architecture import get_architecture_key
from l1sel.models.cloning import get_placement, weight_sharing_copy
from l1sel.models.errors import CandidateError, wrap_candidate_errors
from l1sel.models.fingerprint import describe_model
from l1sel.models.inspection import MAX_CACHED_ARCHITECTURES, RunContext, find_ties
from l1sel.models.origin import get_origin
from l1sel.sources.base import Candidate
from l1sel.sources.network import NetworkCandidate
from l1sel.sources.state import Architecture, StateCandidate, get_tensors
from l1sel.utils.cache import compute_digest
from l1sel.utils.limits import get_memory_budget

logger = logging.getLogger(__name__)

SourceFactory = Callable[[torch.device], "ModuleSource"]


class ModuleSource:
    """Caches the first candidates that fit in a quarter of the budget, and reloads the others."""

    is_remote = False

    def __init__(self, models: Mapping[Any, Any], context: RunContext, memory_mb: float | None):
        self.models, self.context, self.memory_mb = models, context, memory_mb
        self._cached: dict[Hashable, Candidate] = {}
        self._cached_bytes: dict[Hashable, int] = {}
        self._files: dict[Hashable, list[Path]] = {}
        self._used_bytes = 0
        self._architectures: dict[Hashable, Architecture] = {}  # the most recent ones

    def open(self, key: Hashable) -> Candidate:
        if key in self._cached:
            return self._cached[key]
        candidate, size = self._load_candidate(key)
        if size <= self._budget_bytes - self._used_bytes:
            self._cached[key], self._cached_bytes[key] = candidate, size
            self._used_bytes += size
        return candidate

    def get_network(self, key: Hashable) -> NetworkCandidate:
        """Return candidate `key` with a module of its own."""
        candidate = self.open(key)
        if isinstance(candidate, StateCandidate):
            return candidate.network
        assert isinstance(candidate, NetworkCandidate)
        return candidate

    def _load_candidate(self, key: Hashable) -> tuple[Candidate, int]:
        """Return the candidate, and the bytes that caching it would take."""
        with wrap_candidate_errors():
            model = self.models[key]
        if not isinstance(model, nn.Module):
            raise CandidateError(f"the candidate is a {type(model).__name__}, not an nn.Module")
        self._files[key] = get_origin(model).files
        build = cache(partial(NetworkCandidate, model, self.context))
        plain, ties = model, find_ties(model)
        signature = get_architecture_key(model), ties
        if signature not in self._architectures:
            plain = build().model  # in eval mode, and with its masks multiplied out
            signature = get_architecture_key(plain), ties
        state = get_tensors(plain)
        candidate, network = self._create_candidate(signature, state, build)
        # A dict's models are in memory anyway, and their copies share most of it.
        is_shared = type(self.models) is dict and get_placement(model)[0] == network.device
        return candidate, 0 if is_shared else network.nbytes

    def _create_candidate(
        self,
        signature: Hashable,
        state: Mapping[str, Tensor],
        build: Callable[[], NetworkCandidate],
    ) -> tuple[Candidate, NetworkCandidate]:
        """Return a candidate for the batched executor if possible, and else `build()`.

        Candidates with an equal `signature` differ only in `state`. The second result is a network
        of the same architecture.
        """
        known = self._architectures.get(signature)
        if known is None:
            network = build()
            if BatchedExecutor.supports(network):
                self._architectures[signature] = Architecture(network, state, self._budget_bytes)
                self._architectures = dict(
                    list(self._architectures.items())[-MAX_CACHED_ARCHITECTURES:]
                )
            return network, network
        executor, candidate = known.executor, StateCandidate(known, state, build)
        if executor.is_verified:
            return candidate, known.example
        if not executor.is_rejected:
            executor.verify_candidate(candidate)
            logger.debug("checked batched execution: rejected=%s", executor.is_rejected)
        return candidate.network, candidate.network

    @cached_property
    def _budget_bytes(self) -> float:
        assert self.context.device is not None  # loading the first candidate sets it
        return get_memory_budget(self.memory_mb, self.context.device) / 4

    def retain_keys(self, keys: Container[Hashable]) -> None:
        for key in [key for key in self._cached if key not in keys]:
            del self._cached[key]
            self._used_bytes -= self._cached_bytes.pop(key)

    def compute_digest(self, key: Hashable) -> str:
        return self._hash_model(self.get_network(key).source)

    def _hash_model(self, model: nn.Module) -> str:
        context = self.context
        settings = context.head, context.as_is, context.has_custom_loss, context.probe_y
        return compute_digest([*settings, *describe_model(model, context.probe)])

    def get_files(self, key: Hashable) -> list[Path]:
        return self._files.get(key, [])

    def get_payload(self, key: Hashable) -> nn.Module | None:
        """Return what a worker process needs to open `key`, or None if it can load it itself."""
        with wrap_candidate_errors():
            model = self.models[key]
            if not isinstance(model, nn.Module):
                return model
            self._files[key] = get_origin(model).files
            # Pruning hooks and parametrisations cannot be pickled, and the copy has neither.
            return weight_sharing_copy(model).cpu()

    def create_factory(self, payloads: Mapping[Hashable, Any]) -> SourceFactory:
        """Return a function that builds this source in a worker, from `get_payload` results."""
        probe = {key: x.cpu() for key, x in self.context.probe.items()}
        context = replace(self.context, probe=probe, layouts={})
        return partial(_build_source, type(self), payloads, context, self.memory_mb)


def _build_source(
    source_class: type[ModuleSource],
    models: Mapping[Hashable, Any],
    context: RunContext,
    memory_mb: float | None,
    device: torch.device,
) -> ModuleSource:
    return source_class(models, replace(context, device=device), memory_mb)
