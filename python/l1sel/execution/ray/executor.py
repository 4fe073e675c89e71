"""The executor whose forward passes run on Ray workers."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from l1sel.data.sample import Block
from l1sel.execution.ray.cluster import Cluster
from l1sel.execution.ray.worker import Failure, Results
from l1sel.models.errors import CandidateError


class CandidateHandle(Protocol):
    """A candidate that the workers can open."""

    key: Hashable
    cost: int  # positive, and proportional to its running time


class RayExecutor:
    """Executes candidates on `cluster`. Their features must have one width and dtype."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        # After a failure the caller asks for each candidate alone, and these results answer it.
        self._unclaimed: Results[Tensor] = {}
        self._unclaimed_block: Block | None = None

    def get_capacity(self, block: Block) -> int:
        return self.cluster.candidate_count  # each worker divides its share into batches

    def compute_features(self, candidates: Sequence[CandidateHandle], block: Block) -> Tensor:
        results = self._unclaimed if block is self._unclaimed_block else {}
        if costs := {each.key: each.cost for each in candidates if each.key not in results}:
            results |= self.cluster.compute_features(costs, block)
        self._unclaimed, self._unclaimed_block = results, block
        features = []
        for candidate in candidates:
            if isinstance(result := results[candidate.key], Failure):
                raise CandidateError(result.reason)
            features.append(result)
        for candidate in candidates:
            del results[candidate.key]
        if not results:
            self._unclaimed_block = None
        return torch.stack(features).to(next(iter(block.parts[0].inputs.values())).device)
