"""The costs of candidates: which are within the limits, and what orders the front."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from l1sel.selection.job import Job
from l1sel.sources.base import CandidateMetadata


@dataclass(frozen=True, kw_only=True)
class BudgetConfig:
    """Each field is the option of `select` with that name."""

    max_weights: int | None
    max_macs: int | None
    max_ms: float | None
    max_bytes: int | None
    max_drop: float | None
    front: bool | str | Mapping[Any, float]

    @property
    def needs_timing(self) -> bool:
        return self.max_ms is not None or self.front == "ms"


@dataclass
class Budget:
    config: BudgetConfig
    job: Job
    metadata: Mapping[Hashable, CandidateMetadata]
    ms: Mapping[Hashable, float]  # empty unless the candidates were timed
    exceeded_limits: dict[Hashable, str] = field(default_factory=dict)

    def admit_candidates(self, keys: list[Hashable]) -> dict[Hashable, float]:
        """Return those of `keys` within every limit, each with its cost on the front."""
        for kind in ("weights", "macs", "ms", "bytes"):
            limit = getattr(self.config, f"max_{kind}")
            if limit is None:
                continue
            costs = {key: self._get_cost(key, kind) for key in keys}
            cheapest = min(costs, key=costs.__getitem__)
            if costs[cheapest] > limit:
                raise ValueError(
                    f"no candidate is within max_{kind}={limit:,}; the smallest, {cheapest!r}, "
                    f"needs {costs[cheapest]:,}"
                )
            for key in keys:
                if costs[key] > limit:
                    self.exceeded_limits[key] = f"exceeds max_{kind}={limit:,}"
            keys = [key for key in keys if key not in self.exceeded_limits]
        return {key: self._get_front_cost(key) for key in keys}

    def _get_cost(self, key: Hashable, kind: str) -> float:
        if kind == "weights":
            return self._bound_nonzero_count(self.metadata[key])
        cost = self.ms.get(key) if kind == "ms" else getattr(self.metadata[key], kind)
        if cost is None:
            raise ValueError(f"ready features have no {kind}")
        return cost

    def _bound_nonzero_count(self, metadata: CandidateMetadata) -> int:
        """Return the most nonzero weights that the candidate can have once it is refitted."""
        job, head_count = self.job, metadata.head_nonzero
        if job.refit_config.regrow or job.strategy.always_regrows or metadata.nonzero is None:
            head_count = job.sample.task.outputs * metadata.width
        head_count = min(head_count, job.refit_config.max_nonzero or head_count)
        return (metadata.nonzero or 0) - metadata.head_nonzero + head_count

    def _get_front_cost(self, key: Hashable) -> float:
        """Return 0 for every candidate if neither `front` nor `max_drop` asks for a front."""
        front = self.config.front
        if isinstance(front, Mapping):
            if key not in front or not math.isfinite(front[key]):
                raise ValueError(f"front has no finite cost for {key!r}")
            return float(front[key])
        if isinstance(front, str):
            return self._get_cost(key, front)
        if front:
            return self._get_cost(key, "weights")
        return 0.0 if self.config.max_drop is None else self._get_cost(key, "macs")
