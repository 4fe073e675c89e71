"""Loads a pool: its source of candidates, their evaluator, and each one's metadata."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from l1sel.models.inspection import RunContext
from l1sel.options import Options
from l1sel.selection.config import BackendConfig
from l1sel.selection.evaluator import Evaluator
from l1sel.sources.base import CandidateMetadata, Source
from l1sel.sources.files import create_source
from l1sel.utils.cache import DiskCache
from l1sel.utils.progress import Progress


@dataclass
class Pool:
    keys: list[Hashable]  # of all candidates, failed ones too
    source: Source  # opens candidates in this process, on any back end
    evaluator: Evaluator
    metadata: Mapping[Hashable, CandidateMetadata]  # of those that could be inspected
    progress: Progress
    holdout_source: Source | None = None  # of ready features, for a separate hold-out

    def get_valid_keys(self) -> list[Hashable]:
        """Return the keys of the candidates that have not failed. Raise ValueError if none."""
        failures = self.evaluator.failures
        keys = [key for key in self.metadata if key not in failures]
        failures.require_survivors(keys)
        return keys


class PoolLoader:
    """A context manager that owns the progress bar, and the Ray workers of the latest pool."""

    def __init__(self, options: Options) -> None:
        self.config, self.memory_mb = options.create_config(BackendConfig), options.memory_mb
        self.progress = Progress(options.progress)
        self._workers = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        with self.progress:
            self._workers.__exit__(*exception_info)

    def load_models(
        self, models: Mapping[Any, Any], context: RunContext, local: bool = False
    ) -> Pool:
        """Return the inspected pool of `models`. With `local`, it runs here on any back end."""
        source, keys = create_source(models, context, self.memory_mb), list(models)
        self._workers.close()
        if local or self.config.backend != "ray":
            return self._inspect_pool(source, source, keys)
        from l1sel.sources.remote import open_remote_source

        remote = open_remote_source(source, keys, self.config.device, self.config.workers)
        return self._inspect_pool(source, self._workers.enter_context(remote), keys)

    def load(self, source: Source, keys: Sequence[Hashable]) -> Pool:
        """Return the inspected pool of ready features, which leave workers nothing to compute."""
        if self.config.backend == "ray":
            from l1sel.execution.ray.actors import require_cluster

            require_cluster()
        return self._inspect_pool(source, source, keys)

    def _inspect_pool(self, source: Source, race_source: Source, keys: Sequence[Hashable]) -> Pool:
        """Return the pool of `source`, whose evaluator opens candidates from `race_source`."""
        cache = None if self.config.cache is None else DiskCache(self.config.cache)
        evaluator = Evaluator(race_source, cache, self.progress)
        return Pool(
            list(keys), source, evaluator, evaluator.inspect_candidates(keys), self.progress
        )
