"""A source whose candidates are inspected and executed on Ray. Importing it needs that extra."""

import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from torch import Tensor

from l1sel.data.sample import Block
from l1sel.execution.ray.actors import start_actors
from l1sel.execution.ray.cluster import Cluster
from l1sel.execution.ray.executor import RayExecutor
from l1sel.execution.ray.serialization import ObjectStoreMapping, SharedTensor
from l1sel.execution.ray.worker import Failure, Results, Worker
from l1sel.models.errors import CandidateError
from l1sel.sources.base import CandidateMetadata, HeadTensors, RebuiltModel
from l1sel.sources.modules import ModuleSource
from l1sel.utils.limits import get_memory_budget
from l1sel.utils.store import SpillingStore


@contextmanager
def open_remote_source(
    local: ModuleSource,
    keys: Sequence[Hashable],
    device: torch.device | str | None,
    workers: int | None,
) -> Iterator["RemoteSource"]:
    """Start workers for the candidates `keys` of `local`, and kill them on exit."""
    with start_actors(Worker, device, workers) as actors:
        yield RemoteSource(local, keys, actors)


class _Inspection(NamedTuple):
    """What the driver needs to fit a candidate's head without its model."""

    metadata: CandidateMetadata
    head: list[SharedTensor]  # weight and bias; empty if there is no head
    output_builder: bytes  # from `torch.save`; empty unless the caller's loss reads the head


def _inspect_candidate(source: ModuleSource, key: Hashable) -> _Inspection:
    """Return the inspection of candidate `key`. This runs on a worker."""
    candidate, buffer = source.open(key), io.BytesIO()
    head = [SharedTensor.from_tensor(part) for part in candidate.original_head or ()]
    if head and source.context.has_custom_loss:
        # It holds an example output, which `torch.load` can map from a GPU that the driver lacks.
        torch.save(candidate.output_builder, buffer, ray.cloudpickle)
    return _Inspection(candidate.metadata, head, buffer.getvalue())


class RemoteSource:
    """Opens the candidates `keys` of `local` on the actors `workers`."""

    is_remote = True

    def __init__(self, local: ModuleSource, keys: Sequence[Hashable], workers: list[Any]) -> None:
        self.local, references = local, {}
        self._candidates: Results[RemoteCandidate] = {}
        for key in keys:
            try:
                if (payload := local.get_payload(key)) is not None:
                    references[key] = ray.put(payload)
            except CandidateError as error:
                self._candidates[key] = Failure(str(error))
        self._digests: Results[str] = {
            key: each for key, each in self._candidates.items() if isinstance(each, Failure)
        }
        self._keys = self._retained_keys = list(keys)
        self._cluster = Cluster(workers, local.create_factory(ObjectStoreMapping(references)), keys)
        self._executors: dict[Hashable, RayExecutor] = defaultdict(
            partial(RayExecutor, self._cluster)
        )
        # The same share of the budget as the fitted heads have.
        self._head_budget = get_memory_budget(local.memory_mb, torch.device("cpu")) / 16
        self.heads, self._max_head_bytes = SpillingStore(self._head_budget), 1

    def open(self, key: Hashable) -> "RemoteCandidate":
        if key not in self._candidates:
            self._inspect_candidates([key, *self._choose_read_ahead(key)])
        return _require_success(self._candidates[key])

    def _choose_read_ahead(self, key: Hashable) -> list[Hashable]:
        """Return the keys to inspect in parallel with `key`.

        Their number doubles with each call, as far as their heads fit in memory. A new pool thus
        takes few calls, and a run that is answered from the disk cache loads few candidates.
        """
        count = min(len(self._candidates), int(self._head_budget // self._max_head_bytes))
        pending = (k for k in self._retained_keys if k != key and k not in self._candidates)
        return list(itertools.islice(pending, max(count, len(self._cluster.workers)) - 1))

    def _inspect_candidates(self, keys: list[Hashable]) -> None:
        for key, result in self._cluster.map_keys(_inspect_candidate, keys).items():
            if isinstance(result, Failure):
                self._candidates[key] = result
                continue
            metadata, head, output_builder = result
            self.heads.put(key, [part.to_tensor() for part in head])
            self._max_head_bytes = max(self._max_head_bytes, sum(x.data.nbytes for x in head))
            executor = self._executors[metadata.width, metadata.dtype]
            self._candidates[key] = RemoteCandidate(self, key, executor, metadata, output_builder)

    def compute_digest(self, key: Hashable) -> str:
        if key not in self._digests:  # a run that needs one digest needs all
            keys = [each for each in self._keys if each not in self._digests]
            self._digests |= self._cluster.map_keys(type(self.local).compute_digest, keys)
        return _require_success(self._digests[key])

    def get_files(self, key: Hashable) -> list[Path]:
        return self.local.get_files(key)

    def retain_keys(self, keys: Container[Hashable]) -> None:
        self._retained_keys = [key for key in self._keys if key in keys]
        self._cluster.retain_keys(self._retained_keys)
        # A winner is then loaded after its features, which detects a checkpoint that has changed.
        self.local.retain_keys(())


class RemoteCandidate:
    """Has a candidate's metadata and head. Only the last two methods load its model here."""

    def __init__(
        self,
        source: RemoteSource,
        key: Hashable,
        executor: RayExecutor,
        metadata: CandidateMetadata,
        saved_output_builder: bytes,
    ) -> None:
        self.key, self.executor, self.metadata = key, executor, metadata
        self.cost = metadata.macs or metadata.weight_count
        self._local, self._heads = source.local, source.heads
        self._saved_output_builder = saved_output_builder

    @property
    def original_head(self) -> tuple[Tensor, Tensor] | None:
        head = [part.to(self._local.context.device) for part in self._heads.get(self.key)]
        return (head[0], head[1]) if head else None

    @property
    def output_builder(self) -> Callable[[Tensor], Any]:
        return torch.load(io.BytesIO(self._saved_output_builder), "cpu", weights_only=False)

    def compute_features(self, block: Block) -> Tensor:
        return self.executor.compute_features([self], block)[0]

    def get_storage_dtypes(self, name: str) -> tuple[torch.dtype, torch.dtype]:
        return self._local.open(self.key).get_storage_dtypes(name)

    def rebuild_model(self, head: HeadTensors | None, prune_unused: bool) -> RebuiltModel:
        return self._local.open(self.key).rebuild_model(head, prune_unused)


def _require_success[Value](result: Value | Failure) -> Value:
    """Return `result`. Raise CandidateError if it is a failure."""
    if isinstance(result, Failure):
        raise CandidateError(result.reason)
    return result
