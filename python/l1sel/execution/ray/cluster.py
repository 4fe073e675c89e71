"""The driver's side of the workers: it keeps each candidate on one of them, and sends the calls."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import ray
import torch
from torch import Tensor

from l1sel.data.sample import Block
from l1sel.execution.ray.serialization import BlockSerializer, SharedTensor
from l1sel.execution.ray.shards import balance_shards, split_block
from l1sel.execution.ray.worker import Failure, Results, WorkerContext

SliceKey = tuple[Hashable, int]  # a candidate's key, and the index of a slice of a block's rows


class Cluster:
    """Runs the candidates `keys` on `workers`, which open them from `source_factory(device)`."""

    def __init__(
        self,
        workers: list[Any],
        source_factory: Callable[[torch.device], Any],
        keys: Sequence[Hashable],
    ) -> None:
        self.workers, self.candidate_count = workers, len(keys)
        self._context = WorkerContext(ray.put(source_factory))
        self._serializer = BlockSerializer()
        # The index of each worker. Slice 0 is also the whole of a block that is not split.
        self._owners: dict[SliceKey, int] = {
            (key, 0): index % len(workers) for index, key in enumerate(keys)
        }

    def map_keys[Value](
        self, function: Callable[[Any, Hashable], Value], keys: Sequence[Hashable]
    ) -> Results[Value]:
        """Return `function(source, key)` for each of `keys`, evaluated on its worker."""
        calls = [
            worker.map_keys.remote(self._context, [key for key, _ in shard], function)
            for worker, shard in self._assign_slices(dict.fromkeys(keys, 1), 1)
        ]
        return {key: value for reply in ray.get(calls) for key, value in reply.items()}

    def compute_features(self, costs: Mapping[Hashable, int], block: Block) -> Results[Tensor]:
        """Return the CPU features of each key of `costs`, which has its relative running time.

        Workers that outnumber the candidates share the rows of `block`.
        """
        slices, order = split_block(block, len(self.workers) // len(costs))
        serialized, calls = [self._serializer.serialize(each) for each in slices], []
        for worker, shard in self._assign_slices(costs, len(slices)):
            for index in {index for _, index in shard}:
                keys = [key for key, each in shard if each == index]
                call = worker.compute_features.remote(self._context, keys, serialized[index])
                calls.append((index, call))
        replies: list[Results[SharedTensor]] = [{} for _ in slices]
        for index, call in calls:
            replies[index] |= ray.get(call)
        return {key: _merge_slices([reply[key] for reply in replies], order) for key in costs}

    def retain_keys(self, keys: Sequence[Hashable]) -> None:
        """Make each worker free all candidates except those of `keys` that it owns."""
        retained: list[set[Hashable]] = [set() for _ in self.workers]
        for key in keys:
            retained[self._owners[key, 0]].add(key)
        for worker, owned in zip(self.workers, retained, strict=True):
            worker.retain_keys.remote(owned)

    def _assign_slices(
        self, costs: Mapping[Hashable, int], slice_count: int
    ) -> list[tuple[Any, list[SliceKey]]]:
        """Return each worker that has work, with its share of the slices of the keys of `costs`."""
        owners, worker_count = self._owners, len(self.workers)
        slice_costs = {(key, index): costs[key] for key in costs for index in range(slice_count)}
        for key, index in slice_costs:
            owners.setdefault((key, index), (owners[key, 0] + index) % worker_count)
        shards = balance_shards(owners, slice_costs, worker_count)
        return [(each, shard) for each, shard in zip(self.workers, shards, strict=True) if shard]


def _merge_slices(results: list[SharedTensor | Failure], order: Tensor | None) -> Tensor | Failure:
    """Return one candidate's features from those of the slices of `split_block`, or its failure."""
    parts = []
    for result in results:
        if isinstance(result, Failure):
            return result
        parts.append(result.to_tensor())
    features = parts[0] if len(parts) == 1 else torch.cat(parts)
    return features if order is None else features[order]
